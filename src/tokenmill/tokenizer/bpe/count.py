"""Counts words in an open-addressing table, with 64-bit counts."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.errors import InputError
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, prefetch, read_only, to_int64
from tokenmill.tokenizer.bpe.split import character_classes, word_bounds

Bounds = NDArray[np.uint32]

# All distinct words together may have this many bytes, since merging numbers pairs in 32 bits.
MAX_WORD_BYTES = 10**9
_AHEAD = 16  # Slots are prefetched this many words ahead, since the table outgrows the caches.
_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_HASHED = np.uint64(1 << 63)  # This bit marks a key that other words may share.
# Given in place of counts, this empty array means that each word occurs once.
_EACH_ONCE = read_only(np.empty(0, np.int64))


class WordCounts(NamedTuple):
    """Words and how often each occurs. Word k is `data[bounds[k] : bounds[k + 1]]`."""

    data: Bytes
    bounds: Bounds
    counts: Ints


@inline_kernel
def _word_key(data: Bytes, start: int, stop: int) -> np.uint64:
    """Returns a word's key, which is never 0: its bytes if it has under eight, else their hash."""
    key = np.uint64(1)
    if stop - start < 8:
        for at in range(start, stop):
            key = (key << np.uint64(8)) | np.uint64(data[np.uint64(at)])
        return key
    for at in range(start, stop):
        key = (key ^ np.uint64(data[np.uint64(at)])) * np.uint64(0x100000001B3)
    return key | _HASHED


@inline_kernel
def _first_slot(key: np.uint64) -> np.uint64:
    return (key ^ (key >> np.uint64(29))) * _SPREAD >> np.uint64(32)


@inline_kernel
def _same_bytes(data: Bytes, start: int, stop: int, kept: Bytes, first: int, last: int) -> bool:
    if stop - start != last - first:
        return False
    difference = 0
    for at in range(stop - start):
        difference |= data[np.uint64(start + at)] ^ kept[np.uint64(first + at)]
    return difference == 0


@kernel
def _insert_words(
    data: Bytes,
    bounds: Bounds,
    counts: Ints,
    slots: NDArray[np.uint64],
    numbers: Bounds,
    kept: Bytes,
    kept_bounds: Bounds,
    size: int,
) -> tuple[int, int]:
    """Adds words until the table is full, and returns how many it took and the table's new size.

    Each row of `slots` has a key and a count, and `numbers` says which of the table's words that
    is. The table holds `size` words, whose bytes are in `kept`, divided by `kept_bounds`.
    """
    mask = np.uint64(len(slots) - 1)
    keys = np.empty(_AHEAD, np.uint64)
    for word in range(-_AHEAD, len(bounds) - 1):
        key, later = keys[word % _AHEAD], word + _AHEAD
        if later < len(bounds) - 1:
            coming = _word_key(data, to_int64(bounds[later]), to_int64(bounds[later + 1]))
            keys[word % _AHEAD] = coming
            prefetch(slots, _first_slot(coming) & mask)
        if word < 0:
            continue
        start, stop = to_int64(bounds[word]), to_int64(bounds[word + 1])
        if stop - start < 2:  # A single byte has no pair to merge.
            continue
        slot = _first_slot(key) & mask
        while slots[slot, 0]:
            if slots[slot, 0] == key:
                if key < _HASHED:
                    break
                number = to_int64(numbers[slot])
                first, last = to_int64(kept_bounds[number]), to_int64(kept_bounds[number + 1])
                if _same_bytes(data, start, stop, kept, first, last):
                    break
            slot = (slot + np.uint64(1)) & mask
        if not slots[slot, 0]:
            first = to_int64(kept_bounds[size])
            if size == len(kept_bounds) - 1 or first + stop - start > len(kept):
                return word, size
            for at in range(stop - start):
                kept[first + at] = data[start + at]
            slots[slot, 0], numbers[slot] = key, size
            size += 1
            kept_bounds[size] = first + stop - start
        slots[slot, 1] += np.uint64(counts[word] if len(counts) else 1)
    return len(bounds) - 1, size


class WordCounter:
    """Counts words in a hash table that grows as needed."""

    def __init__(self) -> None:
        self._data = np.empty(1 << 20, np.uint8)
        self._clear(1 << 16)

    def _clear(self, slots: int) -> None:
        self._slots = np.zeros((slots, 2), np.uint64)  # A key and its count share a cache line.
        self._numbers = np.empty(slots, np.uint32)
        self._bounds = np.zeros(slots // 2 + 1, np.uint32)
        self._size = 0

    def add_text(self, data: Bytes, offsets: Ints, gpt4: bool) -> None:
        """Splits documents into words by GPT-4's pattern or by GPT-2's, and counts them."""
        bounds = word_bounds(read_only(data), read_only(offsets), character_classes(), gpt4)
        self.add(WordCounts(data, bounds, _EACH_ONCE))

    def add(self, words: WordCounts) -> None:
        data, bounds, counts = (
            read_only(words.data),
            read_only(words.bounds),
            read_only(words.counts),
        )
        while True:
            progress.advance(0)  # This lets a cancelled build stop here.
            table = self._slots, self._numbers, self._data, self._bounds, self._size
            taken, self._size = _insert_words(data, bounds, counts, *table)
            bounds, counts = bounds[taken:], counts[taken:]
            if len(bounds) == 1:
                return
            self._grow(int(bounds[1] - bounds[0]))

    def _grow(self, next_word: int) -> None:
        """Enlarges the bytes if a word of `next_word` bytes does not fit, or else the slots."""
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
            self.add(words)  # Sharing the bytes is safe, since each word is copied onto itself.

    def words(self) -> WordCounts:
        taken = np.flatnonzero(self._slots[:, 0])
        counts = np.empty(self._size, np.int64)
        counts[self._numbers[taken]] = self._slots[taken, 1]
        bounds = self._bounds[: self._size + 1]
        return WordCounts(self._data[: bounds[-1]], bounds, counts)


def sum_counts(parts: Iterable[WordCounts]) -> WordCounts:
    counter = WordCounter()
    for part in parts:
        counter.add(part)
    return counter.words()
