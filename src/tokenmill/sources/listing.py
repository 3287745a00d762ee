"""Lists each source's files, in order, under names that do not depend on where they lie."""

from typing import NamedTuple

from msgspec import Struct, structs

from tokenmill.detect import filenames
from tokenmill.display import counted, listed, quoted
from tokenmill.errors import InputError
from tokenmill.format.hashing import key
from tokenmill.readers.archives import name_as_text
from tokenmill.sources.hub import splits_of_files
from tokenmill.sources.model import DocumentSettings, Hub, Source
from tokenmill.sources.paths import FoundFiles, find_files, read_url_list
from tokenmill.storage import FileInfo, S3Login, access, hub, urls
from tokenmill.threads import prefetch_map


class SourceFile(Struct, frozen=True):
    """A file of a source, before it is fetched."""

    name: str
    info: FileInfo
    identity: str  # This stays the same for as long as the file is known to be unchanged.
    sha256: str | None  # The file must have this hash.
    split: str | None  # None stands for train, less the holdout.


class Listing(NamedTuple):
    """The files that a source stands for at this moment."""

    source: Source
    location_key: str  # The receipts of its fetched files are kept under this.
    files: list[SourceFile]
    revision: str | None = None  # This is the commit of a dataset on the Hub.
    skipped_scripts: tuple[str, ...] = ()
    is_evaluation: bool = False

    def seems_to_be_code(self) -> bool:
        """Says whether a source that leaves its format open is to be read as source code."""
        source, sizes = self.source, {file.name: file.info.size for file in self.files}
        if source.format != "auto" or source.documents not in (None, "file") or source.text_field:
            return False
        return filenames.mostly_code(sizes) and not filenames.mostly_records(sizes)

    def document_settings(self) -> DocumentSettings:
        settings = DocumentSettings.taken_from(self.source)
        if self.seems_to_be_code():
            return settings.model_copy(update={"format": "code"})
        return settings

    def unpacks_archives(self) -> bool:
        """Says whether its archives are data. In a folder of code, they are fixtures."""
        is_code = self.document_settings().format == "code"
        return not (is_code and filenames.mostly_code([file.name for file in self.files]))

    def warnings(self) -> list[str]:
        """Says what was chosen for a source that holds both code and records."""
        source = f"Source {quoted(self.source.label)}"
        if self.skipped_scripts:
            return [
                f"{source} is mostly records, so its code is passed over: "
                f"{listed(self.skipped_scripts)}. Narrow its path to the data, or set "
                "`format: code`."
            ]
        records = [file.name for file in self.files if filenames.holds_records(file.name)]
        if records and self.seems_to_be_code():
            return [
                f"{source} is mostly code, so no records are read out of {listed(records)}. "
                "Set `format: code`, or narrow its path to the data."
            ]
        return []


def login_of(source: Source) -> S3Login:
    return S3Login(source.profile, source.endpoint)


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
    before, after = (
        {(file.name, file.info.size, file.info.stamp) for file in files}
        for files in (listing.files, list_source(listing.source, store).files)
    )
    if changed := sorted({name for name, *_ in before ^ after}):
        raise InputError(
            f"Source {quoted(listing.source.label)} changed during the build: {listed(changed)}. "
            "Nothing was published. Run again once it is complete; finished work is reused."
        )


def _list_on_hub(source: Source, dataset: Hub) -> Listing:
    repository = hub.repository("dataset", dataset.dataset, dataset.revision)
    files = []
    for name, upstream_split in sorted(splits_of_files(dataset, repository).items()):
        info, sha256 = repository.files[name]
        split = source.split or (None if upstream_split == "train" else upstream_split)
        files.append(SourceFile(name, info, key(name, info.stamp), sha256, split))
    return Listing(source, key(dataset.dataset), files, repository.commit)


def _list_at_paths(source: Source, store: str) -> Listing:
    login = login_of(source)
    if source.url_list:
        hashes = read_url_list(source.url_list, login)
    else:
        hashes = dict.fromkeys([source.path] if isinstance(source.path, str) else source.path or ())
    if not hashes:
        raise InputError(f"{source.url_list} lists no URLs. Add one on each line.")

    def data_at(path: str) -> tuple[FoundFiles, list[str]]:
        found = find_files(path, login, store)
        if not found.files:
            raise InputError(
                f"{path}: no file found. Check the path of source {quoted(source.label)}."
            )
        return (found, []) if source.format == "code" else _without_paperwork_and_scripts(found)

    concurrency = 1 if all(map(urls.is_local, hashes)) else 8
    folders, scripts = zip(*prefetch_map(data_at, hashes, concurrency), strict=True)
    roots = _common_roots([found.root for found in folders])
    by_url: dict[str, tuple[str, FileInfo]] = {}
    for found in folders:
        prefix = _relative_folder(roots[_server_of(found.root)], found.root)
        by_url |= {i.url: (name_as_text(prefix + name), i) for name, i in found.files.items()}
    files: dict[str, SourceFile] = {}
    for name, info in sorted(by_url.values(), key=lambda item: item[0]):
        access.require("SOURCES", info.url)  # A link may lead anywhere.
        unique_name, copies = name, 1
        while unique_name in files:  # URLs may differ only in their query or their host.
            copies += 1
            unique_name = f"{copies}/{name}"
        identity, sha256 = key(info.url, info.stamp, login), hashes.get(info.url)
        files[unique_name] = SourceFile(unique_name, info, identity, sha256, source.split)
    skipped = tuple(sorted(name for names in scripts for name in names))
    return Listing(source, key(sorted(roots.values())), list(files.values()), None, skipped)


def _without_paperwork_and_scripts(found: FoundFiles) -> tuple[FoundFiles, list[str]]:
    """Leaves out the paperwork and the scripts that lie beside records, and names the scripts."""
    if not filenames.mostly_records({name: info.size for name, info in found.files.items()}):
        return found, []
    scripts = [name for name in found.files if filenames.hint(name) == "code"]
    skipped = {*scripts, *filenames.paperwork(found.files)}
    data = {name: info for name, info in found.files.items() if name not in skipped}
    return FoundFiles(found.root, data), scripts


def _server_of(url: str) -> str:
    if urls.is_local(url):
        return ""
    return url if "::" in url else "/".join(url.split("/")[:3])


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
    pinned = source.sha256 or {}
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
    return [structs.replace(file, sha256=pinned.get(file.name, file.sha256)) for file in files]
