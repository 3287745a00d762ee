"""The order of a source whose buckets a mixture repeats. Each bucket has epochs of its own.

A tree divides the samples: each fork gives its left side an exact share, evenly spaced. All samples
go down a level together, so hundreds of buckets cost little more than two.
"""

import itertools
from collections.abc import Iterable

import numpy as np

from tokenmill.dataset.buckets import bucket_name, bucket_tokens
from tokenmill.dataset.hashing import key
from tokenmill.dataset.loader.order import Ints, StripeLayout, key_of, windows_at
from tokenmill.dataset.loader.samples import (
    BatchRow,
    PackedSamples,
    RowSettings,
    SampleOrder,
    StreamPart,
    packed_rows,
)

_BITS = 30  # A fork's share is a whole number of 2**-30.


def _taken(counts: Ints, shares: Ints) -> Ints:
    """Returns each count times its share, rounded. It divides first, so that nothing overflows."""
    whole, rest = counts >> _BITS, counts & (1 << _BITS) - 1
    return np.asarray(whole * shares + ((rest * shares + (1 << _BITS - 1)) >> _BITS))


class _Forks:
    """The shares of all forks, with a row for each phase. Fork n leads to 2n and 2n + 1."""

    def __init__(self, weights: np.ndarray) -> None:
        phases, count = weights.shape
        self._depth = (count - 1).bit_length()
        sums = np.pad(weights, ((0, 0), (0, (1 << self._depth) - count)))
        self._shares = np.zeros((phases, 1 << self._depth), np.int64)
        while (width := sums.shape[1] // 2) > 0:
            left, sums = sums[:, ::2], sums[:, ::2] + sums[:, 1::2]
            shares = np.divide(left, sums, out=np.ones_like(left), where=sums > 0)
            self._shares[:, width : 2 * width] = np.round(shares * (1 << _BITS))

    def divide(self, phases: Ints, samples: Ints) -> tuple[Ints, Ints]:
        """Returns each sample's bucket, and how many that has given before it in its phase."""
        forks = np.ones_like(samples)
        for _ in range(self._depth):
            shares = self._shares[phases, forks]
            before = _taken(samples, shares)
            goes_left = _taken(samples + 1, shares) > before
            forks, samples = 2 * forks + ~goes_left, np.where(goes_left, before, samples - before)
        return forks - (1 << self._depth), samples

    def counts(self, sizes: Ints) -> Ints:
        """Says how many samples each bucket gives to phases of these sizes."""
        counts = sizes[:, None]
        for level in range(self._depth):
            left = _taken(counts, self._shares[:, 1 << level : 2 << level])
            counts = np.stack([left, counts - left], axis=2).reshape(len(sizes), -1)
        return counts


class RepeatedBuckets:
    """The `SampleOrder` that takes from each bucket by its weight in each phase."""

    def __init__(
        self, whole: SampleOrder, rows: RowSettings, weights: list[list[float]], starts: Ints
    ) -> None:
        """
        Args:
            whole: The source's order without repeats.
            weights: For each phase, those of the buckets.
            starts: How many samples the source has given before each phase.
        """
        (stream,), self._seq_len = whole.streams, rows.seq_len
        self._whole, self._stream, self._starts = whole, stream, starts
        source = stream.manifest.source(stream.shards[0].source)
        sizes, table = bucket_tokens(stream.manifest, source.name), np.array(weights, float)
        self._forks = _Forks(table)
        given = self._forks.counts(np.diff(starts, append=starts[-1]))
        self._given = given.cumsum(axis=0) - given
        shares = (table / table.cumsum(axis=1)[:, -1:]).max(axis=0).tolist()
        names = (f"{stream.name}/{bucket_name(bucket.key)}" for bucket in source.buckets)
        firsts = itertools.accumulate(sizes, initial=0)
        parts = list(map(StreamPart, names, firsts, sizes, shares))
        stream.files.make_room({f"{stream.name}/buckets": 4 * len(parts)})
        self.streams, self.identity = whole.streams, whole.identity | {"repeat": key(weights)[:16]}
        self._packed: list[PackedSamples] = []
        self._plan_windows(parts, rows.seed or 0)
        if rows.packs(stream):
            settings = stream, rows.seq_len, rows.seed or 0, rows.long_chats or "split"
            self._packed = [PackedSamples(*settings, part) for part in parts]
        self.separate_plans = len(self._packed) or 1
        windows, _, groups = self._layouts
        self.lookahead = (
            int(min(n / share for n, share in zip(groups, shares, strict=True) if share)) // 2
        )
        self._windows = int(windows.sum())

    def _plan_windows(self, parts: list[StreamPart], seed: int) -> None:
        """A bucket that is shorter than a window gives one short row."""
        size, page = self._seq_len * self._stream.token_size, self._stream.page_size
        counts = (max(1, (part.token_count - 1) // self._seq_len) for part in parts)
        layouts = [
            StripeLayout.for_items(count, size, page, part.share)
            for count, part in zip(counts, parts, strict=True)
        ]
        self._layouts = np.array(layouts).T
        self._keys = np.concatenate([key_of(seed, part.name) for part in parts])
        self._firsts = np.array([part.first_token for part in parts])
        self._ends = self._firsts + [part.token_count for part in parts]

    def epoch_size(self) -> int:
        """Counts the samples that would give every bucket one epoch."""
        return self._whole.epoch_size()

    def epochs_at(self, samples: Ints) -> list[Ints]:
        """Gives the epochs that the source would be in without repeats."""
        return [samples // self._windows]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        phases = self._starts.searchsorted(samples, "right") - 1
        buckets, numbers = self._forks.divide(phases, samples - self._starts[phases])
        numbers += self._given[phases, buckets]
        if self._packed:
            return packed_rows(self._packed, buckets, numbers)
        windows = windows_at(numbers, StripeLayout(*self._layouts[:, buckets]), self._keys[buckets])
        starts, ends = self._firsts[buckets] + windows * self._seq_len, self._ends[buckets]
        stops = np.minimum(starts + self._seq_len, ends)
        columns = starts.tolist(), stops.tolist(), (stops < ends).tolist()
        return ((span,) for span in zip(itertools.repeat(self._stream), *columns))
