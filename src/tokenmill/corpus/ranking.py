"""Finds exact quantiles of an attribute, by bytes of text, in bounded memory.

Each document has a rank: its value, then its hash, then its place, so no two are equal. In a round,
each group of blocks sorts its ranks and sums them up in runs. Those bound the wanted rank from both
sides, and the next round looks only between the bounds. Up to a million documents take one round.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.job import Job
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import OpenBlock
from tokenmill.corpus.store import Blob, Store
from tokenmill.parallel import prefetch_map

Ranks = NDArray[np.bytes_]
RANK = np.dtype("S24")
RUNS_IN_A_ROUND = 1 << 20
_MIN_RUNS = 16
_RUN = np.dtype([("first", RANK), ("last", RANK), ("bytes", "<i8")])


def sortable_bits(values: NDArray[np.float64]) -> NDArray[np.uint64]:
    """Returns whole numbers that sort as the values do. NaN comes before every number."""
    bits = (values + 0.0).view(np.uint64)  # Adding turns -0 into 0.
    return np.where(np.isnan(values), 0, np.where(values < 0, ~bits, bits | 1 << 63))


def ranks_of(values: NDArray[np.float64], block: OpenBlock, first_row: int) -> Ranks:
    """Returns bytes that sort as the documents do."""
    words = np.empty((len(values), 3), ">u8")
    words[:, 0] = sortable_bits(values)
    words[:, 1] = block.identities[:, 1]  # The holdout draws on the other half.
    words[:, 2] = first_row + np.arange(len(values))
    return words.view(RANK).ravel()


class Span(Struct, frozen=True, order=True):
    """Some ranks, with both ends."""

    low: bytes
    high: bytes


class Summary(Struct, frozen=True):
    runs: Blob  # It has an array for each span.
    bytes_below: list[int]


def summarize(
    store: Store, ranks: Ranks, lengths: NDArray[np.int32], spans: Sequence[Span], count: int
) -> Summary:
    """Describes the ranks in each span by up to `count` runs."""
    words = ranks.view(">u8").reshape(-1, 3).astype(np.uint64)
    order = np.lexsort((words[:, 1], words[:, 0]))  # They came in the order of their places.
    ranks, before = ranks[order], np.append(0, np.cumsum(lengths[order], dtype=np.int64))
    arrays, below = [], []
    for span in spans:
        low, high = np.array([span.low, span.high], RANK)
        start, stop = int(ranks.searchsorted(low)), int(ranks.searchsorted(high, "right"))
        runs = np.empty(min(count, stop - start), _RUN)
        edges = start + np.arange(len(runs) + 1) * (stop - start) // max(1, len(runs))
        runs["first"], runs["last"] = ranks[edges[:-1]], ranks[edges[1:] - 1]
        runs["bytes"] = np.diff(before[edges])
        arrays.append(runs)
        below.append(int(before[start]))
    return Summary(store.put_arrays(*arrays), below)


class _Bounds(NamedTuple):
    """The most and the fewest bytes that can lie at or below some ranks."""

    firsts: Ranks
    most: NDArray[np.int64]
    lasts: Ranks
    fewest: NDArray[np.int64]

    @classmethod
    def of(cls, runs: NDArray[np.void], below: int) -> "_Bounds":
        by_first = runs[np.argsort(runs["first"], kind="stable")]
        by_last = runs[np.argsort(runs["last"], kind="stable")]
        most, fewest = (below + np.cumsum(own["bytes"]) for own in (by_first, by_last))
        return cls(by_first["first"], most, by_last["last"], fewest)

    def around(self, size: int) -> Span:
        """Bounds the rank of the document that takes the sum past this many bytes."""
        low, high = (sums.searchsorted(size, "right") for sums in (self.most, self.fewest))
        return Span(bytes(self.firsts[low]), bytes(self.lasts[high]))


def find_ranks(
    runner: Runner,
    jobs_for: Callable[[list[Span], int], Sequence[Job[Summary]]],
    groups: int,
    sizes_for: Callable[[int], list[int]],
) -> list[bytes]:
    """Returns the first rank that has more than so many bytes at or below it, for several sizes.

    Args:
        jobs_for: Gives a job for each of the `groups`, which calls `summarize` with its arguments.
        sizes_for: Gives the sizes, once the bytes of all documents are known. Each is below those.
    """
    store = runner.store

    def bounds_in(spans: list[Span]) -> dict[Span, _Bounds]:
        count = max(_MIN_RUNS, RUNS_IN_A_ROUND // (groups * len(spans)))
        found = runner.map(jobs_for(spans, count))
        runs = list(prefetch_map(lambda s: store.get_arrays(s.runs), found, store.io_concurrency))
        return {
            span: _Bounds.of(
                np.concatenate([own[number] for own in runs]),
                sum(summary.bytes_below[number] for summary in found),
            )
            for number, span in enumerate(spans)
        }

    (whole,) = bounds_in([Span(b"", b"\xff" * RANK.itemsize)]).values()
    sizes = sizes_for(int(whole.most[-1])) if len(whole.most) else []
    spans = list(map(whole.around, sizes))
    while still_open := sorted({span for span in spans if span.low != span.high}):
        bounds = bounds_in(still_open)
        pairs = zip(spans, sizes, strict=True)
        spans = [bounds[span].around(size) if span in bounds else span for span, size in pairs]
    return [span.low for span in spans]
