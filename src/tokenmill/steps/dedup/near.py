"""Finds near-duplicates by MinHash, verifies each pair, and drops the one that comes later."""

import math
import unicodedata
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.blocks import COPY_OF, SIMILARITY, Block
from tokenmill.corpus.job import Job
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import (
    DROPPED,
    MAX_PARTITIONS,
    CorpusBlock,
    block_groups,
    open_blocks,
)
from tokenmill.corpus.store import (
    Blob,
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    ranges_of,
    read_partition,
)
from tokenmill.corpus.texts import batches
from tokenmill.display import counted
from tokenmill.parallel import prefetch_map
from tokenmill.steps.corpus_step import Documents, Selection
from tokenmill.steps.dedup.duplicates import (
    DocumentNumbers,
    SourceStarts,
    drop_in_groups,
    put_changes,
    with_repeated,
)
from tokenmill.steps.dedup.precedence import (
    COPIES,
    REFERENCE,
    Precedence,
    copies_in,
    has_field,
    order_of,
    places_of,
    scoped,
    tiers_of,
)

R = TypeVar("R", covariant=True)

SHINGLE_WORDS = 5
MINIMA = 256
BANDS = 16
_MIN_CHANCE = 0.9  # A pair right at the threshold becomes a candidate with this chance.


class Similarity(NamedTuple):
    near: float

    @property
    def band_rows(self) -> int:
        """This many minima make a band. With more, fewer dissimilar pairs are candidates."""
        rows = range(1, MINIMA // BANDS + 1)
        return max(n for n in rows if 1 - (1 - self.near**n) ** BANDS >= _MIN_CHANCE)

    @property
    def min_equal(self) -> int:
        """This many bytes of two signatures must agree. One in 256 of the others does by chance."""
        return math.ceil(MINIMA * (self.near + (1 - self.near) / 256))


# The jobs of near-deduplication, in the order in which they run. A document is known by its rank.
# The earlier of a pair is the one that takes precedence.

_BATCH_BYTES = 1 << 20
_ACTIVITY = "Finding near-duplicates"
_KEY = ("key", "<u8")
_PAIRS_IN_A_CHUNK, _CHUNKS_AT_ONCE = 1 << 13, 256
_PAIR = np.dtype([("later", "<i8"), ("earlier", "<i8")])
_MATCH = np.dtype([*_PAIR.descr, (COPY_OF, "<u8"), (SIMILARITY, "<f4")])
_SIMILAR = np.dtype([("order", "<i8"), *_MATCH.descr, (COPIES, "<i8")])  # Both are the later's.
_REQUEST = np.dtype([("group", "<i8"), ("rank", "<i8")])  # A group asks for a signature.
_SIGNATURE = np.dtype([("rank", "<i8"), ("identity", "<u8"), ("minima", "u1", MINIMA)])


class SignatureJob(Job[list[Blob]], frozen=True):
    """Signs every document of a block, whatever its split, so that the result can be reused."""

    stage = "select"
    kind = "signatures"
    activity = "Computing MinHash signatures"

    block: Block
    band_rows: int
    unicode_version: str  # This decides which characters are letters.
    are_chats: bool

    def describe(self) -> str:
        return f"signatures of {counted(self.block.documents, 'document')}"

    def input_bytes(self) -> int:
        return self.block.size

    def run(self, store: Store) -> list[Blob]:
        """Returns the blobs of the bands and of the minima."""
        from tokenmill.steps.dedup.minhash import signatures_of  # It loads Numba.

        is_kept = self.block.read_kept(store)
        parts = batches(self.block.read_texts(store), _BATCH_BYTES)
        signatures = (signatures_of(part, self.band_rows, self.are_chats) for part in parts)
        blobs = []
        for column in zip(*signatures, strict=True):
            for_every_row = np.zeros((len(is_kept), column[0].shape[1]), column[0].dtype)
            for_every_row[is_kept] = np.concatenate(column)
            blobs.append(store.put_arrays(for_every_row))
        progress.advance(self.block.size)
        return blobs


class SignatureGroup(Struct, frozen=True):
    """Consecutive blocks with their signatures."""

    first_document: int
    blocks: list[CorpusBlock]
    bands: list[Blob]
    minima: list[Blob]

    @property
    def size(self) -> int:
        return sum(blob.size for blob in self.minima)

    def read_minima(self, store: Store) -> NDArray[np.uint8]:
        parts = prefetch_map(store.get_arrays, self.minima, store.io_concurrency)
        return np.concatenate([minima for (minima,) in parts])


class _GroupJob(Job[R], frozen=True):
    stage = "select"
    activity = _ACTIVITY

    group: SignatureGroup

    def describe(self) -> str:
        return f"{self.kind} from document {self.group.first_document:,}"

    def input_bytes(self) -> int:
        return self.group.size


class BucketJob(_GroupJob[Partitions], frozen=True):
    """Enters each document that is still kept into the bucket of each of its bands."""

    kind = "near buckets"

    partitions: int
    precedence: Precedence

    def run(self, store: Store) -> Partitions:
        parts, first = [], self.group.first_document
        for block in open_blocks(store, self.group.blocks):
            (bands,) = store.get_arrays(self.group.bands[block.number])
            rows = np.flatnonzero((block.splits != DROPPED) & (bands[:, 0] != 0))
            parts.append(self.precedence.entries(store, block, rows, first, _KEY).repeat(BANDS))
            parts[-1]["key"] = bands[rows].ravel()
            first += len(block.splits)
        entries = np.concatenate(parts)
        partition_of = (entries["key"] >> np.uint64(1)) % np.uint64(self.partitions)
        return put_partitions(store, entries, partition_of, self.partitions)


class Candidates(Struct, frozen=True):
    pairs: Partitions  # By the group of the later document.
    requests: Partitions  # By the group that has the signature.


class PairJob(Job[Candidates], frozen=True):
    """Pairs each document in a bucket with a few earlier ones, however large the bucket is."""

    stage = "select"
    kind = "near pairs"
    activity = _ACTIVITY

    partition: int
    entries: list[BlobRange]
    group_starts: list[int]
    precedence: Precedence

    def describe(self) -> str:
        return f"near-duplicates: pairs in partition {self.partition + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)

    def run(self, store: Store) -> Candidates:
        pairs = _candidates(read_partition(store, self.entries, self.precedence.dtype(_KEY)))
        later_groups, count = self._groups_of(pairs["later"]), len(self.group_starts)
        requests = _distinct(_REQUEST, later_groups, pairs["earlier"])
        return Candidates(
            put_partitions(store, pairs, later_groups, count),
            put_partitions(store, requests, self._groups_of(requests["rank"]), count),
        )

    def _groups_of(self, ranks: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.searchsorted(self.group_starts, places_of(ranks), "right") - 1


def _candidates(entries: NDArray[np.void]) -> NDArray[np.void]:
    pairs = _pairs_in_buckets(entries)
    if has_field(entries, "scope"):
        across = pairs[tiers_of(pairs["earlier"]) < tiers_of(pairs["later"])]
        entries = entries.copy()
        entries["key"] = scoped(entries["key"], entries["scope"])
        pairs = np.append(across, _pairs_in_buckets(entries))
    return pairs.compress(tiers_of(pairs["later"]) != REFERENCE)


def _pairs_in_buckets(entries: NDArray[np.void]) -> NDArray[np.void]:
    """Pairs a document with the first two in its bucket, the one before it, and one between.

    So a bucket of up to four gives all its pairs. In a larger one, the document at each power of
    two stands in for the first ones, which may be dropped as duplicates of something else.
    """
    entries = with_repeated(entries, "key")
    entries = entries[np.lexsort((entries["rank"], order_of(entries), entries["key"]))]
    firsts, ranks = entries["key"].searchsorted(entries["key"]), entries["rank"]
    places = np.arange(len(entries)) - firsts
    firsts, later, places = firsts[places > 0], ranks[places > 0], places[places > 0]
    powers = 1 << np.log2(np.maximum(1, places - 2)).astype(np.int64)
    partners = (0 * places, np.minimum(1, places - 1), np.minimum(powers, places - 1), places - 1)
    earlier = np.concatenate([ranks[firsts + at] for at in partners])
    return _distinct(_PAIR, np.tile(later, 4), earlier)


def _distinct(
    kind: np.dtype[np.void], first: NDArray[np.int64], second: NDArray[np.int64]
) -> NDArray[np.void]:
    """Returns records with these two fields, sorted, and each only once."""
    order = np.lexsort((second, first))
    is_new = np.ones(len(order), bool)
    is_new[1:] = (np.diff(first[order]) != 0) | (np.diff(second[order]) != 0)
    records = np.empty(is_new.sum(), kind)
    for name, values in zip(kind.names or (), (first, second), strict=True):
        records[name] = values[order[is_new]]
    return records


class SendJob(_GroupJob[Partitions], frozen=True):
    """Sends a group's signatures to the groups that must compare theirs with them."""

    kind = "near signatures"

    requests: list[BlobRange]
    groups: int

    def run(self, store: Store) -> Partitions:
        requests = read_partition(store, self.requests, _REQUEST)
        requests = _distinct(_REQUEST, requests["group"], requests["rank"])
        signatures = np.empty(len(requests), _SIGNATURE)
        signatures["rank"] = requests["rank"]
        if len(requests):
            rows = places_of(requests["rank"]) - self.group.first_document
            signatures["minima"] = self.group.read_minima(store)[rows]
            identities = [block.identities[:, 0] for block in open_blocks(store, self.group.blocks)]
            signatures["identity"] = np.concatenate(identities)[rows]
        return put_partitions(store, signatures, requests["group"], self.groups)


class Chunk(Struct, frozen=True, array_like=True):
    """Some similar pairs in their order, and where in that order the first one stands."""

    order: int
    later: int
    pairs: BlobRange


class VerifyJob(_GroupJob[list[Chunk]], frozen=True):
    """Keeps the pairs that are similar enough."""

    kind = "near verification"

    pairs: list[BlobRange]
    signatures: list[BlobRange]
    min_equal: int
    precedence: Precedence

    def run(self, store: Store) -> list[Chunk]:
        from tokenmill.steps.dedup.minhash import count_equal  # It loads Numba.

        pairs = read_partition(store, self.pairs, _PAIR)
        pairs = _distinct(_PAIR[["earlier", "later"]], pairs["earlier"], pairs["later"])
        earlier, later = pairs["earlier"].copy(), pairs["later"].copy()
        own, matches = self.group.read_minima(store), np.zeros(len(later), _MATCH)
        matches["earlier"], matches["later"] = earlier, later
        for data in prefetch_map(store.get_range, self.signatures, min(4, store.io_concurrency)):
            sent = np.frombuffer(data, _SIGNATURE)
            starts, stops = (earlier.searchsorted(sent["rank"], side) for side in ("left", "right"))
            senders = np.repeat(np.arange(len(sent)), stops - starts)
            numbers = starts[senders] + np.arange(len(senders)) - senders.searchsorted(senders)
            rows = places_of(later[numbers]) - self.group.first_document
            equal = count_equal(own, rows, sent["minima"].copy(), senders)
            matches[COPY_OF][numbers] = sent["identity"][senders]
            matches[SIMILARITY][numbers] = _similarity(equal) * (equal >= self.min_equal)
        if not len(matches := matches[matches[SIMILARITY] > 0]):
            return []
        similar = self._in_order(store, matches)
        firsts = similar[["order", "later"]][::_PAIRS_IN_A_CHUNK].tolist()
        numbers = np.arange(len(similar)) // _PAIRS_IN_A_CHUNK
        written = put_partitions(store, similar, numbers, len(firsts))
        return [Chunk(order, at, written.range_of(n)) for n, (order, at) in enumerate(firsts)]

    def _in_order(self, store: Store, matches: NDArray[np.void]) -> NDArray[np.void]:
        orders, copies = [], []
        for block in open_blocks(store, self.group.blocks):
            rows = np.flatnonzero(block.splits != DROPPED)
            orders.append(np.zeros(len(block.splits), np.int64))
            orders[-1][rows] = order_of(self.precedence.entries(store, block, rows, 0))
            copies.append(copies_in(store, block))
        similar = np.empty(len(matches), _SIMILAR)
        similar[list(_MATCH.names or ())] = matches
        rows = places_of(matches["later"]) - self.group.first_document
        similar["order"], similar[COPIES] = (
            np.concatenate(orders)[rows],
            np.concatenate(copies)[rows],
        )
        return _sorted(similar)


def _similarity(equal: NDArray[np.int64]) -> NDArray[np.float64]:
    """The inverse of `Similarity.min_equal`."""
    return (equal / MINIMA - 1 / 256) / (1 - 1 / 256)


def _sorted(similar: NDArray[np.void]) -> NDArray[np.void]:
    return similar[np.lexsort((similar["earlier"], similar["later"], similar["order"]))]


class NearDuplicates(Struct, frozen=True):
    changes: list[Partitions]
    examples: list[list[int]]  # Each is a dropped document and the copy that is kept.


class SettleJob(Job[NearDuplicates], frozen=True):
    """The one serial pass, over the similar pairs. It drops a document only for a kept one."""

    stage = "select"
    kind = "near decisions"
    activity = _ACTIVITY

    chunks: list[Chunk]
    group_starts: list[int]
    document_count: int
    sources: SourceStarts

    def describe(self) -> str:
        return "near-duplicates: settle"

    def run(self, store: Store) -> NearDuplicates:
        from tokenmill.steps.dedup.minhash import settle  # It loads Numba.

        is_dropped, changes = np.zeros(self.document_count, bool), []
        examples = np.empty((0, 2), np.int64)
        for pairs in self._merged(store):
            later, earlier = places_of(pairs["later"]), places_of(pairs["earlier"])
            deciding = settle(later, earlier, is_dropped)
            dropped, kept, copies = later[deciding], earlier[deciding], pairs[COPIES][deciding]
            about = {name: pairs[name][deciding] for name in (COPY_OF, SIMILARITY)}
            changes.append(put_changes(store, dropped, kept, copies, self.group_starts, about))
            examples = np.concatenate([examples, np.column_stack([dropped, kept])])
            examples = self.sources.first_few_of_each(examples)
            progress.advance(0)
        return NearDuplicates(changes, examples.tolist())

    def _merged(self, store: Store) -> Iterator[NDArray[np.void]]:
        """Yields all groups' pairs in order. At most a chunk of each group has to wait."""
        chunks = sorted(self.chunks, key=lambda chunk: (chunk.order, chunk.later))
        waiting = np.empty(0, _SIMILAR)
        for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
            stop = start + _CHUNKS_AT_ONCE
            read = read_partition(store, [chunk.pairs for chunk in chunks[start:stop]], _SIMILAR)
            pairs = _sorted(np.append(waiting, read))
            count = len(pairs)
            for following in chunks[stop : stop + 1]:
                low, high = pairs["order"].searchsorted([following.order, following.order + 1])
                count = low + pairs["later"][low:high].searchsorted(following.later)
            yield pairs[:count]
            waiting = pairs[count:]


NEAR_DUPLICATE = "near_duplicate"


class SignatureBlobs(NamedTuple):
    """Each has an entry for each block."""

    bands: list[Blob]
    minima: list[Blob]


def compute_signatures(
    corpus: Documents, blocks: list[CorpusBlock], settings: Similarity, runner: Runner
) -> SignatureBlobs:
    version = unicodedata.unidata_version
    are_chats = ["chat" in source.settings for source in corpus.sources]
    signed = runner.map(
        [
            SignatureJob(b.block.text_only(), settings.band_rows, version, are_chats[b.source])
            for b in blocks
        ]
    )
    return SignatureBlobs([bands for bands, _ in signed], [minima for _, minima in signed])


def drop_near_duplicates(
    selection: Selection, settings: Similarity, precedence: Precedence
) -> None:
    blocks, map_jobs = selection.blocks, selection.runner.map
    bands, minima = compute_signatures(selection.documents(), blocks, settings, selection.runner)
    numbers, slices = DocumentNumbers(blocks), block_groups(blocks, MAX_PARTITIONS, BANDS)
    groups = [SignatureGroup(numbers.first_in(s), blocks[s], bands[s], minima[s]) for s in slices]
    starts, count, each = (
        [group.first_document for group in groups],
        len(groups),
        range(len(groups)),
    )

    buckets = map_jobs([BucketJob(group, count, precedence) for group in groups])
    candidates = map_jobs([PairJob(n, ranges_of(buckets, n), starts, precedence) for n in each])
    pairs, requests = [c.pairs for c in candidates], [c.requests for c in candidates]
    sent = map_jobs([SendJob(groups[n], ranges_of(requests, n), count) for n in each])
    similar = map_jobs(
        [
            VerifyJob(
                groups[n], ranges_of(pairs, n), ranges_of(sent, n), settings.min_equal, precedence
            )
            for n in each
        ]
    )
    chunks, total = [chunk for own in similar for chunk in own], int(numbers.starts[-1])
    (found,) = map_jobs([SettleJob(chunks, starts, total, numbers.sources)])
    drop_in_groups(selection, slices, found.changes, found.examples, NEAR_DUPLICATE)
