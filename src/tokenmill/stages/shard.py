"""shard: cuts each source's part of each split into shards, where the documents' hashes say.

One job does it for a small part. For a large one, each group of blocks finds its candidates for a
cut, one job chooses among those, and each run of shards is then planned by a job of its own.
"""

import hashlib
import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.cleaning.redact import Redact, redacted, redactions_in
from tokenmill.display import byte_size
from tokenmill.documents.fields import ID
from tokenmill.documents.texts import Texts, filter_texts
from tokenmill.format.details import origins_of
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import MapJobs
from tokenmill.recipe import Recipe
from tokenmill.selectors.groups import block_groups
from tokenmill.selectors.selector import Selection
from tokenmill.selectors.verdicts import SelectedBlock, VerdictChanges, open_blocks
from tokenmill.stages.cuts import CutCandidates, cut_candidates, shard_ends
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
        return filter_texts(self.selected.block.read_texts(store, self.start, self.stop), wanted)

    def read_rows(self, store: Store) -> NDArray[np.intp]:
        """Returns the rows of its documents in the block."""
        verdicts = self.selected.read_verdicts(store)[self.start : self.stop]
        return self.start + np.flatnonzero(verdicts == self.split)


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
    ids: NDArray[np.object_]  # This is empty if the source has no `id_field`.

    def between(self, start: int, stop: int | None) -> "_DocumentTable":
        return _DocumentTable._make(column[start:stop] for column in self)


class ShardJob(Job[list[ShardPlan]], frozen=True):
    stage = "shard"

    dataset: str
    label: str
    blocks: list[SelectedBlock]
    split: int
    shard_size: int
    redactions: list[Redact]  # These apply to the names and ids in the origins, too.

    def describe(self) -> str:
        return self.label

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def run(self, store: Store) -> list[ShardPlan]:
        tables = list(self._tables(store))
        hashes, lengths = zip(*((t.hashes[:, 1], t.lengths) for t in tables), strict=True)
        found = cut_candidates(np.concatenate(hashes), np.concatenate(lengths), self.shard_size)
        return self._plans(store, tables, [0, *shard_ends([found], self.shard_size)], 1)

    def _tables(self, store: Store) -> Iterator[_DocumentTable]:
        numbers = range(len(self.blocks))
        return prefetch_map(partial(self._documents_in, store), numbers, store.io_concurrency)

    def _plans(
        self, store: Store, tables: Iterable[_DocumentTable], cuts: list[int], first_number: int
    ) -> list[ShardPlan]:
        shards = enumerate(_between_cuts(iter(tables), cuts), first_number)
        return list(prefetch_map(lambda s: self._plan(store, *s), shards, store.io_concurrency))

    def _documents_in(self, store: Store, number: int) -> _DocumentTable:
        selected = self.blocks[number]
        table = selected.block.read_table(store)
        rows = np.flatnonzero(selected.read_verdicts(store) == self.split)
        ids = selected.block.read_fields(store).get(ID)
        progress.advance(selected.block.size)
        return _DocumentTable(
            table.hashes[rows],
            table.lengths[rows],
            np.full(len(rows), number),
            rows,
            table.files[rows].astype(np.int64) + selected.first_file,
            selected.block.read_members(store, table)[rows],
            table.records[rows],
            np.array(ids, object)[rows] if ids else np.empty(0, object),
        )

    def _plan(self, store: Store, number: int, shard: _DocumentTable) -> ShardPlan:
        firsts = np.flatnonzero(np.diff(shard.blocks, prepend=-1))
        lasts = np.append(firsts[1:], len(shard.rows)) - 1
        spans = np.transpose([shard.blocks[firsts], shard.rows[firsts], shard.rows[lasts] + 1])
        first_file = int(shard.files[0])
        origins = origins_of(
            shard.files - first_file, shard.members, shard.records, shard.ids.tolist()
        )
        if self.redactions:
            for names in (origins.member, origins.ids):
                names[:] = [name and redacted(name, self.redactions) for name in names]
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


class ShardRunJob(ShardJob, frozen=True):
    """Plans a run of shards whose cuts are known."""

    cuts: list[int]  # These count its blocks' documents before each shard, and to the last's end.
    first_number: int

    def describe(self) -> str:
        return f"{self.label}, from shard {self.first_number:,}"

    def run(self, store: Store) -> list[ShardPlan]:
        return self._plans(store, self._tables(store), self.cuts, self.first_number)


class FindCandidatesJob(Job[Blob], frozen=True):
    stage = "shard"

    blocks: list[SelectedBlock]
    split: int
    shard_size: int

    def describe(self) -> str:
        return f"possible cuts in {byte_size(self.input_bytes())}"

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def run(self, store: Store) -> Blob:
        hashes, lengths = [], []
        for block in open_blocks(store, self.blocks, VerdictChanges()):
            hashes.append(block.table.hashes[block.verdicts == self.split, 1])
            lengths.append(block.table.lengths[block.verdicts == self.split])
        found = cut_candidates(np.concatenate(hashes), np.concatenate(lengths), self.shard_size)
        return store.put_arrays(*found)


class ChooseCutsJob(Job[list[int]], frozen=True):
    """The one serial pass, since each cut depends on the one before it."""

    stage = "shard"

    label: str
    candidates: list[Blob]
    shard_size: int

    def describe(self) -> str:
        return f"cuts of {self.label}"

    def run(self, store: Store) -> list[int]:
        parts = prefetch_map(store.get_arrays, self.candidates, store.io_concurrency)
        return list(shard_ends(map(CutCandidates._make, parts), self.shard_size))


def cut_into_shards(recipe: Recipe, selection: Selection, map_jobs: MapJobs) -> list[ShardPlan]:
    wholes = []
    for split, split_name in enumerate(selection.splits):
        by_source = itertools.groupby(selection.blocks_in(split), lambda block: block.source)
        for source, blocks in by_source:
            label = f"{selection.sources[source].name}/{split_name}"
            redactions = redactions_in(recipe.sources[source].cleaning_steps())
            fields = recipe.name, label, list(blocks), split, recipe.shard_size
            wholes.append(ShardJob(*fields, redactions))
    cuts = _cuts_of_large(wholes, map_jobs)
    jobs = [
        job
        for whole in wholes
        for job in (_runs_of(whole, cuts[whole.label]) if whole.label in cuts else [whole])
    ]
    return [plan for plans in map_jobs(jobs) for plan in plans]


def _cuts_of_large(wholes: list[ShardJob], map_jobs: MapJobs) -> dict[str, list[int]]:
    """Returns, by label, where the shards end for each job that has several groups of blocks."""
    large = [(whole, groups) for whole in wholes if len(groups := block_groups(whole.blocks)) > 1]
    searches = [
        FindCandidatesJob(whole.blocks[group], whole.split, whole.shard_size)
        for whole, groups in large
        for group in groups
    ]
    found = iter(map_jobs(searches))
    choices = [
        ChooseCutsJob(whole.label, list(itertools.islice(found, len(groups))), whole.shard_size)
        for whole, groups in large
    ]
    return {job.label: ends for job, ends in zip(choices, map_jobs(choices), strict=True)}


def _runs_of(whole: ShardJob, ends: list[int]) -> Sequence[ShardJob]:
    """Returns a job for the shards that start in each group of blocks."""
    counts = (selected.verdicts.documents[whole.split] for selected in whole.blocks)
    starts, cuts, jobs = [0, *itertools.accumulate(counts)], [0, *ends], []
    for group in block_groups(whole.blocks):
        first, last = bisect_left(cuts, starts[group.start]), bisect_left(cuts, starts[group.stop])
        if first < last:
            low, high = bisect_right(starts, cuts[first]) - 1, bisect_left(starts, cuts[last])
            own = [cut - starts[low] for cut in cuts[first : last + 1]]
            fields = whole.dataset, whole.label, whole.blocks[low:high], whole.split
            jobs.append(ShardRunJob(*fields, whole.shard_size, whole.redactions, own, first + 1))
    return jobs


def _between_cuts(tables: Iterator[_DocumentTable], cuts: list[int]) -> Iterator[_DocumentTable]:
    table, first = next(tables), 0  # This is the number of the table's first document.
    for start, stop in itertools.pairwise(cuts):
        parts = [table.between(start - first, stop - first)]
        while first + len(table.rows) < stop:
            first, table = first + len(table.rows), next(tables)
            parts.append(table.between(0, stop - first))
        yield _DocumentTable._make(map(np.concatenate, zip(*parts, strict=True)))
