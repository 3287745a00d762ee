"""Finds exact duplicates among any number of documents, and drops or counts them.

It takes three rounds of jobs: each group of blocks sorts its hashes into partitions, each partition
finds its duplicates, and each group drops its own.
"""

from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import MAX_PARTITIONS, BlockChanges, block_groups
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
    ENTRY,
    DocumentNumbers,
    Duplicates,
    SourceStarts,
    drop_in_groups,
    find_duplicates,
    read_entries,
)
from tokenmill.steps.dedup.near import NearDedup, drop_near_duplicates
from tokenmill.steps.step import CorpusStep

DUPLICATE = "duplicate"
# Which duplicates go. The others are counted. A leak is a copy in train of a held-out document.
Dropping = Literal["all", "leaks", "none"]


class Dedup(CorpusStep):
    name = "dedup"

    dedup: bool | NearDedup | None = None
    """Drop exact duplicates of a document, across all sources. With `near`, drop near ones too.
    Default: drop only those in train of a held-out document."""

    def settings(self) -> dict[str, Any]:
        return self.model_dump(mode="json", include={"dedup"})

    @property
    def _dropping(self) -> Dropping:
        return "leaks" if self.dedup is None else "all" if self.dedup else "none"

    def run(self, selection: Selection) -> None:
        self._find_exact_duplicates(selection)
        if isinstance(self.dedup, NearDedup):
            drop_near_duplicates(selection, self.dedup)

    def _find_exact_duplicates(self, selection: Selection) -> None:
        blocks, groups = selection.blocks, block_groups(selection.blocks, MAX_PARTITIONS)
        numbers, map_jobs = DocumentNumbers(blocks), selection.runner.map
        firsts = [numbers.first_in(group) for group in groups]
        written = map_jobs(
            [PartitionHashesJob(blocks[g], numbers.first_in(g), len(groups)) for g in groups]
        )
        found = map_jobs(
            [
                FindDuplicatesJob(
                    number, ranges_of(written, number), numbers.sources, firsts, self._dropping
                )
                for number in range(len(groups))
            ]
        )
        for duplicates in found:
            selection.count(duplicates.counts.ledgers)
        pairs = np.array([pair for duplicates in found for pair in duplicates.examples], np.int64)
        written = [duplicates.redundant for duplicates in found]
        documents = [ranges_of(written, number) for number in range(len(groups))]
        drop_in_groups(selection, groups, documents, pairs.reshape(-1, 2), DUPLICATE)


class PartitionHashesJob(BlocksJob[Partitions], frozen=True):
    kind = "partition hashes"
    activity = "Finding duplicates"

    first_document: int
    partitions: int

    def run(self, store: Store) -> Partitions:
        entries = read_entries(store, self.blocks, self.first_document)
        partition_of = entries["low"] % np.uint64(self.partitions)
        return put_partitions(store, entries, partition_of, self.partitions)


class FoundDuplicates(Struct, frozen=True):
    counts: BlockChanges
    redundant: Partitions  # The numbers of the documents to drop, by their groups.
    examples: list[list[int]]  # Each is a redundant document and the copy that is kept.


class FindDuplicatesJob(Job[FoundDuplicates], frozen=True):
    stage = "select"
    kind = "find duplicates"
    activity = "Finding duplicates"

    partition: int
    entries: list[BlobRange]
    sources: SourceStarts
    group_starts: list[int]
    dropping: Dropping

    def describe(self) -> str:
        return f"copies in partition {self.partition + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)

    def run(self, store: Store) -> FoundDuplicates:
        duplicates = find_duplicates(read_partition(store, self.entries, ENTRY))
        pairs, counts = _decide(duplicates, self.dropping, self.sources)
        groups = np.searchsorted(self.group_starts, pairs[:, 0], "right") - 1
        return FoundDuplicates(
            counts,
            put_partitions(store, pairs[:, 0], groups, len(self.group_starts)),
            self.sources.first_few_of_each(pairs).tolist(),
        )


def _decide(
    duplicates: Duplicates, dropping: Dropping, sources: SourceStarts
) -> tuple[NDArray[np.int64], BlockChanges]:
    """Returns pairs of a document to drop and its kept copy, and the counts of those that stay."""
    goes = (
        duplicates.is_leak
        if dropping == "leaks"
        else np.full(len(duplicates.kept), dropping == "all")
    )
    staying = {"copies": duplicates.redundant[~goes]}
    if dropping == "none":
        staying["also_in_train"] = duplicates.leaked
    changes = BlockChanges()
    for what, documents in staying.items():
        for source, count in enumerate(np.bincount(sources.of(documents)).tolist()):
            changes.ledger_of(source).notice(what, count)
    return np.column_stack([duplicates.redundant, duplicates.kept])[goes], changes
