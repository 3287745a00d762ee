"""Drops documents that are given by their numbers in the corpus, as copies of others."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.documents.ledger import EXAMPLES_PER_REASON, KeptCopy, Ledger
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.selector import Selection, VerdictJob
from tokenmill.selectors.verdicts import OpenBlock, SelectedBlock, VerdictChanges, judge_blocks
from tokenmill.store.partitions import read_partition
from tokenmill.store.store import BlobRange, Store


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


class CopyExample(Struct, frozen=True):
    """A dropped document's number, and where the copy lies that is kept."""

    document: int
    kept_block: SelectedBlock
    kept_row: int


class DocumentNumbers:
    """Numbers the documents of a corpus from 0, including those that have been dropped."""

    def __init__(self, blocks: list[SelectedBlock]) -> None:
        self.blocks = blocks
        self.starts = np.cumsum([0, *(selected.block.count for selected in blocks)])
        sources = np.array([selected.source for selected in blocks])
        first_blocks = sources.searchsorted(np.arange(sources[-1] + 1))
        self.sources = SourceStarts(self.starts[first_blocks].tolist())

    def first_in(self, group: slice) -> int:
        return int(self.starts[group.start])

    def blocks_of(self, documents: NDArray[np.int64]) -> NDArray[np.intp]:
        return self.starts.searchsorted(documents, "right") - 1

    def examples(self, pairs: NDArray[np.int64]) -> list[CopyExample]:
        """Chooses among pairs of a dropped document and the copy that is kept."""
        dropped, kept = self.sources.first_few_of_each(pairs).T
        return [
            CopyExample(int(document), self.blocks[block], int(copy - self.starts[block]))
            for document, copy, block in zip(dropped, kept, self.blocks_of(kept), strict=True)
        ]


class DropListedJob(VerdictJob, frozen=True):
    first_document: int
    documents: list[BlobRange]
    examples: list[CopyExample]
    reason: str

    def describe(self) -> str:
        return f"drop copies from document {self.first_document:,}"

    def run(self, store: Store) -> VerdictChanges:
        documents = read_partition(store, self.documents, np.int64)
        return drop_listed(
            store, self.blocks, self.first_document, documents, self.examples, self.reason
        )


def drop_in_groups(
    selection: Selection,
    map_jobs: MapJobs,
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
    for first_block, changes in zip(jobs, map_jobs(list(jobs.values())), strict=True):
        selection.apply(changes, first_block)


def drop_listed(
    store: Store,
    blocks: list[SelectedBlock],
    first_document: int,
    documents: NDArray[np.int64],
    examples: Sequence[CopyExample],
    reason: str,
) -> VerdictChanges:
    numbers = DocumentNumbers(blocks)
    is_listed = np.zeros(numbers.starts[-1], bool)
    is_listed[documents - first_document] = True

    def drop(block: OpenBlock) -> None:
        start, stop = numbers.starts[block.number : block.number + 2].tolist()
        block.drop(is_listed[start:stop], reason, examples=False)
        for example in examples:
            if start <= example.document - first_document < stop:
                kept = OpenBlock(store, 0, example.kept_block, Ledger())
                where = kept.selected.source, *kept.origin(example.kept_row)
                copy_of = KeptCopy(*where, kept.excerpt(example.kept_row))
                block.add_example(
                    example.document - first_document - start, reason, copy_of=copy_of
                )

    affected = np.flatnonzero(np.logical_or.reduceat(is_listed, numbers.starts[:-1]))
    return judge_blocks(store, blocks, drop, affected.tolist())
