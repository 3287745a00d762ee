"""Lists each source's files, in order, with names that do not depend on where they lie."""

from typing import NamedTuple

from msgspec import Struct

from tokenmill.display import counted, listed, quoted
from tokenmill.errors import InputError
from tokenmill.format.hashing import key
from tokenmill.recipe import Hub, Source
from tokenmill.stages import filenames
from tokenmill.stages.build import Build, timed
from tokenmill.stages.fetch.hub import splits_of_files
from tokenmill.stages.fetch.paths import Found, find, read_url_list
from tokenmill.storage import FileInfo, S3Login, access, hub, urls
from tokenmill.threads import prefetch_map


class Listed(Struct, frozen=True):
    name: str
    entry: FileInfo
    identity: str  # the same as long as the file is known to be the same
    sha256: str | None  # what it must have
    split: str | None  # None for train less the holdout


class Listing(NamedTuple):
    source: Source
    evaluation: bool
    root: str  # a key under which the receipts of its files are kept
    revision: str | None
    files: list[Listed]
    scripts: list[str]  # which lie beside its files of records, and are passed over


def login_of(source: Source) -> S3Login:
    return S3Login(source.profile, source.endpoint)


@timed("fetch")
def list_sources(build: Build) -> list[Listing]:
    screening = build.recipe.decontaminate
    listings = [
        *(list_source(source, build.store) for source in build.recipe.sources),
        *(list_source(s, build.store, True) for s in (screening.sources if screening else ())),
    ]
    for doubt in filter(None, map(doubt_about, listings)):
        build.warn(doubt)
    return listings


def seems_to_be_code(listing: Listing) -> bool:
    """Whether a source that leaves it open is read file by file, with nothing parsed."""
    source, sizes = listing.source, {file.name: file.entry.size for file in listing.files}
    if source.format != "auto" or source.documents not in (None, "file") or source.text_field:
        return False
    return filenames.mostly_code(sizes) and not filenames.mostly_records(sizes)


def doubt_about(listing: Listing) -> str | None:
    """Code and records in one source can be meant either way, so the choice is made known."""
    source = f"Source {quoted(listing.source.label)}"
    if listing.scripts:
        return (
            f"{source} is mostly records, so its code is passed over: {listed(listing.scripts)}. "
            "Narrow its path to the data, or set `format: code`."
        )
    if seems_to_be_code(listing) and (
        records := [file.name for file in listing.files if filenames.holds_records(file.name)]
    ):
        return (
            f"{source} is mostly code, so no records are read out of {listed(records)}. "
            "Set `format: code`, or narrow its path to the data."
        )
    return None


def list_source(source: Source, store: str, evaluation: bool = False) -> Listing:
    if source.endpoint:
        access.require("SOURCES", source.endpoint)
    found = _on_hub(source, source.hub) if source.hub else _at_paths(source, store)
    return found._replace(evaluation=evaluation, files=_with_hashes(source, found.files))


def _on_hub(source: Source, dataset: Hub) -> Listing:
    repository = hub.repository("dataset", dataset.dataset, dataset.revision)
    files = []
    for name, upstream in sorted(splits_of_files(dataset, repository).items()):
        entry, sha256 = repository.files[name]
        split = source.split or (None if upstream == "train" else upstream)
        files.append(Listed(name, entry, key(name, entry.stamp), sha256, split))
    return Listing(source, False, key(dataset.dataset), repository.commit, files, [])


def _at_paths(source: Source, store: str) -> Listing:
    login = login_of(source)
    if source.url_list:
        hashes = read_url_list(source.url_list, login)
    else:
        hashes = dict.fromkeys([source.path] if isinstance(source.path, str) else source.path or ())
    if not hashes:
        raise InputError(f"{source.url_list} lists no URLs. Add one on each line.")

    def files_at(path: str) -> tuple[Found, list[str]]:
        found = find(path, login, store)
        if not found.files:
            raise InputError(
                f"{path}: no file found. Check the path of source {quoted(source.label)}."
            )
        return (found, []) if source.format == "code" else _data_among(found)

    width = 1 if all(map(urls.is_local, hashes)) else 8
    places, passed_over = zip(*prefetch_map(files_at, hashes, width), strict=True)
    scripts = sorted(name for names in passed_over for name in names)
    roots = _common_roots([found.root for found in places])
    named = {
        entry.url: (filenames.as_text(_below(roots[_server(found.root)], found.root) + name), entry)
        for found in places
        for name, entry in found.files.items()
    }
    files: dict[str, Listed] = {}
    for name, entry in sorted(named.values(), key=lambda item: item[0]):
        access.require("SOURCES", entry.url)  # a link may lead anywhere
        unique, copy = name, 1
        while unique in files:  # URLs that differ only in their query or their host
            unique, copy = f"{copy + 1}/{name}", copy + 1
        identity = key(entry.url, entry.stamp, login)
        files[unique] = Listed(unique, entry, identity, hashes.get(entry.url), source.split)
    return Listing(source, False, key(sorted(roots.values())), None, list(files.values()), scripts)


def _data_among(found: Found) -> tuple[Found, list[str]]:
    """Leaves out the paperwork and the scripts that lie beside records, and names the scripts."""
    if not filenames.mostly_records({name: entry.size for name, entry in found.files.items()}):
        return found, []
    scripts = [name for name in found.files if filenames.hint(name) == "code"]
    others = {*scripts, *filenames.paperwork(found.files)}
    return Found(found.root, {n: e for n, e in found.files.items() if n not in others}), scripts


def _server(url: str) -> str:
    if urls.is_local(url):
        return ""
    return url if "::" in url else "/".join(url.split("/")[:3])


def _common_roots(folders: list[str]) -> dict[str, str]:
    """For each server, the deepest folder that holds all that was asked of it."""
    roots: dict[str, str] = {}
    for folder in folders:
        root = roots.get(_server(folder), folder)
        while not f"{folder}/".startswith(f"{root}/"):
            root = root.rpartition("/")[0]
        roots[_server(folder)] = root
    return roots


def _below(root: str, folder: str) -> str:
    between = folder[len(root) :].strip("/")
    return between and between + "/"


def _with_hashes(source: Source, files: list[Listed]) -> list[Listed]:
    given = source.sha256 or {}
    if isinstance(given, str):
        if len(files) > 1:
            raise InputError(
                f"Source {quoted(source.label)} has one sha256 but {counted(len(files), 'file')}. "
                "Give a mapping from each file's name to its SHA-256."
            )
        given = {files[0].name: given}
    if unknown := sorted(given.keys() - {file.name for file in files}):
        raise InputError(
            f"Source {quoted(source.label)} gives a sha256 for {listed(unknown)}, but its files "
            f"are {listed(file.name for file in files)}. Correct the name."
        )
    return [
        Listed(file.name, file.entry, file.identity, given.get(file.name, file.sha256), file.split)
        for file in files
    ]


def require_unchanged(listing: Listing, store: str) -> None:
    """A source that is still being written must not be published."""
    if listing.revision:
        return
    before, after = (
        {(file.name, file.entry.size, file.entry.stamp) for file in files}
        for files in (listing.files, list_source(listing.source, store).files)
    )
    if changed := sorted({name for name, *_ in before ^ after}):
        raise InputError(
            f"Source {quoted(listing.source.label)} changed during the build: {listed(changed)}. "
            "Nothing was published. Run again once it is complete; finished work is reused."
        )
