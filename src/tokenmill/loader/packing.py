"""Best-fit packing: rows of whole documents, planned from the index a group at a time."""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tokenmill.loader.order import Ints, Layout, derive, key_of, permute
from tokenmill.loader.samples import Row, identity_of
from tokenmill.loader.stream import TokenStream


class _Plan(NamedTuple):
    """A group's pieces, sorted by row."""

    starts: Ints
    stops: Ints
    goes_on: Ints  # whether the document continues after the piece
    bounds: Ints  # each row's first piece


def _counting(counts: Ints) -> Ints:
    """From 0 up to each count in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """The row of each piece. The longest goes first, into the fullest row that has room."""
    rows = np.empty(len(lengths), np.int64)
    full = np.flatnonzero(lengths == capacity)
    rows[full] = np.arange(len(full))
    count = len(full)
    by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []
    order = np.argsort(-lengths, kind="stable")[len(full) :]
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        rows[piece] = row
        if room := room - length:
            if not by_room[room]:
                insort(rooms, room)
            by_room[room].append(row)
    return rows


class Packed:
    """A document longer than seq_len is cut into pieces of seq_len and a rest. No other is cut.

    The seed fixes the groups and their rows. Each epoch takes both in a new order.
    """

    def __init__(self, tape: TokenStream, seq_len: int, seed: int) -> None:
        self._tape, self._seq_len, self._key = tape, seq_len, key_of(seed, tape.name, "packed")
        self._layout = Layout.of(tape.token_count, tape.token_size, tape.page)
        self._groups = -(-tape.token_count // self._layout.group)
        self._row_counts: dict[int, int] = {}
        self._plans: dict[int, _Plan] = {}
        self.tapes, self.identity = [tape], identity_of(tape, "packed", seed)
        self.lookahead = self._layout.group // seq_len // 2

    def epoch_size(self) -> int:
        return sum(map(self._row_count, range(self._groups)))

    def rows(self, samples: Ints) -> Iterable[Row]:
        found: list[list[Ints]] = []  # for each piece: its sample's place, and its own columns
        due = np.arange(len(samples))
        while len(due):
            epoch, group, first = self._locate(int(samples[due[0]]))
            plan, count = self._plan(group), self._row_count(group)
            inside = (samples[due] >= first) & (samples[due] < first + count)
            keys = derive(derive(self._key, epoch + 1), group + 1)
            numbers = permute(samples[due[inside]] - first, count, keys)
            sizes = plan.bounds[numbers + 1] - plan.bounds[numbers]
            pieces = np.repeat(plan.bounds[numbers], sizes) + _counting(sizes)
            found.append([np.repeat(due[inside], sizes), *(column[pieces] for column in plan[:3])])
            due = due[~inside]
        if not found:
            return ()
        places, *columns = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(places, kind="stable")
        spans = zip(itertools.repeat(self._tape), *(column[order].tolist() for column in columns))
        return (tuple(itertools.islice(spans, size)) for size in np.bincount(places).tolist())

    def _locate(self, sample: int) -> tuple[int, int, int]:
        """Its epoch, its group and that group's first sample. Only groups before it are planned."""
        epoch = first = 0
        while True:
            keys = derive(derive(self._key, epoch + 1), 0)
            for group in permute(np.arange(self._groups), self._groups, keys).tolist():
                if sample < first + self._row_count(group):
                    return epoch, group, first
                first += self._row_count(group)
            epoch = sample // self.epoch_size()
            first = epoch * self.epoch_size()

    def _row_count(self, group: int) -> int:
        if group not in self._row_counts:
            self._row_counts[group] = len(self._plan(group).bounds) - 1
        return self._row_counts[group]

    def _plan(self, group: int) -> _Plan:
        if group not in self._plans:
            self._plans = dict(list(self._plans.items())[-1:]) | {group: self._make_plan(group)}
        return self._plans[group]

    def _make_plan(self, group: int) -> _Plan:
        layout = self._layout
        first, last = group * layout.group, min(layout.total, (group + 1) * layout.group)
        edges = np.unique(
            [first, *range(first + -first % layout.stripe, last, layout.stripe), last]
        )
        places = layout.unstriped(edges[:-1], derive(self._key, 0))
        stretches = zip(places.tolist(), (places + np.diff(edges)).tolist(), strict=True)
        found = [self._pieces(start, stop) for start, stop in stretches]
        starts, stops, goes_on = (np.concatenate(column) for column in zip(*found, strict=True))
        rows = best_fit(stops - starts, self._seq_len)
        order = np.argsort(rows, kind="stable")
        bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        return _Plan(starts[order], stops[order], goes_on[order], bounds)

    def _pieces(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """The pieces that start among these tokens."""
        tape, length = self._tape, self._seq_len
        begin = tape.document_span(tape.document_at(start))[0]
        end = tape.document_span(tape.document_at(stop - 1))[1]
        edges = np.append(tape.starts_in(begin, end), end)
        counts = -(-np.diff(edges) // length)
        starts = np.repeat(edges[:-1], counts) + _counting(counts) * length
        ends = np.repeat(edges[1:], counts)
        stops = np.minimum(starts + length, ends)
        ours = (starts >= start) & (starts < stop)
        return starts[ours], stops[ours], (stops < ends)[ours]
