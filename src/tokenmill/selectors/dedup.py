"""Finds exact copies among any number of documents, and drops or counts them.

One job does it for a small corpus. A large one takes three rounds of jobs: each group of blocks
sorts its hashes into partitions, each partition finds its copies, and each group drops its own.
"""

from typing import Any, Literal

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.copies import ENTRY, Copies, find_copies, read_entries
from tokenmill.selectors.dropping import (
    DocumentNumbers,
    SourceStarts,
    drop_in_groups,
    drop_listed,
)
from tokenmill.selectors.groups import MOST_PARTITIONS, block_groups
from tokenmill.selectors.near.rounds import drop_near_copies
from tokenmill.selectors.near.settings import NearDedup
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import SelectedBlock, VerdictChanges
from tokenmill.store.partitions import Partitions, put_partitions, ranges_of, read_partition
from tokenmill.store.store import BlobRange, Store

DUPLICATE = "duplicate"
# Which copies go. The others are counted. A leak is a copy in train of a held-out document.
Dropping = Literal["all", "leaks", "none"]


class DedupSelector(Selector):
    released_keys = ("dedup",)

    dedup: bool | NearDedup | None = None
    """Drop exact copies of a document, across all sources. With `near`, drop near ones too.
    Default: drop only those in train of a held-out document."""

    def hashed_settings(self) -> dict[str, Any]:
        return {"dedup": super().hashed_settings()["dedup"] or False}

    @property
    def _dropping(self) -> Dropping:
        return "leaks" if self.dedup is None else "all" if self.dedup else "none"

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        self._find_exact_copies(selection, map_jobs)
        if isinstance(self.dedup, NearDedup):
            drop_near_copies(selection, self.dedup, map_jobs)

    def _find_exact_copies(self, selection: Selection, map_jobs: MapJobs) -> None:
        blocks, groups = selection.blocks, block_groups(selection.blocks, MOST_PARTITIONS)
        if len(groups) == 1:
            selection.apply(map_jobs([DedupJob(blocks, self._dropping)])[0])
            return
        numbers = DocumentNumbers(blocks)
        firsts = [numbers.first_in(group) for group in groups]
        written = map_jobs(
            [PartitionHashesJob(blocks[g], numbers.first_in(g), len(groups)) for g in groups]
        )
        found = map_jobs(
            [
                FindCopiesJob(
                    number, ranges_of(written, number), numbers.sources, firsts, self._dropping
                )
                for number in range(len(groups))
            ]
        )
        for copies in found:
            selection.apply(copies.counts)
        pairs = np.array([pair for copies in found for pair in copies.examples], np.int64)
        written = [copies.redundant for copies in found]
        documents = [ranges_of(written, number) for number in range(len(groups))]
        drop_in_groups(selection, map_jobs, groups, documents, pairs.reshape(-1, 2), DUPLICATE)


class DedupJob(VerdictJob, frozen=True):
    dropping: Dropping

    def run(self, store: Store) -> VerdictChanges:
        numbers = DocumentNumbers(self.blocks)
        copies = find_copies(read_entries(store, self.blocks, 0))
        pairs, counts = _decide(copies, self.dropping, numbers.sources)
        changes = drop_listed(
            store, self.blocks, 0, pairs[:, 0], numbers.examples(pairs), DUPLICATE
        )
        for source, ledger in counts.ledgers.items():
            changes.ledger_of(source).merge(ledger)
        return changes


class PartitionHashesJob(Job[Partitions], frozen=True):
    stage = "select"

    blocks: list[SelectedBlock]
    first_document: int
    partitions: int

    def describe(self) -> str:
        return f"hashes from document {self.first_document:,}"

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def run(self, store: Store) -> Partitions:
        entries = read_entries(store, self.blocks, self.first_document)
        partition_of = entries["low"] % np.uint64(self.partitions)
        return put_partitions(store, entries, partition_of, self.partitions)


class FoundCopies(Struct, frozen=True):
    counts: VerdictChanges
    redundant: Partitions  # These are the numbers of the documents to drop, by their groups.
    examples: list[list[int]]  # Each is a redundant document and the copy that is kept.


class FindCopiesJob(Job[FoundCopies], frozen=True):
    stage = "select"

    partition: int
    entries: list[BlobRange]
    sources: SourceStarts
    group_starts: list[int]
    dropping: Dropping

    def describe(self) -> str:
        return f"copies in partition {self.partition + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)

    def run(self, store: Store) -> FoundCopies:
        copies = find_copies(read_partition(store, self.entries, ENTRY))
        pairs, counts = _decide(copies, self.dropping, self.sources)
        groups = np.searchsorted(self.group_starts, pairs[:, 0], "right") - 1
        return FoundCopies(
            counts,
            put_partitions(store, pairs[:, 0], groups, len(self.group_starts)),
            self.sources.first_few_of_each(pairs).tolist(),
        )


def _decide(
    copies: Copies, dropping: Dropping, sources: SourceStarts
) -> tuple[NDArray[np.int64], VerdictChanges]:
    """Returns pairs of a document to drop and its kept copy, and the counts of those that stay."""
    goes = copies.is_leak if dropping == "leaks" else np.full(len(copies.kept), dropping == "all")
    staying = {"copies": copies.redundant[~goes]}
    if dropping == "none":
        staying["also_in_train"] = copies.leaked
    changes = VerdictChanges()
    for what, documents in staying.items():
        for source, count in enumerate(np.bincount(sources.of(documents)).tolist()):
            changes.ledger_of(source).notice(what, count)
    return np.column_stack([copies.redundant, copies.kept])[goes], changes
