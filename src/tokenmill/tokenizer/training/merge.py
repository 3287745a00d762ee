"""Learns BPE merges from counted words, with the result of the trainer in `tokenizers`.

The words lie end to end, one cell for each byte. A token lives in the cell of its first byte.
All pairs with a new token arise in the round that makes it, and their counts only fall after
that. So a pair's places are one run in one array, and a stale heap entry is only ever too high.
"""

import heapq
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, prefetch, read_only, to_int64
from tokenmill.tokenizer.spec import LETTERS
from tokenmill.tokenizer.training.count import WordCounts

Table = NDArray[np.int32]

# A cell holds its token, the cell of the token before, the pair that starts here, and its word.
_TOKEN, _BEFORE, _PAIR, _WORD = range(4)
# A pair holds its two ids in one number, its count, and where its places start. Its places are
# the cells at which it occurs, and they stop where those of the next pair start.
_IDS, _COUNT, _START = range(3)
_NONE = -1
# Cells are prefetched this many places ahead, since waiting for memory is most of the work.
_AHEAD = 12


@inline_kernel
def _add_pair(
    cells: Table,
    at: int,
    other: int,
    ids: int,
    weight: int,
    known: Ints,
    pairs: Ints,
    size: int,
) -> int:
    """Starts the pair `ids` at a cell, and returns the new number of pairs.

    `known` remembers the pair that each neighbouring token last formed on this side.
    """
    pair = known[other]
    if pair == _NONE or pair >= size or pairs[pair, _IDS] != ids:
        pair = known[other] = size
        pairs[pair, _IDS], pairs[pair, _COUNT], pairs[pair, _START] = ids, 0, 0
        size += 1
    pairs[pair, _COUNT] += weight
    cells[at, _PAIR] = pair
    return size


@inline_kernel
def _remove_pair(cells: Table, at: int, weight: int, pairs: Ints) -> None:
    """Takes the pair that starts at a cell, if there is one, out of the counts."""
    if cells[at, _PAIR] != _NONE:
        pairs[cells[at, _PAIR], _COUNT] -= weight
        cells[at, _PAIR] = _NONE


@inline_kernel
def _record_places(
    cells: Table, touched: Table, pairs: Ints, first: int, size: int, places: Table, used: int
) -> int:
    """Sorts touched cells into the places of the new pairs, and returns how many places are used.

    The new pairs are those from `first` up to `size`. This is a counting sort, so each pair's
    places stay in the order of the text.
    """
    for number in range(len(touched)):
        prefetch(cells, touched[min(number + _AHEAD, len(touched) - 1)])
        pair = to_int64(cells[touched[number], _PAIR])
        if pair >= first:
            pairs[pair, _START] += 1
    for pair in range(first, size):
        used += pairs[pair, _START]
        pairs[pair, _START] = used
    pairs[size, _START] = used
    for number in range(len(touched) - 1, -1, -1):
        prefetch(cells, touched[max(number - _AHEAD, 0)])
        pair = to_int64(cells[touched[number], _PAIR])
        if pair >= first:
            pairs[pair, _START] -= 1
            places[pairs[pair, _START]] = touched[number]
    return used


@inline_kernel
def _known_id(data: Bytes, at: int, length: int, known: Bytes, bounds: Ints) -> int:
    """Returns the id of the given token that these bytes spell, or _NONE."""
    for number in range(len(bounds) - 1):
        if bounds[number + 1] - bounds[number] == length:
            same = 0
            while same < length and data[at + same] == known[bounds[number] + same]:
                same += 1
            if same == length:
                return number
    return _NONE


@kernel
def _learn(
    data: Bytes,
    bounds: NDArray[np.uint32],
    weights: Ints,
    byte_ids: Ints,
    encoded: Table,
    first_pairs: Table,
    known: Bytes,
    known_bounds: Ints,
    vocab_size: int,
    min_frequency: int,
    max_length: int,
    cells: Table,
    pairs: Ints,
    places: Table,
) -> list[tuple[int, int, int]]:
    """Runs every round of merging. `cells`, `pairs` and `places` are its empty working memory.

    It starts from single bytes, and `known` spells the special tokens. Or else it starts from the
    tokens in `encoded`, each with a number for its pair in `first_pairs`, and `known` spells the
    whole vocabulary.
    """
    total, extends = len(data), len(encoded) > 0
    touched = places[total:]  # The first round touches every cell, so it borrows unused room.
    lengths = np.ones(vocab_size, np.int64)
    lengths[: len(known_bounds) - 1] = np.diff(known_bounds)
    as_left = np.full(max(vocab_size, 65536, len(encoded)), _NONE, np.int64)
    as_right = np.full(vocab_size, _NONE, np.int64)

    # Fill the cells, and count their pairs.
    size = count = number = 0
    for word in range(len(weights)):
        at, stop, before = to_int64(bounds[word]), to_int64(bounds[word + 1]), _NONE
        while at < stop:
            token = to_int64(encoded[number]) if extends else byte_ids[data[at]]
            after = at + (lengths[token] if extends else 1)
            cells[at, _TOKEN], cells[at, _WORD] = token, word
            cells[at, _BEFORE], cells[at, _PAIR] = before, _NONE
            if after < stop:
                other = to_int64(encoded[number + 1]) if extends else byte_ids[data[after]]
                both = to_int64(data[at]) << 8 | to_int64(data[after])
                both = to_int64(first_pairs[number]) if extends else both
                if not extends or lengths[token] + lengths[other] <= max_length:
                    ids = token << 32 | other
                    size = _add_pair(cells, at, both, ids, weights[word], as_left, pairs, size)
                    touched[count] = at
                    count += 1
            before, at, number = at, after, number + 1
    cells[total, _BEFORE] = _NONE

    # Numba infers the type of an empty list from the item that is sliced away.
    merges = [(0, 0, 0)][:0]
    heap = [(0, 0, 0)][:0]
    tokens = len(known_bounds) - 1 + (0 if extends else 256)
    first = used = 0
    scratch = np.empty(total, np.int32)
    while tokens < vocab_size:
        # Queue the pairs that the last round made, and find the most frequent pair of all.
        used = _record_places(cells, touched[:count], pairs, first, size, places, used)
        for pair in range(first, size):
            if pairs[pair, _COUNT] >= min_frequency:
                heapq.heappush(heap, (-pairs[pair, _COUNT], pairs[pair, _IDS], pair))
        best = _NONE
        while heap and best == _NONE:
            negated, ids, pair = heapq.heappop(heap)  # A tie goes to the smaller pair of ids.
            if pairs[pair, _COUNT] == -negated:
                best = pair
            elif pairs[pair, _COUNT] >= min_frequency:
                heapq.heappush(heap, (-pairs[pair, _COUNT], ids, pair))
        if best == _NONE:
            break

        left, right = pairs[best, _IDS] >> 32, pairs[best, _IDS] & 0xFFFFFFFF
        length = lengths[left] + lengths[right]
        example = places[pairs[best, _START]]  # Even a stale place holds the pair's bytes.
        merged = _known_id(data, example, length, known, known_bounds)
        first, count, touched = size, 0, scratch
        if merged == _NONE:
            merged = tokens
            tokens += 1
        elif extends:  # Another way to an old id would let old merges apply where they did not.
            continue
        lengths[merged] = length
        merges.append((left, right, merged))

        # Merge the pair wherever it still occurs, and pair the new token with its neighbours.
        stop = pairs[best + 1, _START]
        for place in range(pairs[best, _START], stop):
            prefetch(cells, places[min(place + _AHEAD, stop - 1)])
            at = to_int64(places[place])
            if cells[at, _PAIR] != best:
                continue
            weight = weights[cells[at, _WORD]]
            _remove_pair(cells, at, weight, pairs)
            _remove_pair(cells, at + lengths[left], weight, pairs)
            cells[at, _TOKEN] = merged
            before, after = to_int64(cells[at, _BEFORE]), at + length
            if before != _NONE:
                _remove_pair(cells, before, weight, pairs)
                other = to_int64(cells[before, _TOKEN])
                if lengths[other] + length <= max_length:
                    ids = other << 32 | merged
                    size = _add_pair(cells, before, other, ids, weight, as_left, pairs, size)
                    if other != merged:  # Otherwise that cell was touched a moment ago.
                        touched[count] = before
                        count += 1
            touched[count] = at
            count += 1
            if cells[after, _BEFORE] != _NONE:
                cells[after, _BEFORE] = at
                other = to_int64(cells[after, _TOKEN])
                if lengths[other] + length <= max_length:
                    ids = merged << 32 | other
                    size = _add_pair(cells, at, other, ids, weight, as_right, pairs, size)
    return merges


class Encoded(NamedTuple):
    """The tokens of some words, end to end, from which to go on merging."""

    ids: Table
    vocabulary: list[bytes]  # By id.


def learn_merges(
    words: WordCounts,
    start: list[bytes] | Encoded,
    vocab_size: int,
    min_frequency: int,
    max_length: int | None,
) -> list[tuple[int, int, int]]:
    """Returns each merge as the ids of its two parts and of its result.

    A list to `start` from has the special tokens. They get the first ids, and the 256 bytes come
    next.
    """
    encoded, known = start if isinstance(start, Encoded) else (np.empty(0, np.int32), start)
    kinds, first_pairs = np.unique(
        encoded[:-1].astype(np.int64) << 32 | encoded[1:], return_inverse=True
    )
    byte_ids = np.empty(256, np.int64)
    byte_ids[list(LETTERS)] = np.arange(256) + len(known)
    total = len(words.data)
    return _learn(
        read_only(words.data),
        read_only(words.bounds),
        read_only(words.counts),
        byte_ids,
        encoded,
        first_pairs.astype(np.int32),
        np.frombuffer(b"".join(known), np.uint8),
        np.cumsum([0, *map(len, known)], dtype=np.int64),
        vocab_size,
        min_frequency,
        max_length or total,
        # These are sized for the worst case, but pages that are never reached take no memory.
        # They are made here because NumPy asks the system for huge pages, and Numba does not.
        np.empty((total + 1, 4), np.int32),
        np.empty((min(2 * total, vocab_size**2) + len(kinds) + 65537, 3), np.int64),
        np.empty(3 * total, np.int32),
    )
