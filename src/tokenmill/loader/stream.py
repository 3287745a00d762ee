"""Shards laid end to end, as one sequence of tokens."""

import itertools
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.format.details import chunk_size
from tokenmill.format.manifest import ShardRecord
from tokenmill.loader.files import Files

_PAGES = 8192
_LARGEST_PAGE = 512 << 10


class Origin(NamedTuple):
    source: str
    file: str
    member: str | None  # the name inside an archive
    record: int  # the line or row, from 1
    document: int  # its number in the split


class TokenStream:
    def __init__(self, files: Files, split: str, source: str | None = None) -> None:
        self.files, self.manifest = files, files.manifest
        self.name = split if source is None else f"{split}/{source}"
        every = self.manifest.splits[split].shards
        self.shards = [shard for shard in every if source in (None, shard.source)]
        self.token_starts = [0, *itertools.accumulate(s.token_count for s in self.shards)]
        self.document_starts = [0, *itertools.accumulate(s.document_count for s in self.shards)]
        self.token_count = self.token_starts[-1]
        self.token_type = self.manifest.token_type
        self.token_size = self.token_type.itemsize
        # What a loader fetches at once. The order of samples follows from it.
        even = 1 << (self.token_count * self.token_size // _PAGES).bit_length()
        largest = max(shard.token_count for shard in self.shards) * self.token_size
        self.page = max(min(even, _LARGEST_PAGE), chunk_size(largest))

    def stretches(self, start: int, stop: int) -> Iterator[tuple[ShardRecord, int, int]]:
        """Each shard that holds some of these tokens, and which of its own they are."""
        number = bisect_right(self.token_starts, start) - 1
        while start < stop:
            first, end = self.token_starts[number], min(stop, self.token_starts[number + 1])
            yield self.shards[number], start - first, end - first
            start, number = end, number + 1

    def read(self, start: int, stop: int) -> bytes | memoryview:
        """These tokens' bytes, through the cache. A loader calls this for every row."""
        number, size = bisect_right(self.token_starts, start) - 1, self.token_size
        if stop > self.token_starts[number + 1]:
            return b"".join(self._parts(start, stop, self.page))
        first, shard = self.token_starts[number], self.files.shard(self.shards[number])
        return shard.read((start - first) * size, (stop - first) * size, self.page)

    def tokens(self, start: int, stop: int) -> NDArray[Any]:
        """A copy, which does not pass through the cache."""
        return np.frombuffer(bytearray().join(self._parts(start, stop, 0)), self.token_type)

    def _parts(self, start: int, stop: int, page: int) -> list[bytes | memoryview]:
        return [
            self.files.shard(shard).read(first * self.token_size, last * self.token_size, page)
            for shard, first, last in self.stretches(start, stop)
        ]

    def document_span(self, number: int) -> tuple[int, int]:
        shard = bisect_right(self.document_starts, number) - 1
        offsets, at = self.files.offsets(self.shards[shard]), number - self.document_starts[shard]
        return self.token_starts[shard] + int(offsets[at]), self.token_starts[shard] + int(
            offsets[at + 1]
        )

    def document_at(self, token: int) -> int:
        shard = bisect_right(self.token_starts, token) - 1
        offsets = self.files.offsets(self.shards[shard])
        inside = np.searchsorted(offsets, token - self.token_starts[shard], "right") - 1
        return self.document_starts[shard] + int(inside)

    def starts_in(self, start: int, stop: int) -> NDArray[np.int64]:
        """The tokens in this range at which a document starts."""
        found = [np.empty(0, np.int64)]
        for shard, first, last in self.stretches(start, stop):
            offsets = self.files.offsets(shard)
            low, high = np.searchsorted(offsets, [first, last])
            found.append(offsets[low:high] - first + start)
            start += last - first
        return np.concatenate(found)

    def origin(self, document: int) -> Origin:
        number = bisect_right(self.document_starts, document) - 1
        shard = self.shards[number]
        file, member, record = self.files.origins(shard).find(
            document - self.document_starts[number]
        )
        source = next(source for source in self.manifest.sources if source.name == shard.source)
        return Origin(
            source.name, source.files[shard.first_file + file].path, member, record, document
        )
