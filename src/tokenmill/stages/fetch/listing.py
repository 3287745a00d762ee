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
from tokenmill.storage import Entry, Login, access, hub, urls
from tokenmill.threads import ahead


class Listed(Struct, frozen=True):
    name: str
    entry: Entry
    identity: str  # the same as long as the file is known to be the same
    sha256: str | None  # what it must have
    split: str | None  # None for train less the holdout


class Listing(NamedTuple):
    source: Source
    evaluation: bool
    root: str  # a key under which the receipts of its files are kept
    revision: str | None
    files: list[Listed]


def login_of(source: Source) -> Login:
    return Login(source.profile, source.endpoint)


@timed("fetch")
def list_sources(build: Build) -> list[Listing]:
    screening = build.recipe.decontaminate
    return [
        *(list_source(source, build.store) for source in build.recipe.sources),
        *(list_source(s, build.store, True) for s in (screening.sources if screening else ())),
    ]


def list_source(source: Source, store: str, evaluation: bool = False) -> Listing:
    if source.endpoint:
        access.require("SOURCES", source.endpoint)
    root, revision, files = _on_hub(source, source.hub) if source.hub else _at_paths(source, store)
    return Listing(source, evaluation, root, revision, _with_hashes(source, files))


def _on_hub(source: Source, dataset: Hub) -> tuple[str, str | None, list[Listed]]:
    repository = hub.repository("dataset", dataset.dataset, dataset.revision)
    files = []
    for name, upstream in sorted(splits_of_files(dataset, repository).items()):
        entry, sha256 = repository.files[name]
        split = source.split or (None if upstream == "train" else upstream)
        files.append(Listed(name, entry, key(name, entry.stamp), sha256, split))
    return key(dataset.dataset), repository.commit, files


def _at_paths(source: Source, store: str) -> tuple[str, str | None, list[Listed]]:
    login = login_of(source)
    if source.url_list:
        hashes = read_url_list(source.url_list, login)
    else:
        hashes = dict.fromkeys([source.path] if isinstance(source.path, str) else source.path or ())
    if not hashes:
        raise InputError(f"{source.url_list} lists no URLs. Add one on each line.")

    def files_at(path: str) -> Found:
        found = find(path, login, store)
        if not found.files:
            raise InputError(
                f"{path}: no file found. Check the path of source {quoted(source.label)}."
            )
        names = list(found.files)
        if source.format == "code" or filenames.mostly_code(names):
            return found
        if any(map(filenames.holds_records, names)):
            kept = [name for name in names if not filenames.is_paperwork(name)]
            return Found(found.root, {name: found.files[name] for name in kept})
        return found

    width = 1 if all(map(urls.is_local, hashes)) else 8
    places = list(ahead(files_at, hashes, width))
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
    return key(sorted(roots.values())), None, list(files.values())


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
