"""shard: cuts each source's part of each split into shards, where the documents' hashes say."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.documents.texts import Texts, filter_texts
from tokenmill.format.details import origins_of
from tokenmill.jobs.job import Job
from tokenmill.recipe import Recipe
from tokenmill.selectors.selector import Selection
from tokenmill.selectors.verdicts import SelectedBlock
from tokenmill.store.store import Blob, Store
from tokenmill.threads import prefetch_map


class BlockSlice(Struct, frozen=True):
    """The documents from row `start` to `stop` of a block that belong to one split."""

    selected: SelectedBlock
    split: int
    start: int
    stop: int

    def read_texts(self, store: Store) -> Texts:
        wanted = self.selected.read_verdicts(store)[self.start : self.stop] == self.split
        return filter_texts(self.selected.block.read_texts(store)[self.start : self.stop], wanted)


class ShardPlan(Struct, frozen=True):
    """The documents of one shard, before they are encoded."""

    label: str
    source: int
    split: int
    slices: list[BlockSlice]
    documents_hash: str
    document_count: int
    text_bytes: int
    first_file: int
    origins: Blob

    def fingerprint(self) -> str:
        """Identifies it by its documents, so that it is encoded once, wherever they lie."""
        return self.documents_hash


class _DocumentTable(NamedTuple):
    """Consecutive documents of one source and split, from any number of blocks."""

    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    blocks: NDArray[np.int64]
    rows: NDArray[np.int64]
    files: NDArray[np.int64]
    members: NDArray[np.object_]
    records: NDArray[np.int64]

    def between(self, start: int, stop: int | None) -> "_DocumentTable":
        return _DocumentTable._make(column[start:stop] for column in self)


class ShardJob(Job[list[ShardPlan]], frozen=True):
    stage = "shard"

    dataset: str
    label: str
    blocks: list[SelectedBlock]
    split: int
    shard_size: int

    def describe(self) -> str:
        return self.label

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def run(self, store: Store) -> list[ShardPlan]:
        numbers, concurrency = range(len(self.blocks)), store.io_concurrency
        tables = prefetch_map(partial(self._documents_in, store), numbers, concurrency)
        shards = enumerate(_cut_into_shards(tables, self.shard_size), 1)
        return list(prefetch_map(lambda shard: self._plan(store, *shard), shards, concurrency))

    def _documents_in(self, store: Store, number: int) -> _DocumentTable:
        selected = self.blocks[number]
        table = selected.block.read_table(store)
        rows = np.flatnonzero(selected.read_verdicts(store) == self.split)
        progress.advance(selected.block.size)
        return _DocumentTable(
            table.hashes[rows],
            table.lengths[rows],
            np.full(len(rows), number),
            rows,
            table.files[rows].astype(np.int64) + selected.first_file,
            selected.block.read_members(store, table)[rows],
            table.records[rows],
        )

    def _plan(self, store: Store, number: int, shard: _DocumentTable) -> ShardPlan:
        firsts = np.flatnonzero(np.diff(shard.blocks, prepend=-1))
        lasts = np.append(firsts[1:], len(shard.rows)) - 1
        spans = np.transpose([shard.blocks[firsts], shard.rows[firsts], shard.rows[lasts] + 1])
        first_file = int(shard.files[0])
        origins = origins_of(shard.files - first_file, shard.members, shard.records)
        return ShardPlan(
            f"{self.label}, shard {number}",
            self.blocks[0].source,
            self.split,
            [BlockSlice(self.blocks[n], self.split, *rows) for n, *rows in spans.tolist()],
            hashlib.sha256(shard.hashes.astype("<u8").tobytes()).hexdigest(),
            len(shard.rows),
            int(shard.lengths.sum(dtype=np.int64)),
            first_file,
            store.put_detail(self.dataset, "origins.json", msgspec.json.encode(origins)),
        )


def plan_sharding(recipe: Recipe, selection: Selection) -> list[ShardJob]:
    jobs = []
    for split, split_name in enumerate(selection.splits):
        by_source = itertools.groupby(selection.blocks_in(split), lambda block: block.source)
        for source, blocks in by_source:
            label = f"{selection.sources[source].name}/{split_name}"
            jobs.append(ShardJob(recipe.name, label, list(blocks), split, recipe.shard_size))
    return jobs


def first_cut(hashes: NDArray[np.uint64], ends: NDArray[np.int64], shard_size: int) -> int:
    """Returns how many documents the next shard takes, given the byte at which each ends.

    The shard ends at the first document whose hash is the least within a quarter of `shard_size`
    on both sides. That depends on its neighbours alone, so after a change to the corpus the cuts
    soon fall where they fell before.
    """
    reach = max(1, shard_size // 4)
    low, high = np.searchsorted(ends, [reach, shard_size + 1]).tolist()
    if low == high:  # The next document is too long to fit, or needs a shard of its own.
        return max(1, int(high))
    # Such a document also has the least hash in any stretch of `reach` bytes that holds it.
    edges = np.searchsorted(ends, [*range(reach, shard_size + 1, reach), shard_size + 1]).tolist()
    for start, stop in itertools.pairwise(edges):
        if start < stop:
            least = start + int(hashes[start:stop].argmin())
            first, last = np.searchsorted(ends, [ends[least] - reach + 1, ends[least] + reach])
            if first + hashes[first:last].argmin() == least:
                return int(least) + 1
    return int(low + hashes[low:high].argmin() + 1)


def _cut_into_shards(tables: Iterable[_DocumentTable], shard_size: int) -> Iterator[_DocumentTable]:
    held: list[_DocumentTable] = []
    size = 0
    for table in itertools.chain(tables, [None]):
        if table is not None:
            held.append(table)
            size += int(table.lengths.sum(dtype=np.int64))
            if size < 4 * shard_size:
                continue
        rest = _DocumentTable._make(map(np.concatenate, zip(*held, strict=True)))
        ends = np.cumsum(rest.lengths, dtype=np.int64)
        start = done = 0
        # A cut looks ahead, so until the last table has come it needs two shards of text.
        while size - done > (shard_size if table is None else 2 * shard_size):
            stop = int(np.searchsorted(ends, done + 2 * shard_size)) + 1
            hashes = rest.hashes[start:stop, 1]
            stop = start + first_cut(hashes, ends[start:stop] - done, shard_size)
            yield rest.between(start, stop)
            start, done = stop, int(ends[stop - 1])
        held, size = [rest.between(start, None)], size - done
    if size:
        yield held[0]
