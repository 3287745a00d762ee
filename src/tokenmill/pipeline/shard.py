"""shard: cuts each source's part of each split into shards, where the documents' hashes say.

Each group of blocks finds its candidates for a cut, one job chooses among those, and each run of
shards is then planned by a job of its own.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.job import Job
from tokenmill.corpus.ledger import Ledger
from tokenmill.corpus.selection import (
    TRAIN,
    BlockSlice,
    OpenBlock,
    ShardPlan,
    block_groups,
    open_blocks,
)
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset.buckets import bucket_name, curve_problem
from tokenmill.dataset.details import origins_of
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import BucketRecord
from tokenmill.display import byte_size, counted
from tokenmill.errors import InputError
from tokenmill.parallel import prefetch_map
from tokenmill.pipeline.build import Build
from tokenmill.recipe import Recipe
from tokenmill.steps.buckets import SourceBuckets
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.redact import Redact, redacted


class CutCandidates(NamedTuple):
    """Those of some consecutive documents at which a shard may end. Both counts start at them."""

    hashes: NDArray[np.uint64]
    byte_ends: NDArray[np.int64]
    document_ends: NDArray[np.int64]


def _reach(shard_size: int) -> int:
    return max(1, shard_size // 4)


def first_cut(hashes: NDArray[np.uint64], ends: NDArray[np.int64], shard_size: int) -> int:
    """Returns how many documents the next shard takes, given the byte at which each ends.

    The shard ends at the first document whose hash is the least within a quarter of `shard_size`
    on both sides. That depends on its neighbours alone, so after a change to the corpus the cuts
    soon fall where they fell before.
    """
    reach = _reach(shard_size)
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


def cut_candidates(
    hashes: NDArray[np.uint64], lengths: NDArray[np.int32], shard_size: int
) -> CutCandidates:
    """Keeps the few documents that `first_cut` could choose, wherever the shard before them ends.

    It chooses the least hash in a stretch of at least `reach` bytes. Divide the text into cells of
    that size, and such a stretch holds a start or an end of each cell that it touches. So its least
    hash is also the least from that start, or up to that end.
    """
    ends = np.cumsum(lengths, dtype=np.int64)
    edges = np.flatnonzero(np.diff(ends // _reach(shard_size))) + 1
    is_candidate = np.ones(len(ends), bool)
    for start, stop in itertools.pairwise([0, *edges.tolist(), len(ends)]):
        if stop - start > 2:
            cell = hashes[start:stop]
            from_start, to_end = np.minimum.accumulate(cell), np.minimum.accumulate(cell[::-1])
            is_candidate[start:stop] = (cell == from_start) | (cell == to_end[::-1])
    rows = np.flatnonzero(is_candidate)
    return CutCandidates(hashes[rows], ends[rows], rows + 1)


def shard_ends(parts: Iterable[CutCandidates], shard_size: int) -> Iterator[int]:
    """Yields how many documents lie before the end of each shard."""
    hashes, ends, documents = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64)
    size = count = done = 0
    for part in itertools.chain(parts, [None]):
        if part is not None:
            hashes = np.append(hashes, part.hashes)
            ends = np.append(ends, part.byte_ends + size)
            documents = np.append(documents, part.document_ends + count)
            size, count = int(ends[-1]), int(documents[-1])
        # A cut looks ahead, so until the last part has come it needs two shards of text.
        while size - done > (shard_size if part is None else 2 * shard_size):
            stop = int(np.searchsorted(ends, done + 2 * shard_size)) + 1
            taken = first_cut(hashes[:stop], ends[:stop] - done, shard_size)
            yield int(documents[taken - 1])
            done = int(ends[taken - 1])
            hashes, ends, documents = hashes[taken:], ends[taken:], documents[taken:]
    if size > done:
        yield count


class _DocumentTable(NamedTuple):
    """Consecutive documents of one source and split, from any number of blocks."""

    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    blocks: NDArray[np.int64]
    rows: NDArray[np.int64]
    files: NDArray[np.int64]
    members: NDArray[np.object_]
    records: NDArray[np.int64]
    ids: NDArray[np.object_]  # Empty if the source has no `id_field`.

    def between(self, start: int, stop: int | None) -> "_DocumentTable":
        return _DocumentTable._make(column[start:stop] for column in self)


class _SourcePart(NamedTuple):
    """What one source, or one of its buckets, has of one split."""

    label: str
    slices: list[BlockSlice]
    documents: list[int]  # Of each slice.
    size: int
    bucket: int | None = None

    def groups(self) -> list[slice]:
        return block_groups([part.selected for part in self.slices])


class Shards(NamedTuple):
    plans: list[ShardPlan]
    buckets: list[list[BucketRecord]]  # Of each source.


class PlanShardsJob(Job[list[ShardPlan]], frozen=True):
    """Plans a run of shards whose cuts are known."""

    stage = "shard"
    kind = "plan shards"
    activity = "Planning shards"

    dataset: str
    label: str
    slices: list[BlockSlice]
    bucket: int | None
    cuts: list[int]  # Its slices' documents before each shard, and up to the last one's end.
    first_number: int
    redactions: list[Redact]  # They apply to the names and ids in the origins, too.

    def describe(self) -> str:
        return f"{self.label}, from shard {self.first_number:,}"

    def input_bytes(self) -> int:
        return sum(part.selected.block.size for part in self.slices)

    def run(self, store: Store) -> list[ShardPlan]:
        numbers, concurrency = range(len(self.slices)), store.io_concurrency
        tables = prefetch_map(partial(self._documents_in, store), numbers, concurrency)
        shards = enumerate(_between_cuts(tables, self.cuts), self.first_number)
        return list(prefetch_map(lambda s: self._plan(store, *s), shards, concurrency))

    def _documents_in(self, store: Store, number: int) -> _DocumentTable:
        block = OpenBlock(store, number, self.slices[number].selected, Ledger())
        rows, ids = self.slices[number].rows_among(block.splits), block.block.read_ids(store)
        progress.advance(block.block.size)
        return _DocumentTable(
            hashes=block.hashes[rows],
            lengths=block.lengths[rows],
            blocks=np.full(len(rows), number),
            rows=rows,
            files=block.origins.files[rows].astype(np.int64) + block.selected.first_file,
            members=block.origins.members[rows],
            records=block.origins.records[rows],
            ids=np.array(ids, object)[rows] if ids else np.empty(0, object),
        )

    def _part_of(self, number: int, start: int, stop: int) -> BlockSlice:
        selected, split = self.slices[number].selected, self.slices[number].split
        return BlockSlice(
            replace(selected, block=selected.block.without_wording()), split, start, stop
        )

    def _plan(self, store: Store, number: int, shard: _DocumentTable) -> ShardPlan:
        firsts = np.flatnonzero(np.diff(shard.blocks, prepend=-1))
        lasts = np.append(firsts[1:], len(shard.rows)) - 1
        spans = np.transpose([shard.blocks[firsts], shard.rows[firsts], shard.rows[lasts] + 1])
        slices = [self._part_of(*span) for span in spans.tolist()]
        first_file = int(shard.files[0])
        origins = origins_of(
            shard.files - first_file, shard.members, shard.records, shard.ids.tolist()
        )
        if self.redactions:
            for names in (origins.member, origins.ids):
                names[:] = [name and redacted(name, self.redactions) for name in names]
        return ShardPlan(
            label=f"{self.label}, shard {number}",
            source=self.slices[0].selected.source,
            split=self.slices[0].split,
            slices=store.put_record(slices),
            bucket=self.bucket,
            documents_hash=sha256(shard.hashes.astype("<u8").tobytes()),
            document_count=len(shard.rows),
            text_bytes=int(shard.lengths.sum(dtype=np.int64)),
            first_file=first_file,
            origins=store.put_detail(self.dataset, "origins.json", msgspec.json.encode(origins)),
        )


class FindCandidatesJob(Job[Blob], frozen=True):
    stage = "shard"
    kind = "cut candidates"
    activity = "Finding cuts"

    slices: list[BlockSlice]
    shard_size: int

    def describe(self) -> str:
        return f"possible cuts in {byte_size(self.input_bytes())}"

    def input_bytes(self) -> int:
        return sum(part.selected.block.size for part in self.slices)

    def run(self, store: Store) -> Blob:
        hashes, lengths = [], []
        for block in open_blocks(store, [part.selected for part in self.slices]):
            rows = self.slices[block.number].rows_among(block.splits)
            hashes.append(block.hashes[rows, 1])
            lengths.append(block.lengths[rows])
        found = cut_candidates(np.concatenate(hashes), np.concatenate(lengths), self.shard_size)
        return store.put_arrays(*found)


class ChooseCutsJob(Job[list[int]], frozen=True):
    """The one serial pass, since each cut depends on the one before it."""

    stage = "shard"
    kind = "choose cuts"
    activity = "Finding cuts"

    label: str
    candidates: list[Blob]
    shard_size: int

    def describe(self) -> str:
        return f"cuts of {self.label}"

    def run(self, store: Store) -> list[int]:
        parts = prefetch_map(store.get_arrays, self.candidates, store.io_concurrency)
        return list(shard_ends(map(CutCandidates._make, parts), self.shard_size))


def shard(build: Build, selection: Selection) -> Shards:
    runner, size = build.runner, build.recipe.shard_size
    with runner.stage("shard"):
        steps = [source.buckets_step() for source in build.recipe.sources]
        divided = {n: step.divide(selection, n) for n, step in enumerate(steps) if step.buckets}
        _require_sound_curves(build.recipe, divided)
        parts = [
            p for split in range(len(selection.splits)) for p in _parts(selection, split, divided)
        ]
        long = [part for part in parts if part.size > size]  # The others have no cut to be found.
        candidates = runner.map_groups(
            [[FindCandidatesJob(p.slices[group], size) for group in p.groups()] for p in long]
        )
        choices = [
            ChooseCutsJob(p.label, own, size) for p, own in zip(long, candidates, strict=True)
        ]
        ends = dict(zip((p.label for p in long), runner.map(choices), strict=True))
        jobs = [
            job for p in parts for job in _planning_jobs(build, selection, p, ends.get(p.label))
        ]
        plans = [plan for own in runner.map(jobs) for plan in own]
    buckets = [divided[n].records if n in divided else [] for n in range(len(steps))]
    in_buckets = f" in {counted(sum(map(len, buckets)), 'bucket')}" if divided else ""
    runner.end_stage("shard", counted(len(plans), "shard") + in_buckets)
    return Shards(plans, buckets)


def _require_sound_curves(recipe: Recipe, divided: dict[int, SourceBuckets]) -> None:
    for source, (records, runs) in divided.items():
        name, sizes = recipe.sources[source].label, [0] * len(records)
        for run in runs:
            sizes[run.bucket] += run.size * (run.documents.split == TRAIN)
        for number, phase in enumerate(recipe.mixture):
            if name in phase.repeat and (
                problem := curve_problem(records, sizes, phase.repeat[name])
            ):
                raise InputError(f"mixture[{number}].repeat.{name} {problem}. Correct it.")


def _parts(
    selection: Selection, split: int, divided: dict[int, SourceBuckets]
) -> Iterator[_SourcePart]:
    for source, some in itertools.groupby(selection.blocks_in(split), lambda block: block.source):
        label, blocks = f"{selection.sources[source].name}/{selection.splits[split]}", list(some)
        if source not in divided:
            yield _SourcePart(
                label,
                [BlockSlice(selected, split, 0, selected.block.rows) for selected in blocks],
                [selected.splits.documents[split] for selected in blocks],
                sum(selected.splits.sizes[split] for selected in blocks),
            )
            continue
        records, all_runs = divided[source]
        runs = sorted((r for r in all_runs if r.documents.split == split), key=lambda r: r.bucket)
        for bucket, found in itertools.groupby(runs, lambda run: run.bucket):
            own = list(found)
            yield _SourcePart(
                f"{label}/{bucket_name(records[bucket].key)}",
                [run.documents for run in own],
                [run.documents.stop - run.documents.start for run in own],
                sum(run.size for run in own),
                bucket,
            )


def _planning_jobs(
    build: Build, selection: Selection, part: _SourcePart, ends: list[int] | None
) -> Iterator[PlanShardsJob]:
    """Yields a job for the shards that start in each group of blocks."""
    starts = [0, *itertools.accumulate(part.documents)]
    cuts = [0, *(ends or starts[-1:])]
    for group in part.groups():
        first, last = bisect_left(cuts, starts[group.start]), bisect_left(cuts, starts[group.stop])
        if first < last:
            low, high = bisect_right(starts, cuts[first]) - 1, bisect_left(starts, cuts[last])
            yield PlanShardsJob(
                dataset=build.recipe.name,
                label=part.label,
                slices=part.slices[low:high],
                bucket=part.bucket,
                cuts=[cut - starts[low] for cut in cuts[first : last + 1]],
                first_number=first + 1,
                redactions=selection.sources[part.slices[0].selected.source].listing.redactions(),
            )


def _between_cuts(tables: Iterator[_DocumentTable], cuts: list[int]) -> Iterator[_DocumentTable]:
    table, first = next(tables), 0  # The number of the table's first document.
    for start, stop in itertools.pairwise(cuts):
        parts = [table.between(start - first, stop - first)]
        while first + len(table.rows) < stop:
            first, table = first + len(table.rows), next(tables)
            parts.append(table.between(0, stop - first))
        yield _DocumentTable._make(map(np.concatenate, zip(*parts, strict=True)))
