"""Where shards end. The documents' hashes decide, so a change to the corpus moves few cuts."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class CutCandidates(NamedTuple):
    """Those of some consecutive documents at which a shard may end. Both counts start at them."""

    hashes: NDArray[np.uint64]
    byte_ends: NDArray[np.int64]
    document_ends: NDArray[np.int64]


def _reach(shard_size: int) -> int:
    return max(1, shard_size // 4)


def first_cut(hashes: NDArray[np.uint64], ends: NDArray[np.int64], shard_size: int) -> int:
    """Returns how many documents the next shard takes, given the byte at which each ends.

    The shard ends at the first document whose hash is the least within a quarter of `shard_size`
    on both sides. That depends on its neighbours alone, so after a change to the corpus the cuts
    soon fall where they fell before.
    """
    reach = _reach(shard_size)
    low, high = np.searchsorted(ends, [reach, shard_size + 1]).tolist()
    if low == high:  # The next document is too long to fit, or needs a shard of its own.
        return max(1, int(high))
    # Such a document also has the least hash in any stretch of `reach` bytes that holds it.
    edges = np.searchsorted(ends, [*range(reach, shard_size + 1, reach), shard_size + 1]).tolist()
    for start, stop in itertools.pairwise(edges):
        if start < stop:
            least = start + int(hashes[start:stop].argmin())
            first, last = np.searchsorted(ends, [ends[least] - reach + 1, ends[least] + reach])
            if first + hashes[first:last].argmin() == least:
                return int(least) + 1
    return int(low + hashes[low:high].argmin() + 1)


def cut_candidates(
    hashes: NDArray[np.uint64], lengths: NDArray[np.int32], shard_size: int
) -> CutCandidates:
    """Keeps the few documents that `first_cut` could choose, wherever the shard before them ends.

    It chooses the least hash in a stretch of at least `reach` bytes. Divide the text into cells of
    that size, and such a stretch holds a start or an end of each cell that it touches. So its least
    hash is also the least from that start, or up to that end.
    """
    ends = np.cumsum(lengths, dtype=np.int64)
    edges = np.flatnonzero(np.diff(ends // _reach(shard_size))) + 1
    is_candidate = np.ones(len(ends), bool)
    for start, stop in itertools.pairwise([0, *edges.tolist(), len(ends)]):
        if stop - start > 2:
            cell = hashes[start:stop]
            from_start, to_end = np.minimum.accumulate(cell), np.minimum.accumulate(cell[::-1])
            is_candidate[start:stop] = (cell == from_start) | (cell == to_end[::-1])
    rows = np.flatnonzero(is_candidate)
    return CutCandidates(hashes[rows], ends[rows], rows + 1)


def shard_ends(parts: Iterable[CutCandidates], shard_size: int) -> Iterator[int]:
    """Yields how many documents lie before the end of each shard."""
    hashes, ends, documents = np.empty(0, np.uint64), np.empty(0, np.int64), np.empty(0, np.int64)
    size = count = done = 0
    for part in itertools.chain(parts, [None]):
        if part is not None:
            hashes = np.append(hashes, part.hashes)
            ends = np.append(ends, part.byte_ends + size)
            documents = np.append(documents, part.document_ends + count)
            size, count = int(ends[-1]), int(documents[-1])
        # A cut looks ahead, so until the last part has come it needs two shards of text.
        while size - done > (shard_size if part is None else 2 * shard_size):
            stop = int(np.searchsorted(ends, done + 2 * shard_size)) + 1
            taken = first_cut(hashes[:stop], ends[:stop] - done, shard_size)
            yield int(documents[taken - 1])
            done = int(ends[taken - 1])
            hashes, ends, documents = hashes[taken:], ends[taken:], documents[taken:]
    if size > done:
        yield count
