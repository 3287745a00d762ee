"""Finds exact copies among any number of documents, and drops or counts them.

The documents' hashes are spread over partitions on disk, and sorted one partition at a time, so
memory does not grow with the corpus.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.documents.ledger import EXAMPLES_PER_REASON, KeptCopy
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import (
    DROPPED,
    TRAIN,
    OpenBlock,
    VerdictChanges,
    judge_blocks,
    open_blocks,
)
from tokenmill.storage.retry import with_retries
from tokenmill.store.store import Store

PARTITION_DOCUMENTS = 1 << 21

# The rank is a document's number in the corpus. Of equal hashes, the lowest rank is kept.
_ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("rank", "<i8")])
_IN_TRAIN = 1 << 62  # This is added to a rank, so that a held-out copy wins over any in train.


class DedupSelector(Selector):
    released_keys = ("dedup",)

    dedup: bool = False
    """Drop exact copies of a document, across all sources."""

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        selection.apply(*map_jobs([DedupJob(selection.blocks, self.dedup)]))


class Copies(NamedTuple):
    """Documents, by their numbers in the corpus."""

    redundant: NDArray[np.int64]  # These are all copies but the one that is kept.
    leaked: NDArray[np.int64]  # These are held out, and have a copy in train.
    kept: NDArray[np.int64]  # For each redundant document, this is the copy that is kept.


class DedupJob(VerdictJob, frozen=True):
    drop: bool  # Otherwise the copies are only counted.

    def run(self, store: Store) -> VerdictChanges:
        starts = np.cumsum([0, *(selected.block.count for selected in self.blocks)])
        with with_retries("write to", tempfile.gettempdir(), _scratch_folder) as folder:
            partitions = _HashPartitions(folder, int(starts[-1]))
            for block in open_blocks(store, self.blocks, VerdictChanges()):
                rows = np.flatnonzero(block.verdicts != DROPPED)
                in_train = block.verdicts[rows] == TRAIN
                partitions.add(block.table.hashes[rows], rows + starts[block.number], in_train)
            if self.drop:
                return self._drop_copies(store, partitions.copies(), starts, folder)
            return self._count_copies(partitions.copies(), starts)

    def _drop_copies(
        self, store: Store, found: Iterable[Copies], starts: NDArray[np.int64], folder: str
    ) -> VerdictChanges:
        is_redundant = np.memmap(os.path.join(folder, "redundant"), bool, "w+", shape=starts[-1])
        affected: set[int] = set()
        examples = np.empty((0, 2), np.int64)
        for copies in found:
            pairs = np.column_stack([copies.redundant, copies.kept])
            examples = self._first_of_each_source(np.concatenate([examples, pairs]), starts)
            is_redundant[copies.redundant] = True
            affected.update(np.unique(_blocks_of(copies.redundant, starts)).tolist())

        kept = self._locate(store, examples[:, 1], starts)

        def drop(block: OpenBlock) -> None:
            start, stop = starts[block.number : block.number + 2].tolist()
            block.drop(is_redundant[start:stop], "duplicate", examples=False)
            for document, original in examples.tolist():
                if start <= document < stop:
                    block.add_example(document - start, "duplicate", copy_of=kept[original])

        return judge_blocks(store, self.blocks, drop, sorted(affected))

    def _first_of_each_source(
        self, pairs: NDArray[np.int64], starts: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Of rows that start with a document's number, returns each source's first few in order."""
        pairs = pairs[np.argsort(pairs[:, 0])]
        sources = np.array([block.source for block in self.blocks])[_blocks_of(pairs[:, 0], starts)]
        is_early = np.zeros(len(pairs), bool)
        for source in np.unique(sources):
            is_early[np.flatnonzero(sources == source)[:EXAMPLES_PER_REASON]] = True
        return pairs[is_early]

    def _locate(
        self, store: Store, documents: NDArray[np.int64], starts: NDArray[np.int64]
    ) -> dict[int, KeptCopy]:
        """Returns the origins of a few documents, by their numbers."""
        found, numbers = {}, _blocks_of(documents, starts)
        for block in open_blocks(store, self.blocks, VerdictChanges(), np.unique(numbers).tolist()):
            for document in documents[numbers == block.number].tolist():
                origin = block.origin(document - int(starts[block.number]))
                found[document] = KeptCopy(block.selected.source, *origin)
        return found

    def _count_copies(self, found: Iterable[Copies], starts: NDArray[np.int64]) -> VerdictChanges:
        changes, sources = VerdictChanges(), np.array([block.source for block in self.blocks])
        for copies in found:
            for what, documents in (("copies", copies.redundant), ("also_in_train", copies.leaked)):
                counts = np.bincount(sources[_blocks_of(documents, starts)])
                for source, count in enumerate(counts.tolist()):
                    changes.ledger_of(source).notice(what, count)
        return changes


def _scratch_folder() -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="tokenmill-")


def _blocks_of(documents: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.searchsorted(starts, documents, "right") - 1


class _HashPartitions:
    def __init__(self, folder: str, documents: int) -> None:
        count = max(1, -(-documents // PARTITION_DOCUMENTS))
        self._paths = [os.path.join(folder, f"partition-{number}") for number in range(count)]
        self._held: list[NDArray[np.void]] = []
        self._held_count = 0

    def add(
        self, hashes: NDArray[np.uint64], numbers: NDArray[np.int64], in_train: NDArray[np.bool_]
    ) -> None:
        entries = np.empty(len(numbers), _ENTRY)
        entries["high"], entries["low"] = hashes.T
        entries["rank"] = np.where(in_train, numbers + _IN_TRAIN, numbers)
        self._held.append(entries)
        self._held_count += len(entries)
        if self._held_count >= PARTITION_DOCUMENTS // 2:
            self._spill()

    def _spill(self) -> None:
        entries = np.concatenate([np.empty(0, _ENTRY), *self._held])
        self._held, self._held_count = [], 0
        partitions = (entries["low"] % np.uint64(len(self._paths))).astype(np.int64)
        ends = np.cumsum(np.bincount(partitions, minlength=len(self._paths)))
        groups = np.split(entries[np.argsort(partitions, kind="stable")], ends[:-1])

        def append() -> None:
            for path, group in zip(self._paths, groups, strict=True):
                with open(path, "ab") as file:
                    file.write(group.data)

        with_retries("write to", tempfile.gettempdir(), append)

    def copies(self) -> Iterator[Copies]:
        self._spill()
        for path in self._paths:
            progress.advance(0)
            yield _find_copies(np.fromfile(path, _ENTRY))


def _find_copies(entries: NDArray[np.void]) -> Copies:
    # Sorting one column is several times faster than three, and leaves few entries that repeat.
    entries = entries[np.argsort(entries["high"])]
    same = entries["high"][1:] == entries["high"][:-1]
    repeats = np.zeros(len(entries), bool)
    repeats[1:] |= same
    repeats[:-1] |= same
    entries = entries[repeats]
    entries = entries[np.lexsort((entries["rank"], entries["low"], entries["high"]))]

    high, low, ranks = entries["high"], entries["low"], entries["rank"]
    is_first = np.ones(len(entries), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    texts = np.cumsum(is_first)
    in_train = ranks >= _IN_TRAIN
    leaked = ~in_train & np.isin(texts, texts[in_train])
    kept = ranks[is_first][texts[~is_first] - 1]
    return Copies(ranks[~is_first] % _IN_TRAIN, ranks[leaked], kept % _IN_TRAIN)
