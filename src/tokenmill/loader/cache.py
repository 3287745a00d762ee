"""A disk cache of bounded size, which all processes of a machine share."""

import os
import re
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from tokenmill.storage.local import locked
from tokenmill.storage.retry import with_retries

DEFAULT_SIZE = 20 * 10**9
_OURS = re.compile(r"[0-9a-f]{64}(-\d+-\d+)?|draft")
_LOCKS = 256
_EVICT_TO = 0.85


def default_folder() -> str:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("TOKENMILL_CACHE") or os.path.join(base, "tokenmill")


class Cache:
    """A file's time says when it was last used. Its readers check its content."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder, self._size = folder, size

    def has(self, name: str) -> bool:
        try:
            os.utime(os.path.join(self._folder, name))
        except OSError:
            return False
        return True

    def read(self, name: str, start: int, stop: int) -> bytes:
        """Comes back short if the file is not there."""
        try:
            handle = os.open(os.path.join(self._folder, name), os.O_RDONLY)
        except OSError:
            return b""
        try:
            with suppress(PermissionError):  # another user's file
                os.utime(handle)
            return os.pread(handle, stop - start, start)
        finally:
            os.close(handle)

    def fill(
        self, name: str, size: int, sound: Callable[[bytes], bool], download: Callable[[], bytes]
    ) -> bytes:
        """The whole file. Of the processes that want it at once, one downloads it."""

        def once() -> bytes:
            with self._lock(f"{zlib.crc32(name.encode()) % _LOCKS}"):
                if not sound(data := self.read(name, 0, size)):
                    self._put(name, data := download())
                return data

        return with_retries("write to the cache in", self._folder, once)

    def _lock(self, name: str) -> AbstractContextManager[int]:
        path = os.path.join(self._folder, "locks", name)
        if not os.path.exists(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "ab").close()
        return locked(path)

    def _put(self, name: str, data: bytes) -> None:
        if len(data) > self._size * (1 - _EVICT_TO):
            return
        with (
            self._lock("size"),
            open(os.path.join(self._folder, "locks", "size"), "r+b") as counter,
        ):
            known = counter.read(8)
            used = int.from_bytes(known) if known else self._evict(self._size)
            if used + len(data) > self._size:
                used = self._evict(int(self._size * _EVICT_TO))
            # Counted first, so that a crash can only make the count too high.
            os.pwrite(counter.fileno(), (used + len(data)).to_bytes(8), 0)
            with open(draft := os.path.join(self._folder, "draft"), "wb") as file:
                file.write(data)
            os.replace(draft, os.path.join(self._folder, name))

    def _evict(self, target: int) -> int:
        """Removes the least recently used files, and returns the size of the rest."""
        with os.scandir(self._folder) as scan:
            files = [(item.stat(), item.path) for item in scan if _OURS.fullmatch(item.name)]
        used = sum(info.st_size for info, _ in files)
        for info, path in sorted(files, key=lambda file: file[0].st_mtime_ns):
            if used <= target:
                break
            with suppress(FileNotFoundError):
                os.unlink(path)
            used -= info.st_size
        return used
