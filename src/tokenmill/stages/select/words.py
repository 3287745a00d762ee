"""Hashes each word of a text, and each run of words, ignoring case and punctuation."""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers
from tokenmill.kernels import Bytes, Ints, code_point, kernel, read_only

Hashes = NDArray[np.uint64]

_BREAK, _IGNORED = 0, 1
_WHOLE_WORD = 1 << 21  # marks the characters of scripts that are written without spaces
_UNSPACED = ((0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF))
_INSIDE_WORDS = "'`\u2018\u2019\u02bc\u00ad"  # apostrophes and the soft hyphen
_BASE = np.uint64(0x9E3779B97F4A7C15)


class Runs(NamedTuple):
    words: Hashes
    places: Ints  # the byte at which each word starts
    bounds: Ints  # each document's first word
    hashes: Hashes  # of the run that ends at each word; 0 where its document has too few before


@functools.cache
def _folding() -> NDArray[np.int32]:
    """Each letter, digit and mark in lower case."""
    table = np.zeros(0x110000, np.int32)
    for point in range(0x40000):
        if unicodedata.category(letter := chr(point))[0] in "LNM":
            folded = letter.casefold()
            table[point] = ord(folded if len(folded) == 1 else letter.lower()[0])
    for first, last in _UNSPACED:
        table[first : last + 1] |= (table[first : last + 1] > 0) * np.int32(_WHOLE_WORD)
    table[list(map(ord, _INSIDE_WORDS))] = _IGNORED
    return table


@kernel
def _words(data: Bytes, offsets: Ints, folding: NDArray[np.int32]) -> tuple[Hashes, Ints, Ints]:
    words = np.empty(len(data) // 2 + len(offsets), np.uint64)
    places = np.empty(len(words), np.int64)
    bounds = np.zeros(len(offsets), np.int64)
    count = 0
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            start = at
            point, at = code_point(data, at)
            letter = folding[np.uint64(point)]
            if letter <= _IGNORED:
                continue
            word = np.uint64(letter) * _BASE
            while at < stop and letter < _WHOLE_WORD:
                point, after = code_point(data, at)
                letter = folding[np.uint64(point)]
                if letter == _BREAK or letter >= _WHOLE_WORD:
                    break
                if letter != _IGNORED:
                    word = (word ^ (word >> np.uint64(32)) ^ np.uint64(letter)) * _BASE
                at = after
            words[count], places[count] = word ^ (word >> np.uint64(32)), start
            count += 1
        bounds[document + 1] = count
    return words[:count], places[:count], bounds


@kernel
def _rolled(words: Hashes, bounds: Ints, length: int) -> Hashes:
    hashes = np.zeros(len(words), np.uint64)
    oldest = np.uint64(1)
    for _ in range(length):
        oldest *= _BASE
    for document in range(len(bounds) - 1):
        first, rolling = bounds[document], np.uint64(0)
        for at in range(first, bounds[document + 1]):
            rolling = rolling * _BASE + words[at]
            if at - first >= length:
                rolling -= words[at - length] * oldest
            if at - first >= length - 1:
                hashes[at] = rolling | np.uint64(1)
    return hashes


def runs_of(texts: Texts, length: int) -> Runs:
    data, offsets = buffers(texts)
    words, places, bounds = _words(read_only(data), read_only(offsets), _folding())
    return Runs(words, places, bounds, _rolled(words, bounds, length))
