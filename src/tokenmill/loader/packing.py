"""Packs whole documents into rows by best fit, planning from the indexes one group at a time."""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tokenmill.loader.order import Ints, StripeLayout, derive, key_of, permute
from tokenmill.loader.samples import BatchRow, identity_of
from tokenmill.loader.stream import TokenStream

LongChats = Literal["truncate", "drop", "split"]


class _PackedGroup(NamedTuple):
    """The spans of tokens in one group, sorted by the row that they were packed into."""

    starts: Ints
    stops: Ints
    continues: Ints  # This says whether the document goes on after the span.
    row_bounds: Ints  # Row r holds the spans from row_bounds[r] up to row_bounds[r + 1].


def _concatenated_ranges(counts: Ints) -> Ints:
    """Counts from 0 up to each count in turn, so [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


def best_fit(lengths: Ints, capacity: int) -> Ints:
    """Returns a row for each length. The longest goes first, into the fullest row that has room."""
    rows = np.empty(len(lengths), np.int64)
    full = np.flatnonzero(lengths == capacity)
    rows[full] = np.arange(len(full))
    count = len(full)
    by_room: dict[int, list[int]] = defaultdict(list)  # These are the open rows, by free room.
    rooms: list[int] = []  # These are the keys of `by_room` that have a row, in rising order.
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


class PackedSamples:
    """The `SampleOrder` whose rows hold whole documents.

    Only a document longer than seq_len is cut, into spans of seq_len and a remainder. Of a
    chat, `long_chats` may keep only the first span, or none. The seed fixes the groups and their
    rows, and each epoch takes both in a new order.
    """

    def __init__(self, stream: TokenStream, seq_len: int, seed: int, long_chats: LongChats) -> None:
        self._stream, self._seq_len, self._long_chats = stream, seq_len, long_chats
        self._key = key_of(seed, stream.name, "packed")
        self._layout = StripeLayout.for_items(
            stream.token_count, stream.token_size, stream.page_size
        )
        self._group_count = -(-stream.token_count // self._layout.group_size)
        self._row_counts: dict[int, int] = {}
        self._recent_groups: dict[int, _PackedGroup] = {}
        self.streams, self.identity = [stream], identity_of(stream, "packed", seed)
        if stream.has_chats and long_chats != "split":
            self.identity["long_chats"] = long_chats
        self.lookahead = self._layout.group_size // seq_len // 2

    def epoch_size(self) -> int:
        return sum(map(self._row_count, range(self._group_count)))

    def epochs_at(self, samples: Ints) -> list[Ints]:
        # The epoch's size takes a plan of every group, so the first epoch does without it.
        last = int(samples[-1])
        if last < sum(self._row_counts.values()) or self._locate(last)[0] == 0:
            return [np.zeros_like(samples)]
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        if not len(samples):
            return ()
        found = self._spans_by_group(samples)
        indexes, *columns = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(indexes, kind="stable")
        spans = zip(itertools.repeat(self._stream), *(column[order].tolist() for column in columns))
        return (tuple(itertools.islice(spans, size)) for size in np.bincount(indexes).tolist())

    def _spans_by_group(self, samples: Ints) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
        """Yields the spans of these samples, one group at a time.

        The four arrays give each span's index into `samples`, its start, its stop and whether
        its document continues.
        """
        pending = np.arange(len(samples))
        while len(pending):
            epoch, group, first = self._locate(int(samples[pending[0]]))
            packed, count = self._packed_group(group), self._row_count(group)
            in_group = (samples[pending] >= first) & (samples[pending] < first + count)
            indexes, pending = pending[in_group], pending[~in_group]
            keys = derive(derive(self._key, epoch + 1), group + 1)
            rows = permute(samples[indexes] - first, count, keys)
            sizes = packed.row_bounds[rows + 1] - packed.row_bounds[rows]
            spans = np.repeat(packed.row_bounds[rows], sizes) + _concatenated_ranges(sizes)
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
            keys = derive(derive(self._key, epoch + 1), 0)
            for group in permute(np.arange(self._group_count), self._group_count, keys).tolist():
                if sample < first + self._row_count(group):
                    return epoch, group, first
                first += self._row_count(group)
            epoch = sample // self.epoch_size()
            first = epoch * self.epoch_size()

    def _row_count(self, group: int) -> int:
        if group not in self._row_counts:
            self._row_counts[group] = len(self._packed_group(group).row_bounds) - 1
        return self._row_counts[group]

    def _packed_group(self, group: int) -> _PackedGroup:
        """Returns a group's rows. Two groups are kept, since a batch may straddle them."""
        if group not in self._recent_groups:
            latest = dict(list(self._recent_groups.items())[-1:])
            self._recent_groups = latest | {group: self._pack(group)}
        return self._recent_groups[group]

    def _pack(self, group: int) -> _PackedGroup:
        """Finds the tokens of a group's stripes, and packs the spans that start there into rows."""
        layout = self._layout
        first, last = group * layout.group_size, min(layout.total, (group + 1) * layout.group_size)
        edges = np.unique(
            [first, *range(first + -first % layout.stripe_size, last, layout.stripe_size), last]
        )
        offsets = layout.shuffle_stripes(edges[:-1], derive(self._key, 0))
        stripes = zip(offsets.tolist(), (offsets + np.diff(edges)).tolist(), strict=True)
        found = [self._spans_starting_in(start, stop) for start, stop in stripes]
        starts, stops, continues = (np.concatenate(column) for column in zip(*found, strict=True))
        rows = best_fit(stops - starts, self._seq_len)
        order = np.argsort(rows, kind="stable")
        row_bounds = np.concatenate([[0], np.cumsum(np.bincount(rows))])
        return _PackedGroup(starts[order], stops[order], continues[order], row_bounds)

    def _spans_starting_in(self, start: int, stop: int) -> tuple[Ints, Ints, Ints]:
        """Returns the start, stop and `continues` of each span that starts in a range of tokens."""
        stream, length = self._stream, self._seq_len
        begin = stream.document_span(stream.document_at(start))[0]
        end = stream.document_span(stream.document_at(stop - 1))[1]
        edges = np.append(stream.document_starts_in(begin, end), end)
        counts = -(-np.diff(edges) // length)
        if self._long_chats != "split":
            counts[(counts > 1) & stream.are_in_chats(edges[:-1])] = self._long_chats == "truncate"
        starts = np.repeat(edges[:-1], counts) + _concatenated_ranges(counts) * length
        ends = np.repeat(edges[1:], counts)
        stops = np.minimum(starts + length, ends)
        is_inside = (starts >= start) & (starts < stop)
        return starts[is_inside], stops[is_inside], (stops < ends)[is_inside]
