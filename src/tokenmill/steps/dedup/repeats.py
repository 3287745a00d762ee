"""Cuts repeated lines and passages out of the train documents. Both are sought in the uncut text.

Each block's lines and windows are hashed once. Each group of blocks settles its own repeats, and
sends one entry for each hash to that hash's partition, so a text that stands everywhere fills none.
Matched windows that overlap form a run. A run may begin and end up to a fifth of a window short of
its passage, so the text around the earlier copy is fetched and compared, which also verifies it.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.blocks import Block, Rows
from tokenmill.corpus.job import Job
from tokenmill.corpus.ledger import Ledger, StepTally
from tokenmill.corpus.selection import (
    DROPPED,
    MAX_PARTITIONS,
    BlockChanges,
    CorpusBlock,
    OpenBlock,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import (
    Blob,
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    ranges_of,
    read_partition,
)
from tokenmill.corpus.texts import blank_rows, buffers, lengths_of
from tokenmill.display import counted
from tokenmill.steps.corpus_step import BlocksJob, ChangeJob, Selection
from tokenmill.steps.dedup.precedence import (
    IN_TRAIN,
    Entries,
    Precedence,
    has_field,
    places_of,
    scoped,
)
from tokenmill.steps.running import funnel_of

R = TypeVar("R", covariant=True)
Ints = NDArray[np.int64]

LINES, PASSAGES = "dedup.lines", "dedup.passages"
GROUP_BYTES = 64 << 20
_ACTIVITY = "Finding repeated text"
_IN_A_BLOCK = 32  # A place is a block's number, and in these low bits a byte of all its rows' text.
VERIFIED_BYTES = 16  # So much of each end of a run is compared too.
_MIN_WORDS_LEFT, _SURELY_ENOUGH_BYTES = 8, 256

_LINE = np.dtype([("hash", "<u8"), ("documents", "<i4"), ("group", "<i4")])
_MATCH = np.dtype([("later", "<i8"), ("earlier", "<i8")])
# A run has two ends, and an even one reads backwards. Its number counts within its group.
_REQUEST = np.dtype([("place", "<i8"), ("end", "<i4"), ("group", "<i4")])


class Repeats(Struct, frozen=True):
    lines: int | None
    passages: int | None
    cut_code: bool


def _run_of(length: int) -> int:
    return length // 5


def _context(length: int) -> np.dtype[Any]:
    return np.dtype([("end", "<i4"), ("text", "u1", VERIFIED_BYTES + _run_of(length))])


def _row_starts(lengths: NDArray[np.int32]) -> Ints:
    return np.append(0, np.cumsum(lengths, dtype=np.int64))


class HashJob(Job[Blob], frozen=True):
    """Hashes every document of a block, whatever its split, so that the result can be reused."""

    stage = "select"
    kind = "hash repeats"
    activity = "Hashing lines and passages"

    block: Block
    length: int | None  # Of a window. With None, it hashes lines.
    cut_code: bool

    def describe(self) -> str:
        what = "passages" if self.length else "lines"
        return f"{what} of {counted(self.block.documents, 'document')}"

    def input_bytes(self) -> int:
        return self.block.size

    def run(self, store: Store) -> Blob:
        """Stores the hashes, where each starts in its row, and how many each row has."""
        from tokenmill.kernels import read_only  # These load Numba.
        from tokenmill.steps.dedup import structure, windows

        texts = self.block.read_texts(store)
        (data, offsets), found = buffers(texts), structure.structure_of(texts, self.cut_code)
        if length := self.length:
            hashes, places = windows.kept_windows(
                read_only(data), offsets, found.is_code, length, _run_of(length)
            )
        else:
            hashes, places = structure.hash_lines(texts, found)
        own, counts = np.diff(places.searchsorted(offsets)), np.zeros(self.block.rows, np.int32)
        counts[self.block.read_kept(store)] = own
        progress.advance(self.block.size)
        return store.put_arrays(
            hashes, (places - offsets[:-1].repeat(own)).astype(np.int32), counts
        )


class Hashed(NamedTuple):
    """The lines or the windows of the documents that a block still has."""

    hashes: NDArray[np.uint64]
    rows: Rows
    starts: NDArray[np.int32]

    @classmethod
    def read(cls, store: Store, blob: Blob, is_wanted: NDArray[np.bool_]) -> "Hashed":
        hashes, starts, counts = store.get_arrays(blob)
        rows, keeps = np.flatnonzero(is_wanted), is_wanted.repeat(counts)
        return cls(hashes[keeps], rows.repeat(counts[rows]), starts[keeps])


class _GroupJob(BlocksJob[R], frozen=True):
    activity = _ACTIVITY

    hashes: list[Blob | None]  # One for each block that takes part.
    precedence: Precedence
    number: int
    group_starts: list[int]  # The first block of each group.

    def _hashed(self, store: Store) -> Iterator[tuple[OpenBlock, Hashed]]:
        taking_part = [number for number, blob in enumerate(self.hashes) if blob]
        for block in open_blocks(store, self.blocks, taking_part):
            if blob := self.hashes[block.number]:
                yield block, Hashed.read(store, blob, block.splits != DROPPED)

    def _by_hash(self, store: Store, entries: Entries) -> Partitions:
        count = len(self.group_starts)
        return put_partitions(store, entries, (entries["hash"] >> np.uint64(40)) % count, count)


class _PartitionJob(Job[Partitions], frozen=True):
    stage = "select"
    activity = _ACTIVITY

    number: int
    entries: list[BlobRange]
    group_starts: list[int]

    def describe(self) -> str:
        return f"{self.kind} in partition {self.number + 1:,}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.entries)


class CountLinesJob(_GroupJob[Partitions], frozen=True):
    kind = "count lines"

    def run(self, store: Store) -> Partitions:
        from tokenmill.steps.dedup.windows import count_documents, lowest_of_each

        keys, numbers = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
        for block, found in self._hashed(store):
            keys.append(scoped(found.hashes, self.precedence.scopes(store, block)[found.rows]))
            numbers.append(found.rows + (block.number << _IN_A_BLOCK))
        hashes, documents = np.concatenate(keys), np.concatenate(numbers)
        counts = count_documents(lowest_of_each(hashes, documents), documents)
        entries = np.empty(np.count_nonzero(counts), _LINE)
        entries["hash"], entries["documents"] = hashes[counts > 0], counts[counts > 0]
        entries["group"] = self.number
        return self._by_hash(store, entries)


class CommonLinesJob(_PartitionJob, frozen=True):
    """Tells each group which of its lines are to go."""

    kind = "common lines"

    min_documents: int

    def run(self, store: Store) -> Partitions:
        from tokenmill.steps.dedup.windows import lowest_of_each

        entries = read_partition(store, self.entries, _LINE)
        firsts = lowest_of_each(entries["hash"].copy(), np.zeros(len(entries), np.int64))
        common = entries[np.bincount(firsts, entries["documents"])[firsts] >= self.min_documents]
        return put_partitions(store, common["hash"], common["group"], len(self.group_starts))


def _window_type(precedence: Precedence) -> np.dtype[Any]:
    """`keep` has no say in which copy of a passage is the first."""
    return Precedence(within=precedence.within).dtype(("hash", "<u8"))


def _matches(entries: Entries, length: int) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    """Pairs each window in train with its first copy. Also marks those that are the first."""
    from tokenmill.steps.dedup.windows import lowest_of_each

    hashes, ranks = entries["hash"].copy(), entries["rank"].copy()
    firsts = lowest_of_each(hashes, ranks)
    if has_field(entries, "scope"):
        in_scope = lowest_of_each(scoped(hashes, entries["scope"]), ranks)
        firsts = np.where(ranks[firsts] < IN_TRAIN, firsts, in_scope)
    is_first = firsts == np.arange(len(ranks))
    later = np.flatnonzero(~is_first & (ranks >= IN_TRAIN))
    later = later[ranks[later] - ranks[firsts[later]] >= length]  # Or it overlaps the first.
    matches = np.empty(len(later), _MATCH)
    matches["later"], matches["earlier"] = places_of(ranks[later]), places_of(ranks[firsts[later]])
    return matches, is_first


def _groups_at(places: Ints, group_starts: list[int]) -> Ints:
    return np.searchsorted(group_starts, places >> _IN_A_BLOCK, "right") - 1


class OwnMatches(Struct, frozen=True):
    matches: Blob
    firsts: Partitions


class MatchOwnWindowsJob(_GroupJob[OwnMatches], frozen=True):
    kind = "match own windows"

    length: int

    def run(self, store: Store) -> OwnMatches:
        parts: list[Entries] = [np.empty(0, _window_type(self.precedence))]
        for block, found in self._hashed(store):
            first = (self.group_starts[self.number] + block.number) << _IN_A_BLOCK
            row_ranks = self.precedence.tiers(block) + first + _row_starts(block.lengths)[:-1]
            own: Entries = np.empty(len(found.rows), parts[0].dtype)
            parts.append(own)
            own["hash"], own["rank"] = found.hashes, row_ranks[found.rows] + found.starts
            if self.precedence.within:
                own["scope"] = self.precedence.scopes(store, block)[found.rows]
        matches, is_first = _matches(entries := np.concatenate(parts), self.length)
        return OwnMatches(store.put_arrays(matches), self._by_hash(store, entries[is_first]))


class MatchWindowsJob(_PartitionJob, frozen=True):
    kind = "match windows"

    precedence: Precedence
    length: int

    def run(self, store: Store) -> Partitions:
        entries = read_partition(store, self.entries, _window_type(self.precedence))
        matches = _matches(entries, self.length)[0]
        groups = _groups_at(matches["later"], self.group_starts)
        return put_partitions(store, matches, groups, len(self.group_starts))


class Runs(Struct, frozen=True):
    ends: Blob  # The places from which each run's two ends are read outwards.
    requests: Partitions


class FindRunsJob(Job[Runs], frozen=True):
    stage = "select"
    kind = "find runs"
    activity = _ACTIVITY

    number: int
    own_matches: Blob
    matches: list[BlobRange]
    group_starts: list[int]
    length: int

    def describe(self) -> str:
        return f"repeated passages in group {self.number + 1:,}"

    def run(self, store: Store) -> Runs:
        (own,) = store.get_arrays(self.own_matches)
        matches = np.append(own, read_partition(store, self.matches, _MATCH))
        matches = matches[np.argsort(matches["later"], kind="stable")]
        starts_a_run = np.diff(matches["later"], prepend=-self.length) >= self.length
        ends = np.column_stack([matches[starts_a_run], matches[np.roll(starts_a_run, -1)]]).ravel()
        inwards = np.resize([VERIFIED_BYTES - 1, self.length - VERIFIED_BYTES], len(ends))
        requests = np.empty(len(ends), _REQUEST)
        requests["place"], requests["group"] = ends["earlier"] + inwards, self.number
        requests["end"] = np.arange(len(ends))
        groups = _groups_at(requests["place"], self.group_starts)
        written = put_partitions(store, requests, groups, len(self.group_starts))
        return Runs(store.put_arrays(ends["later"] + inwards), written)


def _in_block(places: Ints, number: int) -> slice:
    """Says which of some sorted places lie in a block."""
    return slice(*places.searchsorted([number << _IN_A_BLOCK, (number + 1) << _IN_A_BLOCK]))


def _located(places: Ints, block: OpenBlock) -> tuple[Rows, Ints]:
    """Returns the row of each place, and its byte in that row."""
    starts, places = _row_starts(block.lengths), places & ((1 << _IN_A_BLOCK) - 1)
    rows = starts.searchsorted(places, "right") - 1
    return rows, places - starts[rows]


class SendContextJob(BlocksJob[Partitions], frozen=True):
    kind = "send context"
    activity = _ACTIVITY

    first_block: int
    requests: list[BlobRange]
    groups: int
    length: int

    def run(self, store: Store) -> Partitions:
        from tokenmill.steps.dedup.cuts import read_outwards

        requests = read_partition(store, self.requests, _REQUEST)
        requests = requests[np.argsort(requests["place"], kind="stable")]
        answers = np.empty(len(requests), _context(self.length))
        answers["end"], size = requests["end"], answers["text"].shape[1]
        numbers = np.unique(requests["place"] >> _IN_A_BLOCK) - self.first_block
        for block in open_blocks(store, self.blocks, numbers.tolist()):
            own = _in_block(requests["place"], self.first_block + block.number)
            rows, places = _located(requests["place"][own], block)
            wanted, rows = np.unique(rows, return_inverse=True)
            texts = block.block.read_texts(store, wanted)
            answers["text"][own] = read_outwards(texts, rows, places, requests["end"][own], size)
        return put_partitions(store, answers, requests["group"], self.groups)


class CutJob(ChangeJob, frozen=True):
    kind = "cut repeats"
    activity = "Cutting repeated text"

    first_block: int
    repeats: Repeats
    precedence: Precedence
    line_hashes: list[Blob | None]
    common_lines: list[BlobRange]
    run_ends: Blob | None
    contexts: list[BlobRange]

    def run(self, store: Store) -> BlockChanges:
        common = pa.array(read_partition(store, self.common_lines, np.uint64))
        ends = store.get_arrays(self.run_ends)[0] if self.run_ends else np.empty(0, np.int64)
        answers = read_partition(store, self.contexts, _context(self.repeats.passages or 0))
        contexts = answers["text"][np.argsort(answers["end"])]

        def cut(block: OpenBlock) -> None:
            own = _in_block(ends[::2], self.first_block + block.number)
            own = slice(2 * own.start, 2 * own.stop)
            lines = self._common_lines_in(store, block, common)
            self._cut(store, block, lines, _located(ends[own], block), contexts[own])

        return change_blocks(store, self.blocks, cut)

    def _common_lines_in(
        self, store: Store, block: OpenBlock, common: pa.Array
    ) -> tuple[Rows, Ints]:
        if not (len(common) and (blob := self.line_hashes[block.number])):
            return np.empty(0, np.intp), np.empty(0, np.int64)
        found = Hashed.read(store, blob, self.precedence.tiers(block) == IN_TRAIN)
        keys = scoped(found.hashes, self.precedence.scopes(store, block)[found.rows])
        is_common = np.asarray(pc.is_in(pa.array(keys), common))
        return found.rows[is_common], found.starts[is_common].astype(np.int64)

    def _cut(
        self,
        store: Store,
        block: OpenBlock,
        lines: tuple[Rows, Ints],
        ends: tuple[Rows, Ints],
        contexts: NDArray[np.uint8],
    ) -> None:
        from tokenmill.steps.dedup import cuts

        if not len(rows := np.union1d(lines[0], ends[0])):
            return
        texts, length = block.block.read_texts(store, rows), self.repeats.passages or 0
        of_lines = cuts.of_lines(texts, rows.searchsorted(lines[0]), lines[1])
        of_passages = cuts.of_passages(
            texts, rows.searchsorted(ends[0]), ends[1], contexts, length, self.repeats.cut_code
        )
        left = cuts.carried_out(texts, np.concatenate([of_lines, of_passages]))
        before, after = lengths_of(texts), lengths_of(left)
        has_passage, has_line = (
            np.isin(range(len(rows)), c[:, 0]) for c in (of_passages, of_lines)
        )
        is_lost = np.isin(range(len(rows)), blank_rows(left))
        for row in np.flatnonzero(has_passage & (after < _SURELY_ENOUGH_BYTES)).tolist():
            is_lost[row] = _is_stub(left[row].as_py())
        lost = before - after * ~is_lost
        in_lines = np.bincount(of_lines[:, 0], of_lines[:, 2] - of_lines[:, 1], len(rows))
        to_lines = int(np.where(has_passage, np.minimum(in_lines, lost), lost).sum())
        for number, (reason, is_cut, is_gone, size) in enumerate(
            [
                (LINES, has_line, is_lost & ~has_passage, to_lines),
                (PASSAGES, has_passage, is_lost & has_passage, int(lost.sum()) - to_lines),
            ]
        ):
            block.drop(np.isin(range(block.block.rows), rows[is_gone]), reason)
            tally = StepTally(int(is_gone.sum()), int((is_cut & ~is_gone).sum()), size)
            block.ledger.merge(Ledger(steps={number: tally}))
        if (is_edited := (after < before) & ~is_lost).any():
            block.edit(rows[is_edited], left.filter(is_edited))


def _is_stub(text: bytes) -> bool:
    """Three bytes for a character are the mark of a script in which two make a word."""
    return len(text.split()) + (len(text) - len(text.decode())) // 4 < _MIN_WORDS_LEFT


def _groups(blocks: list[CorpusBlock], takes_part: list[bool]) -> list[slice]:
    sizes = [own.block.size * part for own, part in zip(blocks, takes_part, strict=True)]
    size = max(GROUP_BYTES, -(-sum(sizes) // MAX_PARTITIONS))
    numbers = np.cumsum([0, *sizes[:-1]]) // size
    edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(blocks)]
    return list(map(slice, edges, edges[1:]))


class _Search:
    """Runs the rounds before the cuts."""

    def __init__(self, selection: Selection, repeats: Repeats, precedence: Precedence) -> None:
        self._map, self._blocks = selection.runner.map, selection.blocks
        self._repeats, self._precedence = repeats, precedence
        is_spared = [
            bool(own.listing.source.chat) or (own.listing.holds_code() and not repeats.cut_code)
            for own in selection.sources
        ]
        self._takes_part = [not is_spared[found.source] for found in self._blocks]
        self.groups = _groups(self._blocks, self._takes_part)
        self._starts = [group.start for group in self.groups]

    def _hashes(self, length: int | None) -> list[Blob | None]:
        wanted = itertools.compress(self._blocks, self._takes_part)
        jobs = [HashJob(own.block.text_only(), length, self._repeats.cut_code) for own in wanted]
        found = iter(self._map(jobs))
        return [next(found) if takes_part else None for takes_part in self._takes_part]

    def lines(self) -> tuple[list[Blob | None], list[Partitions]]:
        """Returns each block's hashes, and the lines that are to go."""
        if not (least := self._repeats.lines):
            return [None] * len(self._blocks), []
        hashes, starts = self._hashes(None), self._starts
        counts = self._map(
            [
                CountLinesJob(self._blocks[group], hashes[group], self._precedence, n, starts)
                for n, group in enumerate(self.groups)
            ]
        )
        each = range(len(starts))
        return hashes, self._map(
            [CommonLinesJob(n, ranges_of(counts, n), starts, least) for n in each]
        )

    def passages(self) -> tuple[list[Blob | None], list[Partitions]]:
        """Returns the ends of each group's runs, and the text around their earlier copies."""
        if not (length := self._repeats.passages):
            return [None] * len(self.groups), []
        hashes, starts, precedence = self._hashes(length), self._starts, self._precedence
        each = list(enumerate(self.groups))
        own = self._map(
            [
                MatchOwnWindowsJob(self._blocks[g], hashes[g], precedence, n, starts, length)
                for n, g in each
            ]
        )
        firsts = [found.firsts for found in own]
        matches = self._map(
            [MatchWindowsJob(n, ranges_of(firsts, n), starts, precedence, length) for n, _ in each]
        )
        runs = self._map(
            [FindRunsJob(n, own[n].matches, ranges_of(matches, n), starts, length) for n, _ in each]
        )
        requests = [found.requests for found in runs]
        contexts = self._map(
            [
                SendContextJob(self._blocks[group], group.start, ranges, len(starts), length)
                for n, group in each
                if (ranges := ranges_of(requests, n))
            ]
        )
        return [found.ends for found in runs], contexts


def cut_repeats(selection: Selection, repeats: Repeats, precedence: Precedence) -> bool:
    """Adds what it cuts to each source's funnel, and says whether it has changed any text."""
    search = _Search(selection, repeats, precedence)
    (line_hashes, common), (run_ends, contexts) = search.lines(), search.passages()
    jobs = {
        group.start: CutJob(
            blocks=selection.blocks[group],
            first_block=group.start,
            repeats=repeats,
            precedence=precedence,
            line_hashes=line_hashes[group],
            common_lines=ranges_of(common, number),
            run_ends=run_ends[number],
            contexts=ranges_of(contexts, number),
        )
        for number, group in enumerate(search.groups)
    }
    results = selection.apply(
        {n: job for n, job in jobs.items() if job.common_lines or job.contexts}
    )
    limits = (LINES, repeats.lines), (PASSAGES, repeats.passages)
    names = {number: name for number, (name, limit) in enumerate(limits) if limit}
    for source in range(len(selection.sources)):
        done = Ledger()
        for changes in (changes for changes in results if source in changes.ledgers):
            done.merge(changes.ledgers[source])
        steps = [(name, done.steps.get(number, StepTally())) for number, name in names.items()]
        selection.funnels[source] += funnel_of(steps, *selection.left_of(source))
    return any(changes.blocks for changes in results)
