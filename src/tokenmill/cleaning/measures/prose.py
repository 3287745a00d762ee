"""Measures the words and the lines of a document, for Gopher's rules on quality."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.cleaning.measures.characters import (
    LETTER,
    SYMBOL,
    Measures,
    bytes_of,
    class_at,
    has_at,
    line_end,
    measured,
    next_word,
    stripped,
)
from tokenmill.documents.texts import Texts, buffers, texts_of
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only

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
    data: Bytes, at: int, stop: int, table: Bytes, wanted: Bytes, ends: Ints, seen: Bytes
) -> tuple[float, float, float, float, float]:
    """Gives the first five measures, and marks in `seen` the `wanted` words that it meets."""
    count = plain = plain_length = hashes = ellipses = with_letters = 0
    while True:
        start, at = next_word(data, at, stop, table)
        if start == at:
            break
        place, length, some, every = start, 0, 0, SYMBOL
        while place < at:
            kind, place = class_at(data, place, table)
            length, some, every = length + 1, some | kind, every & kind
        count, with_letters = count + 1, with_letters + (some & LETTER > 0)
        if every:
            hashes += data[start] == _HASH
            ellipses += length // 3 if has_at(data, start, at, _DOTS) else 0
            ellipses += has_at(data, start, at, _ELLIPSIS)
        else:
            plain, plain_length = plain + 1, plain_length + length
        for word in range(len(seen)):
            if at - start == ends[word + 1] - ends[word] and data[start] == wanted[ends[word]]:
                seen[word] |= has_at(data, start, at, wanted[ends[word] : ends[word + 1]])
    mean = plain_length / plain if plain else np.nan
    return float(plain), mean, hashes / count, ellipses / count, with_letters / count


@inline_kernel
def _measure_lines(data: Bytes, at: int, stop: int, table: Bytes) -> tuple[float, float]:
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
def _measure(data: Bytes, offsets: Ints, table: Bytes, wanted: Bytes, ends: Ints) -> Measures:
    measures = np.empty((8, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        seen = np.zeros(len(ends) - 1, np.uint8)
        found = _measure_words(data, start, stop, table, wanted, ends, seen)
        own[0], own[1], own[2], own[3], own[4] = found
        own[5] = seen.sum()
        own[6], own[7] = _measure_lines(data, start, stop, table)
    return measures


def gopher_measures(texts: Texts, stop_words: list[str]) -> GopherMeasures:
    wanted, ends = buffers(texts_of([word.encode() for word in dict.fromkeys(stop_words)]))
    return GopherMeasures._make(measured(_measure, texts, read_only(wanted), ends))
