"""What exact and near dedup share: documents' numbers, and the round that drops duplicates."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from tokenmill.corpus.attributes import attribute_column
from tokenmill.corpus.blocks import COPY_OF, SIMILARITY
from tokenmill.corpus.ledger import EXAMPLES_PER_REASON, KeptDuplicate, Ledger
from tokenmill.corpus.selection import (
    DROPPED,
    BlockChanges,
    CorpusBlock,
    OpenBlock,
    change_blocks,
)
from tokenmill.corpus.store import (
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    ranges_of,
    read_partition,
)
from tokenmill.steps.corpus_step import ChangeJob, Selection
from tokenmill.steps.dedup.precedence import COPIES, copies_in

# With no copies, it drops the document. Otherwise the document now stands for so many more.
# A near-duplicate also has the start of the kept copy's identity, and how similar the two are.
CHANGE = np.dtype([("document", "<i8"), ("copies", "<i8"), (COPY_OF, "<u8"), (SIMILARITY, "<f4")])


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


def put_changes(
    store: Store,
    dropped: NDArray[np.int64],
    kept: NDArray[np.int64],
    copies: NDArray[np.int64],
    group_starts: list[int],
    about_dropped: Mapping[str, ArrayLike] = {},
) -> Partitions:
    """Tells each group of its dropped documents, and of the copies that its kept ones gain."""
    gaining, places = np.unique(kept, return_inverse=True)
    changes = np.zeros(len(dropped) + len(gaining), CHANGE)
    changes["document"] = np.append(dropped, gaining)
    changes["copies"][len(dropped) :] = np.bincount(places, copies)
    for name, values in about_dropped.items():
        changes[name][: len(dropped)] = values
    groups = np.searchsorted(group_starts, changes["document"], "right") - 1
    return put_partitions(store, changes, groups, len(group_starts))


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
    changes: list[BlobRange]
    examples: list[DuplicateExample]
    reason: str
    counts_copies: bool

    def run(self, store: Store) -> BlockChanges:
        changes, numbers = read_partition(store, self.changes, CHANGE), DocumentNumbers(self.blocks)
        documents, count = changes["document"] - self.first_document, int(numbers.starts[-1])
        gains = np.bincount(documents, changes["copies"], count).astype(np.int64)
        is_listed = np.zeros(count, bool)
        is_listed[documents[changes["copies"] == 0]] = True
        near = np.full(count, -1)
        near[documents[changes[SIMILARITY] > 0]] = np.flatnonzero(changes[SIMILARITY])

        def drop(block: OpenBlock) -> None:
            start, stop = numbers.starts[block.number : block.number + 2].tolist()
            block.drop(is_listed[start:stop], self.reason, examples=False)
            for example in self.examples:
                if start <= (number := example.document - self.first_document) < stop:
                    block.add_example(number - start, self.reason, copy_of=example.kept(store))
            if ((own := near[start:stop]) >= 0).any():
                names = COPY_OF, SIMILARITY
                block.write({name: pa.array(changes[name][own], mask=own < 0) for name in names})
            if self.counts_copies:
                copies = copies_in(store, block) + gains[start:stop]
                column = pa.array(copies, mask=block.splits == DROPPED)
                block.write({attribute_column(COPIES): column})

        uncounted = (
            number
            for number, found in enumerate(self.blocks)
            if self.counts_copies and not found.block.holder_of(attribute_column(COPIES))
        )
        affected = sorted({*np.unique(numbers.blocks_of(documents)).tolist(), *uncounted})
        return change_blocks(store, self.blocks, drop, affected)


def drop_in_groups(
    selection: Selection,
    groups: list[slice],
    written: list[Partitions],
    pairs: list[list[int]],
    reason: str,
    counts_copies: bool = True,
) -> None:
    """Carries out `put_changes`. Examples come from `pairs` of a dropped and a kept document."""
    numbers, jobs = DocumentNumbers(selection.blocks), {}
    examples = numbers.examples(np.array(pairs, np.int64).reshape(-1, 2))
    for number, group in enumerate(groups):
        start, stop = numbers.starts[[group.start, group.stop]].tolist()
        own = [example for example in examples if start <= example.document < stop]
        blocks, ranges = selection.blocks[group], ranges_of(written, number)
        if ranges or (counts_copies and not blocks[0].block.holder_of(attribute_column(COPIES))):
            jobs[group.start] = DropListedJob(blocks, start, ranges, own, reason, counts_copies)
    selection.apply(jobs)
