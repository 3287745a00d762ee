"""The kernels that measure a document's words, lines and repetition."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only
from tokenmill.steps.quality.characters import (
    ALPHANUMERIC,
    COUNT,
    DIGIT,
    FULL_STOP,
    LETTER,
    NEWLINE,
    SENTENCE_END,
    SPACE,
    START,
    STOP,
    SYMBOL,
    UPPER,
    Classes,
    MeasureRows,
    between_newlines,
    bytes_of,
    character_count,
    class_at,
    count_range,
    count_repeats,
    empty_slots,
    has_at,
    line_end,
    measured,
    previous,
    stripped,
)
from tokenmill.steps.quality.words import next_word, word_count, word_marks

_DOTS, _ELLIPSIS, _BULLET = map(bytes_of, ("...", "…", "•"))
_HASH, _HYPHEN = b"#-"


class GopherMeasures(NamedTuple):
    words: NDArray[np.float64]
    word_length: NDArray[np.float64]
    hashes: NDArray[np.float64]
    ellipses: NDArray[np.float64]
    with_letters: NDArray[np.float64]
    stop_words: NDArray[np.float64]
    bullet_lines: NDArray[np.float64]
    ellipsis_lines: NDArray[np.float64]


@inline_kernel
def _measure_words(
    data: Bytes,
    marks: Bytes,
    at: int,
    stop: int,
    table: Classes,
    wanted: Bytes,
    ends: Ints,
    seen: Bytes,
) -> tuple[float, float, float, float, float]:
    """Gives the first five measures, and marks in `seen` the `wanted` words that it meets."""
    count = plain = plain_length = hashes = ellipses = with_letters = dots = 0
    for place in range(at, stop):
        byte = data[np.uint64(place)]
        dots = dots % 3 + 1 if byte == FULL_STOP else 0
        hashes += byte == _HASH
        ellipses += dots == 3 or (byte == _ELLIPSIS[0] and has_at(data, place, stop, _ELLIPSIS))
    while True:
        start, at = next_word(marks, at, stop)
        if start == at:
            break
        place, length, some, every = start, 0, 0, SYMBOL
        while place < at:
            kind, place = class_at(data, place, table)
            length, some, every = length + 1, some | kind, every & kind
        count, with_letters = count + 1, with_letters + (some & LETTER > 0)
        if not every:
            plain, plain_length = plain + 1, plain_length + length
        for word in range(len(seen)):
            if at - start == ends[word + 1] - ends[word] and data[start] == wanted[ends[word]]:
                seen[word] |= has_at(data, start, at, wanted[ends[word] : ends[word + 1]])
    mean = plain_length / plain if plain else np.nan
    return float(plain), mean, hashes / count, ellipses / count, with_letters / count


@inline_kernel
def _measure_lines(data: Bytes, at: int, stop: int, table: Classes) -> tuple[float, float]:
    lines = bullets = unfinished = 0
    while at < stop:
        end, following = line_end(data, at, stop, table)
        first, last = stripped(data, at, end, table)
        if first < last:
            bullets += data[first] == _HYPHEN or has_at(data, first, last, _BULLET)
        if last - first >= 3:
            tail = last - 3
            unfinished += has_at(data, tail, last, _DOTS) or has_at(data, tail, last, _ELLIPSIS)
        lines, at = lines + 1, following
    return bullets / lines, unfinished / lines


@kernel
def _measure(
    data: Bytes, offsets: Ints, table: Classes, marks: Bytes, wanted: Bytes, ends: Ints
) -> MeasureRows:
    measures = np.empty((8, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        seen = np.zeros(len(ends) - 1, np.uint8)
        found = _measure_words(data, marks, start, stop, table, wanted, ends, seen)
        own[0], own[1], own[2], own[3], own[4] = found
        own[5] = seen.sum()
        own[6], own[7] = _measure_lines(data, start, stop, table)
    return measures


def gopher_measures(texts: Texts, stop_words: list[str]) -> MeasureRows:
    """Gives the measures in the order of `GopherMeasures`."""
    wanted, ends = buffers(texts_of([word.encode() for word in dict.fromkeys(stop_words) if word]))
    return measured(_measure, texts, word_marks(texts), read_only(wanted), ends)


# A text's hash is the sum of each byte times this to the power of its place, modulo 2**64. So the
# hash of any run of words follows from two running sums, wherever its words divide.
_BASE = 0x1E3779B97F4A7C15
_INVERSE = int(np.uint64(pow(_BASE, -1, 2**64)).astype(np.int64))
_OFFSET, _SUM, _SCALE = range(3)
_SPACE = ord(" ")


@kernel
def _join_words(
    data: Bytes, marks: Bytes, at: int, stop: int, count: int, with_spaces: bool
) -> tuple[Bytes, Ints]:
    """Returns a document's words end to end, and the running figures before each word."""
    joined, figures = np.empty(stop - at + count, np.uint8), np.empty((count + 1, 3), np.int64)
    size, total, power, scale = 0, 0, 1, 1
    for word in range(count + 1):
        figures[word, _OFFSET], figures[word, _SUM], figures[word, _SCALE] = size, total, scale
        start, at = next_word(marks, at, stop)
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
def _repetition(data: Bytes, offsets: Ints, table: Classes, marks: Bytes) -> MeasureRows:
    """Gives the measures in the order of `GopherRepetition`'s settings."""
    measures = np.zeros((13, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        characters = character_count(data, start, stop)
        for row, newlines in ((0, 2), (2, 1)):
            first, last = stripped(data, start, stop, table) if newlines == 2 else (start, stop)
            starts, stops = between_newlines(data, first, last, newlines)
            repeats, repeated_characters = count_repeats(data, starts, stops)
            own[row], own[row + 1] = repeats / len(starts), repeated_characters / characters
        count = word_count(marks, start, stop)
        slots = empty_slots(count)
        joined, figures = _join_words(data, marks, start, stop, count, True)
        for length in range(2, 5):
            own[length + 2] = _commonest_run(slots, joined, figures, length) / characters
        joined, figures = _join_words(data, marks, start, stop, count, False)
        for length in range(5, 11):
            own[length + 2] = _repeated_runs(slots, joined, figures, length) / characters
    return measures


@kernel
def _fineweb(
    data: Bytes, offsets: Ints, table: Classes, marks: Bytes, short_length: int
) -> MeasureRows:
    """Gives the shares of punctuated lines, short lines and repeats, and newlines per word."""
    measures = np.empty((4, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        starts, stops = between_newlines(data, start, stop, 1)
        lines = punctuated = short = newlines = 0
        for line in range(len(starts)):
            first, last = starts[line], stops[line]
            if stripped(data, first, last, table)[0] < last:
                starts[lines], stops[lines] = first, last
                lines += 1
                punctuated += class_at(data, previous(data, last), table)[0] & SENTENCE_END > 0
                short += character_count(data, first, last) <= short_length
        for at in range(start, stop):
            newlines += data[np.uint64(at)] == NEWLINE
        repeated = count_repeats(data, starts[:lines], stops[:lines])[1]
        own[0], own[1] = punctuated / lines, short / lines
        own[2] = repeated / (character_count(data, start, stop) - newlines)
        own[3] = newlines / word_count(marks, start, stop)
    return measures


@kernel
def _code(data: Bytes, offsets: Ints, table: Classes) -> MeasureRows:
    """Gives the longest and the mean line, the share of letters and digits, and the lines."""
    measures = np.empty((4, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        at, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        characters = character_count(data, at, stop)
        lines = longest = in_lines = alphanumeric = 0
        while at < stop:
            end, following = line_end(data, at, stop, table)
            length = 0
            while at < end:
                kind, at = class_at(data, at, table)
                length, alphanumeric = length + 1, alphanumeric + (kind & ALPHANUMERIC > 0)
            lines, longest, in_lines = lines + 1, max(longest, length), in_lines + length
            at = following
        own[0], own[1], own[2] = longest, in_lines / lines, alphanumeric / characters
        own[3] = lines
    return measures


class LineCounts(NamedTuple):
    characters: Ints
    capitals: Ints
    digits: Ints
    pieces: Ints  # What white space divides.
    words: Ints  # The pieces that start with a letter or a digit.


@kernel
def _count_in_lines(data: Bytes, offsets: Ints, table: Classes) -> Ints:
    counts = np.empty((5, len(offsets) - 1), np.int64)
    for line in range(len(offsets) - 1):
        at, before = offsets[line], SPACE
        characters = capitals = digits = pieces = words = 0
        while at < offsets[line + 1]:
            kind, at = class_at(data, at, table)
            capitals, digits = capitals + (kind & UPPER > 0), digits + (kind & DIGIT > 0)
            if before & SPACE and not kind & SPACE:
                pieces, words = pieces + 1, words + (kind & ALPHANUMERIC > 0)
            characters, before = characters + 1, kind
        counts[0, line], counts[1, line], counts[2, line] = characters, capitals, digits
        counts[3, line], counts[4, line] = pieces, words
    return counts


def count_in_lines(lines: Texts) -> LineCounts:
    return LineCounts._make(measured(_count_in_lines, lines))


def measure_repetition(texts: Texts) -> MeasureRows:
    return measured(_repetition, texts, word_marks(texts))


def measure_fineweb(texts: Texts, short_length: int) -> MeasureRows:
    return measured(_fineweb, texts, word_marks(texts), short_length)


def measure_code(texts: Texts) -> MeasureRows:
    return measured(_code, texts)
