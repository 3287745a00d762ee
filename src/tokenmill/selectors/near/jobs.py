"""The jobs of near-deduplication, in the order in which they run.

A document is known by its rank, as in exact dedup: of two copies, the one with the lower is kept.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.display import counted
from tokenmill.documents.texts import batches
from tokenmill.jobs.job import Job
from tokenmill.selectors.copies import IN_TRAIN, with_repeated
from tokenmill.selectors.dropping import SourceStarts
from tokenmill.selectors.near.settings import BANDS, MINIMA
from tokenmill.selectors.verdicts import DROPPED, TRAIN, SelectedBlock
from tokenmill.store.blocks import Block
from tokenmill.store.partitions import Partitions, put_partitions, ranges_of, read_partition
from tokenmill.store.store import Blob, BlobRange, Store
from tokenmill.threads import prefetch_map

_BATCH_BYTES = 1 << 20
_BUCKET_ENTRY = np.dtype([("key", "<u8"), ("rank", "<i8")])
_PAIR = np.dtype([("later", "<i8"), ("earlier", "<i8")])
_SIGNATURE = np.dtype([("rank", "<i8"), ("minima", "u1", MINIMA)])


class SignJob(Job[list[Blob]], frozen=True):
    """Signs every document of a block, whatever its verdict, so that the result can be reused."""

    stage = "select"

    block: Block
    band_rows: int
    unicode_version: str  # This decides which characters are letters.
    are_chats: bool

    def describe(self) -> str:
        return f"signatures of {counted(self.block.count, 'document')}"

    def input_bytes(self) -> int:
        return self.block.size

    def run(self, store: Store) -> list[Blob]:
        """Returns the blobs of the bands and of the minima."""
        from tokenmill.selectors.near.minhash import signatures_of  # It loads Numba.

        parts = batches(self.block.read_texts(store), _BATCH_BYTES)
        signatures = (signatures_of(part, self.band_rows, self.are_chats) for part in parts)
        columns = zip(*signatures, strict=True)
        blobs = [store.put_arrays(np.concatenate(column)) for column in columns]
        progress.advance(self.block.size)
        return blobs


class SignedGroup(Struct, frozen=True):
    """Consecutive blocks with their signatures."""

    first_document: int
    blocks: list[SelectedBlock]
    bands: list[Blob]
    minima: list[Blob]

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.minima)

    def read_minima(self, store: Store) -> NDArray[np.uint8]:
        parts = prefetch_map(store.get_arrays, self.minima, store.io_concurrency)
        return np.concatenate([minima for (minima,) in parts])


class _GroupJob(Job[Partitions], frozen=True):
    stage = "select"

    group: SignedGroup

    def describe(self) -> str:
        purpose = type(self).__name__.removesuffix("Job").lower()
        return f"near copies: {purpose} from document {self.group.first_document:,}"

    def input_bytes(self) -> int:
        return self.group.size


class BucketJob(_GroupJob, frozen=True):
    """Enters each document that is still kept into the bucket of each of its bands."""

    partitions: int

    def run(self, store: Store) -> Partitions:
        parts, first = [], self.group.first_document
        for selected, blob in zip(self.group.blocks, self.group.bands, strict=True):
            (bands,), verdicts = store.get_arrays(blob), selected.read_verdicts(store)
            rows = np.flatnonzero((verdicts != DROPPED) & (bands[:, 0] != 0))
            entries = np.empty(len(rows) * BANDS, _BUCKET_ENTRY)
            entries["key"] = bands[rows].ravel()
            entries["rank"] = np.repeat(rows + first + IN_TRAIN * (verdicts[rows] == TRAIN), BANDS)
            parts.append(entries)
            first += len(verdicts)
        entries = np.concatenate(parts)
        partition_of = (entries["key"] >> np.uint64(1)) % np.uint64(self.partitions)
        return put_partitions(store, entries, partition_of, self.partitions)


class Candidates(Struct, frozen=True):
    pairs: Partitions  # Each is with the group of its later document.
    requests: Partitions  # Each has the earlier one and the later one's group, and is with its own.


class PairJob(Job[Candidates], frozen=True):
    """Pairs each document in a bucket with a few earlier ones, however large the bucket is."""

    stage = "select"

    partition: int
    entries: list[BlobRange]
    group_starts: list[int]

    def describe(self) -> str:
        return f"near copies: pairs in partition {self.partition + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)

    def run(self, store: Store) -> Candidates:
        pairs = _pairs_in_buckets(read_partition(store, self.entries, _BUCKET_ENTRY))
        later_groups, count = self._groups_of(pairs["later"]), len(self.group_starts)
        requests = _distinct(later_groups, pairs["earlier"])
        return Candidates(
            put_partitions(store, pairs, later_groups, count),
            put_partitions(store, requests, self._groups_of(requests["earlier"]), count),
        )

    def _groups_of(self, ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.group_starts, ranks % IN_TRAIN, "right") - 1


def _pairs_in_buckets(entries: NDArray[np.void]) -> NDArray[np.void]:
    """Pairs a document with the first two in its bucket, the one before it, and one between.

    So a bucket of up to four gives all its pairs. In a larger one, the document at each power of
    two stands in for the first ones, which may be dropped as copies of something else.
    """
    entries = with_repeated(entries, "key")
    entries = entries[np.lexsort((entries["rank"], entries["key"]))]
    firsts, ranks = entries["key"].searchsorted(entries["key"]), entries["rank"]
    places = np.arange(len(entries)) - firsts
    firsts, later, places = firsts[places > 0], ranks[places > 0], places[places > 0]
    powers = 1 << np.log2(np.maximum(1, places - 2)).astype(np.int64)
    partners = (0 * places, np.minimum(1, places - 1), np.minimum(powers, places - 1), places - 1)
    return _distinct(np.tile(later, 4), np.concatenate([ranks[firsts + at] for at in partners]))


def _distinct(later: NDArray[np.int64], earlier: NDArray[np.int64]) -> NDArray[np.void]:
    """Returns pairs in order, and each only once."""
    order = np.lexsort((earlier, later))
    pairs = np.empty(len(order), _PAIR)
    pairs["later"], pairs["earlier"] = later[order], earlier[order]
    is_new = np.ones(len(pairs), bool)
    is_new[1:] = (np.diff(pairs["later"]) != 0) | (np.diff(pairs["earlier"]) != 0)
    return pairs[is_new]


class SendJob(_GroupJob, frozen=True):
    """Sends a group's signatures to the groups that must compare theirs with them."""

    requests: list[BlobRange]
    groups: int

    def run(self, store: Store) -> Partitions:
        requests = read_partition(store, self.requests, _PAIR)
        requests = _distinct(requests["later"], requests["earlier"])
        signatures = np.empty(len(requests), _SIGNATURE)
        signatures["rank"] = requests["earlier"]
        if len(requests):
            rows = requests["earlier"] % IN_TRAIN - self.group.first_document
            signatures["minima"] = self.group.read_minima(store)[rows]
        return put_partitions(store, signatures, requests["later"], self.groups)


class VerifyJob(_GroupJob, frozen=True):
    """Keeps the pairs that are similar enough, in two partitions: held out, and in train."""

    pairs: list[BlobRange]
    signatures: list[BlobRange]
    least_equal: int

    def run(self, store: Store) -> Partitions:
        from tokenmill.selectors.near.minhash import count_equal  # It loads Numba.

        pairs = read_partition(store, self.pairs, _PAIR)
        by_earlier = _distinct(pairs["earlier"], pairs["later"])
        earlier, later = by_earlier["later"].copy(), by_earlier["earlier"].copy()
        own, is_similar = self.group.read_minima(store), np.zeros(len(later), bool)
        for data in prefetch_map(store.get_range, self.signatures, min(4, store.io_concurrency)):
            sent = np.frombuffer(data, _SIGNATURE)
            starts, stops = (earlier.searchsorted(sent["rank"], side) for side in ("left", "right"))
            senders = np.repeat(np.arange(len(sent)), stops - starts)
            numbers = starts[senders] + np.arange(len(senders)) - senders.searchsorted(senders)
            rows = later[numbers] % IN_TRAIN - self.group.first_document
            equal = count_equal(own, rows, sent["minima"].copy(), senders)
            is_similar[numbers] = equal >= self.least_equal
        similar = _distinct(later[is_similar], earlier[is_similar])
        return put_partitions(store, similar, similar["later"] // IN_TRAIN, 2)


class NearCopies(Struct, frozen=True):
    documents: list[list[BlobRange]]  # These are the numbers of those to drop, for each group.
    examples: list[list[int]]  # Each is a dropped document and the copy that is kept.


class SettleJob(Job[NearCopies], frozen=True):
    """The one serial pass, over the similar pairs. It drops a document only for a kept one."""

    stage = "select"

    held_out: list[list[BlobRange]]  # This and the next have each group's pairs.
    in_train: list[list[BlobRange]]
    document_count: int
    sources: SourceStarts

    def describe(self) -> str:
        return "near copies: settle"

    def run(self, store: Store) -> NearCopies:
        found = NearCopies([[] for _ in self.held_out], [])
        examples = np.empty((0, 2), np.int64)
        for group, dropped, kept in self._decisions(store):
            written = put_partitions(store, dropped, np.zeros(len(dropped), np.uint8), 1)
            found.documents[group] += ranges_of([written], 0)
            pairs = np.concatenate([examples, np.column_stack([dropped, kept])])
            examples = self.sources.first_few_of_each(pairs)
        found.examples.extend(examples.tolist())
        return found

    def _decisions(
        self, store: Store
    ) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
        from tokenmill.selectors.near.minhash import settle  # It loads Numba.

        is_dropped = np.zeros(self.document_count, bool)
        for group, ranges in itertools.chain(enumerate(self.held_out), enumerate(self.in_train)):
            if ranges:
                pairs = read_partition(store, ranges, _PAIR)
                later, earlier = pairs["later"] % IN_TRAIN, pairs["earlier"] % IN_TRAIN
                deciding = settle(later, earlier, is_dropped)
                progress.advance(0)
                yield group, later[deciding], earlier[deciding]
