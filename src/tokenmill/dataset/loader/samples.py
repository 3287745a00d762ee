"""Says which tokens each sample stands for: a window of the stream, or packed documents."""

import itertools
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Protocol, get_args

import numpy as np

from tokenmill.dataset.loader.order import (
    Ints,
    Keys,
    StripeLayout,
    derive,
    key_of,
    permute,
    require_int,
    windows_at,
)
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.display import counted, listed, quoted
from tokenmill.errors import UsageError

# A span is (stream, start, stop, continues). Its inputs are the tokens from `start` up to `stop`.
# If it continues, the token at `stop` is its last target, and otherwise that target is masked.
# A row is the spans of one sample. Both are plain tuples, which are the quickest to make.
TokenSpan = tuple[TokenStream, int, int, bool]
BatchRow = tuple[TokenSpan, ...]


class SampleOrder(Protocol):
    """An endless sequence of samples, any of which can be found from its number alone."""

    @property
    def streams(self) -> list[TokenStream]:
        """The streams that the samples are read from."""

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that decide the order. A saved state must have the same ones."""

    @property
    def lookahead(self) -> int:
        """How many samples can be prefetched without crowding the cache."""

    @property
    def separate_plans(self) -> int:
        """How many orders `rows` must ask, each at some fixed cost."""

    def epoch_size(self) -> int:
        """Returns the number of samples in one pass over the data."""

    def epochs_at(self, samples: Ints) -> list[Ints]:
        """Returns, for each stream, the epoch that it is in at each of these rising numbers."""

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        """Returns the row of each sample number.

        Rows are best made lazily, since holding thousands sets off full garbage collections.
        """


class OrderSource(Protocol):
    """A split or a mixture, as a loader needs it."""

    def order(self, rows: "RowSettings") -> SampleOrder: ...

    def in_versions(self, saved: Any) -> "OrderSource":
        """Returns the same data in the version or versions that a state names."""


def identity_of(stream: TokenStream, order: str, seed: int | None) -> dict[str, Any]:
    """Returns the `identity` of an order over one stream. Checkpoints store it as it is."""
    return {"version": stream.manifest.version, "split": stream.name, "order": order, "seed": seed}


def require_tokens(stream: TokenStream, needed: int, seq_len: int) -> None:
    if stream.token_count < needed:
        raise UsageError(
            f"Split {quoted(stream.name)} has {stream.token_count:,} tokens, but seq_len "
            f"{seq_len:,} needs at least {needed:,}. Use a shorter seq_len, or add data."
        )


class ShuffledWindows:
    """The `SampleOrder` that gives each window once an epoch, in a new order each time.

    A window has seq_len + 1 tokens, and its last token is the first of the next window.
    """

    separate_plans = 1

    def __init__(self, stream: TokenStream, seq_len: int, seed: int) -> None:
        require_tokens(stream, seq_len + 1, seq_len)
        self._stream, self._seq_len, self._key = stream, seq_len, key_of(seed, stream.name)
        count = (stream.token_count - 1) // seq_len
        self._layout = StripeLayout.for_items(count, seq_len * stream.token_size, stream.page_size)
        self.streams, self.identity = [stream], identity_of(stream, "windows", seed)
        self.lookahead = self._layout.group_size // 2

    def epoch_size(self) -> int:
        return int(self._layout.total)

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        stream, length = self._stream, self._seq_len
        starts = windows_at(samples, self._layout, self._key) * length
        return (((stream, start, start + length, True),) for start in starts.tolist())


class SequentialWindows:
    """The `SampleOrder` for evaluation, in which every token but the first is a target once.

    It gives the windows as they are stored, and the last of them may be short.
    """

    separate_plans = 1

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
        require_tokens(stream, 2, seq_len)
        self._stream, self._seq_len = stream, seq_len
        self.streams, self.identity = [stream], identity_of(stream, "evaluation", None)
        self.lookahead = 16 * stream.page_size // (seq_len * stream.token_size)

    def epoch_size(self) -> int:
        return -(-(self._stream.token_count - 1) // self._seq_len)

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        stream, length = self._stream, self._seq_len
        starts = (samples % self.epoch_size() * length).tolist()
        return (
            ((stream, start, min(start + length, stream.token_count - 1), True),)
            for start in starts
        )


LongChats = Literal["truncate", "drop", "split"]


class _PackedGroup(NamedTuple):
    """The spans of tokens in one group, sorted by the row that they were packed into."""

    starts: Ints
    stops: Ints
    continues: Ints  # Says whether the document goes on after the span.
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


class StreamPart(NamedTuple):
    """Some whole documents of a stream, such as a bucket's."""

    name: str
    first_token: int
    token_count: int
    share: float  # The most that it gives of the stream's samples.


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
    """

    separate_plans = 1

    def __init__(
        self,
        stream: TokenStream,
        seq_len: int,
        seed: int,
        long_chats: LongChats,
        part: StreamPart | None = None,
    ) -> None:
        self._stream, self._seq_len, self._long_chats = stream, seq_len, long_chats
        self._part = part or StreamPart(stream.name, 0, stream.token_count, 1)
        self._key, count = key_of(seed, self._part.name, "packed"), self._part.token_count
        self._layout = StripeLayout.for_items(
            count, stream.token_size, stream.page_size, self._part.share
        )
        self._group_count = -(-count // self._layout.group_size)
        self._row_counts: dict[int, int] = {}
        self._group_orders: dict[int, list[int]] = {}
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
            spans = np.repeat(firsts, sizes) + _concatenated_ranges(sizes)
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
                raise _no_chat_fits(self._part.name, self._seq_len)
            epoch = sample // self.epoch_size()
            first = epoch * self.epoch_size()

    def _groups_in(self, epoch: int) -> list[int]:
        if epoch not in self._group_orders:
            keys, count = derive(derive(self._key, epoch + 1), 0), self._group_count
            first = {0: self._group_orders[0]} if epoch else {}  # `_locate` starts with it.
            self._group_orders = first | {epoch: permute(np.arange(count), count, keys).tolist()}
        return self._group_orders[epoch]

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
        offsets = self._part.first_token + layout.shuffle_stripes(edges[:-1], derive(self._key, 0))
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
    keys = derive(derive(places.keys, places.epochs + 1), places.groups + 1)
    groups, rows = np.empty((2, len(samples)), np.int64)
    groups[by_order], rows[by_order] = places.groups, permute(places.offsets, places.counts, keys)
    by_group = (
        (own[indexes], *columns)
        for order, own in chosen
        for indexes, *columns in order.spans(groups[own], rows[own])
    )
    indexes, *columns = map(np.concatenate, zip(*by_group, strict=True))
    in_order = np.argsort(indexes, kind="stable")
    spans = zip(itertools.repeat(orders[0].streams[0]), *(c[in_order].tolist() for c in columns))
    return (tuple(itertools.islice(spans, size)) for size in np.bincount(indexes).tolist())


def _no_chat_fits(name: str, seq_len: int) -> UsageError:
    return UsageError(
        f"No chat of {quoted(name)} fits in {seq_len:,} tokens. Raise seq_len, or pass "
        'long_chats="truncate".'
    )


class LongChatsError(UsageError):
    count = 0


class RowSettings(NamedTuple):
    seq_len: int
    seed: int | None  # An evaluation has none.
    packing: bool | None  # With None, only a stream that has chats is packed.
    long_chats: LongChats | None

    @classmethod
    def checked(
        cls, seq_len: int, seed: int | None, packing: bool | None, long_chats: LongChats | None
    ) -> "RowSettings":
        if long_chats not in (None, *get_args(LongChats)):
            raise UsageError(
                f"long_chats must be one of {listed(get_args(LongChats))}. It is {long_chats!r}."
            )
        packing = None if packing is None else bool(packing)
        if packing is False and long_chats not in (None, "split"):
            raise UsageError("long_chats is for rows that are packed. Leave out packing=False.")
        return cls(require_int("seq_len", seq_len, 1), seed, packing, long_chats)

    def packs(self, stream: TokenStream) -> bool:
        return stream.has_chats if self.packing is None else self.packing

    def orders(self, streams: Sequence[TokenStream]) -> list[SampleOrder]:
        if self.long_chats is None:
            self._require_that_chats_fit(list(filter(self.packs, streams)))
        return list(map(self._order, streams))

    def _require_that_chats_fit(self, streams: Sequence[TokenStream]) -> None:
        if count := sum(stream.count_long_chats(self.seq_len) for stream in streams):
            error = LongChatsError(
                f"A row of {self.seq_len:,} tokens is too short for {counted(count, 'chat')}. "
                'Raise seq_len, or choose: long_chats="truncate" keeps the start of each, '
                'long_chats="drop" leaves them out, and long_chats="split" goes on in other rows, '
                "without the prompt."
            )
            error.count = count
            raise error

    def _order(self, stream: TokenStream) -> SampleOrder:
        if self.packs(stream):
            is_dropped = self.long_chats == "drop"
            if is_dropped and stream.count_long_chats(self.seq_len) == stream.document_starts[-1]:
                raise _no_chat_fits(stream.name, self.seq_len)
            return PackedSamples(stream, self.seq_len, self.seed or 0, self.long_chats or "split")
        if self.seed is None:
            return SequentialWindows(stream, self.seq_len)
        return ShuffledWindows(stream, self.seq_len, self.seed)
