"""Reads a version's files, checked: shards are mapped if local, else fetched by the page."""

import functools
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.errors import DatasetError, MissingError
from tokenmill.format import details
from tokenmill.format.details import CHUNK_HASH_SIZE, Origins
from tokenmill.format.hashing import sha256
from tokenmill.format.index import decode_index, index_size
from tokenmill.format.manifest import Manifest, ShardRecord, StoredObject, detail
from tokenmill.loader.cache import Cache
from tokenmill.loader.mapping import mapped
from tokenmill.storage import urls
from tokenmill.storage.retry import with_retries
from tokenmill.store.datasets import REPAIR, read_object

_OPEN_SHARDS = 300  # more than one group of stripes can touch
_DOWNLOADS = 3


def page_name(shard: ShardRecord, base: int, page: int) -> str:
    return f"{shard.sha256}-{page}-{base // page}"


class _Chunked:
    def __init__(self, files: "Files", shard: ShardRecord) -> None:
        self.url = urls.join(files.folder, shard.path)
        self.size = shard.token_count * files.manifest.token_type.itemsize
        self.chunk = details.chunk_size(self.size)
        self._hashes = None
        if files.check_hashes:
            size = -(-self.size // self.chunk) * CHUNK_HASH_SIZE
            self._hashes = files.read(detail(shard.chunks_path, size))

    def around(self, start: int, stop: int) -> tuple[int, int]:
        """The whole chunks that hold these bytes."""
        return start - start % self.chunk, min(self.size, stop + -stop % self.chunk)

    def is_sound(self, start: int, stop: int, data: bytes | memoryview) -> bool:
        if len(data) != stop - start or self._hashes is None:
            return len(data) == stop - start
        found = details.chunk_hashes(data, self.chunk)
        return self._hashes.startswith(found, start // self.chunk * CHUNK_HASH_SIZE)

    def damaged(self, problem: str) -> DatasetError:
        return DatasetError(f"{self.url} {problem}. {REPAIR}")

    def mismatch(self, start: int, stop: int) -> DatasetError:
        return self.damaged(f"is damaged: bytes {start:,} to {stop:,} do not match their hashes")


class MappedShard(_Chunked):
    """Each chunk is checked when it is first read."""

    def __init__(self, files: "Files", shard: ShardRecord) -> None:
        super().__init__(files, shard)
        try:
            self._view = with_retries("read", self.url, self._map)
        except MissingError:
            raise self.damaged("is missing") from None
        self._unchecked = bytearray([files.check_hashes]) * -(-self.size // self.chunk)

    def _map(self) -> memoryview:
        with open(self.url, "rb") as file:
            if (found := os.fstat(file.fileno()).st_size) != self.size:
                raise self.damaged(f"has {found:,} bytes, not {self.size:,}")
            return mapped(file.fileno(), self.size)

    def read(self, start: int, stop: int, page: int = 0) -> bytes | memoryview:
        first, last = start // self.chunk, (stop - 1) // self.chunk + 1
        if (first := self._unchecked.find(1, first, last)) >= 0:
            low, high = self.around(first * self.chunk, stop)
            if not self.is_sound(low, high, self._view[low:high]):
                raise self.mismatch(low, high)
            self._unchecked[first:last] = bytes(last - first)
        return self._view[start:stop]


class RemoteShard(_Chunked):
    """Every read is checked, whether it comes from the store or from the cache."""

    def __init__(self, files: "Files", shard: ShardRecord) -> None:
        super().__init__(files, shard)
        self._cache, self._shard = files.cache, shard

    def read(self, start: int, stop: int, page: int = 0) -> bytes | memoryview:
        """With a page size, it reads through the cache."""
        low, high = self.around(start, stop)
        if not (page and self._cache):
            return memoryview(self._download(low, high))[start - low : stop - low]
        parts = []
        for base in range(low - low % page, high, page):
            first, last = max(low, base), min(high, base + page)
            part = self._cache.read(page_name(self._shard, base, page), first - base, last - base)
            if not self.is_sound(first, last, part):
                part = self.fetch_page(base, page)[first - base : last - base]
            parts.append(part)
        return memoryview(b"".join(parts))[start - low : stop - low]

    def fetch_page(self, base: int, page: int) -> bytes:
        assert self._cache
        stop = min(self.size, base + page)
        sound = functools.partial(self.is_sound, base, stop)
        download = functools.partial(self._download, base, stop)
        return self._cache.fill(page_name(self._shard, base, page), stop - base, sound, download)

    def _download(self, start: int, stop: int) -> bytes:
        for _ in range(_DOWNLOADS):
            try:
                if self.is_sound(start, stop, data := storage.read(self.url, start, stop)):
                    return data
            except MissingError:
                raise self.damaged(
                    "is missing. If gc removed its version, open a newer one"
                ) from None
        raise self.mismatch(start, stop)


class Files:
    """Keeps a bounded number of shards and indexes open. A copy opens its own."""

    def __init__(
        self, folder: str, manifest: Manifest, check_hashes: bool, cache: Cache | None
    ) -> None:
        self.folder, self.manifest, self.check_hashes = folder, manifest, check_hashes
        self.cache = None if urls.is_local(folder) else cache
        self.shard = functools.lru_cache(_OPEN_SHARDS)(self._shard)
        self.offsets = functools.lru_cache(_OPEN_SHARDS)(self._offsets)
        self.origins = functools.lru_cache(8)(self._origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return Files, (self.folder, self.manifest, self.check_hashes, self.cache)

    def read(self, stored: StoredObject) -> bytes:
        download = functools.partial(read_object, self.folder, stored)
        if not (self.cache and stored.size):
            return download()
        return self.cache.fill(
            stored.sha256, stored.size, lambda d: sha256(d) == stored.sha256, download
        )

    def _shard(self, shard: ShardRecord) -> MappedShard | RemoteShard:
        return (MappedShard if urls.is_local(self.folder) else RemoteShard)(self, shard)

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
        return details.decode(self.read(detail(shard.origins_path)), Origins, url)
