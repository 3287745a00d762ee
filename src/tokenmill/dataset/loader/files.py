"""Reads a version's files and checks them. Local shards are mapped, and remote ones are fetched.

A chunk is the part of a shard that one hash covers. A page is the run of whole chunks that a loader
caches as one file. A window is the run of pages that one request may cover.
"""

import ctypes
import functools
import itertools
import mmap
import os
import time
import weakref
from ctypes import c_int, c_long, c_size_t, c_void_p
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.dataset import details
from tokenmill.dataset.details import CHUNK_HASH_SIZE, Origins, decode_index, index_size
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.loader.cache import DiskCache
from tokenmill.dataset.log import DatasetFolder
from tokenmill.dataset.manifest import (
    Manifest,
    MaskRecord,
    ShardRecord,
    StoredObject,
    chunks_object,
    detail_object,
    mask_size,
)
from tokenmill.dataset.versions import REPAIR, read_object
from tokenmill.errors import DatasetError, MissingError, UsageError
from tokenmill.storage import DEFAULT_LOGIN, S3Login, urls
from tokenmill.storage.faults import with_retries

if TYPE_CHECKING:
    from tokenmill.tokenizer.model import Tokenizer

WINDOW_PAGES = 32
_MAX_OPEN_SHARDS = 30_000  # Linux lets a process have about twice as many mappings.
_DOWNLOAD_ATTEMPTS = 3
_STAT_SECONDS = 0.1  # Asking for a file's status at every read would halve a loader's speed.


class ReadPass:
    """Stands for one pass over some tokens, such as an epoch, in which a chunk is checked once."""


def page_name(shard: ShardRecord | MaskRecord, page_start: int, page_size: int) -> str:
    """Returns the name of a page's file in the cache."""
    return f"{shard.sha256}-{page_size}-{page_start // page_size}"


class _CheckedShard:
    """The size and chunk hashes of a shard or its mask, with which a reader checks its bytes."""

    def __init__(self, files: "VersionFiles", shard: ShardRecord | MaskRecord, size: int) -> None:
        self.url, self.size = urls.join(files.folder, shard.path), size
        self.chunk_size = details.chunk_size(self.size)
        self._hashes = None
        if files.check_hashes:
            self._hashes = files.read(chunks_object(shard.chunks_path, size))

    def enclosing_chunks(self, start: int, stop: int) -> tuple[int, int]:
        """Widens a range of bytes to the whole chunks that hold it."""
        return start - start % self.chunk_size, min(self.size, stop + -stop % self.chunk_size)

    def is_intact(self, start: int, stop: int, data: bytes | memoryview) -> bool:
        """Says whether `data` has the length and the hashes of this range of whole chunks."""
        if len(data) != stop - start:
            return False
        if self._hashes is None:
            return True
        found = details.chunk_hashes(data, self.chunk_size)
        return self._hashes.startswith(found, start // self.chunk_size * CHUNK_HASH_SIZE)

    def damage_error(self, problem: str) -> DatasetError:
        return DatasetError(f"{self.url} {problem}. {REPAIR}")

    def hash_error(self, start: int, stop: int) -> DatasetError:
        return self.damage_error(
            f"is damaged: bytes {start:,} to {stop:,} do not match their hashes"
        )


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    """Returns numbers that change when a file is written, truncated or replaced."""
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class MappedShard(_CheckedShard):
    """A local shard, mapped into memory. Each pass checks a chunk when it first reads it.

    Reading a mapping beyond the end of a truncated file kills the process. So the file's status is
    looked at when a pass first comes here, and then at short intervals.
    """

    def __init__(self, files: "VersionFiles", shard: ShardRecord | MaskRecord, size: int) -> None:
        super().__init__(files, shard, size)
        self._latest_pass: ReadPass | None = None
        self._next_stat = 0.0
        self._open()

    def _open(self) -> None:
        try:
            self._view, stamp = with_retries("read", self.url, self._map)
        except MissingError:
            raise self.damage_error("is missing") from None
        # For each chunk, this holds the last pass that checked it.
        self._checked_in: list[ReadPass | None] = [None] * -(-self.size // self.chunk_size)
        self._stamp = stamp

    def _map(self) -> tuple[memoryview, tuple[int, ...]]:
        with open(self.url, "rb") as file:
            if (status := os.fstat(file.fileno())).st_size != self.size:
                raise self.damage_error(f"has {status.st_size:,} bytes, not {self.size:,}")
            return map_file(file.fileno(), self.size), _stamp(status)

    def _reopen_if_changed(self) -> None:
        try:
            stamp = _stamp(os.stat(self.url))
        except OSError:
            return  # The mapping outlives a file that gc has removed, and is still checked.
        if stamp != self._stamp:
            self._open()

    def read(
        self, start: int, stop: int, page_size: int, read_pass: ReadPass
    ) -> bytes | memoryview:
        """Returns a range of bytes. It takes `page_size` only to match `RemoteShard.read`."""
        if read_pass is not self._latest_pass or time.monotonic() >= self._next_stat:
            self._reopen_if_changed()
            self._latest_pass, self._next_stat = read_pass, time.monotonic() + _STAT_SECONDS
        view, checked_in, size = self._view, self._checked_in, self.chunk_size
        if (hashes := self._hashes) is not None:
            chunk = start // size
            # This runs for every row, so it hashes a chunk itself and spares the calls.
            while (low := chunk * size) < stop:
                if checked_in[chunk] is not read_pass:
                    found = xxhash.xxh3_64_digest(view[low : low + size])
                    if not hashes.startswith(found, chunk * CHUNK_HASH_SIZE):
                        self._latest_pass = None
                        raise self.hash_error(low, min(self.size, low + size))
                    checked_in[chunk] = read_pass
                chunk += 1
        return view[start:stop]


class RemoteShard(_CheckedShard):
    """A shard behind a URL. Every read is checked, whether it is downloaded or cached."""

    def __init__(self, files: "VersionFiles", shard: ShardRecord | MaskRecord, size: int) -> None:
        super().__init__(files, shard, size)
        self._cache, self._login, self._shard = files.cache, files.login, shard

    def read(
        self, start: int, stop: int, page_size: int, read_pass: ReadPass
    ) -> bytes | memoryview:
        """Returns a range of bytes, through the cache unless `page_size` is 0."""
        low, high = self.enclosing_chunks(start, stop)
        if not (page_size and self._cache):
            return memoryview(self._download(low, high))[start - low : stop - low]
        parts: list[bytes | memoryview] = []
        for page_start in range(low - low % page_size, high, page_size):
            first, last = max(low, page_start), min(high, page_start + page_size)
            name = page_name(self._shard, page_start, page_size)
            part: bytes | memoryview = self._cache.read(name, first - page_start, last - page_start)
            if not self.is_intact(first, last, part):
                if not self._cache.can_store(page_size):  # A whole page would be thrown away.
                    parts.append(self._download(first, high))
                    break
                page = self.fetch_pages([page_start], page_size)[page_start]
                part = page[first - page_start : last - page_start]
            parts.append(part)
        return memoryview(b"".join(parts))[start - low : stop - low]

    def fetch_pages(self, page_starts: list[int], page_size: int) -> dict[int, bytes | memoryview]:
        """Returns whole pages of one window, and downloads those that the cache has no copy of.

        Neighbours among them come with one request.
        """
        assert self._cache
        cache, pages = self._cache, dict[int, bytes | memoryview]()
        names = {start: page_name(self._shard, start, page_size) for start in sorted(page_starts)}
        window = page_name(self._shard, page_starts[0], WINDOW_PAGES * page_size)
        with cache.downloading(window, page_size):
            missing = []
            for start, name in names.items():
                pages[start] = cache.read(name, 0, page_size)
                if not self.is_intact(start, min(self.size, start + page_size), pages[start]):
                    missing.append(start)
            for _, run in itertools.groupby(enumerate(missing), lambda n: n[1] - n[0] * page_size):
                starts = [start for _, start in run]
                data = memoryview(self._download(starts[0], min(self.size, starts[-1] + page_size)))
                for start in starts:
                    pages[start] = data[start - starts[0] :][:page_size]
                    cache.put(names[start], pages[start])
        return pages

    def _download(self, start: int, stop: int) -> bytes:
        for _ in range(_DOWNLOAD_ATTEMPTS):
            try:
                data = storage.read(self.url, start, stop, login=self._login)
            except MissingError:
                raise self.damage_error(
                    "is missing. If gc removed its version, open a newer one"
                ) from None
            if self.is_intact(start, stop, data):
                return data
        raise self.hash_error(start, stop)


class VersionFiles:
    """Opens the files of one version on demand, and keeps a bounded number of them open.

    Given a shard's record, `shard` and `mask` return its readers, `offsets` returns where its
    documents start, and `origins` returns where they came from. A pickled copy opens its own files.
    `opened` is the time at which this version was taken as the current one, unless it was named.
    """

    def __init__(
        self,
        folder: str,
        manifest: Manifest,
        check_hashes: bool,
        cache: DiskCache | None,
        login: S3Login = DEFAULT_LOGIN,
        opened: datetime | None = None,
        room: dict[str, int] | None = None,
    ) -> None:
        self.folder, self.manifest, self.check_hashes = folder, manifest, check_hashes
        self.login, self.opened = login, opened
        self.cache = None if urls.is_local(folder) else cache
        self.origins = functools.lru_cache(8)(self._origins)
        self._room: dict[str, int] = {}
        self.make_room(room or {"": 1})

    def make_room(self, shard_counts: dict[str, int]) -> None:
        """Keeps as many more shards open as each of these streams reads from at a time."""
        if shard_counts.keys() - self._room.keys():
            self._room |= shard_counts
            count = min(_MAX_OPEN_SHARDS, sum(self._room.values()))
            self.shard = functools.lru_cache(count)(self._shard)
            self.mask = functools.lru_cache(count)(self._mask)
            self.offsets = functools.lru_cache(count)(self._offsets)

    def __reduce__(self) -> tuple[Any, ...]:
        settings = self.check_hashes, self.cache, self.login, self.opened, self._room
        return VersionFiles, (self.folder, self.manifest, *settings)

    @property
    def dataset_folder(self) -> DatasetFolder:
        return DatasetFolder(self.folder, self.login)

    def of_version(self, version: object) -> "VersionFiles":
        """Opens a version of the same dataset by name, with the same options."""
        is_same = version == self.manifest.version
        manifest = self.manifest if is_same else self.dataset_folder.manifest(version)
        return VersionFiles(self.folder, manifest, self.check_hashes, self.cache, self.login)

    def read(self, stored: StoredObject) -> bytes:
        """Returns the checked bytes of a whole object, through the cache if its size is known."""
        download = functools.partial(read_object, self.folder, stored, self.login)
        if not (self.cache and stored.size):
            return download()
        return self.cache.fill(
            stored.sha256, stored.size, lambda d: sha256(d) == stored.sha256, download
        )

    def tokenizer_file(self) -> bytes:
        return self.read(StoredObject(self.manifest.tokenizer_path, self.manifest.tokenizer_sha256))

    def tokenizer_config(self) -> bytes:
        manifest = self.manifest
        return self.read(
            StoredObject(manifest.tokenizer_config_path, manifest.tokenizer_config_sha256)
        )

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        try:
            from tokenmill.tokenizer.model import published_tokenizer  # Training does without it.
        except ImportError:
            raise UsageError(
                "Turning tokens into text needs a package: pip install tokenizers"
            ) from None
        return published_tokenizer(self.manifest, self.tokenizer_file(), self.tokenizer_config())

    def _shard(self, shard: ShardRecord) -> MappedShard | RemoteShard:
        return self._reader(shard, shard.token_count * self.manifest.token_type.itemsize)

    def _mask(self, shard: ShardRecord) -> MappedShard | RemoteShard:
        assert shard.mask
        return self._reader(shard.mask, mask_size(shard.token_count))

    def _reader(self, record: ShardRecord | MaskRecord, size: int) -> MappedShard | RemoteShard:
        return (MappedShard if urls.is_local(self.folder) else RemoteShard)(self, record, size)

    def _offsets(self, shard: ShardRecord) -> NDArray[np.int64]:
        url = urls.join(self.folder, shard.index_path)
        data = self.read(
            StoredObject(shard.index_path, shard.index_sha256, index_size(shard.document_count))
        )
        offsets = decode_index(data, self.manifest.token_type.itemsize, url)
        if (len(offsets) - 1, offsets[-1]) != (shard.document_count, shard.token_count):
            raise DatasetError(f"{url} does not have the counts in the manifest. {REPAIR}")
        return offsets

    def _origins(self, shard: ShardRecord) -> Origins:
        url = urls.join(self.folder, shard.origins_path)
        return details.decode(self.read(detail_object(shard.origins_path)), Origins, url)


def map_file(handle: int, size: int) -> memoryview:
    """Maps an open file for reading. The mapping ends when the last view of it is dropped.

    On POSIX, `mmap` holds a descriptor for each mapping before Python 3.13, and a job may map more
    shards than it may open files. So there this calls the C library itself.
    """
    if not hasattr(mmap, "PROT_READ"):
        return memoryview(mmap.mmap(handle, size, access=mmap.ACCESS_READ))
    address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, handle, 0)
    if address == c_void_p(-1).value:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    array = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(array, _libc().munmap, address, size).atexit = False
    return memoryview(array).cast("B").toreadonly()


@functools.cache
def _libc() -> "ctypes.CDLL":
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_long]
    libc.mmap.restype = c_void_p
    libc.munmap.argtypes = [c_void_p, c_size_t]
    return libc
