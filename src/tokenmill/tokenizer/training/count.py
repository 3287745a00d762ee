"""Splits text into words as the gpt2 and gpt4 patterns do, and counts them in a hash table."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.errors import InputError
from tokenmill.kernels import (
    Bytes,
    Ints,
    code_point,
    inline_kernel,
    kernel,
    prefetch,
    read_only,
    to_int64,
)

OTHER, LETTER, NUMBER, SPACE = range(4)
_BLANK, _QUOTE, _LF, _CR = b" '\n\r"
_D, _E, _L, _M, _R, _S, _T, _V = b"delmrstv"
_END_OF_LETTERS = 0x40000  # Unicode has no letter, number or space in its later planes.
_LONG_S = 0x17F  # A regex that ignores case takes this old letter for an s.


@functools.cache
def character_classes() -> Bytes:
    """Returns the class of each code point, according to the regex engine of `tokenizers`."""
    points = np.concatenate([np.arange(0xD800), np.arange(0xE000, _END_OF_LETTERS)]).astype("<u4")
    everything = points.tobytes().decode("utf-32-le")
    classes = np.zeros(0x110000, np.uint8)
    for kind, others in ((LETTER, r"\P{L}+"), (NUMBER, r"\P{N}+"), (SPACE, r"\S+")):
        members = tokenizers.normalizers.Replace(tokenizers.Regex(others), "")
        classes[np.frombuffer(members.normalize_str(everything).encode("utf-32-le"), "<u4")] = kind
    return classes


@inline_kernel
def _class_at(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    """Returns the class of the character at `at`, or -1 at the end, and where the next starts."""
    if at >= stop:
        return -1, at
    point, after = code_point(data, at)
    return to_int64(classes[np.uint64(point)]), after


@inline_kernel
def _run_end(data: Bytes, at: int, stop: int, classes: Bytes, kind: int) -> int:
    """Returns where the characters of one class that start at `at` end."""
    while True:
        found, after = _class_at(data, at, stop, classes)
        if found != kind:
            return at
        at = after


@inline_kernel
def _contraction_end(data: Bytes, at: int, stop: int, any_case: bool) -> int:
    """Returns the end of 's, 't, 'm, 'd, 're, 've or 'll, or else 0. `at` is after the quote."""
    if at >= stop:
        return 0
    fold = 0x20 if any_case else 0  # Setting this bit makes an ASCII letter lower case.
    first, after = code_point(data, at)
    if first | fold in (_S, _T, _M, _D) or (any_case and first == _LONG_S):
        return after
    second = data[after] | fold if after < stop else 0
    if (first | fold in (_R, _V) and second == _E) or (first | fold == _L and second == _L):
        return after + 1
    return 0


@inline_kernel
def _spaces_end(data: Bytes, at: int, stop: int, classes: Bytes, gpt4: bool) -> int:
    """Returns the end of a word of white space, which leaves its last character to the next."""
    end = _run_end(data, at, stop, classes, SPACE)
    if gpt4:
        for last in range(end - 1, at - 1, -1):
            if data[last] == _LF or data[last] == _CR:
                return last + 1
    last = end - 1
    while data[last] & 0xC0 == 0x80:  # Go back to the first byte of the last character.
        last -= 1
    return end if end == stop or last == at else last


@inline_kernel
def _gpt2_word_end(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    if kind == SPACE:
        kind, following = _class_at(data, after, stop, classes)
        if data[at] != _BLANK or kind == SPACE or kind < 0:
            return _spaces_end(data, at, stop, classes, False)
        after = following
    return _run_end(data, after, stop, classes, kind)


@inline_kernel
def _gpt4_word_end(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    second, following = _class_at(data, after, stop, classes)
    if kind == NUMBER:
        if second != NUMBER:
            return after
        third, end = _class_at(data, following, stop, classes)
        return end if third == NUMBER else following
    if kind == LETTER or (second == LETTER and data[at] != _LF and data[at] != _CR):
        return _run_end(data, after, stop, classes, LETTER)
    if kind == OTHER or (data[at] == _BLANK and second == OTHER):
        end = _run_end(data, after, stop, classes, OTHER)
        while end < stop and (data[end] == _LF or data[end] == _CR):
            end += 1
        return end
    return _spaces_end(data, at, stop, classes, True)


@kernel
def word_bounds(data: Bytes, offsets: Ints, classes: Bytes, gpt4: bool) -> NDArray[np.uint32]:
    """Returns where each word of these documents starts, followed by where the last one ends."""
    bounds = np.empty(len(data) + 1, np.uint32)
    bounds[0] = 0
    count = 1
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            end = _contraction_end(data, at + 1, stop, gpt4) if data[at] == _QUOTE else 0
            if end:
                at = end
            elif gpt4:
                at = _gpt4_word_end(data, at, stop, classes)
            else:
                at = _gpt2_word_end(data, at, stop, classes)
            bounds[count] = at
            count += 1
    return bounds[:count]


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
