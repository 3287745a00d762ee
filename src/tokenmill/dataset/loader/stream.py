"""Presents the shards of a split as one sequence of tokens."""

import itertools
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.buckets import bucket_name, is_among
from tokenmill.dataset.details import chunk_size
from tokenmill.dataset.loader.files import ReadPass, VersionFiles
from tokenmill.dataset.loader.order import max_shards_in_a_group
from tokenmill.dataset.loader.ranges import Ints, Ranges
from tokenmill.dataset.manifest import Manifest, ShardRecord
from tokenmill.errors import UsageError

_TARGET_PAGE_COUNT = 8192
_LARGEST_PAGE = 512 << 10


class Origin(NamedTuple):
    """Where a document came from.

    Attributes:
        source: The source's name in the recipe.
        file: The file's path within the source.
        member: The name inside the file if that is an archive, a page's URL in WARC, and
            otherwise None.
        record: The number of the line or row, from 1.
        document: The document's number in the split.
        id: The value of the source's `id_field`, or None.
    """

    source: str
    file: str
    member: str | None
    record: int
    document: int
    id: str | None = None


def shards_of(
    manifest: Manifest, split: str, source: str | None, bucket: Mapping[str, Any]
) -> list[ShardRecord]:
    every = manifest.splits[split].shards if split in manifest.splits else []
    shards = [shard for shard in every if source in (None, shard.source)]
    if not (bucket and shards):
        return shards
    buckets = manifest.source(shards[0].source).buckets
    wanted = {number for number, own in enumerate(buckets) if is_among(own, bucket)}
    return [shard for shard in shards if shard.bucket in wanted]


class TokenStream:
    """The shards of a split, or of one source in it or some of its buckets, laid end to end.

    `token_starts` and `document_starts` say where each shard begins, and end with the totals.
    """

    def __init__(
        self,
        files: VersionFiles,
        split: str,
        source: str | None = None,
        bucket: Mapping[str, Any] | None = None,
    ) -> None:
        self.files, self.manifest = files, files.manifest
        self.split, self.source, self.bucket = split, source, dict(bucket or {})
        self.name = "/".join(filter(None, [split, source, bucket_name(self.bucket)]))
        self.shards = shards_of(self.manifest, split, source, self.bucket)
        self.token_starts = [0, *itertools.accumulate(s.token_count for s in self.shards)]
        self.document_starts = [0, *itertools.accumulate(s.document_count for s in self.shards)]
        self.token_count = self.token_starts[-1]
        self.has_masks = any(shard.mask for shard in self.shards)
        chats = {source.name for source in self.manifest.sources if source.framing}
        self._is_chat_shard = [shard.source in chats for shard in self.shards]
        self.has_chats = any(self._is_chat_shard)
        self.token_type = self.manifest.token_type
        self.token_size = self.token_type.itemsize
        self.page_size = self._choose_page_size()
        self._default_pass = ReadPass()
        size, count = self.token_count * self.token_size, len(self.shards)
        files.make_room({self.name: max_shards_in_a_group(size, count, self.page_size)})

    def _choose_page_size(self) -> int:
        """Returns how many bytes a loader fetches at once, which is whole chunks of any shard.

        The order of samples depends on the result, so this rule is part of the format.
        """
        wanted = 1 << (self.token_count * self.token_size // _TARGET_PAGE_COUNT).bit_length()
        largest_shard = max(shard.token_count for shard in self.shards) * self.token_size
        return max(min(wanted, _LARGEST_PAGE), chunk_size(largest_shard))

    def shard_ranges(self, start: int, stop: int) -> Iterator[tuple[ShardRecord, int, int]]:
        """Yields each shard that holds some of these tokens, with their range inside it."""
        number = bisect_right(self.token_starts, start) - 1
        while start < stop:
            first, end = self.token_starts[number], min(stop, self.token_starts[number + 1])
            yield self.shards[number], start - first, end - first
            start, number = end, number + 1

    def read(self, start: int, stop: int, read_pass: ReadPass) -> bytes | memoryview:
        """Returns the bytes of these tokens, through the cache.

        A loader calls this for every row, so a range within one shard takes a shortcut.
        """
        number, size = bisect_right(self.token_starts, start) - 1, self.token_size
        if stop > self.token_starts[number + 1]:
            return b"".join(self._read_parts(start, stop, self.page_size, read_pass))
        first, shard = self.token_starts[number], self.files.shard(self.shards[number])
        return shard.read((start - first) * size, (stop - first) * size, self.page_size, read_pass)

    def tokens(self, start: int, stop: int, read_pass: ReadPass | None = None) -> NDArray[Any]:
        """Returns a copy of these tokens, which does not pass through the cache.

        All calls without a `read_pass` count as one pass, which suits a reader such as an export.
        """
        parts = self._read_parts(start, stop, 0, read_pass or self._default_pass)
        return np.frombuffer(bytearray().join(parts), self.token_type)

    def mask(
        self, start: int, stop: int, read_pass: ReadPass | None = None, cached: bool = False
    ) -> NDArray[np.bool_]:
        """Says for each of these tokens whether it is trained on."""
        parts, page_size = [np.ones(0, bool)], self.page_size if cached else 0
        for shard, first, last in self.shard_ranges(start, stop):
            if shard.mask is None:
                parts.append(np.ones(last - first, bool))
                continue
            reader = self.files.mask(shard)
            data = reader.read(
                first // 8, -(-last // 8), page_size, read_pass or self._default_pass
            )
            bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            parts.append(bits[first % 8 :][: last - first].view(bool))
        return np.concatenate(parts)

    def count_long_chats(self, seq_len: int) -> int:
        """Counts the chats that have more tokens than this."""
        shards = itertools.compress(self.shards, self._is_chat_shard)
        return sum(int(np.count_nonzero(np.diff(self.files.offsets(s)) > seq_len)) for s in shards)

    def are_in_chats(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        shards = np.searchsorted(self.token_starts, offsets, "right") - 1
        return np.array(self._is_chat_shard)[shards]

    def in_version(self, files: VersionFiles) -> "TokenStream":
        """Returns the stream of the same name in another version."""
        if not shards_of(files.manifest, self.split, self.source, self.bucket):
            raise UsageError(
                f"Version {files.manifest.version[:12]} has no {self.name}. Make the loader from "
                "the split that the state was saved with."
            )
        return TokenStream(files, self.split, self.source, self.bucket)

    def _read_parts(
        self, start: int, stop: int, page_size: int, read_pass: ReadPass
    ) -> list[bytes | memoryview]:
        size = self.token_size
        return [
            self.files.shard(shard).read(first * size, last * size, page_size, read_pass)
            for shard, first, last in self.shard_ranges(start, stop)
        ]

    def shard_of(self, document: int) -> ShardRecord:
        return self.shards[bisect_right(self.document_starts, document) - 1]

    def document_span(self, number: int) -> tuple[int, int]:
        """Returns the offsets at which a document's tokens start and stop."""
        shard = bisect_right(self.document_starts, number) - 1
        offsets, at = self.files.offsets(self.shards[shard]), number - self.document_starts[shard]
        shard_start = self.token_starts[shard]
        return shard_start + int(offsets[at]), shard_start + int(offsets[at + 1])

    def document_at(self, token: int) -> int:
        """Returns the number of the document that holds the token at this offset."""
        shard = bisect_right(self.token_starts, token) - 1
        offsets = self.files.offsets(self.shards[shard])
        inside = np.searchsorted(offsets, token - self.token_starts[shard], "right") - 1
        return self.document_starts[shard] + int(inside)

    def document_starts_in(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns the offsets in this range at which a document starts."""
        found = [np.empty(0, np.int64)]
        for shard, first, last in self.shard_ranges(start, stop):
            offsets = self.files.offsets(shard)
            low, high = np.searchsorted(offsets, [first, last])
            found.append(offsets[low:high] - first + start)
            start += last - first
        return np.concatenate(found)

    def origin(self, document: int) -> Origin:
        number = bisect_right(self.document_starts, document) - 1
        shard = self.shards[number]
        origins, in_shard = self.files.origins(shard), document - self.document_starts[number]
        file, member, record = origins.find(in_shard)
        source = self.manifest.source(shard.source)
        path = source.files[shard.first_file + file].path
        ids = origins.ids
        return Origin(source.name, path, member, record, document, ids[in_shard] if ids else None)


# A span is (stream, start, stop, continues). Its inputs are the tokens from `start` up to `stop`.
# If it continues, the token at `stop` is its last target, and otherwise that target is masked.
# A row is the spans of one sample. Both are plain tuples, which are the quickest to make.
TokenSpan = tuple[TokenStream, int, int, bool]
BatchRow = tuple[TokenSpan, ...]


def origins_in(row: BatchRow) -> list[Origin]:
    return [
        stream.origin(document)
        for stream, start, stop, _ in row
        for document in range(stream.document_at(start), stream.document_at(stop - 1) + 1)
    ]


def rows_of_spans(stream: TokenStream, rows: Ints, *columns: NDArray[Any]) -> Iterable[BatchRow]:
    """Groups the starts, stops and `continues` of spans by their rising numbers of rows."""
    spans = zip(itertools.repeat(stream), *(column.tolist() for column in columns))
    return (tuple(itertools.islice(spans, size)) for size in np.bincount(rows).tolist())


class StreamPart(NamedTuple):
    """Some whole shards of a stream that are shuffled together, such as a bucket's."""

    stream: TokenStream
    name: str
    start: int
    stop: int
    share: float = 1  # The most that it gives of the stream's samples.

    @classmethod
    def all_of(cls, stream: TokenStream) -> "StreamPart":
        return cls(stream, stream.name, 0, stream.token_count)

    def tokens(self) -> Ranges:
        return Ranges.of(self.start, self.stop)

    def shards(self) -> list[ShardRecord]:
        return [shard for shard, _, _ in self.stream.shard_ranges(self.start, self.stop)]


def identity_of(stream: TokenStream, order: str, seed: int | None) -> dict[str, Any]:
    """Returns the `identity` of an order over one stream. Checkpoints store it as it is."""
    return {"version": stream.manifest.version, "split": stream.name, "order": order, "seed": seed}
