"""The operations on stored objects. Each one is retried, and fails with a clear error."""

import bisect
import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import xxhash

from tokenmill import progress
from tokenmill.errors import InputError, MissingError, StorageError, TransientError, UsageError
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.faults import with_retries
from tokenmill.storage.hub import FsspecBackend
from tokenmill.storage.local import LocalBackend
from tokenmill.storage.s3 import S3Backend
from tokenmill.storage.urls import DEFAULT_LOGIN, FileInfo, FolderListing, S3Login

if TYPE_CHECKING:
    from tokenmill.storage.web import WebBackend

_WORTH_A_PAGE = 3  # A page of a listing must tell of this many objects to be worth its request.


def _readable(
    url: str, login: S3Login = DEFAULT_LOGIN
) -> "LocalBackend | S3Backend | WebBackend | FsspecBackend":
    if urls.is_local(url):
        return LocalBackend()
    if urls.scheme(url) == "s3":
        return S3Backend(login)
    if urls.is_web(url):
        from tokenmill.storage.web import WebBackend  # Only this backend needs httpx.

        return WebBackend()
    return FsspecBackend()


def _writable(url: str) -> LocalBackend | S3Backend:
    backend = _readable(url)
    if not isinstance(backend, LocalBackend | S3Backend):
        raise UsageError(f"Cannot write to {url}. Use a folder or an s3:// URL.")
    return backend


def require_writable(url: str) -> None:
    """Refuses a kind of location that can only be read. It makes no request."""
    _writable(url)


def io_concurrency(url: str) -> int:
    """Returns how many small requests to `url`'s storage are worth overlapping."""
    return 1 if urls.is_local(url) else 16


def stat(url: str, login: S3Login = DEFAULT_LOGIN) -> FileInfo | None:
    """Describes a file. Returns None for a folder, or if nothing is there."""
    return with_retries("read", url, lambda: _readable(url, login).stat(url))


def walk(
    folder: str, login: S3Login = DEFAULT_LOGIN, enter: Callable[[str], bool] = lambda _: True
) -> dict[str, FileInfo]:
    """Lists all files below a folder, by relative name. It may skip folders that fail `enter`."""
    return with_retries("list", folder, lambda: dict(_readable(folder, login).walk(folder, enter)))


def list_s3_folder(folder: str, login: S3Login, start: str = "") -> FolderListing:
    """Lists what lies directly in a folder on S3, and has a name that begins with `start`."""
    return with_retries("list", folder, lambda: S3Backend(login).list_folder(folder, start))


def has_s3_prefix(url: str, login: S3Login) -> bool:
    """Says whether the URL of any object on S3 begins with `url`."""
    return with_retries("list", url, lambda: S3Backend(login).has_prefix(url))


def sizes(locations: Iterable[str]) -> dict[str, int | None]:
    """Returns the size of each object, or None for one that is missing."""
    by_folder = defaultdict(set)
    for url in locations:
        by_folder[urls.split(url)[0]].add(url)
    found: dict[str, int | None] = {}
    for folder, wanted in by_folder.items():
        known = _listed_sizes(wanted) if urls.scheme(folder) == "s3" else {}
        entries = prefetch_map(stat, wanted - known.keys(), io_concurrency(folder))
        known |= {file_info.url: file_info.size for file_info in entries if file_info}
        found |= {url: known.get(url) for url in wanted}
    return found


def _listed_sizes(wanted: set[str]) -> dict[str, int | None]:
    """Returns the sizes of as many objects in one S3 folder as a listing gives cheaply.

    Each page starts at the next object that is wanted. In a folder that mostly holds others, the
    first page tells of too few, and is the last.
    """
    known: dict[str, int | None] = {}
    ordered, done = sorted(wanted), 0
    while len(ordered) - done >= _WORTH_A_PAGE:
        request = partial(S3Backend(DEFAULT_LOGIN).page_from, ordered[done])
        try:
            page = with_retries("list", urls.split(ordered[done])[0], request)
        except TransientError:
            raise
        except StorageError:  # Whoever may not list a folder may still ask for each object.
            break
        sizes_on_page = {file.url: file.size for file in page if file.url in wanted}
        new = sizes_on_page.keys() - known.keys()
        known |= sizes_on_page
        if len(new) < _WORTH_A_PAGE:
            break
        done = bisect.bisect_right(ordered, max(new))
    return known


def read(
    url: str, start: int = 0, stop: int | None = None, login: S3Login = DEFAULT_LOGIN
) -> bytes:
    return with_retries("read", url, lambda: _readable(url, login).read(url, start, stop))


def read_if_present(url: str, login: S3Login = DEFAULT_LOGIN) -> bytes | None:
    try:
        return read(url, login=login)
    except MissingError:
        return None


def read_small(url: str, limit: int, what: str, login: S3Login = DEFAULT_LOGIN) -> bytes:
    """Reads a file that a user named, and refuses one that is too large to be a `what`."""
    file_info = stat(url, login)
    if file_info is None:
        raise MissingError(f"There is no {what} at {url}. Check the path.")
    data = bytearray()
    for chunk in stream(file_info, login):
        data += chunk
        if max(len(data), file_info.size or 0) > limit:
            raise InputError(f"{url} is larger than {limit:,} bytes, the limit for a {what}.")
    return bytes(data)


def stream(file_info: FileInfo, login: S3Login = DEFAULT_LOGIN) -> Iterator[bytes]:
    """Yields a file's bytes, resuming after faults. The caller checks its size or its hash."""
    backend = _readable(file_info.url, login)
    chunks: Iterator[bytes] | None = None
    seen, done = hashlib.sha256(), 0

    def resume() -> Iterator[bytes]:
        if file_info.stamp:
            return backend.stream(file_info, done)
        # With no stamp, only the bytes themselves can show that it is still the same file.
        return _skip_same_start(done, seen.digest(), backend.stream(file_info, 0), file_info.url)

    def next_chunk() -> bytes:
        nonlocal chunks
        try:
            if chunks is None and done and done == file_info.size:
                return b""
            chunks = chunks or resume()
            return next(chunks, b"")
        except Exception:
            chunks = None
            raise

    while chunk := with_retries("read", file_info.url, next_chunk):
        done += len(chunk)
        if not file_info.stamp:
            seen.update(chunk)
        yield chunk


def _skip_same_start(
    size: int, digest: bytes, chunks: Iterator[bytes], url: str
) -> Iterator[bytes]:
    """Skips the first `size` bytes, which must have this digest."""
    start = hashlib.sha256()
    rest = b""
    while size and (chunk := next(chunks, b"")):
        start.update(chunk[:size])
        rest, size = chunk[size:], max(0, size - len(chunk))
    if start.digest() != digest:
        raise InputError(f"{url} changed while it was read. Run again once it is complete.")
    if rest:
        yield rest
    yield from chunks


def write(url: str, data: bytes, *, durable: bool = True) -> None:
    """Replaces an object whole or not at all. `durable` writes also survive a power cut."""
    with_retries("write", url, lambda: _writable(url).write(url, data, durable))


def compare_and_swap(url: str, data: bytes, stamp: str | None) -> bool:
    """Writes only if the object still has this stamp or, given None, does not exist.

    A write that landed but lost its reply is refused on the retry, so the object is read back.
    """
    if os.environ.get("TOKENMILL_SINGLE_WRITER") == "1":
        current = stat(url)
        if swapped := (current.stamp if current else None) == stamp:
            write(url, data)
        return swapped
    swapped = with_retries("write", url, lambda: _writable(url).compare_and_swap(url, data, stamp))
    return swapped or read_if_present(url) == data


def require_conditional_writes(url: str, data: bytes) -> None:
    """Checks that the server refuses conditional writes to `url`, which exists and holds `data`."""
    backend = _writable(url)
    if isinstance(backend, LocalBackend) or os.environ.get("TOKENMILL_SINGLE_WRITER") == "1":
        return

    def is_honoured() -> bool:
        try:
            return not any(
                backend.compare_and_swap(url, data, stamp) for stamp in (None, f'"{"0" * 32}"')
            )
        except NotImplementedError:
            return False

    if not with_retries("write", url, is_honoured):
        raise StorageError(
            f"The server of {urls.split(url)[0]} does not honour conditional writes (If-Match and "
            "If-None-Match), so two runs could overwrite each other's versions. Use one that does, "
            "or set TOKENMILL_SINGLE_WRITER=1 and never run two writers at once."
        )


def create_bucket(url: str) -> None:
    """Creates the bucket of an S3 URL, unless it exists."""
    if isinstance(backend := _writable(url), S3Backend):
        with_retries("create the bucket of", url, lambda: backend.create_bucket(url))


def remove(url: str) -> None:
    with_retries("remove", url, lambda: _writable(url).remove(url))


def open_uploads(folder: str) -> list[tuple[str, str]]:
    """Returns the URL and the id of each unfinished multipart upload below a folder."""
    backend = _writable(folder)
    if isinstance(backend, LocalBackend):
        return []
    return with_retries("list uploads in", folder, lambda: list(backend.open_uploads(folder)))


def abort_upload(url: str, upload: str) -> None:
    with_retries(
        "abort the upload of", url, lambda: S3Backend(DEFAULT_LOGIN).abort_upload(url, upload)
    )


class Draft:
    """A file that is being written. It gets its name once its hash is known."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._backend = _writable(folder)
        self._file = with_retries("write to", folder, lambda: self._backend.open_draft(folder))
        self._hash, self._checksum = hashlib.sha256(), xxhash.xxh3_128()
        self._is_committed = False
        self.size = 0

    @property
    def sha256(self) -> str:
        return self._hash.hexdigest()

    @property
    def checksum(self) -> str:
        """The XXH3-128 of the same bytes, against which they can be read back quickly."""
        return self._checksum.hexdigest()

    def write(self, data: bytes | memoryview) -> None:
        self._hash.update(data)
        self._checksum.update(data)
        self.size += with_retries("write to", self._folder, lambda: self._file.write(data))

    def commit(self, url: str, *, durable: bool = True) -> None:
        """Makes the file appear at `url`, which lies in the draft's folder."""
        with_retries("write", url, self._file.flush)
        with_retries("write", url, lambda: self._backend.commit_draft(self._file, url, durable))
        self._is_committed = True

    def discard(self) -> None:
        with suppress(OSError):  # Closing flushes, which fails again on a full disk.
            self._file.close()
        if isinstance(self._backend, LocalBackend) and not self._is_committed:
            self._backend.remove(self._file.name)


@contextmanager
def draft(folder: str) -> Iterator[Draft]:
    """Opens a draft in `folder`. Nothing appears there unless it is committed."""
    opened = Draft(folder)
    try:
        yield opened
    finally:
        opened.discard()


def stored_sha256(url: str) -> str | None:
    """Reads a file and returns its hash, or None if it is missing."""
    if (file := stat(url)) is None:
        return None
    digest = hashlib.sha256()
    for chunk in stream(file):
        digest.update(chunk)
    return digest.hexdigest()


def copy_file(source: str, destination: str, sha256: str) -> bool:
    """Copies a file if it has this hash. Returns False, and writes nothing, if it has not."""
    if (file := stat(source)) is None:
        return False
    with draft(urls.split(destination)[0]) as copy:
        for chunk in stream(file):
            copy.write(chunk)
            progress.advance(len(chunk))
        if copy.sha256 == sha256:
            copy.commit(destination)
        return copy.sha256 == sha256


def link(source: str, destination: str) -> bool:
    """Gives a file a second name in its store: a hard link, or a copy that the server makes.

    It checks nothing. Returns False if the file is not there.
    """
    try:
        with_retries("write", destination, lambda: _writable(destination).link(source, destination))
    except MissingError:
        return False
    return True
