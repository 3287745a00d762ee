"""The orders whose samples are rows of whole documents."""

import functools
import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tokenmill.dataset.loader.order import NO_LIMIT, Keys, StripeLayout, derive, key_of, permute
from tokenmill.dataset.loader.ranges import Ints, Ranges, concatenated_ranges
from tokenmill.dataset.loader.stream import BatchRow, StreamPart, identity_of, rows_of_spans
from tokenmill.display import quoted
from tokenmill.errors import UsageError

LongChats = Literal["truncate", "drop", "split"]


class _PackedGroup(NamedTuple):
    """The spans of tokens in one group, sorted by the row that they were packed into."""

    starts: Ints
    stops: Ints
    continues: Ints  # Says whether the document goes on after the span.
    row_bounds: Ints  # Row r holds the spans from row_bounds[r] up to row_bounds[r + 1].


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Returns a row for each length. The longest goes first, into the fullest row that has room."""
    rows = np.empty(len(lengths), np.int64)
    full = np.flatnonzero(lengths == capacity)
    rows[full] = np.arange(len(full))
    count = len(full)
    by_room: dict[int, list[int]] = defaultdict(list)  # The open rows, by free room.
    rooms: list[int] = []  # The keys of `by_room` that have a row, in rising order.
    order = np.argsort(-lengths, kind="stable")[len(full) :]
    for span, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        at = bisect_left(rooms, length)
        if at == len(rooms):
            row, room, count = count, capacity, count + 1
        else:
            room = rooms[at]
            row = by_room[room].pop()
            if not by_room[room]:
                del rooms[at]
        rows[span] = row
        room -= length
        if room:
            if not by_room[room]:
                insort(rooms, room)
            by_room[room].append(row)
    return rows


class _Places(NamedTuple):
    """Where some samples fall, before the rows of their groups are shuffled."""

    keys: Keys
    epochs: Ints
    groups: Ints
    offsets: Ints
    counts: Ints  # The rows of each one's group.


class PackedSamples:
    """The `SampleOrder` whose rows hold whole documents.

    Only a document longer than seq_len is cut, into spans of seq_len and a remainder. Of a
    chat, `long_chats` may keep only the first span, or none. The seed fixes the groups and their
    rows, and each epoch takes both in a new order.

    A span belongs where it starts: to that stripe, and to any set of tokens that has its first.
    """

    separate_plans = 1

    def __init__(self, part: StreamPart, seq_len: int, seed: int, long_chats: LongChats) -> None:
        self.part, self.seq_len, self._long_chats = part, seq_len, long_chats
        stream, count = part.stream, part.stop - part.start
        self._seed, self._key = seed, key_of(seed, part.name, "packed")
        self.layout = StripeLayout.for_items(count, stream.token_size, stream.page_size, part.share)
        self._group_count = -(-count // self.layout.group_size)
        self.row_counts: dict[int, int] = {}  # By group.
        self._group_orders: dict[int, list[int]] = {}
        self._recent_groups: dict[int, _PackedGroup] = {}
        self.streams, self.identity = [stream], identity_of(stream, "packed", seed)
        if stream.has_chats and long_chats != "split":
            self.identity["long_chats"] = long_chats
        self.lookahead = self.layout.group_size // seq_len // 2

    def epoch_size(self) -> int:
        return sum(map(self._row_count, range(self._group_count)))

    def epochs_at(self, samples: Ints) -> list[Ints]:
        # The epoch's size takes a plan of every group, so the first epoch does without it.
        last = int(samples[-1])
        if last < sum(self.row_counts.values()) or self._locate(last)[0] == 0:
            return [np.zeros_like(samples)]
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        return packed_rows([self], np.zeros_like(samples), samples)

    def places(self, samples: Ints) -> _Places:
        if self._group_count == 1 and self._row_count(0):
            epochs, offsets = np.divmod(samples, self._row_count(0))
            groups, counts = np.zeros_like(samples), np.full_like(samples, self._row_count(0))
        else:
            epochs, groups, offsets, counts = np.empty((4, len(samples)), np.int64)
            pending = np.arange(len(samples))
            while len(pending):
                epoch, group, first = self._locate(int(samples[pending[0]]))
                count = self._row_count(group)
                in_group = (samples[pending] >= first) & (samples[pending] < first + count)
                own, pending = pending[in_group], pending[~in_group]
                epochs[own], groups[own], counts[own] = epoch, group, count
                offsets[own] = samples[own] - first
        return _Places(np.repeat(self._key, len(samples)), epochs, groups, offsets, counts)

    def spans(self, groups: Ints, rows: Ints) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Yields the spans of some rows, one group at a time.

        The four arrays give each span's index into `rows`, its start, its stop and whether
        its document continues.
        """
        for group in dict.fromkeys(groups.tolist()):
            packed, indexes = self._packed_group(group), np.flatnonzero(groups == group)
            firsts = packed.row_bounds[rows[indexes]]
            sizes = packed.row_bounds[rows[indexes] + 1] - firsts
            spans = np.repeat(firsts, sizes) + concatenated_ranges(sizes)
            yield (
                np.repeat(indexes, sizes),
                packed.starts[spans],
                packed.stops[spans],
                packed.continues[spans],
            )

    def _locate(self, sample: int) -> tuple[int, int, int]:
        """Returns a sample's epoch, its group and the number of that group's first sample.

        A group's row count is known only once it is packed. In the first epoch, the groups after
        the sample's are therefore not counted.
        """
        epoch = first = 0
        while True:
            for group in self._groups_in(epoch):
                if sample < first + self._row_count(group):
                    return epoch, group, first
                first += self._row_count(group)
            if not self.epoch_size():
                raise no_chat_fits(self.part.name, self.seq_len)
            epoch = sample // self.epoch_size()
            first = epoch * self.epoch_size()

    def _groups_in(self, epoch: int) -> list[int]:
        if epoch not in self._group_orders:
            keys, count = derive(derive(self._key, epoch + 1), 0), self._group_count
            first = {0: self._group_orders[0]} if epoch else {}  # `_locate` starts with it.
            self._group_orders = first | {epoch: permute(np.arange(count), count, keys).tolist()}
        return self._group_orders[epoch]

    def _row_count(self, group: int) -> int:
        if group not in self.row_counts:
            self.row_counts[group] = len(self._packed_group(group).row_bounds) - 1
        return self.row_counts[group]

    def _packed_group(self, group: int) -> _PackedGroup:
        """Returns a group's rows. Two groups are kept, since a batch may straddle them."""
        if group not in self._recent_groups:
            latest = dict(list(self._recent_groups.items())[-1:])
            self._recent_groups = latest | {group: self._pack(group)}
        return self._recent_groups[group]

    def _stripes_of(self, group: int) -> tuple[Ints, Ints]:
        layout, first = self.layout, group * self.layout.group_size
        last = min(layout.total, first + layout.group_size)
        starts, stops = layout.stripes_at(first, last, derive(self._key, 0))
        return self.part.start + starts, self.part.start + stops

    def _spans_in(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        found = map(self._spans_starting_in, starts.tolist(), stops.tolist())
        starts, stops, continues = map(np.concatenate, zip(*found, strict=True))
        return starts, stops, continues

    def _pack(self, group: int) -> _PackedGroup:
        """Packs the spans that start in a group's stripes into rows."""
        starts, stops, continues = self._spans_in(*self._stripes_of(group))
        rows = best_fit(stops - starts, self.seq_len)
        order = np.argsort(rows, kind="stable")
        row_bounds = np.append(0, np.cumsum(np.bincount(rows)))
        return _PackedGroup(starts[order], stops[order], continues[order], row_bounds)

    def _spans_starting_in(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """Returns the start, stop and `continues` of each span that starts in a range of tokens."""
        stream, length = self.part.stream, self.seq_len
        begin = stream.document_span(stream.document_at(start))[0]
        end = stream.document_span(stream.document_at(stop - 1))[1]
        edges = np.append(stream.document_starts_in(begin, end), end)
        counts = -(-np.diff(edges) // length)
        if self._long_chats != "split":
            counts[(counts > 1) & stream.are_in_chats(edges[:-1])] = self._long_chats == "truncate"
        starts = np.repeat(edges[:-1], counts) + concatenated_ranges(counts) * length
        ends = np.repeat(edges[1:], counts)
        stops = np.minimum(starts + length, ends)
        is_inside = (starts >= start) & (starts < stop)
        return starts[is_inside], stops[is_inside], (stops < ends)[is_inside]

    def covered(self, count: int) -> tuple[int, Ranges]:
        """Returns the epoch after so many samples, and the set of the spans that came in it."""
        if not count:
            return 0, Ranges.of()
        epoch, group, first = self._locate(count)
        earlier = filter(self._row_count, itertools.takewhile(group.__ne__, self._groups_in(epoch)))
        keys = _row_keys(self._key, epoch, group)
        rows = permute(np.arange(count - first), self._row_count(group), keys)
        spans = [Ranges.of(*found[1:3]) for found in self.spans(np.full_like(rows, group), rows)]
        self._recent_groups = {}
        return epoch, Ranges.union([*spans, *(Ranges.of(*self._stripes_of(n)) for n in earlier)])

    def whole_spans(self, tokens: Ranges, within: Ranges) -> Ranges:
        """Returns all the tokens of a set's spans, in some shards whose indexes it reads."""
        starts, stops, _ = self._spans_in(within.starts, within.stops)
        return Ranges.of(starts[tokens.holds(starts)], stops[tokens.holds(starts)])

    def samples_with(self, tokens: Ranges, count: int) -> Ints:
        """Returns those of the first so many samples that have a span of these documents."""

        @functools.cache
        def rows_in(group: int) -> Ints:
            if not tokens & Ranges.of(*self._stripes_of(group)):
                return np.empty(0, np.int64)
            packed = self._packed_group(group)
            spans = np.flatnonzero(tokens.holds(packed.starts))
            return np.unique(packed.row_bounds.searchsorted(spans, "right") - 1)

        found, first = [np.empty(0, np.int64)], 0
        groups = ((epoch, group) for epoch in itertools.count() for group in self._groups_in(epoch))
        while first < count:
            epoch, group = next(groups)
            size, keys = self._row_count(group), _row_keys(self._key, epoch, group)
            found.append(first + permute(rows_in(group), size, keys, inverse=True))
            first += size
        samples = np.concatenate(found)
        return samples[samples < count]

    def rest(self, trained: Ranges) -> "RestOfPacked":
        return RestOfPacked(self, self.part.tokens() - trained)


class RestOfPacked(PackedSamples):
    """One pass over the spans of a part that start at some tokens, which are packed anew."""

    def __init__(self, whole: PackedSamples, tokens: Ranges) -> None:
        super().__init__(whole.part, whole.seq_len, whole._seed, whole._long_chats)
        self._key, self._tokens, width = (
            derive(whole._key, NO_LIMIT),
            tokens,
            self.layout.stripe_size,
        )
        stripes = tokens.shifted(-self.part.start).cells(width).members()
        self._groups = self.layout.deal(stripes)
        self._group_count = len(self._groups)
        self.density = tokens.size() / (len(stripes) * width) if self._group_count > 1 else 1

    def size_up_to(self, limit: int) -> int:
        """Counts its samples, and plans no more groups than it takes to reach the limit."""
        totals = itertools.accumulate(map(self._row_count, self._groups_in(0)), initial=0)
        return limit if any(total >= limit for total in totals) else self.epoch_size()

    def _stripes_of(self, group: int) -> tuple[Ints, Ints]:
        starts = self.part.start + self._groups[group] * self.layout.stripe_size
        return starts, np.minimum(starts + self.layout.stripe_size, self.part.stop)

    def _spans_in(self, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ints]:
        starts, stops, continues = super()._spans_in(starts, stops)
        is_left = self._tokens.holds(starts)
        return starts[is_left], stops[is_left], continues[is_left]


def _row_keys(keys: Keys, epochs: Ints | int, groups: Ints | int) -> Keys:
    return derive(derive(keys, epochs + 1), groups + 1)


def packed_rows(
    orders: Sequence[PackedSamples], choices: Ints, samples: Ints
) -> Iterable[BatchRow]:
    """Returns rows from several orders of one stream. Shuffling all at once spares many calls."""
    if not len(samples):
        return ()
    by_order = np.argsort(choices, kind="stable")
    parts = np.split(by_order, np.flatnonzero(np.diff(choices[by_order])) + 1)
    chosen = [(orders[choices[own[0]]], own) for own in parts]
    found = (order.places(samples[own]) for order, own in chosen)
    places = _Places._make(map(np.concatenate, zip(*found, strict=True)))
    keys = _row_keys(places.keys, places.epochs, places.groups)
    groups, rows = np.empty((2, len(samples)), np.int64)
    groups[by_order], rows[by_order] = places.groups, permute(places.offsets, places.counts, keys)
    by_group = (
        (own[indexes], *columns)
        for order, own in chosen
        for indexes, *columns in order.spans(groups[own], rows[own])
    )
    indexes, *columns = map(np.concatenate, zip(*by_group, strict=True))
    in_order = np.argsort(indexes, kind="stable")
    stream = orders[0].part.stream
    return rows_of_spans(stream, indexes[in_order], *(column[in_order] for column in columns))


def no_chat_fits(name: str, seq_len: int) -> UsageError:
    return UsageError(
        f"No chat of {quoted(name)} fits in {seq_len:,} tokens. Raise seq_len, or pass "
        'long_chats="truncate".'
    )
