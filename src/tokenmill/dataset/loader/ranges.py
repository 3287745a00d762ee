"""Sets of whole numbers, such as a stream's tokens, held as ranges so that size costs nothing."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

_BEYOND = 2**62


def concatenated_ranges(counts: Ints) -> Ints:
    """Counts from 0 up to each count in turn, so [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@dataclass(frozen=True, eq=False)
class Ranges:
    """Rising ranges that neither overlap nor are empty. `of` makes them out of any others.

    The time that `a & b` and `a - b` take follows `b` and the result, so put the larger first.
    """

    starts: Ints
    stops: Ints

    @classmethod
    def of(cls, starts: ArrayLike = (), stops: ArrayLike = ()) -> "Ranges":
        lows, highs = (np.array(edges, np.int64, ndmin=1) for edges in (starts, stops))
        lows, highs = np.sort(lows[lows < highs]), np.sort(highs[lows < highs])
        is_first = np.ones(len(lows), bool)
        is_first[1:] = lows[1:] > highs[:-1]
        return cls(lows[is_first], highs[np.roll(is_first, -1)])

    @classmethod
    def union(cls, parts: Iterable["Ranges"]) -> "Ranges":
        every = [cls.of(), *parts]
        return cls.of(
            np.concatenate([part.starts for part in every]),
            np.concatenate([part.stops for part in every]),
        )

    def __bool__(self) -> bool:
        return len(self.starts) > 0

    def __or__(self, other: "Ranges") -> "Ranges":
        return Ranges.union([self, other])

    def __and__(self, other: "Ranges") -> "Ranges":
        return Ranges(*self.overlaps(other.starts, other.stops)[2:])

    def __sub__(self, other: "Ranges") -> "Ranges":
        return self & Ranges.of(np.append(0, other.stops), np.append(other.starts, _BEYOND))

    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def members(self) -> Ints:
        lengths = self.stops - self.starts
        return np.repeat(self.starts, lengths) + concatenated_ranges(lengths)

    def holds(self, numbers: Ints) -> NDArray[np.bool_]:
        return self.starts.searchsorted(numbers, "right") > self.stops.searchsorted(
            numbers, "right"
        )

    def count_below(self, numbers: Ints) -> Ints:
        passed = self.stops.searchsorted(numbers, "right")
        inside = np.maximum(0, numbers - np.append(self.starts, _BEYOND)[passed])
        return np.asarray(np.append(0, np.cumsum(self.stops - self.starts))[passed] + inside)

    def shifted(self, distance: int) -> "Ranges":
        return Ranges(self.starts + distance, self.stops + distance)

    def scaled(self, factor: int) -> "Ranges":
        return Ranges(self.starts * factor, self.stops * factor)

    def cells(self, size: int) -> "Ranges":
        """Returns the numbers of the cells of this size that have a member."""
        return Ranges.of(self.starts // size, -(-self.stops // size))

    def overlaps(self, lows: Ints, highs: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Returns each overlap's index into `lows`, its index into `starts`, its start and stop."""
        firsts = self.stops.searchsorted(lows, "right")
        counts = self.starts.searchsorted(highs) - firsts
        asked = np.repeat(np.arange(len(lows)), counts)
        own = firsts[asked] + concatenated_ranges(counts)
        starts, stops = self.starts[own], self.stops[own]
        return asked, own, np.maximum(starts, lows[asked]), np.minimum(stops, highs[asked])


@dataclass(frozen=True, eq=False)
class Translation:
    """Moves each of some ranges by a distance of its own. Numbers outside them go nowhere."""

    sources: Ranges
    distances: Ints

    @classmethod
    def of(cls, starts: Ints, stops: Ints, targets: Ints) -> "Translation":
        """Takes ranges in any order, each with the place at which it is to start."""
        order = np.argsort(starts, kind="stable")
        order = order[(starts < stops)[order]]
        return cls(Ranges(starts[order], stops[order]), (targets - starts)[order])

    @classmethod
    def end_to_end(cls, starts: Ints, stops: Ints) -> "Translation":
        """Translates a place in these ranges, laid end to end, to the number that lies there."""
        ends = np.cumsum(stops - starts)
        return cls.of(ends - (stops - starts), ends, starts)

    def inverse(self) -> "Translation":
        starts, stops = self.sources.starts, self.sources.stops
        return Translation.of(starts + self.distances, stops + self.distances, starts)

    def __call__(self, ranges: Ranges) -> Ranges:
        return Ranges.of(*self.pieces(ranges.starts, ranges.stops)[1:])

    def pieces(self, lows: Ints, highs: Ints) -> tuple[Ints, Ints, Ints]:
        """Returns each piece's index into `lows`, and where it comes to start and stop."""
        asked, own, starts, stops = self.sources.overlaps(lows, highs)
        return asked, starts + self.distances[own], stops + self.distances[own]

    def numbers(self, members: Ints) -> Ints:
        return members + self.distances[self.sources.stops.searchsorted(members, "right")]
