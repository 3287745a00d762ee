"""The orders whose samples are windows of a stream, which run across the ends of documents."""

import itertools
from collections.abc import Iterable

import numpy as np

from tokenmill.dataset.loader.order import NO_LIMIT, Keys, StripeLayout, derive, key_of, permute
from tokenmill.dataset.loader.ranges import Ints, Ranges, Translation
from tokenmill.dataset.loader.stream import (
    BatchRow,
    StreamPart,
    TokenStream,
    identity_of,
    rows_of_spans,
)


def _shuffle_in_groups(
    positions: Ints, layout: StripeLayout, keys: Keys, inverse: bool = False
) -> Ints:
    groups, offsets = np.divmod(positions, layout.group_size)
    firsts = groups * layout.group_size
    sizes = np.minimum(layout.group_size, layout.total - firsts)
    return np.asarray(
        firsts + permute(offsets, sizes, derive(keys, groups + 2), layout.group_size, inverse)
    )


def _rotation(layout: StripeLayout, keys: Keys) -> Ints:
    """Rotating all windows by a different amount each epoch gives each one new neighbours."""
    return (derive(keys, 1) % np.uint64(layout.total)).astype(np.int64)


def windows_at(samples: Ints, layout: StripeLayout, seed: Keys) -> Ints:
    """Returns the window that each sample number stands for, in whichever epoch it falls."""
    epochs, positions = np.divmod(samples, layout.total)
    keys = derive(seed, epochs)
    windows = layout.shuffle_stripes(_shuffle_in_groups(positions, layout, keys), derive(keys, 0))
    return np.asarray((windows + _rotation(layout, keys)) % layout.total)


class ShuffledWindows:
    """The `SampleOrder` that gives each window once an epoch, in a new order each time.

    A window has seq_len + 1 tokens, and its last token is the first of the next window. A bucket
    that is shorter than a window gives one short row.
    """

    separate_plans = 1

    def __init__(self, part: StreamPart, seq_len: int, seed: int) -> None:
        self.part, self.seq_len, self.key = part, seq_len, key_of(seed, part.name)
        stream, count = part.stream, max(1, (part.stop - part.start - 1) // seq_len)
        size = seq_len * stream.token_size
        self.layout = StripeLayout.for_items(count, size, stream.page_size, part.share)
        self.streams, self.identity = [stream], identity_of(stream, "windows", seed)
        self.lookahead = self.layout.group_size // 2

    def epoch_size(self) -> int:
        return int(self.layout.total)

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return [samples // self.epoch_size()]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        starts = self.part.start + windows_at(samples, self.layout, self.key) * self.seq_len
        return windows_from(self.part.stream, starts, self.seq_len, self.part.stop)

    def covered(self, count: int) -> tuple[int, Ranges]:
        """Returns the epoch after so many samples, and the tokens that have been inputs in it."""
        layout, (epoch, position) = self.layout, divmod(count, self.epoch_size())
        keys, first = derive(self.key, epoch), position - position % layout.group_size
        single = _shuffle_in_groups(np.arange(first, position), layout, keys)
        single = layout.shuffle_stripes(single, derive(keys, 0))
        windows = Ranges.of(*layout.stripes_at(0, first, derive(keys, 0)))
        windows = (windows | Ranges.of(single, single + 1)).shifted(_rotation(layout, keys)[0])
        windows = (windows | windows.shifted(-layout.total)) & Ranges.of(0, layout.total)
        return epoch, windows.scaled(self.seq_len).shifted(self.part.start) & self.part.tokens()

    def samples_with(self, tokens: Ranges, count: int) -> Ints:
        """Returns those of the first so many samples that have any of these tokens."""
        layout, epochs = self.layout, np.arange(-(-count // self.epoch_size()))
        cells = tokens.shifted(-self.part.start).cells(self.seq_len) & Ranges.of(0, layout.total)
        windows, epochs = (own.ravel() for own in np.meshgrid(cells.members(), epochs))
        keys = derive(self.key, epochs)
        windows = (windows - _rotation(layout, keys)) % layout.total
        positions = layout.shuffle_stripes(windows, derive(keys, 0), inverse=True)
        samples = epochs * layout.total + _shuffle_in_groups(positions, layout, keys, inverse=True)
        return np.asarray(samples[samples < count])

    def rest(self, trained: Ranges) -> "RestOfWindows":
        return RestOfWindows(self, self.part.tokens() - trained)


def windows_from(
    stream: TokenStream, starts: Ints, seq_len: int, ends: Ints | int
) -> Iterable[BatchRow]:
    stops = np.minimum(starts + seq_len, ends)
    columns = starts.tolist(), stops.tolist(), (stops < ends).tolist()
    return zip(zip(itertools.repeat(stream), *columns))


class RestOfWindows:
    """One pass over some of a part's tokens, in which each is an input exactly once.

    Each run of those tokens is cut into whole windows. The ends that are left over are laid end to
    end, and share rows. A row belongs to the stripe in which it starts, so a group reads no more
    pages than any other does, however few of their tokens it wants.
    """

    def __init__(self, whole: ShuffledWindows, tokens: Ranges) -> None:
        self._part, self._key = whole.part, derive(whole.key, NO_LIMIT)
        self._seq_len = length = whole.seq_len
        cuts = tokens.stops - (tokens.stops - tokens.starts) % length
        kinds = Ranges.of(tokens.starts, cuts), Ranges.of(cuts, tokens.stops)
        self._tokens = Translation.end_to_end(
            np.concatenate([kind.starts for kind in kinds]),
            np.concatenate([kind.stops for kind in kinds]),
        )

        width = whole.layout.stripe_size * length
        dealt = whole.layout.deal(tokens.shifted(-whole.part.start).cells(width).members())
        order = permute(np.arange(len(dealt)), len(dealt), derive(self._key, 0))
        groups = [dealt[number] for number in order.tolist()]
        edges = whole.part.start + np.concatenate([cuts[:0], *groups]) * width

        def rows_before(offsets: Ints) -> Ints:
            """Counts rows of either kind, with the two counts of each offset side by side."""
            below = kinds[0].count_below(offsets), kinds[0].size() + kinds[1].count_below(offsets)
            return np.asarray(-(-np.stack(below, axis=1).ravel() // length))

        firsts, lasts = rows_before(edges), rows_before(edges + width)
        self._rows = Translation.end_to_end(firsts, lasts)
        first_stripes = np.cumsum([0, *map(len, groups)])
        self._bounds = np.append(0, np.cumsum(lasts - firsts))[2 * first_stripes]
        self.density = tokens.size() / (len(edges) * width) if len(groups) > 1 else 1

    def size_up_to(self, limit: int) -> int:
        return min(limit, int(self._bounds[-1]))

    def _shuffle(self, positions: Ints, inverse: bool = False) -> Ints:
        groups = self._bounds.searchsorted(positions, "right") - 1
        firsts, keys = self._bounds[groups], derive(self._key, groups + 1)
        sizes = self._bounds[groups + 1] - firsts
        return np.asarray(firsts + permute(positions - firsts, sizes, keys, inverse=inverse))

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        places = self._rows.numbers(self._shuffle(samples)) * self._seq_len
        rows, starts, stops = self._tokens.pieces(places, places + self._seq_len)
        # What follows a piece in its row does not follow it in the text, so it is no target.
        continues = (np.diff(rows, append=-1) != 0) & (stops < self._part.stop)
        return rows_of_spans(self._part.stream, rows, starts, stops, continues)

    def covered(self, count: int) -> tuple[int, Ranges]:
        first = self._bounds[self._bounds.searchsorted(count, "right") - 1]
        single = self._shuffle(np.arange(first, count))
        rows = self._rows(Ranges.of(0, first) | Ranges.of(single, single + 1))
        return 0, self._tokens(rows.scaled(self._seq_len))

    def samples_with(self, tokens: Ranges, count: int) -> Ints:
        rows = self._tokens.inverse()(tokens).cells(self._seq_len).members()
        samples = self._shuffle(self._rows.inverse().numbers(rows), inverse=True)
        return samples[samples < count]


class SequentialWindows:
    """The `SampleOrder` for evaluation, in which every token but the first is a target once.

    It gives the windows as they are stored, and the last of them may be short.
    """

    separate_plans = 1

    def __init__(self, stream: TokenStream, seq_len: int) -> None:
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
