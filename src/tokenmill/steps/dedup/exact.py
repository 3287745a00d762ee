"""Finds exact duplicates among any number of documents, and drops or counts them.

It takes three rounds of jobs: each group of blocks sorts its hashes into partitions, each partition
finds its duplicates, and each group drops its own.
"""

from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.attributes import attribute_column
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import (
    DROPPED,
    MAX_PARTITIONS,
    BlockChanges,
    block_groups,
    open_blocks,
)
from tokenmill.corpus.store import (
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    ranges_of,
    read_partition,
)
from tokenmill.steps.corpus_step import BlocksJob, Selection
from tokenmill.steps.dedup.duplicates import (
    DocumentNumbers,
    SourceStarts,
    drop_in_groups,
    put_changes,
    starts_a_text,
    with_repeated,
)
from tokenmill.steps.dedup.precedence import (
    COPIES,
    HELD_OUT,
    IN_TRAIN,
    REFERENCE,
    Entries,
    Precedence,
    copies_in,
    has_field,
    order_of,
    places_of,
    tiers_of,
)

DUPLICATE = "duplicate"
# Which duplicates go, beside those of a reference. The others are counted. A leak is a copy in
# train of a held-out document.
Dropping = Literal["all", "leaks", "none"]
HASH_FIELDS = ("high", "<u8"), ("low", "<u8")


def drop_exact_duplicates(selection: Selection, precedence: Precedence, dropping: Dropping) -> None:
    blocks, groups = selection.blocks, block_groups(selection.blocks, MAX_PARTITIONS)
    numbers, map_jobs = DocumentNumbers(blocks), selection.runner.map
    firsts, is_counting = [numbers.first_in(group) for group in groups], dropping == "all"
    has_copies = is_counting and bool(blocks[0].block.holder_of(attribute_column(COPIES)))
    fields = [*HASH_FIELDS, *[(COPIES, "<i8")] * has_copies]
    written = map_jobs(
        [
            PartitionHashesJob(blocks[group], first, len(groups), precedence, fields)
            for group, first in zip(groups, firsts, strict=True)
        ]
    )
    found = map_jobs(
        [
            FindDuplicatesJob(
                n, ranges_of(written, n), precedence, fields, numbers.sources, firsts, dropping
            )
            for n in range(len(groups))
        ]
    )
    for duplicates in found:
        selection.count(duplicates.counts.ledgers)
    pairs = [pair for duplicates in found for pair in duplicates.examples]
    drop_in_groups(selection, groups, [own.changes for own in found], pairs, DUPLICATE, is_counting)


class PartitionHashesJob(BlocksJob[Partitions], frozen=True):
    kind = "partition hashes"
    activity = "Finding duplicates"

    first_document: int
    partitions: int
    precedence: Precedence
    fields: list[tuple[str, str]]

    def run(self, store: Store) -> Partitions:
        parts, first = [], self.first_document
        for block in open_blocks(store, self.blocks):
            rows = np.flatnonzero(block.splits != DROPPED)
            parts.append(own := self.precedence.entries(store, block, rows, first, *self.fields))
            own["high"], own["low"] = block.hashes[rows].T
            if has_field(own, COPIES):
                own[COPIES] = copies_in(store, block)[rows]
            first += len(block.splits)
        entries = np.concatenate(parts)
        partition_of = entries["low"] % np.uint64(self.partitions)
        return put_partitions(store, entries, partition_of, self.partitions)


class Duplicates(NamedTuple):
    redundant: Entries  # All duplicates but those that are kept.
    kept: NDArray[np.int64]  # The rank of the copy that is kept for each.
    leaked: NDArray[np.int64]  # The ranks of the held-out documents that have a copy in train.


def find_duplicates(entries: Entries) -> Duplicates:
    entries = with_repeated(entries, "high")
    scopes = entries["scope"] if has_field(entries, "scope") else np.zeros(len(entries), np.uint8)
    keys = entries["rank"], order_of(entries), scopes, tiers_of(entries["rank"])
    order = np.lexsort((*keys, entries["low"], entries["high"]))
    entries, scopes, places = entries[order], scopes[order], np.arange(len(entries))
    ranks, tiers, is_first = entries["rank"], tiers_of(entries["rank"]), starts_a_text(entries)
    firsts = np.maximum.accumulate(places * is_first)
    starts_a_scope = (scopes != np.roll(scopes, 1)) & (tiers == tiers[firsts])
    in_scope = np.maximum.accumulate(places * (is_first | starts_a_scope))
    kept = np.where(tiers == tiers[firsts], in_scope, firsts)
    is_redundant = (kept != places) & (tiers != REFERENCE)
    is_leaked = (tiers[firsts] == HELD_OUT) & (tiers == HELD_OUT)
    is_leaked &= np.isin(firsts, firsts[tiers == IN_TRAIN])
    return Duplicates(entries[is_redundant], ranks[kept[is_redundant]], ranks[is_leaked])


class FoundDuplicates(Struct, frozen=True):
    counts: BlockChanges
    changes: Partitions
    examples: list[list[int]]  # Each is a redundant document and the copy that is kept.


class FindDuplicatesJob(Job[FoundDuplicates], frozen=True):
    stage = "select"
    kind = "find duplicates"
    activity = "Finding duplicates"

    partition: int
    entries: list[BlobRange]
    precedence: Precedence
    fields: list[tuple[str, str]]
    sources: SourceStarts
    group_starts: list[int]
    dropping: Dropping

    def describe(self) -> str:
        return f"copies in partition {self.partition + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)

    def run(self, store: Store) -> FoundDuplicates:
        entries = read_partition(store, self.entries, self.precedence.dtype(*self.fields))
        redundant, kept, leaked = find_duplicates(entries)
        goes = {
            "all": np.ones(len(kept), bool),
            "leaks": tiers_of(kept) < tiers_of(redundant["rank"]),
            "none": tiers_of(kept) == REFERENCE,
        }[self.dropping]
        staying = {"copies": redundant["rank"][~goes]}
        if self.dropping == "none":
            staying["also_in_train"] = leaked
        counts = BlockChanges()
        for what, ranks in staying.items():
            for source, count in enumerate(np.bincount(self.sources.of(places_of(ranks))).tolist()):
                counts.ledger_of(source).notice(what, count)
        dropped, kept = places_of(redundant["rank"][goes]), places_of(kept[goes])
        copies = redundant[COPIES][goes] if has_field(entries, COPIES) else np.ones_like(kept)
        return FoundDuplicates(
            counts,
            put_changes(store, dropped, kept, copies, self.group_starts),
            self.sources.first_few_of_each(np.column_stack([dropped, kept])).tolist(),
        )
