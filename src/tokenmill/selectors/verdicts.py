"""Verdicts: one byte for each document, which holds the number of its split, or DROPPED."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.documents.ledger import (
    EXAMPLES_PER_REASON,
    EXCERPT_BYTES,
    DropRecord,
    KeptCopy,
    Ledger,
)
from tokenmill.documents.texts import Texts
from tokenmill.sources.corpus import CorpusBlock
from tokenmill.store.store import Blob, Store
from tokenmill.threads import prefetch_map

TRAIN = 0
DROPPED = 255


class BlockVerdicts(Struct, frozen=True):
    """The verdicts on one block, with its documents and bytes in each split that it has."""

    documents: dict[int, int]
    sizes: dict[int, int]
    blob: Blob | None = None  # There is none while all of its documents are in one split.


class SelectedBlock(CorpusBlock, frozen=True):
    """A block of the corpus, with the verdicts that it has so far."""

    verdicts: BlockVerdicts

    def read_verdicts(self, store: Store) -> NDArray[np.uint8]:
        if self.verdicts.blob:
            return np.frombuffer(store.get(self.verdicts.blob), np.uint8)
        (split,) = self.verdicts.documents
        return np.full(self.block.count, split, np.uint8)


class VerdictChanges(Struct, frozen=True):
    """What a selector's job returns. Blocks and sources are given by their numbers."""

    verdicts: dict[int, BlockVerdicts] = {}
    ledgers: dict[int, Ledger] = {}
    overlaps: dict[int, int] = {}  # This counts the train documents that overlap evaluation files.

    def ledger_of(self, source: int) -> Ledger:
        return self.ledgers.setdefault(source, Ledger())


class OpenBlock:
    """A block's table and verdicts in memory. A selector changes `verdicts`, or calls `drop`."""

    def __init__(self, store: Store, number: int, selected: SelectedBlock, ledger: Ledger) -> None:
        self._store, self.number, self.selected, self.ledger = store, number, selected, ledger
        self.table = selected.block.read_table(store)
        self._original = selected.read_verdicts(store)
        self.verdicts = self._original.copy()

    @cached_property
    def texts(self) -> Texts:
        return self.selected.block.read_texts(self._store)

    @cached_property
    def identities(self) -> NDArray[np.uint64]:
        return self.selected.block.read_identities(self._store, self.table)

    @cached_property
    def members(self) -> NDArray[np.object_]:
        return self.selected.block.read_members(self._store, self.table)

    def drop(self, wanted: NDArray[np.bool_], reason: str, examples: bool = True) -> None:
        """Drops the documents that `wanted` marks, unless they have been dropped already."""
        rows = np.flatnonzero(wanted & (self.verdicts != DROPPED))
        self.verdicts[rows] = DROPPED
        self.ledger.count_drops(reason, len(rows))
        if examples:
            for row in rows[:EXAMPLES_PER_REASON].tolist():
                self.add_example(row, reason)

    def origin(self, row: int) -> tuple[int, str | None, int]:
        """Returns a document's file, by its number in the source, its member and its record."""
        return (
            self.selected.first_file + int(self.table.files[row]),
            self.members[row],
            int(self.table.records[row]),
        )

    def excerpt(self, row: int, start: int = 0) -> str:
        text = self.selected.block.read_texts(self._store, row, row + 1)[0].as_buffer()
        return str(text[start : start + EXCERPT_BYTES].to_pybytes().decode(errors="ignore"))

    def add_example(
        self,
        row: int,
        reason: str,
        start: int = 0,
        evaluation_file: int | None = None,
        copy_of: KeptCopy | None = None,
    ) -> None:
        """Keeps an excerpt from the byte `start` on, unless the ledger has enough of its kind."""
        if not self.ledger.wants_example(reason, evaluation_file):
            return
        example = DropRecord(
            reason,
            *self.origin(row),
            excerpt=self.excerpt(row, start),
            evaluation_file=evaluation_file,
            length=int(self.table.lengths[row]) - start,
            copy_of=copy_of,
        )
        self.ledger.examples.append(example)

    def save(self) -> BlockVerdicts:
        if np.array_equal(self.verdicts, self._original):
            return self.selected.verdicts
        counts = np.bincount(self.verdicts)[:DROPPED]
        sizes = np.bincount(self.verdicts, self.table.lengths)
        splits = np.flatnonzero(counts).tolist()
        return BlockVerdicts(
            {split: int(counts[split]) for split in splits},
            {split: int(sizes[split]) for split in splits},
            self._store.put(self.verdicts.tobytes()),
        )


def open_blocks(
    store: Store,
    blocks: Sequence[SelectedBlock],
    changes: VerdictChanges,
    numbers: Iterable[int] | None = None,
) -> Iterator[OpenBlock]:
    """Yields the blocks with these numbers, or all of them, in order."""

    def open_block(number: int) -> OpenBlock:
        return OpenBlock(store, number, blocks[number], changes.ledger_of(blocks[number].source))

    numbers = range(len(blocks)) if numbers is None else numbers
    for opened in prefetch_map(open_block, numbers, store.io_concurrency):
        yield opened
        progress.advance(opened.selected.block.size)


def judge_blocks(
    store: Store,
    blocks: Sequence[SelectedBlock],
    judge: Callable[[OpenBlock], None],
    numbers: Iterable[int] | None = None,
) -> VerdictChanges:
    """Calls `judge` on each block in order, and saves the verdicts that it changes."""
    changes = VerdictChanges()

    def judged() -> Iterator[OpenBlock]:
        for opened in open_blocks(store, blocks, changes, numbers):
            judge(opened)
            yield opened

    saved = prefetch_map(lambda block: (block.number, block.save()), judged(), store.io_concurrency)
    changes.verdicts.update(saved)
    return changes
