"""Finds the runs of words (n-grams) that two texts share, ignoring case and punctuation."""

import functools
import unicodedata
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers
from tokenmill.kernels import Bytes, Ints, code_point, kernel, read_only

Hashes = NDArray[np.uint64]

_BREAK, _IGNORED = 0, 1
_WHOLE_WORD = 1 << 21  # This marks the characters of scripts that have no spaces.
_UNSPACED = ((0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF))
# Thai, Lao, Myanmar and Khmer have no spaces either, but spell a word with several letters.
_UNSPACED_LETTERS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
_INSIDE_WORDS = "'`\u2018\u2019\u02bc\u00ad"  # These are apostrophes and the soft hyphen.
_BASE = np.uint64(0x9E3779B97F4A7C15)


class Ngrams(NamedTuple):
    """The words of some documents, and the n-gram that ends at each word."""

    words: Hashes
    word_starts: Ints  # These are offsets in the documents' bytes.
    first_words: Ints  # Each document starts at this word, and the last entry is the end.
    hashes: Hashes  # A hash is 0 where the document has too few words before it.


class NgramMatches(NamedTuple):
    """One entry for each document and each indexed file with which it shares an n-gram."""

    rows: Ints
    files: Ints
    starts: Ints  # The first shared n-gram starts at this byte of the document.


@functools.cache
def _folding(every_script: bool) -> NDArray[np.int32]:
    """Maps each letter, digit and mark to its lower case, and all else to _BREAK or _IGNORED."""
    table = np.zeros(0x110000, np.int32)
    for point in range(0x40000):
        if unicodedata.category(letter := chr(point))[0] in "LNM":
            folded = letter.casefold()
            table[point] = ord(folded if len(folded) == 1 else letter.lower()[0])
    for first, last in _UNSPACED + _UNSPACED_LETTERS * every_script:
        table[first : last + 1] |= (table[first : last + 1] > 0) * np.int32(_WHOLE_WORD)
    table[list(map(ord, _INSIDE_WORDS))] = _IGNORED
    return table


@kernel
def _hash_words(
    data: Bytes, offsets: Ints, folding: NDArray[np.int32]
) -> tuple[Hashes, Ints, Ints]:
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
def _rolling_hashes(words: Hashes, bounds: Ints, length: int) -> Hashes:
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


def words_of(texts: Texts, every_script: bool = False) -> tuple[Hashes, Ints, Ints]:
    """Returns the first three fields of `Ngrams`.

    With `every_script`, each letter of a script such as Thai is a word too.
    """
    data, offsets = buffers(texts)
    return _hash_words(read_only(data), read_only(offsets), _folding(every_script))


def ngrams_of(texts: Texts, length: int) -> Ngrams:
    words, word_starts, first_words = words_of(texts)
    return Ngrams(words, word_starts, first_words, _rolling_hashes(words, first_words, length))


class NgramIndex:
    """The n-grams of some files, sorted by their hashes."""

    def __init__(self, parts: Iterable[tuple[Texts, Ints]], length: int) -> None:
        """Each part is some documents, and the number of each document's file."""
        self._length, self.records = length, 0
        self.short_records: Counter[int] = Counter()
        word_parts, hash_parts, file_parts = [], [], []
        for texts, document_files in parts:
            self.records += len(texts)
            ngrams = ngrams_of(texts, length)
            word_counts = np.diff(ngrams.first_words)
            self.short_records.update(document_files[word_counts < length].tolist())
            word_parts.append(ngrams.words.copy())
            hash_parts.append(ngrams.hashes)
            file_parts.append(np.repeat(document_files, word_counts))
        self._words = np.concatenate(word_parts)
        hashes, files = np.concatenate(hash_parts), np.concatenate(file_parts)
        order = np.lexsort((files, hashes))
        hashes, files = hashes[order], files[order]
        keep = hashes != 0
        keep[1:] &= (hashes[1:] != hashes[:-1]) | (files[1:] != files[:-1])
        self._hashes, self._files, self._last_words = hashes[keep], files[keep], order[keep]
        # A bitmap of the hashes' top bits spares most n-grams the binary search.
        bits = min(28, (64 * len(self._hashes) + 1).bit_length())
        self._shift = np.uint64(64 - bits)
        self._bitmap = np.zeros(1 << bits, bool)
        self._bitmap[self._hashes >> self._shift] = True

    def find(self, texts: Texts) -> NgramMatches:
        ngrams = ngrams_of(texts, self._length)
        ends = np.flatnonzero(self._bitmap.take((ngrams.hashes >> self._shift).view(np.int64)))
        low = np.searchsorted(self._hashes, ngrams.hashes[ends], "left")
        counts = np.searchsorted(self._hashes, ngrams.hashes[ends], "right") - low
        entries = np.repeat(low - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        ends = np.repeat(ends, counts)
        # Among trillions of n-grams some hashes agree by chance, so the words are compared too.
        same = np.ones(len(ends), bool)
        for back in range(self._length):
            same &= ngrams.words[ends - back] == self._words[self._last_words[entries] - back]
        first_words, files = ends[same] - (self._length - 1), self._files[entries[same]]
        rows = np.searchsorted(ngrams.first_words, first_words, "right") - 1
        _, first = np.unique(rows << 32 | files, return_index=True)
        starts = ngrams.word_starts[first_words[first]] - buffers(texts)[1][rows[first]]
        return NgramMatches(rows[first], files[first], starts)
