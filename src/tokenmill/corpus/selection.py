"""The column `split`, which corpus steps decide, and the shards that it leads to.

It has one byte for each row of a block: the number of its split, or DROPPED.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.blocks import (
    IDENTITY,
    PARTS,
    Block,
    BlockHashes,
    BlockOrigins,
    Columns,
    Hashes,
    Rows,
    TextLayer,
    hashes_in,
)
from tokenmill.corpus.ledger import (
    EXAMPLES_PER_REASON,
    DropRecord,
    KeptDuplicate,
    Ledger,
    excerpt_of,
)
from tokenmill.corpus.store import Blob, Store
from tokenmill.corpus.texts import Texts, hash_prefixes, lengths_of
from tokenmill.parallel import prefetch_map

TRAIN = 0
DROPPED = 255


class SplitColumn(Struct, frozen=True, gc=False):
    """A block's column `split`, with the documents and the bytes that each split has in it."""

    documents: dict[int, int]
    sizes: dict[int, int]
    stored: Columns | None = None  # Not needed while all its documents are in one split.
    reasons: tuple[str, ...] = ()  # The stored column `reason` counts in these, from 1.

    def blobs(self) -> list[Blob]:
        return [self.stored.blob] if self.stored else []


class CorpusBlock(Struct, frozen=True, gc=False):
    """A block, where it stands in the corpus, and the splits of its documents so far."""

    block: Block
    source: int
    first_file: int  # The block's file numbers count from this one among its source's files.
    split: str | None  # The split of its files. None stands for train, less the holdout.
    splits: SplitColumn

    def fingerprint(self) -> object:
        """The counts follow from the stored column, or from the block."""
        splits = self.splits
        column = splits.stored.blob.path if splits.stored else list(splits.documents)
        return (
            self.block.fingerprint(),
            self.source,
            self.first_file,
            self.split,
            column,
            splits.reasons,
        )

    def __reduce__(self) -> tuple[object, ...]:
        """The flow sends each block out in every round, and pickle is several times as slow."""
        return _unpacked_block, (msgspec.msgpack.encode(self),)

    def blobs(self) -> list[Blob]:
        return self.block.blobs() + self.splits.blobs()

    def read_splits(self, store: Store) -> NDArray[np.uint8]:
        if self.splits.stored:
            return np.asarray(self.splits.stored.read(store)["split"])
        (split,) = self.splits.documents
        return np.where(self.block.read_kept(store), split, DROPPED).astype(np.uint8)

    def read_reason_numbers(self, store: Store) -> NDArray[np.uint16]:
        if self.splits.stored and self.splits.reasons:
            return np.array(self.splits.stored.read(store)["reason"])
        return np.zeros(self.block.rows, np.uint16)

    def read_reasons(self, store: Store) -> pa.Array:
        """Says why each row was dropped, whether in reading, by a step or by a corpus step."""
        names = pa.array([None, *self.splits.reasons], pa.large_string())
        later = names.take(self.read_reason_numbers(store))
        return pc.coalesce(self.block.read(store, "dropped").column(0), later)


def _unpacked_block(data: bytes) -> CorpusBlock:
    return msgspec.msgpack.decode(data, type=CorpusBlock)


class BlockChanges(Struct, frozen=True):
    """What a job makes of some blocks. Blocks and sources are given by their numbers."""

    splits: dict[int, SplitColumn] = {}
    blocks: dict[int, Block] = {}  # Those that have new columns or new text.
    ledgers: dict[int, Ledger] = {}
    overlaps: dict[int, int] = {}  # The train documents that overlap each evaluation file.

    def ledger_of(self, source: int) -> Ledger:
        return self.ledgers.setdefault(source, Ledger())


class RecordOrigin(NamedTuple):
    file: int  # Its number in the source.
    member: str | None
    record: int


class OpenBlock:
    """A block in a corpus step's job, which may `drop`, `write` and `edit`, or set `splits`."""

    def __init__(self, store: Store, number: int, selected: CorpusBlock, ledger: Ledger) -> None:
        self._store, self.number, self.selected, self.ledger = store, number, selected, ledger
        self.block = selected.block
        self.hashes, self.lengths = self.block.read_hashes(store)
        self._splits_before = selected.read_splits(store)
        self.splits = self._splits_before.copy()
        self._drops: list[tuple[str, Rows]] = []

    @cached_property
    def identities(self) -> Hashes:
        if not self.block.holder_of(IDENTITY):
            return self.hashes
        return hashes_in(self.block.read(self._store, IDENTITY)[IDENTITY])

    @cached_property
    def origins(self) -> BlockOrigins:
        return self.block.read_origins(self._store)

    def drop(self, wanted: NDArray[np.bool_], reason: str, examples: bool = True) -> None:
        """Drops the documents that `wanted` marks, unless they have been dropped already."""
        rows = np.flatnonzero(wanted & (self.splits != DROPPED))
        self.splits[rows] = DROPPED
        self._drops += [(reason, rows)] if len(rows) else []
        self.ledger.count_drops(reason, len(rows))
        for row in rows[:EXAMPLES_PER_REASON].tolist() if examples else ():
            self.add_example(row, reason)

    def write(self, columns: Mapping[str, pa.Array]) -> None:
        """Adds columns, which have a value for every row."""
        self.block = self.block.with_columns(Columns.put(self._store, columns))

    def edit(self, rows: Rows, changed: Texts) -> None:
        """Gives some rows, which are in order, new text."""
        is_edited = np.isin(np.arange(self.block.rows), rows)
        edits = changed.take(pa.array(np.cumsum(is_edited) - 1, mask=~is_edited))
        self.hashes, self.lengths = self.hashes.copy(), self.lengths.copy()
        self.hashes[rows], self.lengths[rows] = hash_prefixes(changed), lengths_of(changed)
        now = BlockHashes(self.hashes, self.lengths)
        self.block = self.block.with_edits(self._store, [TextLayer.put(self._store, edits)], now)

    def origin(self, row: int) -> RecordOrigin:
        files, members, records = self.origins
        file = self.selected.first_file + int(files[row])
        return RecordOrigin(file, members[row], int(records[row]))

    def excerpt(self, row: int, start: int = 0) -> str:
        return excerpt_of(self.block.read_text(self._store, row), start)

    def add_example(
        self,
        row: int,
        reason: str,
        start: int = 0,
        evaluation_file: int | None = None,
        copy_of: KeptDuplicate | None = None,
    ) -> None:
        """Keeps an excerpt from the byte `start` on, unless the ledger has enough of its kind."""
        if self.ledger.wants_example(reason, evaluation_file):
            example = DropRecord(
                reason=reason,
                **self.origin(row)._asdict(),
                excerpt=self.excerpt(row, start),
                length=int(self.lengths[row]) - start,
                evaluation_file=evaluation_file,
                copy_of=copy_of,
            )
            self.ledger.examples.append(example)

    def save(self, changes: BlockChanges) -> None:
        if self.block is not self.selected.block:
            changes.blocks[self.number] = self.block
        elif np.array_equal(self.splits, self._splits_before):
            return
        counts, sizes = np.bincount(self.splits)[:DROPPED], np.bincount(self.splits, self.lengths)
        splits, columns = np.flatnonzero(counts).tolist(), {"split": pa.array(self.splits)}
        reasons = tuple(
            dict.fromkeys([*self.selected.splits.reasons, *(r for r, _ in self._drops)])
        )
        if reasons:
            numbers = self.selected.read_reason_numbers(self._store)
            for reason, rows in self._drops:
                numbers[rows] = reasons.index(reason) + 1
            columns["reason"] = pa.array(numbers)
        changes.splits[self.number] = SplitColumn(
            documents={split: int(counts[split]) for split in splits},
            sizes={split: int(sizes[split]) for split in splits},
            stored=Columns.put(self._store, columns),
            reasons=reasons,
        )


def open_blocks(
    store: Store,
    blocks: Sequence[CorpusBlock],
    numbers: Iterable[int] | None = None,
    changes: BlockChanges | None = None,
) -> Iterator[OpenBlock]:
    """Yields the blocks with these numbers, or all of them, in order."""
    accounts = changes or BlockChanges()

    def open_block(number: int) -> OpenBlock:
        return OpenBlock(store, number, blocks[number], accounts.ledger_of(blocks[number].source))

    numbers = range(len(blocks)) if numbers is None else numbers
    for opened in prefetch_map(open_block, numbers, store.io_concurrency):
        yield opened
        progress.advance(opened.block.size)


def change_blocks(
    store: Store,
    blocks: Sequence[CorpusBlock],
    change: Callable[[OpenBlock], None],
    numbers: Iterable[int] | None = None,
) -> BlockChanges:
    """Calls `change` on each block in order, and saves what it makes of them."""
    changes = BlockChanges()

    def changed() -> Iterator[OpenBlock]:
        for opened in open_blocks(store, blocks, numbers, changes):
            change(opened)
            yield opened

    list(prefetch_map(lambda opened: opened.save(changes), changed(), store.io_concurrency))
    return changes


GROUP_DOCUMENTS = 1 << 21
GROUP_BLOCKS = 512
# Where every group sends something to every partition, requests grow with the square of this.
MAX_PARTITIONS = 1024


def block_groups(
    blocks: Sequence[CorpusBlock], max_groups: int | None = None, entries: int = 1
) -> list[slice]:
    """Returns groups of consecutive blocks. They are larger if there may be only so many.

    A job that holds several `entries` for each document gets fewer documents.
    """
    sizes = [max(entries * found.block.rows, GROUP_DOCUMENTS // GROUP_BLOCKS) for found in blocks]
    limit = max(GROUP_DOCUMENTS, sum(sizes) // max_groups + 1 if max_groups else 0)
    groups, start, total = [], 0, 0
    for number, size in enumerate(sizes, 1):
        total += size
        if total >= limit or number == len(blocks):
            groups.append(slice(start, number))
            start, total = number, 0
    return groups


class BlockSlice(Struct, frozen=True, gc=False):
    """The documents from row `start` to `stop` of a block that belong to one split."""

    selected: CorpusBlock
    split: int
    start: int
    stop: int

    def fingerprint(self) -> object:
        return self.selected.fingerprint(), self.split, self.start, self.stop

    def blobs(self) -> list[Blob]:
        return self.selected.blobs()

    def rows_among(self, splits: NDArray[np.uint8]) -> Rows:
        return self.start + np.flatnonzero(splits[self.start : self.stop] == self.split)

    def read_rows(self, store: Store) -> Rows:
        return self.rows_among(self.selected.read_splits(store))

    def read_texts(self, store: Store) -> Texts:
        return self.selected.block.read_texts(store, self.read_rows(store))

    def read_parts(self, store: Store) -> pa.Array:
        return self.selected.block.read(store, PARTS)[PARTS].take(self.read_rows(store))


class ShardPlan(Struct, frozen=True):
    """The documents of one shard, before they are encoded."""

    label: str
    source: int
    split: int
    slices: Blob  # Its list of `BlockSlice`, which for a large corpus would swamp the flow.
    documents_hash: str
    document_count: int
    text_bytes: int
    first_file: int
    origins: Blob
    bucket: int | None = None

    def fingerprint(self) -> str:
        """Identifies it by its documents, so that it is encoded once, wherever they lie."""
        return self.documents_hash

    def read_slices(self, store: Store) -> list[BlockSlice]:
        return store.get_record(self.slices, list[BlockSlice])
