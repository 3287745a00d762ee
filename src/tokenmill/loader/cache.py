"""A disk cache of bounded size, which all processes of a machine share."""

import os
import re
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from tokenmill.storage.local import locked
from tokenmill.storage.retry import with_retries

DEFAULT_SIZE = 20 * 10**9
# Eviction removes only files with these names, since the folder may also hold a user's own.
_CACHE_FILE = re.compile(r"[0-9a-f]{64}(-\d+-\d+)?|draft")
_LOCK_COUNT = 256
_EVICT_TO = 0.85  # A full cache shrinks to this share of its size, so that it is seldom listed.


def default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("TOKENMILL_CACHE") or os.path.join(base, "tokenmill")


class DiskCache:
    """Keeps downloads in a folder, and evicts the least recently used ones when it is full.

    A file's modification time records its last use. Callers must check the content that they read.
    """

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._size = folder, size

    def has(self, name: str) -> bool:
        """Says whether a file is in the cache, and marks it as just used."""
        try:
            os.utime(os.path.join(self._folder, name))
        except OSError:
            return False
        return True

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Returns a range of a file's bytes, or no bytes if the file is not in the cache."""
        try:
            handle = os.open(os.path.join(self._folder, name), os.O_RDONLY)
        except OSError:
            return b""
        try:
            with suppress(PermissionError):  # The file may belong to another user.
                os.utime(handle)
            return os.pread(handle, stop - start, start)
        finally:
            os.close(handle)

    def fill(
        self,
        name: str,
        size: int,
        is_intact: Callable[[bytes], bool],
        download: Callable[[], bytes],
    ) -> bytes:
        """Returns a whole file, after downloading it if the cache has no intact copy.

        When several processes want it at once, one downloads it while the others wait.
        """

        def read_or_download() -> bytes:
            with self._lock(f"{zlib.crc32(name.encode()) % _LOCK_COUNT}"):
                data = self.read(name, 0, size)
                if not is_intact(data):
                    data = download()
                    self._put(name, data)
                return data

        return with_retries("write to the cache in", self._folder, read_or_download)

    def _lock(self, name: str) -> AbstractContextManager[int]:
        path = os.path.join(self._folder, "locks", name)
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "ab").close()
        return locked(path)

    def _put(self, name: str, data: bytes) -> None:
        """Stores a file, unless it is larger than the room that one eviction frees.

        The lock file named "size" also holds the number of bytes in the cache.
        """
        if len(data) > self._size * (1 - _EVICT_TO):
            return
        with (
            self._lock("size"),
            open(os.path.join(self._folder, "locks", "size"), "r+b") as counter,
        ):
            recorded = counter.read(8)
            used = int.from_bytes(recorded) if recorded else self._evict(self._size)
            if used + len(data) > self._size:
                used = self._evict(int(self._size * _EVICT_TO))
            # The count is written first, so that a crash can only leave it too high.
            os.pwrite(counter.fileno(), (used + len(data)).to_bytes(8), 0)
            with open(draft := os.path.join(self._folder, "draft"), "wb") as file:
                file.write(data)
            os.replace(draft, os.path.join(self._folder, name))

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
