"""Measures how much a document repeats itself."""

import numpy as np

from tokenmill.cleaning.measures.characters import (
    Measures,
    character_count,
    next_word,
    stripped,
    word_count,
)
from tokenmill.cleaning.measures.ranges import (
    COUNT,
    START,
    STOP,
    between_newlines,
    count_range,
    count_repeats,
    empty_slots,
)
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel

# A text's hash is the sum of each byte times this to the power of its place, modulo 2**64. So the
# hash of any run of words follows from two running sums, wherever its words divide.
_BASE = 0x1E3779B97F4A7C15
_INVERSE = int(np.uint64(pow(_BASE, -1, 2**64)).astype(np.int64))
_OFFSET, _SUM, _SCALE = range(3)
_SPACE = ord(" ")


@kernel
def _join_words(
    data: Bytes, at: int, stop: int, table: Bytes, count: int, with_spaces: bool
) -> tuple[Bytes, Ints]:
    """Returns a document's words end to end, and the running figures before each word."""
    joined, figures = np.empty(stop - at + count, np.uint8), np.empty((count + 1, 3), np.int64)
    size, total, power, scale = 0, 0, 1, 1
    for word in range(count + 1):
        figures[word, _OFFSET], figures[word, _SUM], figures[word, _SCALE] = size, total, scale
        start, at = next_word(data, at, stop, table)
        for place in range(start, at + (with_spaces and start < at)):
            byte = data[np.uint64(place)] if place < at else _SPACE
            joined[np.uint64(size)] = byte
            size, total = size + 1, total + int(byte) * power
            power, scale = power * _BASE, scale * _INVERSE
    return joined, figures


@inline_kernel
def _count_run(slots: Ints, joined: Bytes, figures: Ints, first: int, length: int) -> int:
    last = first + length
    digest = (figures[last, _SUM] - figures[first, _SUM]) * figures[first, _SCALE]
    return count_range(slots, joined, figures[first, _OFFSET], figures[last, _OFFSET], digest)


@kernel
def _commonest_run(slots: Ints, joined: Bytes, figures: Ints, length: int) -> int:
    """Returns the characters in all occurrences of the commonest run. The first wins a tie."""
    slots[:, COUNT] = 0
    most = start = stop = 0
    for first in range(len(figures) - length):
        slot = _count_run(slots, joined, figures, first, length)
        if slots[slot, COUNT] > most or (slots[slot, COUNT] == most and slots[slot, START] < start):
            most, start, stop = slots[slot, COUNT], slots[slot, START], slots[slot, STOP]
    return most * (character_count(joined, start, stop) - 1)


@kernel
def _repeated_runs(slots: Ints, joined: Bytes, figures: Ints, length: int) -> int:
    """Returns the characters in runs that have come before. Such runs do not overlap."""
    slots[:, COUNT] = 0
    characters = first = 0
    while first < len(figures) - length:
        slot = _count_run(slots, joined, figures, first, length)
        if slots[slot, COUNT] > 1:
            characters += character_count(joined, slots[slot, START], slots[slot, STOP])
            first += length
        else:
            first += 1
    return characters


@kernel
def measure_repetition(data: Bytes, offsets: Ints, table: Bytes, limits: Measures) -> Measures:
    """Gives the measures in the order of `GopherRepetition`'s settings, which are `limits`.

    Once one is over its limit, the document's later measures may be left at 0.
    """
    measures = np.zeros((13, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        characters = character_count(data, start, stop)
        for row, newlines in ((0, 2), (2, 1)):
            first, last = stripped(data, start, stop, table) if newlines == 2 else (start, stop)
            starts, stops = between_newlines(data, first, last, newlines)
            repeats, repeated_characters = count_repeats(data, starts, stops)
            own[row], own[row + 1] = repeats / len(starts), repeated_characters / characters
        if (own > limits).any():
            continue
        count = word_count(data, start, stop, table)
        slots = empty_slots(count)
        joined, figures = _join_words(data, start, stop, table, count, True)
        for length in range(2, 5):
            own[length + 2] = _commonest_run(slots, joined, figures, length) / characters
        joined, figures = _join_words(data, start, stop, table, count, False)
        for length in range(5, 11):
            if not (own > limits).any():
                own[length + 2] = _repeated_runs(slots, joined, figures, length) / characters
    return measures
