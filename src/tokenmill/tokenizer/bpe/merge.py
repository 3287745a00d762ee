"""Learns BPE merges from counted words, with the result of the trainer in `tokenizers`.

The words lie end to end, one cell for each byte. A token lives in the cell of its first byte.
All pairs with a new token arise in the round that makes it, and their counts only fall after
that. So a pair's places are one run in one array, and a stale heap entry is only ever too high.
"""

import heapq

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, frozen, kernel, prefetch, step, wide
from tokenmill.tokenizer.bpe.count import Words
from tokenmill.tokenizer.bytelevel import LETTERS

Table = NDArray[np.int32]

# A cell: its token, the cell of the token before, the pair that starts here, and its word.
_TOKEN, _BEFORE, _PAIR, _WORD = range(4)
# A pair: its two ids in one number, its count, and where its places start. The next pair's
# start is where they stop.
_IDS, _COUNT, _START = range(3)
_NONE = -1
_AHEAD = 12  # places. Cells are far apart, so waiting for memory is most of the work.


@step
def _join(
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


@step
def _leave(cells: Table, at: int, weight: int, pairs: Ints) -> None:
    if cells[at, _PAIR] != _NONE:
        pairs[cells[at, _PAIR], _COUNT] -= weight
        cells[at, _PAIR] = _NONE


@step
def _file_places(
    cells: Table, touched: Table, pairs: Ints, first: int, size: int, places: Table, used: int
) -> int:
    """Sorts the touched cells by their new pair, in order, and returns the places now used."""
    for number in range(len(touched)):
        prefetch(cells, touched[min(number + _AHEAD, len(touched) - 1)])
        pair = wide(cells[touched[number], _PAIR])
        if pair >= first:
            pairs[pair, _START] += 1
    for pair in range(first, size):
        used += pairs[pair, _START]
        pairs[pair, _START] = used
    pairs[size, _START] = used
    for number in range(len(touched) - 1, -1, -1):
        prefetch(cells, touched[max(number - _AHEAD, 0)])
        pair = wide(cells[touched[number], _PAIR])
        if pair >= first:
            pairs[pair, _START] -= 1
            places[pairs[pair, _START]] = touched[number]
    return used


@step
def _special_id(data: Bytes, at: int, length: int, special: Bytes, bounds: Ints) -> int:
    for number in range(len(bounds) - 1):
        if bounds[number + 1] - bounds[number] == length:
            same = 0
            while same < length and data[at + same] == special[bounds[number] + same]:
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
    special: Bytes,
    special_bounds: Ints,
    vocab_size: int,
    min_frequency: int,
    max_length: int,
    cells: Table,
    pairs: Ints,
    places: Table,
) -> list[tuple[int, int, int]]:
    total = len(data)
    touched = places[total:]  # at first every cell, in room that is not needed yet
    lengths = np.ones(vocab_size, np.int64)
    as_left = np.full(max(vocab_size, 65536), _NONE, np.int64)
    as_right = np.full(vocab_size, _NONE, np.int64)

    size = count = 0
    for word in range(len(weights)):
        start, stop = wide(bounds[word]), wide(bounds[word + 1])
        for at in range(start, stop):
            cells[at, _TOKEN], cells[at, _WORD] = byte_ids[data[at]], word
            cells[at, _BEFORE], cells[at, _PAIR] = at - 1 if at > start else _NONE, _NONE
            if at + 1 < stop:
                ids = byte_ids[data[at]] << 32 | byte_ids[data[at + 1]]
                both = wide(data[at]) << 8 | wide(data[at + 1])
                size = _join(cells, at, both, ids, weights[word], as_left, pairs, size)
                touched[count] = at
                count += 1
    cells[total, _BEFORE] = _NONE

    merges = [(0, 0, 0)][:0]
    heap = [(0, 0, 0)][:0]
    tokens = len(special_bounds) - 1 + 256
    first = used = 0
    scratch = np.empty(total, np.int32)
    while tokens < vocab_size:
        used = _file_places(cells, touched[:count], pairs, first, size, places, used)
        for pair in range(first, size):
            if pairs[pair, _COUNT] >= min_frequency:
                heapq.heappush(heap, (-pairs[pair, _COUNT], pairs[pair, _IDS], pair))
        best = _NONE
        while heap and best == _NONE:
            negated, ids, pair = heapq.heappop(heap)  # ties go to the smaller pair of ids
            if pairs[pair, _COUNT] == -negated:
                best = pair
            elif pairs[pair, _COUNT] >= min_frequency:
                heapq.heappush(heap, (-pairs[pair, _COUNT], ids, pair))
        if best == _NONE:
            break

        left, right = pairs[best, _IDS] >> 32, pairs[best, _IDS] & 0xFFFFFFFF
        length = lengths[left] + lengths[right]
        witness = places[pairs[best, _START]]  # even a stale place still holds the pair's bytes
        merged = _special_id(data, witness, length, special, special_bounds)
        if merged == _NONE:
            merged = tokens
            tokens += 1
        lengths[merged] = length
        merges.append((left, right, merged))

        first, count, touched = size, 0, scratch
        stop = pairs[best + 1, _START]
        for place in range(pairs[best, _START], stop):
            prefetch(cells, places[min(place + _AHEAD, stop - 1)])
            at = wide(places[place])
            if cells[at, _PAIR] != best:
                continue
            weight = weights[cells[at, _WORD]]
            _leave(cells, at, weight, pairs)
            _leave(cells, at + lengths[left], weight, pairs)
            cells[at, _TOKEN] = merged
            before, after = wide(cells[at, _BEFORE]), at + length
            if before != _NONE:
                _leave(cells, before, weight, pairs)
                other = wide(cells[before, _TOKEN])
                if lengths[other] + length <= max_length:
                    ids = other << 32 | merged
                    size = _join(cells, before, other, ids, weight, as_left, pairs, size)
                    if other != merged:  # else that cell was touched a moment ago
                        touched[count] = before
                        count += 1
            touched[count] = at
            count += 1
            if cells[after, _BEFORE] != _NONE:
                cells[after, _BEFORE] = at
                other = wide(cells[after, _TOKEN])
                if lengths[other] + length <= max_length:
                    ids = merged << 32 | other
                    size = _join(cells, at, other, ids, weight, as_right, pairs, size)
    return merges


def learn_merges(
    words: Words,
    special: list[bytes],
    vocab_size: int,
    min_frequency: int,
    max_length: int | None,
) -> list[tuple[int, int, int]]:
    """Each merge as the ids of its two parts and of its result. Special tokens come first."""
    byte_ids = np.empty(256, np.int64)
    byte_ids[list(LETTERS)] = np.arange(256) + len(special)
    total = len(words.data)
    return _learn(
        frozen(words.data),
        frozen(words.bounds),
        frozen(words.counts),
        byte_ids,
        np.frombuffer(b"".join(special), np.uint8),
        np.cumsum([0, *map(len, special)], dtype=np.int64),
        vocab_size,
        min_frequency,
        max_length or total,
        # Sized for the worst case, though pages that are never reached take no memory.
        # NumPy asks the system for huge pages, which Numba does not.
        np.empty((total + 1, 4), np.int32),
        np.empty((min(2 * total, vocab_size**2) + 65537, 3), np.int64),
        np.empty(3 * total, np.int32),
    )
