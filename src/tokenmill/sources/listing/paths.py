"""Finds the files that a path, folder, glob or list of URLs stands for."""

import functools
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import webencodings
from fsspec.utils import glob_translate

from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.display import quoted
from tokenmill.errors import InputError, StorageError, TransientError
from tokenmill.parallel import prefetch_map
from tokenmill.sources import filenames
from tokenmill.sources.formats.archives import compression_of, decompressed
from tokenmill.sources.formats.stream import UnreadableFile
from tokenmill.storage import FileInfo, FolderListing, S3Login, access, urls


class Unlisted(NamedTuple):
    """The URLs of the folders, at or below a glob's root, whose contents are not all known."""

    skipped: frozenset[str] = frozenset()
    narrowed: frozenset[str] = frozenset()  # Only the names with one beginning were listed.

    def may_hide(self, folder: str) -> bool:
        """Says whether a folder may directly hold files that were not listed."""
        is_narrowed = folder in self.narrowed or posixpath.dirname(folder) in self.narrowed
        return is_narrowed or folder in self.skipped


def first_wildcard_is_no_name(path: str, login: S3Login) -> bool:
    """Says whether one request proves that a path on S3 is a glob from its first wildcard on."""
    wildcard = urls.WILDCARD.search(path)
    if urls.scheme(path) != "s3" or not wildcard:
        return False
    try:
        return not storage.has_s3_prefix(path[: wildcard.end()], login)
    except TransientError:
        raise
    except StorageError:  # Whoever may not list a bucket may still read a file in it.
        return False


def walk_glob(
    root: str, parts: list[str], login: S3Login, enter: Callable[[str], bool]
) -> tuple[dict[str, FileInfo], Unlisted]:
    """Lists the files that may match a glob, given its parts before any `**`.

    Each part takes a listing of the folders that `enter` has let through so far. Whatever lies
    below the last of them can match, and is listed whole.
    """
    files: dict[str, FileInfo] = {}
    skipped: set[str] = set()
    narrowed: set[str] = set()
    level, concurrency = [""], storage.io_concurrency(root)

    def url_of(folder: str) -> str:
        return f"{root}/{folder}".removesuffix("/")

    for part in parts:
        start = urls.WILDCARD.split(part)[0]
        if start:
            narrowed.update(map(url_of, level))

        def list_folder(folder: str, start: str = start) -> FolderListing:
            return storage.list_s3_folder(url_of(folder), login, start)

        below = []
        for folder, found in zip(level, prefetch_map(list_folder, level, concurrency), strict=True):
            files |= {folder + name: info for name, info in found.files.items()}
            below += [folder + name for name in found.folders]
        level = [f"{name}/" for name in below if enter(name)]
        skipped.update(url_of(f"{name}/") for name in below if not enter(name))
    trees = prefetch_map(lambda folder: storage.walk(url_of(folder), login), level, concurrency)
    for folder, tree in zip(level, trees, strict=True):
        files |= {folder + name: info for name, info in tree.items()}
    return files, Unlisted(frozenset(skipped), frozenset(narrowed))


_MAX_LIST_BYTES = 256 * 10**6
_TABLE_LOGS = ("_delta_log", ".hoodie", "metadata")  # These say which of a table's files are data.


class FoundFiles(NamedTuple):
    """The files at one path. Their names start at the root."""

    root: str
    files: dict[str, FileInfo]
    everything: dict[str, FileInfo]  # Also has system files, and what a glob did not match.
    pattern: str | None = None  # This glob or file name picked them from the root.
    is_one_file: bool = False
    unlisted: Unlisted = Unlisted()  # On S3, `everything` lacks what these folders hold.


def find_files(path: str, login: S3Login, store: str) -> FoundFiles:
    """Finds the files at a path. A name that exists is taken as it is, never as a glob."""
    access.require("SOURCES", path)
    if first_wildcard_is_no_name(path, login):
        cut = urls.WILDCARD.split(path)[0].rfind("/")
        return _find_by_glob(path[:cut], path[cut + 1 :], login, store)
    if info := storage.stat(path, login):
        return _one_file(path, info)
    if urls.is_web(path):
        return FoundFiles(path, {}, {})
    files = _walk(path, login, store, lambda name: not filenames.is_system_folder(name))
    root, pattern = (path, None) if files else _split_glob(path, login)
    if pattern is None:
        data = {name: info for name, info in files.items() if not filenames.is_system_file(name)}
        return FoundFiles(path, data, files)
    return _find_by_glob(root, pattern, login, store)


def unseen_file(url: str) -> FoundFiles:
    """Takes a web address for a file without asking. HTTP has no folders and no globs."""
    return _one_file(url, FileInfo(url, None, None))


def _one_file(path: str, info: FileInfo) -> FoundFiles:
    folder, name = urls.split(path)
    return FoundFiles(folder, {name: info}, {name: info}, name, is_one_file=True)


def _find_by_glob(root: str, pattern: str, login: S3Login, store: str) -> FoundFiles:
    access.require("SOURCES", root)
    parts = pattern.split("/")
    fixed = parts[: parts.index("**")] if "**" in parts else parts
    hidden_too = any(part.startswith(".") for part in parts)

    def enter(name: str) -> bool:
        if filenames.is_system_folder(name) and not hidden_too:
            return False
        return all(map(matches, fixed, name.split("/")))

    if urls.scheme(root) == "s3":
        matches(pattern, "")  # An invalid glob is refused even if nothing starts as it does.
        files, unlisted = walk_glob(
            root, fixed, login, lambda name: enter(name) and not _in_store(root, name, store)
        )
        files = {name: info for name, info in files.items() if not _in_store(root, name, store)}
    else:
        files, unlisted = _walk(root, login, store, enter), Unlisted()
    chosen = [name for name in files if matches(pattern, name)]
    data = {
        name: files[name] for name in chosen if hidden_too or not filenames.is_system_file(name)
    }
    return FoundFiles(root, data, files, pattern, unlisted=unlisted)


def matches(pattern: str, name: str, folders: bool = True) -> bool:
    """Says whether a glob matches a file or, with `folders`, a folder above it."""
    try:
        expression = re.compile(glob_translate(pattern))
    except (ValueError, re.error) as error:
        raise InputError(f"{quoted(pattern)} is not a valid glob: {error}.") from None
    ends = [len(name), *(slash.start() for slash in re.finditer("/", name) if folders)]
    return any(expression.match(name[:end]) for end in ends)


def _split_glob(path: str, login: S3Login) -> tuple[str, str | None]:
    """Returns the folder before the first wildcard, and the pattern after it if there is one."""
    first, chained, rest = path.partition("::") if urls.scheme(path) else (path, "", "")
    for wildcard in urls.WILDCARD.finditer(first):
        end = first.find("/", wildcard.end())
        if end < 0 or not _is_folder(first[:end], login):
            cut = first.rfind("/", 0, wildcard.start())
            return urls.split(first[: cut + 1] + "_")[0] + chained + rest, first[cut + 1 :]
    return path, None


def _is_folder(path: str, login: S3Login) -> bool:
    if urls.scheme(path) != "s3":
        return urls.is_local(path) and os.path.isdir(path)
    access.require("SOURCES", path)
    return bool(storage.walk(path, login))


def _walk(
    folder: str, login: S3Login, store: str, enter: Callable[[str], bool]
) -> dict[str, FileInfo]:
    """Lists the files below a folder, except those of the store, should that lie inside."""

    def is_wanted(name: str) -> bool:
        is_log = name.rpartition("/")[2] in _TABLE_LOGS
        return (enter(name) or is_log) and not _in_store(folder, name, store)

    files = storage.walk(folder, login, is_wanted)
    return {name: entry for name, entry in files.items() if not _in_store(folder, name, store)}


def _in_store(folder: str, name: str, store: str) -> bool:
    return urls.join(folder, name, "").startswith(_store_folders(store))


@functools.lru_cache(8)
def _store_folders(store: str) -> tuple[str, ...]:
    return tuple(urls.join(store, name, "") for name in layout.STORE_FOLDERS)


def _within_limit(chunks: Iterable[bytes]) -> Iterator[bytes]:
    size = 0
    for chunk in chunks:
        if (size := size + len(chunk)) > _MAX_LIST_BYTES:
            raise UnreadableFile(f"it holds over {_MAX_LIST_BYTES:,} bytes, the limit. Split it.")
        yield chunk


def read_url_list(url: str, base: str | None, login: S3Login) -> dict[str, str | None]:
    """Returns each URL in a list, with its SHA-256 if the list gives one."""
    access.require("SOURCES", url)
    data = storage.read_small(url, _MAX_LIST_BYTES, "list of URLs", login)
    if compression := compression_of(data):
        try:
            data = b"".join(_within_limit(decompressed([data], compression)))
        except UnreadableFile as error:
            raise InputError(f"{url}: {error}") from None
    base = base.rstrip("/") if base else urls.split(url)[0]
    try:
        text, _ = webencodings.decode(data, "utf-8", "strict")
    except UnicodeDecodeError:
        raise InputError(f"{url} is not text. url_list wants one URL on each line.") from None
    listed: dict[str, str | None] = {}
    for written in re.split(r"[\r\n]", text):
        if line := re.split(r"(?:^|\s)#", written)[0].strip():
            hashed = re.fullmatch(r"(.*\S)\s+([0-9a-fA-F]{64})", line)
            location = urls.absolute(hashed[1] if hashed else line, base)
            if "\0" in location or (urls.is_local(location) and not urls.is_local(base)):
                raise InputError(f"{url} lists {quoted(line)}, which is not a URL. Correct it.")
            known, pinned = listed.get(location), hashed[2].lower() if hashed else None
            if known and pinned and known != pinned:
                raise InputError(f"{url} gives {location} two different hashes. Remove one.")
            listed[location] = known or pinned
    return listed
