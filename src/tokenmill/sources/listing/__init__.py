"""Lists each source's files, in order, under names that do not depend on where they lie."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from json.encoder import encode_basestring_ascii as json_string
from typing import NamedTuple

from msgspec import Struct, structs

from tokenmill import storage
from tokenmill.dataset.hashing import canonical, key
from tokenmill.display import counted, listed, quoted
from tokenmill.errors import InputError
from tokenmill.parallel import prefetch_map
from tokenmill.sources import filenames
from tokenmill.sources.formats.archives import name_as_text
from tokenmill.sources.formats.text import LONGER_THAN_A_BOOK
from tokenmill.sources.listing.hub import choose_files
from tokenmill.sources.listing.managed import DOLMA_REMARK, ManagedFiles, as_their_tools_read_them
from tokenmill.sources.listing.paths import FoundFiles, find_files, read_url_list, unseen_file
from tokenmill.sources.records import DocumentSettings
from tokenmill.sources.settings import Hub, Source
from tokenmill.steps.listed import SourceSteps
from tokenmill.steps.redact import Redact, redactions_in
from tokenmill.steps.running import ReadyStep
from tokenmill.steps.urls import BlockUrls
from tokenmill.storage import FileInfo, S3Login, access, hub, urls
from tokenmill.storage.faults import server_of

_ASKERS = 8


class SourceFile(Struct, frozen=True):
    """A file of a source, before it is fetched."""

    name: str
    info: FileInfo
    # This stays the same for as long as the file is known to be unchanged. A file on the web has
    # none, and no size or stamp, until `Listing.described` has asked for them.
    identity: str
    sha256: str | None  # The file must have this hash.
    split: str | None  # None stands for train, less the holdout.


class AttributeSet(NamedTuple):
    """One folder of Dolma's attributes/, and the attributes that a source keeps of it."""

    names: list[str]
    files: dict[str, SourceFile]  # By the names of the files of documents.


class Listing(NamedTuple):
    """The files that a source stands for at this moment."""

    source: Source
    location_key: str  # The cache entries of its fetched files are kept under this.
    files: list[SourceFile]
    revision: str | None = None  # The commit of a dataset on the Hub.
    remarks: tuple[str, ...] = ()  # Each ends a warning that starts with the source's name.
    pattern: str = ""  # This hashes how the paths pick files, wherever their folders lie.
    folder_split: str | None = None  # Its folder is named for this held-out split.
    is_evaluation: bool = False
    steps: SourceSteps = SourceSteps()  # A build adds these once it has found their files.
    attribute_sets: Sequence[AttributeSet] = ()
    asked: dict[str, SourceFile] | None = None  # The files on the web that have been described.

    def described(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Gives files their sizes and stamps. A crawl lists far more than a build may reach."""
        asked, login = {} if self.asked is None else self.asked, login_of(self.source)

        def ask(file: SourceFile) -> SourceFile:
            if (info := storage.stat(file.info.url, login)) is None:
                raise _nothing_at(file.info.url, self.source)
            identity = identity_of(info, canonical(login).decode())
            return structs.replace(file, info=info, identity=identity)

        new = [file for file in files if not file.identity and file.name not in asked]
        asked.update((file.name, file) for file in prefetch_map(ask, new, min(len(new), _ASKERS)))
        return [file if file.identity else asked[file.name] for file in files]

    def redactions(self) -> list[Redact]:
        return redactions_in(ready.step for ready in self.steps.in_order())

    def seems_to_be_code(self) -> bool:
        """Says whether a source that leaves its format open is to be read as source code."""
        source, sizes = self.source, {file.name: file.info.size for file in self.files}
        if source.format != "auto" or source.documents not in (None, "file") or source.text_field:
            return False
        return filenames.mostly_code(sizes) and not filenames.mostly_records(sizes)

    def document_settings(self) -> DocumentSettings:
        settings = DocumentSettings.taken_from(self.source)
        if not self._is_code():
            return settings
        depth = settings.repository_depth
        found = {
            "format": "code",
            "repository_depth": self._git_depth() if depth is None else depth,
        }
        return settings.model_copy(update=found)

    def _git_depth(self) -> int:
        """Says how many folders below the source its first file's .git lies. Default: one."""
        for file in (file for file in self.files[:1] if urls.is_local(file.info.url)):
            root, *folders = [file.info.url.removesuffix(file.name), *file.name.split("/")[:-1]]
            depths = range(len(folders) + 1)
            found = [n for n in depths if os.path.exists(os.path.join(root, *folders[:n], ".git"))]
            return max(found, default=1)
        return 1

    def blocklists(self) -> list[ReadyStep]:
        """Returns the `block_urls` steps that can spare reading the extraction of pages."""
        source, names = self.source, self._names()
        has_pages = source.html or source.format == "warc" or any(map(filenames.holds_pages, names))
        listed = (ready for ready in self.steps.in_extract if ready.number is not None)
        first = itertools.takewhile(
            lambda r: isinstance(r.step, BlockUrls) and r.step.needs_only_the_url, listed
        )
        return list(first) if has_pages and not source.join else []

    def _names(self) -> list[str]:
        return [file.name for file in self.files]

    def unpacks_archives(self) -> bool:
        """Says whether its archives are data. In a folder of code, they are fixtures."""
        return not (self._is_code() and filenames.mostly_code(self._names()))

    def _is_code(self) -> bool:
        return self.source.format == "code" or self.seems_to_be_code()

    def holds_code(self) -> bool:
        """Says whether its format or its steps show its documents to be source code."""
        steps = [*self.source.listed_steps(), *filter(None, [self.source.fim()])]
        return self._is_code() or any(step.is_for_code for step in steps)

    def held_out_by_name(self) -> dict[str, str]:
        """Returns the files that go to train by default, though their paths name another split."""
        if self.source.fixed_split or self.source.hub or self.is_evaluation or self._is_code():
            return {}
        in_train = [file.name for file in self.files if file.split is None]
        if self.folder_split:
            return dict.fromkeys(in_train, self.folder_split)
        return filenames.held_out_by_name(in_train)

    def doubts(self) -> Iterator[str]:
        """Yields what the names of its files leave open. Each of these stops a build."""
        source, names = f"Source {quoted(self.source.label)}", self._names()
        if self.seems_to_be_code():
            sizes = {file.name: file.info.size or 0 for file in self.files}
            if others := filenames.data_among_code(sizes):
                yield (
                    f"{source} is mostly code, but also has {listed(others, 3)}. Set "
                    "`format: code` to read every file as it is, or narrow its path to the data."
                )
            elif filenames.may_be_translations(names):
                yield (
                    f"{source} has files such as {listed(names, 3)}, whose suffixes may mean code "
                    "or a language. Set `format: code`, or `format: text` and `documents`."
                )
        elif self.source.format != "code" and (twins := filenames.stored_twice(names)):
            yield (
                f"{source} would read both {listed(twins)}, which may hold the same data. Narrow "
                f"its {'hub.files' if self.source.hub else 'path'} to one form, or give each a "
                "source of its own if they differ."
            )
        if self.source.documents and self.source.format == "auto":
            records = [name for name in names if filenames.hint(name) in ("json", "csv")]
            if 0 < len(records) < len(names):
                yield (
                    f"{source} has `documents`, which would read {listed(records, 3)} as plain "
                    "text too. Give such files a source of their own, or set `format: text`."
                )

    def warnings(self) -> Iterator[str]:
        """Says what was chosen among the source's files, and what looks wrong about them."""
        source = f"Source {quoted(self.source.label)}"
        yield from self.doubts()
        for remark in self.remarks:
            if not (remark == DOLMA_REMARK and self.attribute_sets):
                yield f"{source} {remark}"
        names = self._names() if self.seems_to_be_code() else []
        if records := list(filter(filenames.holds_records, names)):
            yield (
                f"{source} is mostly code, so no records are read out of {listed(records)}. "
                "Set `format: code` to confirm that."
            )
        if held_out := self.held_out_by_name():
            yield _held_out_in_train(self, held_out)
        has_login = self.source.profile or self.source.endpoint
        locations = [self.source.url_list or "", *(file.info.url for file in self.files)]
        is_on_s3 = any(urls.scheme(url) == "s3" for url in locations)
        for switch in ("anonymous", "requester_pays"):
            if getattr(self.source, switch) and not is_on_s3:
                yield f"{source} is not on S3, so `{switch}` has no effect. Remove it."
        if has_login and not is_on_s3:
            yield f"{source} is not on S3, so `profile` and `endpoint` have no effect. Remove them."


def require_no_doubt(listings: Sequence[Listing]) -> None:
    """Refuses sources whose files may give wrong data, by their names alone."""
    for listing in listings:
        for doubt in listing.doubts():
            raise InputError(doubt)
    # A recipe whose only train data is test.jsonl can mean nothing else.
    named = [(listing, listing.held_out_by_name()) for listing in listings]
    splits_in_train = {
        held_out.get(file.name)
        for listing, held_out in named
        for file in listing.files
        if file.split in (None, "train") and not (listing.is_evaluation or listing.source.reference)
    }
    for listing, held_out in named:
        if held_out and len(splits_in_train) > 1:
            raise InputError(_held_out_in_train(listing, held_out))


def _held_out_in_train(listing: Listing, names: Iterable[str]) -> str:
    return (
        f"Source {quoted(listing.source.label)} puts {listed(names, 3)} into train, though its "
        "path says that it is held out. Give each split a source with its `split`, as "
        "`tokenmill init` does, or set `split: train`."
    )


def login_of(source: Source) -> S3Login:
    return S3Login(source.profile, source.endpoint, source.anonymous, source.requester_pays)


def list_source(source: Source, store: str, is_evaluation: bool = False) -> Listing:
    """Lists a source's files. Those of the store are left out, should it lie among them."""
    if source.endpoint:
        access.require("SOURCES", source.endpoint)
    listing = _list_on_hub(source, source.hub) if source.hub else _list_at_paths(source, store)
    return listing._replace(is_evaluation=is_evaluation, files=_with_hashes(source, listing.files))


def require_unchanged(listing: Listing, store: str) -> None:
    """Lists a source again, since one that is still being written must not be published."""
    if listing.revision:
        return
    reached = listing.asked or {}
    before, after = (
        {
            (file.name, file.info.size, file.info.stamp)
            for file in (*own.files, *own.described([f for f in own.files if f.name in reached]))
        }
        for own in (listing, list_source(listing.source, store))
    )
    if changed := sorted({name for name, *_ in before ^ after}):
        raise InputError(
            f"Source {quoted(listing.source.label)} changed during the build: {listed(changed)}. "
            "Nothing was published. Run again once it is complete; finished work is reused."
        )


def _list_on_hub(source: Source, dataset: Hub) -> Listing:
    repository = hub.Repository("dataset", dataset.dataset, dataset.revision)
    files = []
    for name, upstream_split in sorted(choose_files(dataset, repository).items()):
        info, sha256 = repository.listed_files[name]
        split = source.fixed_split or (None if upstream_split == "train" else upstream_split)
        files.append(SourceFile(name, info, key(name, info.stamp), sha256, split))
    return Listing(source, key(dataset.dataset), files, repository.commit)


def _list_at_paths(source: Source, store: str) -> Listing:
    login = login_of(source)
    if source.url_list:
        hashes = read_url_list(source.url_list, source.base_url, login)
    else:
        hashes = dict.fromkeys([source.path] if isinstance(source.path, str) else source.path or ())
    if not hashes:
        raise InputError(f"{source.url_list} lists no URLs. Add one on each line.")

    def data_at(path: str) -> tuple[FoundFiles, ManagedFiles]:
        found = unseen_file(path) if path in on_the_web else find_files(path, login, store)
        data = ManagedFiles(found.files, {}, [])
        if source.format != "code" and not found.is_one_file:
            data = _without_metadata_and_scripts(as_their_tools_read_them(found, login))
        if not data.files:
            raise _nothing_at(path, source)
        return found, data

    # Sizes tell code from data, so code is described at once.
    is_code = filenames.mostly_code([urls.split(path)[1] for path in hashes])
    on_the_web = set() if is_code else set(filter(urls.is_web, hashes))
    concurrency = 1 if all(urls.is_local(p) or p in on_the_web for p in hashes) else _ASKERS
    parts = list(prefetch_map(data_at, hashes, concurrency))
    roots = _common_roots([found.root for found, _ in parts])
    by_url: dict[str, tuple[str, FileInfo, str | None]] = {}
    for found, data in parts:
        prefix = _relative_folder(roots[_server_of(found.root)], found.root)
        for name, info in data.files.items():
            by_url[info.url] = name_as_text(prefix + name), info, data.splits.get(name)
    access.require("SOURCES", *by_url)  # A link may lead anywhere.
    files: dict[str, SourceFile] = {}
    login_key = canonical(login).decode()
    for name, info, split in sorted(by_url.values(), key=lambda item: item[0]):
        unique_name, copies = name, 1
        while unique_name in files:  # URLs may differ only in their query or their host.
            copies += 1
            unique_name = f"{copies}/{name}"
        identity = "" if info.url in on_the_web else identity_of(info, login_key)
        files[unique_name] = SourceFile(
            unique_name, info, identity, hashes.get(info.url), source.fixed_split or split
        )
    return Listing(
        source,
        key(sorted(roots.values())),
        list(files.values()),
        remarks=tuple(dict.fromkeys(warning for _, data in parts for warning in data.warnings)),
        pattern=key(None if source.url_list else [found.pattern for found, _ in parts]),
        folder_split=_split_of_root(list(roots.values()), parts[0][0].is_one_file),
        asked={},
    )


def _nothing_at(path: str, source: Source) -> InputError:
    return InputError(f"{path}: no file found. Check the path of source {quoted(source.label)}.")


def identity_of(info: FileInfo, login_key: str) -> str:
    """Returns `key(info.url, info.stamp, login)`, several times as fast."""
    stamp = "null" if info.stamp is None else json_string(info.stamp)
    return hashlib.sha256(f"[{json_string(info.url)},{stamp},{login_key}]".encode()).hexdigest()


def _split_of_root(roots: list[str], names_a_file: bool) -> str | None:
    """Returns the split that a source's folder is named for. A file in ~/dev is in no split."""
    folder = urls.split(roots[0])[1]
    if len(roots) > 1 or (names_a_file and folder == "dev"):
        return None
    return filenames.named_split(folder)


def _without_metadata_and_scripts(data: ManagedFiles) -> ManagedFiles:
    """Leaves out the metadata files and the scripts beside records, and warns of the scripts."""
    if not filenames.mostly_records({name: info.size for name, info in data.files.items()}):
        return data
    # A large file with such a suffix is data, such as a corpus.pl in Polish.
    small = (name for name, info in data.files.items() if (info.size or 0) <= LONGER_THAN_A_BOOK)
    if scripts := sorted(name for name in small if filenames.hint(name) == "code"):
        data.warnings.append(
            f"is mostly records, so its code is passed over: {listed(scripts)}. Narrow its path "
            "to the data, or set `format: code`."
        )
    skipped = {*scripts, *filenames.metadata_files(data.files)}
    return data._replace(files={n: info for n, info in data.files.items() if n not in skipped})


def _server_of(url: str) -> str:
    """A chained URL shares no folder with any other."""
    return url if "::" in url and not urls.is_local(url) else server_of(url)


def _common_roots(folders: list[str]) -> dict[str, str]:
    """Returns, for each server, the deepest folder that holds all of its folders here."""
    roots: dict[str, str] = {}
    for folder in folders:
        root = roots.get(_server_of(folder), folder)
        while not f"{folder}/".startswith(f"{root}/"):
            root = root.rpartition("/")[0]
        roots[_server_of(folder)] = root
    return roots


def _relative_folder(root: str, folder: str) -> str:
    between = folder[len(root) :].strip("/")
    return f"{between}/" if between else ""


def _with_hashes(source: Source, files: list[SourceFile]) -> list[SourceFile]:
    """Gives the files the hashes that the recipe pins."""
    if not (pinned := source.sha256):
        return files
    if isinstance(pinned, str):
        if len(files) > 1:
            raise InputError(
                f"Source {quoted(source.label)} has one sha256 but {counted(len(files), 'file')}. "
                "Give a mapping from each file's name to its SHA-256."
            )
        pinned = {files[0].name: pinned}
    if unknown := sorted(pinned.keys() - {file.name for file in files}):
        raise InputError(
            f"Source {quoted(source.label)} gives a sha256 for {listed(unknown)}, but its files "
            f"are {listed(file.name for file in files)}. Correct the name."
        )
    for file in files:
        if file.sha256 not in (None, pinned.get(file.name, file.sha256)):
            raise InputError(
                f"Source {quoted(source.label)} pins {quoted(file.name)} to {pinned[file.name]}, "
                f"but its listing gives the SHA-256 {file.sha256}. Correct the hash."
            )
    return [structs.replace(file, sha256=pinned.get(file.name, file.sha256)) for file in files]
