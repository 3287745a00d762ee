"""Finds the documents that have equal hashes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.ledger import EXAMPLES_PER_REASON, KeptDuplicate, Ledger
from tokenmill.corpus.selection import (
    DROPPED,
    TRAIN,
    BlockChanges,
    CorpusBlock,
    OpenBlock,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import BlobRange, Store, read_partition
from tokenmill.steps.corpus_step import ChangeJob, Selection

# The rank is a document's number in the corpus. Of equal hashes, the lowest rank is kept.
ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("rank", "<i8")])
IN_TRAIN = 1 << 62  # This is added to a rank, so that a held-out copy wins over any in train.


class Duplicates(NamedTuple):
    """Documents, by their numbers in the corpus."""

    redundant: NDArray[np.int64]  # These are all duplicates but the one that is kept.
    leaked: NDArray[np.int64]  # These are held out, and have a copy in train.
    kept: NDArray[np.int64]  # For each redundant document, this is the copy that is kept.
    is_leak: NDArray[np.bool_]  # For each, whether it is in train and the kept one is held out.


def read_entries(
    store: Store, blocks: Sequence[CorpusBlock], first_document: int
) -> NDArray[np.void]:
    """Returns an entry for each document of these blocks that has not been dropped."""
    parts = []
    for block in open_blocks(store, blocks):
        rows = np.flatnonzero(block.splits != DROPPED)
        entries = np.empty(len(rows), ENTRY)
        entries["high"], entries["low"] = block.hashes[rows].T
        entries["rank"] = rows + first_document + IN_TRAIN * (block.splits[rows] == TRAIN)
        parts.append(entries)
        first_document += len(block.splits)
    return np.concatenate(parts)


def with_repeated(entries: NDArray[np.void], column: str) -> NDArray[np.void]:
    """Leaves out nearly all entries whose value is unique, which is faster than sorting them."""
    ordered = np.sort(entries[column])
    repeated = np.append(ordered[1:][ordered[1:] == ordered[:-1]], ordered[-1:])
    is_repeated: NDArray[np.bool_] = (
        repeated[repeated.searchsorted(entries[column])] == entries[column]
    )
    return entries[is_repeated]


def starts_a_text(entries: NDArray[np.void]) -> NDArray[np.bool_]:
    """Marks the first entry with each hash, given entries that are sorted by it."""
    high, low = entries["high"], entries["low"]
    is_first = np.ones(len(entries), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    return is_first


def find_duplicates(entries: NDArray[np.void]) -> Duplicates:
    entries = with_repeated(entries, "high")
    entries = entries[np.lexsort((entries["rank"], entries["low"], entries["high"]))]
    ranks, is_first = entries["rank"], starts_a_text(entries)
    texts = np.cumsum(is_first)
    in_train = ranks >= IN_TRAIN
    leaked = ~in_train & np.isin(texts, texts[in_train])
    kept = ranks[is_first][texts[~is_first] - 1]
    is_leak = in_train[~is_first] & (kept < IN_TRAIN)
    return Duplicates(ranks[~is_first] % IN_TRAIN, ranks[leaked], kept % IN_TRAIN, is_leak)


class SourceStarts(Struct, frozen=True):
    """The number of each source's first document."""

    starts: list[int]

    def of(self, documents: NDArray[np.int64]) -> NDArray[np.intp]:
        return np.searchsorted(self.starts, documents, "right") - 1

    def first_few_of_each(self, pairs: NDArray[np.int64]) -> NDArray[np.int64]:
        """Of rows that start with a document's number, returns each source's first few in order."""
        pairs = pairs[np.argsort(pairs[:, 0])]
        sources = self.of(pairs[:, 0])
        return pairs[np.arange(len(pairs)) - sources.searchsorted(sources) < EXAMPLES_PER_REASON]


class DuplicateExample(Struct, frozen=True):
    """A dropped document's number, and where the copy lies that is kept."""

    document: int
    kept_block: CorpusBlock
    kept_row: int

    def kept(self, store: Store) -> KeptDuplicate:
        block = OpenBlock(store, 0, self.kept_block, Ledger())
        origin, excerpt = block.origin(self.kept_row), block.excerpt(self.kept_row)
        return KeptDuplicate(source=self.kept_block.source, **origin._asdict(), excerpt=excerpt)


class DocumentNumbers:
    """Numbers the documents of a corpus from 0, including those that have been dropped."""

    def __init__(self, blocks: list[CorpusBlock]) -> None:
        self.blocks = blocks
        self.starts = np.cumsum([0, *(selected.block.rows for selected in blocks)])
        sources = np.array([selected.source for selected in blocks])
        first_blocks = sources.searchsorted(np.arange(sources[-1] + 1))
        self.sources = SourceStarts(self.starts[first_blocks].tolist())

    def first_in(self, group: slice) -> int:
        return int(self.starts[group.start])

    def blocks_of(self, documents: NDArray[np.int64]) -> NDArray[np.intp]:
        return self.starts.searchsorted(documents, "right") - 1

    def examples(self, pairs: NDArray[np.int64]) -> list[DuplicateExample]:
        """Chooses among pairs of a dropped document and the copy that is kept."""
        dropped, kept = self.sources.first_few_of_each(pairs).T
        return [
            DuplicateExample(int(document), self.blocks[block], int(copy - self.starts[block]))
            for document, copy, block in zip(dropped, kept, self.blocks_of(kept), strict=True)
        ]


class DropListedJob(ChangeJob, frozen=True):
    kind = "drop duplicates"
    activity = "Dropping duplicates"

    first_document: int
    documents: list[BlobRange]
    examples: list[DuplicateExample]
    reason: str

    def run(self, store: Store) -> BlockChanges:
        documents = read_partition(store, self.documents, np.int64)
        numbers = DocumentNumbers(self.blocks)
        is_listed = np.zeros(numbers.starts[-1], bool)
        is_listed[documents - self.first_document] = True

        def drop(block: OpenBlock) -> None:
            start, stop = numbers.starts[block.number : block.number + 2].tolist()
            block.drop(is_listed[start:stop], self.reason, examples=False)
            for example in self.examples:
                if start <= (number := example.document - self.first_document) < stop:
                    block.add_example(number - start, self.reason, copy_of=example.kept(store))

        affected = np.flatnonzero(np.logical_or.reduceat(is_listed, numbers.starts[:-1]))
        return change_blocks(store, self.blocks, drop, affected.tolist())


def drop_in_groups(
    selection: Selection,
    groups: list[slice],
    documents: list[list[BlobRange]],
    pairs: NDArray[np.int64],
    reason: str,
) -> None:
    """Drops each group's `documents`. Examples come from `pairs` of a dropped and a kept one."""
    numbers = DocumentNumbers(selection.blocks)
    examples, jobs = numbers.examples(pairs), {}
    for group, ranges in zip(groups, documents, strict=True):
        start, stop = numbers.starts[[group.start, group.stop]].tolist()
        own = [example for example in examples if start <= example.document < stop]
        if ranges:
            jobs[group.start] = DropListedJob(selection.blocks[group], start, ranges, own, reason)
    selection.apply(jobs)
