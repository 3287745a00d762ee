"""Counts words in an open-addressing table, with 64-bit counts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.errors import InputError
from tokenmill.kernels import Bytes, Ints, frozen, kernel, step, wide
from tokenmill.tokenizer.bpe.split import character_classes, word_bounds

Bounds = NDArray[np.uint32]

MAX_WORD_BYTES = 10**9  # of all distinct words: merging numbers their pairs in 32 bits
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_LONG = np.uint64(1 << 63)
_ONCE = frozen(np.empty(0, np.int64))


class Words(NamedTuple):
    """Distinct words: their bytes, where each starts and the last ends, and their counts."""

    data: Bytes
    bounds: Bounds
    counts: Ints


@step
def _key(data: Bytes, start: int, stop: int) -> np.uint64:
    """A word of up to seven bytes is its own key. A longer one is hashed. No key is 0."""
    key = np.uint64(1)
    if stop - start < 8:
        for at in range(start, stop):
            key = (key << np.uint64(8)) | np.uint64(data[np.uint64(at)])
        return key
    for at in range(start, stop):
        key = (key ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
    return key | _LONG


@step
def _same(data: Bytes, start: int, stop: int, kept: Bytes, first: int, last: int) -> bool:
    if stop - start != last - first:
        return False
    difference = 0
    for at in range(stop - start):
        difference |= data[np.uint64(start + at)] ^ kept[np.uint64(first + at)]
    return difference == 0


@kernel
def _tally(
    data: Bytes,
    bounds: Bounds,
    counts: Ints,
    slots: NDArray[np.uint64],
    numbers: Bounds,
    kept: Bytes,
    kept_bounds: Bounds,
    size: int,
) -> tuple[int, int]:
    """Adds words until the table is full. Returns how many it took, and the table's new size."""
    mask = np.uint64(len(slots) - 1)
    for word in range(len(bounds) - 1):
        start, stop = wide(bounds[word]), wide(bounds[word + 1])
        if stop - start < 2:  # it holds no pair
            continue
        key = _key(data, start, stop)
        slot = ((key ^ (key >> np.uint64(29))) * _SPREAD >> np.uint64(32)) & mask
        while slots[slot, 0]:
            if slots[slot, 0] == key:
                if key < _LONG:
                    break
                number = wide(numbers[slot])
                first, last = wide(kept_bounds[number]), wide(kept_bounds[number + 1])
                if _same(data, start, stop, kept, first, last):
                    break
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot, 0]:
            first = wide(kept_bounds[size])
            if size == len(kept_bounds) - 1 or first + stop - start > len(kept):
                return word, size
            for at in range(stop - start):
                kept[first + at] = data[start + at]
            slots[slot, 0], numbers[slot] = key, size
            size += 1
            kept_bounds[size] = first + stop - start
        slots[slot, 1] += np.uint64(counts[word] if len(counts) else 1)
    return len(bounds) - 1, size


class Tally:
    def __init__(self) -> None:
        self._data = np.empty(1 << 20, np.uint8)
        self._clear(1 << 16)

    def _clear(self, slots: int) -> None:
        self._slots = np.zeros((slots, 2), np.uint64)  # key and count, in one cache line
        self._numbers = np.empty(slots, np.uint32)
        self._bounds = np.zeros(slots // 2 + 1, np.uint32)
        self._size = 0

    def add_text(self, data: Bytes, offsets: Ints, gpt4: bool) -> None:
        bounds = word_bounds(frozen(data), frozen(offsets), character_classes(), gpt4)
        self.add(Words(data, bounds, _ONCE))

    def add(self, words: Words) -> None:
        data, bounds, counts = frozen(words.data), frozen(words.bounds), frozen(words.counts)
        while True:
            progress.advance(0)
            table = self._slots, self._numbers, self._data, self._bounds, self._size
            taken, self._size = _tally(data, bounds, counts, *table)
            bounds, counts = bounds[taken:], counts[taken:]
            if len(bounds) == 1:
                return
            self._grow(int(bounds[1] - bounds[0]))

    def _grow(self, next_word: int) -> None:
        used = int(self._bounds[self._size])
        if used + next_word > MAX_WORD_BYTES:
            raise InputError("The sample has over 1 GB of distinct words. Lower sample_bytes.")
        if used + next_word > len(self._data):
            larger = np.empty(min(2 * (used + next_word), MAX_WORD_BYTES), np.uint8)
            larger[:used] = self._data[:used]
            self._data = larger
        else:
            words = self.words()
            self._clear(2 * len(self._slots))
            self.add(words)  # each word is copied onto itself

    def words(self) -> Words:
        taken = np.flatnonzero(self._slots[:, 0])
        counts = np.empty(self._size, np.int64)
        counts[self._numbers[taken]] = self._slots[taken, 1]
        bounds = self._bounds[: self._size + 1]
        return Words(self._data[: bounds[-1]], bounds, counts)


def summed(parts: Iterable[Words]) -> Words:
    tally = Tally()
    for part in parts:
        tally.add(part)
    return tally.words()
