"""Divides a source into buckets by its attributes, so that each can have shards of its own.

A bucket's documents lie all over the source. So its blocks are written once more, in the order of
their buckets, and a shard then reads only its own text.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from tokenmill.corpus.attributes import (
    attribute_column,
    numbers_of,
)
from tokenmill.corpus.batch import TEXT, DocumentBatch, with_columns
from tokenmill.corpus.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    LENGTH,
    Block,
    concat_kept,
    places_as_read,
    put_kept_columns,
    read_kept_columns,
    take_kept,
)
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.ranking import RANK, ranks_of
from tokenmill.corpus.selection import (
    DROPPED,
    BlockSlice,
    CorpusBlock,
    OpenBlock,
    SplitColumn,
    block_groups,
    open_blocks,
)
from tokenmill.corpus.store import Store
from tokenmill.dataset.buckets import value_name
from tokenmill.dataset.manifest import BucketRecord, BucketValue
from tokenmill.display import counted, quoted
from tokenmill.errors import InputError
from tokenmill.settings import Text
from tokenmill.steps.conditions import Finite
from tokenmill.steps.corpus_step import BlocksJob, Selection
from tokenmill.steps.redact import Redact, redacted_column
from tokenmill.steps.step import CorpusStep
from tokenmill.steps.top import Top, first_rows, ranks_at

MAX_BUCKETS = 4096
SORTED_BYTES = 128 << 20  # One job holds this much text.
_SORTED_ROWS = 1 << 19
_RUNS_IN_A_BLOCK = 8  # Each run's shard reads all of the block's columns.

Division = Annotated[int, Field(strict=True, ge=2)] | list[Finite] | Literal["values"]


def _checked(divisions: dict[str, Division]) -> dict[str, Division]:
    for name, edges in divisions.items():
        if isinstance(edges, list) and not (edges and edges == sorted(set(edges))):
            raise ValueError(f"the edges of {quoted(name)} must rise, as in [0.2, 0.9]")
    if math.prod(count_of(own) or 1 for own in divisions.values()) > MAX_BUCKETS:
        raise ValueError(f"a source can have at most {MAX_BUCKETS:,} buckets")
    return dict(sorted(divisions.items()))  # Prefect's database does not keep their order.


def count_of(division: Division) -> int | None:
    """Says how many buckets it gives, unless that depends on the data."""
    if isinstance(division, list):
        return len(division) + 1
    return None if isinstance(division, str) else division


class Axis(Struct, frozen=True):
    """How one attribute divides the documents. One of the three lists is given."""

    attribute: str
    ranks: list[bytes] | None = None  # The lowest of each quantile but the first.
    edges: list[float] | None = None
    values: list[BucketValue] | None = None

    @property
    def keys(self) -> list[BucketValue]:
        if self.values is not None:
            return self.values
        return list(range(len(self.ranks or self.edges or ()) + 1))


class BucketRun(Struct, frozen=True):
    """Consecutive documents of one split and one bucket."""

    bucket: int
    documents: BlockSlice
    size: int


class SortedBlocks(Struct, frozen=True):
    blocks: list[CorpusBlock]
    runs: list[tuple[int, int, int, int, int]]  # Its bucket, block, first row, end and bytes.
    ranges: dict[int, dict[str, tuple[float, float]]]


class SourceBuckets(NamedTuple):
    records: list[BucketRecord]
    runs: list[BucketRun]  # Their buckets count among the records.


class Buckets(CorpusStep):
    name = "buckets"
    place = "source"

    buckets: Annotated[dict[Text, Division], AfterValidator(_checked)] = Field(default={})
    """Attributes by which to divide it. Each has a number of equal shares of the text, a list of
    edges, or the word `values`."""

    def needs(self) -> list[str]:
        return list(self.buckets)

    def ranks_by(self) -> list[str]:
        return [name for name, division in self.buckets.items() if division != "values"]

    def divide(self, selection: Selection, source: int) -> SourceBuckets:
        extracted, blocks = selection.sources[source], selection.blocks[selection.span_of(source)]
        if not selection.left_of(source)[0]:
            return SourceBuckets([], [])
        name, redactions = extracted.name, extracted.listing.redactions()
        axes = [self._axis(selection, blocks, own, redactions) for own in self.buckets]
        shape = [len(axis.keys) for axis in axes]
        if math.prod(shape) > MAX_BUCKETS:
            raise InputError(
                f"Source {quoted(name)} would have over {MAX_BUCKETS:,} buckets, the limit. "
                "Divide it by an attribute with fewer values."
            )
        starts = first_rows(blocks)
        jobs = [
            SortJob(blocks[group], axes, starts[group], redactions, name)
            for group in _groups(blocks)
        ]
        results = selection.runner.map(jobs)
        numbers = sorted({bucket for found in results for bucket in found.ranges})
        records = [
            BucketRecord(
                {a.attribute: a.keys[n] for a, n in zip(axes, _place(own, shape), strict=True)},
                _joined([found.ranges[own] for found in results if own in found.ranges]),
            )
            for own in numbers
        ]
        places, runs = {number: place for place, number in enumerate(numbers)}, []
        for found in results:
            for bucket, block, start, stop, size in found.runs:
                (split,) = (selected := found.blocks[block]).splits.documents
                runs.append(
                    BucketRun(places[bucket], BlockSlice(selected, split, start, stop), size)
                )
        return SourceBuckets(records, runs)

    def _axis(
        self, selection: Selection, blocks: list[CorpusBlock], name: str, redactions: list[Redact]
    ) -> Axis:
        division, runner = self.buckets[name], selection.runner
        if isinstance(division, list):
            return Axis(name, edges=division)
        if isinstance(division, int):

            def sizes_for(total: int) -> list[int]:
                return [total * number // division for number in range(1, division)]

            return Axis(name, ranks=ranks_at(runner, blocks, Top(by=name, share=1), sizes_for))
        jobs = [ValuesJob(blocks[group], name, redactions) for group in block_groups(blocks)]
        found = {value_name(value): value for own in runner.map(jobs) for value in own}
        return Axis(name, values=sorted(found.values(), key=_order_of))


def _place(bucket: int, shape: list[int]) -> list[int]:
    return list(map(int, np.unravel_index(bucket, shape)))


def _order_of(value: BucketValue) -> tuple[int, Any]:
    return (2, 0) if value is None else (isinstance(value, str), value)


def _joined(ranges: list[dict[str, tuple[float, float]]]) -> dict[str, tuple[float, float]]:
    return {
        name: (min(own[name][0] for own in ranges), max(own[name][1] for own in ranges))
        for name in ranges[0]
    }


def _groups(blocks: list[CorpusBlock]) -> Iterator[slice]:
    start = size = rows = 0
    for number, selected in enumerate(blocks, 1):
        size += sum(selected.splits.sizes.values())
        rows += sum(selected.splits.documents.values())
        is_last = number == len(blocks) or blocks[number].split != selected.split
        if is_last or size >= SORTED_BYTES or rows >= _SORTED_ROWS:
            yield from [slice(start, number)] if rows else []
            start, size, rows = number, 0, 0


def _values_in(
    column: pa.Array, redactions: list[Redact]
) -> tuple[list[BucketValue], NDArray[np.int64]]:
    """Returns a column's distinct values, as they may be published, and each row's among them."""
    if column.null_count == len(column):
        return [None], np.zeros(len(column), np.int64)
    encoded = redacted_column(column, redactions).dictionary_encode("encode")
    values = plain_values(encoded.dictionary)
    finite = [None if isinstance(v, float) and not math.isfinite(v) else v for v in values]
    return finite, np.asarray(encoded.indices)


class ValuesJob(BlocksJob[list[BucketValue]], frozen=True):
    stage = "shard"
    kind = "values"
    activity = "Finding buckets"

    attribute: str
    redactions: list[Redact]

    def run(self, store: Store) -> list[BucketValue]:
        found: dict[str, BucketValue] = {}
        for block in open_blocks(store, self.blocks):
            column = block.block.read_attribute(store, self.attribute)
            if len(column := column.filter(block.splits != DROPPED)):
                found |= {value_name(v): v for v in _values_in(column, self.redactions)[0]}
            if len(found) > MAX_BUCKETS:
                break
        return list(itertools.islice(found.values(), MAX_BUCKETS + 1))


class SortJob(BlocksJob[SortedBlocks], frozen=True):
    stage = "shard"
    kind = "sort into buckets"
    activity = "Sorting into buckets"
    unkeyed = ("source",)

    axes: list[Axis]
    first_rows: list[int]
    redactions: list[Redact]
    source: str

    def run(self, store: Store) -> SortedBlocks:
        opened = open_blocks(store, self.blocks)
        parts = [self._documents(store, b) for b in opened if b.selected.splits.documents]
        table = concat_kept(parts)
        del parts
        splits, buckets = table["split"].to_numpy(), table["bucket"].to_numpy()
        order = np.lexsort((buckets, splits))
        found = SortedBlocks([], [], self._ranges(table, buckets))
        lengths = table[LENGTH].to_numpy().astype(np.int64)
        for rows in _in_blocks(order, splits, buckets, lengths):
            edges = [0, *(np.flatnonzero(np.diff(buckets[rows])) + 1).tolist(), len(rows)]
            for start, stop in itertools.pairwise(edges):
                bucket, size = int(buckets[rows[start]]), int(lengths[rows[start:stop]].sum())
                found.runs.append((bucket, len(found.blocks), start, stop, size))
            batch = take_kept(table.drop_columns(["split", "bucket"]), rows)
            found.blocks.append(self._placed(put_kept_columns(store, batch), int(splits[rows[0]])))
        return found

    def _placed(self, block: Block, split: int) -> CorpusBlock:
        first, splits = self.blocks[0], SplitColumn({split: block.rows}, {split: block.size})
        return CorpusBlock(block, first.source, first.first_file, first.split, splits)

    def _documents(self, store: Store, block: OpenBlock) -> DocumentBatch:
        rows = np.flatnonzero(block.splits != DROPPED)
        places = [self._places(store, axis, block, rows) for axis in self.axes]
        found = read_kept_columns(store, block.block).take(rows)
        later = block.selected.first_file - self.blocks[0].first_file
        columns = {
            "file": pc.add(found["file"], pa.scalar(later, pa.int32())),
            "split": pa.array(block.splits[rows]),
            "bucket": pa.array(np.ravel_multi_index(places, [len(a.keys) for a in self.axes])),
            TEXT: block.block.read_texts(store, rows),
        }
        return with_columns(found, columns | places_as_read(block.block, found, rows))

    def _places(
        self, store: Store, axis: Axis, block: OpenBlock, rows: NDArray[np.intp]
    ) -> NDArray[np.intp]:
        column = block.block.read_attribute(store, axis.attribute).take(rows)
        if axis.values is not None:
            known = {value_name(value): number for number, value in enumerate(axis.values)}
            values, places = _values_in(column, self.redactions)
            return np.array([known[value_name(value)] for value in values])[places]
        numbers = numbers_of(column, axis.attribute)
        if lacking := np.count_nonzero(~np.isfinite(numbers)):
            raise InputError(
                f"Source {quoted(self.source)} has {counted(int(lacking), 'document')} or more "
                f"with no number for {quoted(axis.attribute)}, which no bucket can hold. Give them "
                "one in a python step, or drop them with a `where` step."
            )
        if axis.edges:
            return np.searchsorted(axis.edges, numbers, "right")
        whole = np.zeros(block.block.rows)
        whole[rows] = numbers
        ranks = ranks_of(whole, block, self.first_rows[block.number])[rows]
        return np.array(axis.ranks, RANK).searchsorted(ranks, "right")

    def _ranges(
        self, table: pa.Table, buckets: NDArray[np.int64]
    ) -> dict[int, dict[str, tuple[float, float]]]:
        order = np.argsort(buckets, kind="stable")
        present, starts = np.unique(buckets[order], return_index=True)
        ranges: dict[int, dict[str, tuple[float, float]]] = {n: {} for n in present.tolist()}
        for name in (axis.attribute for axis in self.axes if axis.values is None):
            column = table[attribute_column(name)].chunk(0)
            numbers = numbers_of(column, name)[order]
            least, most = (how.reduceat(numbers, starts) for how in (np.minimum, np.maximum))
            for own, pair in zip(
                ranges.values(), np.transpose([least, most]).tolist(), strict=True
            ):
                own[name] = tuple(pair)
        return ranges


def _in_blocks(
    order: NDArray[np.intp],
    splits: NDArray[np.uint8],
    buckets: NDArray[np.int64],
    lengths: NDArray[np.int64],
) -> Iterator[NDArray[np.intp]]:
    """Cuts sorted rows into blocks, each of one split and a few buckets."""
    for rows in np.split(order, np.flatnonzero(np.diff(splits[order])) + 1):
        run_starts = np.flatnonzero(np.diff(buckets[rows])) + 1
        for some in np.split(rows, run_starts[_RUNS_IN_A_BLOCK - 1 :: _RUNS_IN_A_BLOCK]):
            before = np.cumsum(lengths[some]) - lengths[some]
            numbers = before // BLOCK_BYTES + np.arange(len(some)) // BLOCK_ROWS
            yield from np.split(some, np.flatnonzero(np.diff(numbers)) + 1)
