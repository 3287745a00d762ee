"""Lists S3 level by level, no deeper and no wider than a glob needs."""

import posixpath
from collections.abc import Callable
from typing import NamedTuple

from tokenmill import storage
from tokenmill.errors import StorageError, TransientError
from tokenmill.storage import FileInfo, FolderListing, S3Login, urls
from tokenmill.threads import prefetch_map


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
