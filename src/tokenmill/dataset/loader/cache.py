"""A disk cache of bounded size, which all processes of a machine share."""

import os
import re
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from filelock import FileLock

DEFAULT_SIZE = 20 * 10**9
# The folder that a user names may hold anything, so the cache stays in this subfolder of it.
_SUBFOLDER = "tokenmill-cache-v2"
_SUFFIX = ".tokenmill"
_CACHE_FILE = re.compile(r"([0-9a-f]{64}(-\d+-\d+)?|draft)" + re.escape(_SUFFIX))
_LOCK_COUNT = 256
_POLL_SECONDS = 0.002
_EVICT_TO = 0.85  # A full cache shrinks to this share of its size, so that it is seldom listed.
_first_faults: dict[str, OSError] = {}  # This process has warned about these folders.


def default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("TOKENMILL_CACHE") or os.path.join(base, "tokenmill")


class DiskCache:
    """Keeps downloads in a folder, and evicts the least recently used ones when it is full.

    A file's modification time records its last use. Callers must check the content that they read.
    A fault of the disk is never an error: the cache warns, and from then on stores nothing more.
    """

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._size = os.path.join(folder, _SUBFOLDER), size
        self._is_writable, self._is_probed = True, False

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}{_SUFFIX}"

    def probe(self) -> None:
        """Tries one write, so that a job is warned before it starts threads and workers."""
        if self._is_writable and not self._is_probed:
            self._is_probed = True
            try:
                with self._lock("size"):
                    self._write("draft", b"\0")
                    os.unlink(self._path("draft"))
            except OSError as error:
                self._stop_writing(error)

    def can_store(self, size: int) -> bool:
        """Says whether the cache can be written, and one eviction frees room for this size."""
        return self._is_writable and size <= self._size * (1 - _EVICT_TO)

    def has(self, name: str) -> bool:
        """Says whether a file is in the cache, and marks it as just used."""
        try:
            os.utime(self._path(name))
        except OSError:
            return False
        return True

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Returns a range of a file's bytes, or no bytes if the cache cannot give them."""
        try:
            with open(self._path(name), "rb") as file:
                with suppress(OSError):  # The file may be read-only, or belong to another user.
                    os.utime(file.name)
                file.seek(start)
                return file.read(stop - start)
        except OSError:
            return b""

    def fill(
        self,
        name: str,
        size: int,
        is_intact: Callable[[bytes], bool],
        download: Callable[[], bytes],
    ) -> bytes:
        """Returns a whole file, after downloading it if the cache has no intact copy."""
        with self.downloading(name, size):
            if not is_intact(data := self.read(name, 0, size)):
                self.put(name, data := download())
            return data

    @contextmanager
    def downloading(self, name: str, size: int) -> Iterator[None]:
        """Makes other threads and processes that want the same download wait for this one."""
        with ExitStack() as held:
            if self.can_store(size):
                try:
                    held.enter_context(self._lock(f"{zlib.crc32(name.encode()) % _LOCK_COUNT}"))
                except OSError as error:
                    self._stop_writing(error)
            yield

    def put(self, name: str, data: bytes | memoryview) -> None:
        if self.can_store(len(data)):
            try:
                self._put(name, data)
            except OSError as error:
                self._stop_writing(error)

    def _stop_writing(self, error: OSError) -> None:
        self._is_writable = False
        # Several threads may fail at once, and `setdefault` lets only one of them warn.
        if _first_faults.setdefault(self._folder, fault := OSError(*error.args)) is fault:
            warnings.warn(
                f"Cannot write to the cache in {self._folder}: {error.strerror or error}. Reading "
                "goes on without it, which is slower. Set cache_dir or TOKENMILL_CACHE to a "
                "folder that can be written and has room.",
                stacklevel=2,
            )

    def _lock_path(self, name: str) -> str:
        return self._path(os.path.join("locks", name))

    def _lock(self, name: str) -> AbstractContextManager[object]:
        return FileLock(self._lock_path(name), poll_interval=_POLL_SECONDS)

    def _put(self, name: str, data: bytes | memoryview) -> None:
        """Stores a file. The file named "used" holds the number of bytes in the cache."""
        with self._lock("size"), open(self._lock_path("used"), "a+b", buffering=0) as counter:
            counter.seek(0)
            recorded = counter.read(8)
            used = int.from_bytes(recorded) if recorded else self._evict(self._size)
            if used + len(data) > self._size:
                used = self._evict(int(self._size * _EVICT_TO))
            # The count is written first, so that a crash can only leave it too high.
            counter.truncate(0)  # Left empty by a crash, it is counted anew.
            counter.write((used + len(data)).to_bytes(8))
            self._write(name, data)

    def _write(self, name: str, data: bytes | memoryview) -> None:
        """Writes a whole file or nothing. The caller must hold the lock named "size"."""
        draft = self._path("draft")
        try:
            with open(draft, "wb") as file:
                file.write(data)
            os.replace(draft, self._path(name))
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            raise

    def _evict(self, target: int) -> int:
        """Removes the least recently used files, and returns the size of the rest."""
        with os.scandir(self._folder) as scan:
            files = [(item.stat(), item.path) for item in scan if _CACHE_FILE.fullmatch(item.name)]
        used = sum(info.st_size for info, _ in files)
        for info, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= info.st_size
        return used
