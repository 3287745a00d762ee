"""shard: cuts each source's part of each split into shards, where the documents' hashes say."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.documents.texts import Texts, chosen
from tokenmill.format.details import origins_of
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Block, read_members, read_rows, read_texts
from tokenmill.stages.build import Build, timed
from tokenmill.stages.extract import Part
from tokenmill.stages.jobs import Job, receipt_path
from tokenmill.stages.select import Selected, read_verdicts
from tokenmill.threads import prefetch_map


class Piece(Struct, frozen=True):
    """The rows from `start` to `stop` of a block that have the shard's split as their verdict."""

    block: Block
    verdicts: Blob
    start: int
    stop: int


class Plan(Struct, frozen=True):
    source: int
    split: int
    key: str  # of its documents' hashes
    pieces: list[Piece]
    count: int
    size: int
    first_file: int
    origins: Blob


class Plans(Struct, frozen=True):
    shards: list[Plan]


class Planned(NamedTuple):
    plan: Plan
    label: str
    receipt: str


class _Documents(NamedTuple):
    hashes: NDArray[np.uint64]
    lengths: NDArray[np.int32]
    parts: NDArray[np.int64]
    rows: NDArray[np.int64]
    files: NDArray[np.int64]
    members: NDArray[np.object_]
    records: NDArray[np.int64]

    def between(self, start: int, stop: int | None) -> "_Documents":
        return _Documents._make(column[start:stop] for column in self)


@timed("shard")
def shard(build: Build, selected: Selected) -> list[Planned]:
    selection, size = selected.selection, build.recipe.shard_size
    judged = list(zip(selected.parts, selection.verdicts, selection.present, strict=True))
    jobs = []
    for split, split_name in enumerate(selected.splits):
        for source, text in enumerate(selected.sources):
            parts = [(p, v) for p, v, present in judged if p.source == source and split in present]
            if parts:
                work = partial(plan_shards, build.store, build.dataset_path, parts, split, size)
                receipt = receipt_path("shard", build.dataset_path, parts, split, size)
                label = f"{text.listing.source.label}/{split_name}"
                read = sum(part.block.size for part, _ in parts)
                jobs.append(Job(label, work, Plans, receipt, read, [selected.receipt]))
    return [
        Planned(plan, f"{job.label}, shard {number}", job.receipt or "")
        for job, plans in zip(jobs, build.run("shard", jobs), strict=True)
        for number, plan in enumerate(plans.shards, 1)
    ]


def first_cut(hashes: NDArray[np.uint64], ends: NDArray[np.int64], most: int) -> int:
    """How many documents the next shard takes, given where each ends in bytes.

    It ends at the first document whose hash is the least within a quarter of `most` on both sides.
    That depends on its neighbours alone, so the cuts fall back into step soon after a change.
    """
    reach = max(1, most // 4)
    low, high = np.searchsorted(ends, [reach, most + 1]).tolist()
    if low == high:  # the next document is too long to fit, or needs a shard of its own
        return max(1, int(high))
    # Such a document is also the least of any stretch of that length that it lies in.
    edges = np.searchsorted(ends, [*range(reach, most + 1, reach), most + 1]).tolist()
    for start, stop in itertools.pairwise(edges):
        if start < stop:
            least = start + int(hashes[start:stop].argmin())
            first, last = np.searchsorted(ends, [ends[least] - reach + 1, ends[least] + reach])
            if first + hashes[first:last].argmin() == least:
                return int(least) + 1
    return int(low + hashes[low:high].argmin() + 1)


def _shards(stream: Iterable[_Documents], most: int) -> Iterator[_Documents]:
    held: list[_Documents] = []
    size = 0
    for documents in itertools.chain(stream, [None]):
        if documents is not None:
            held.append(documents)
            size += int(documents.lengths.sum(dtype=np.int64))
            if size < 4 * most:
                continue
        rest = _Documents._make(map(np.concatenate, zip(*held, strict=True)))
        ends = np.cumsum(rest.lengths, dtype=np.int64)
        start = done = 0
        # A cut looks ahead. So until the stream ends, it waits for that much to be there.
        while size - done > (most if documents is None else 2 * most):
            stop = int(np.searchsorted(ends, done + 2 * most)) + 1
            stop = start + first_cut(rest.hashes[start:stop, 1], ends[start:stop] - done, most)
            yield rest.between(start, stop)
            start, done = stop, int(ends[stop - 1])
        held, size = [rest.between(start, None)], size - done
    if size:
        yield held[0]


def plan_shards(
    store: str, dataset_path: str, parts: list[tuple[Part, Blob]], split: int, most: int
) -> Plans:
    def documents_of(number: int) -> _Documents:
        part, verdicts = parts[number]
        table = read_rows(store, part.block)
        rows = np.flatnonzero(read_verdicts(store, verdicts) == split)
        progress.advance(part.block.size)
        return _Documents(
            table.hashes[rows],
            table.lengths[rows],
            np.full(len(rows), number),
            rows,
            table.files[rows].astype(np.int64) + part.first_file,
            read_members(store, part.block, table)[rows],
            table.records[rows],
        )

    def plan(shard: _Documents) -> Plan:
        firsts = np.flatnonzero(np.diff(shard.parts, prepend=-1))
        lasts = np.append(firsts[1:], len(shard.rows)) - 1
        spans: Any = shard.parts[firsts], shard.rows[firsts], shard.rows[lasts] + 1
        first_file = int(shard.files[0])
        origins = origins_of(shard.files - first_file, shard.members, shard.records)
        return Plan(
            parts[0][0].source,
            split,
            hashlib.sha256(shard.hashes.astype("<u8").tobytes()).hexdigest(),
            [
                Piece(parts[n][0].block, parts[n][1], a, b)
                for n, a, b in np.transpose(spans).tolist()
            ],
            len(shard.rows),
            int(shard.lengths.sum(dtype=np.int64)),
            first_file,
            blobs.put_detail(store, dataset_path, "origins.json", msgspec.json.encode(origins)),
        )

    width = storage.io_concurrency(store)
    stream = prefetch_map(documents_of, range(len(parts)), width)
    return Plans(list(prefetch_map(plan, _shards(stream, most), width)))


def texts_in(store: str, piece: Piece, split: int) -> Texts:
    wanted = read_verdicts(store, piece.verdicts)[piece.start : piece.stop] == split
    return chosen(read_texts(store, piece.block)[piece.start : piece.stop], wanted)
