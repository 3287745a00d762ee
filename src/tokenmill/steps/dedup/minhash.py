"""MinHash signatures of the runs of five words in a text.

Of two texts, each of the 256 minima is the same with a chance that equals their similarity: the
share of their distinct runs that both have. A signature keeps one byte of each minimum.

A chat has three layers: its replies, its prompts, and its system prompt with its tools. A row of
its signature stands for three minima: of the first layer, of the first two, and of all. So what two
chats share in an outer layer does not make them similar, and what differs there sets them apart.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, texts_of
from tokenmill.kernels import Ints, kernel
from tokenmill.steps.decontaminate.ngrams import Hashes, words_of
from tokenmill.steps.dedup.near import BANDS, MINIMA, SHINGLE_WORDS
from tokenmill.tokenizer.chat import layers_of

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)
_RANDOM = np.frombuffer(hashlib.shake_128(b"tokenmill minhash").digest(8 * MINIMA), "<u4")
_FACTORS, _SHIFTS = _RANDOM[:MINIMA] | np.uint32(1), _RANDOM[MINIMA:].copy()


class Signatures(NamedTuple):
    bands: Hashes  # Texts that share one of these are candidates. A text with no words has zeros.
    minima: NDArray[np.uint8]


@kernel
def _find_minima(words: Hashes, first: int, stop: int, least: NDArray[np.uint32]) -> None:
    least[:] = 0xFFFFFFFF
    for start in range(first, min(stop, max(first + 1, stop - SHINGLE_WORDS + 1))):
        mixed = np.uint64(0)
        for word in range(start, min(stop, start + SHINGLE_WORDS)):
            mixed = ((mixed ^ (mixed >> _HALF)) + words[np.uint64(word)]) * _SPREAD
        shingle = np.uint32(mixed >> _HALF)
        for row in range(MINIMA):
            least[row] = min(least[row], np.uint32(shingle * _FACTORS[row] + _SHIFTS[row]))


@kernel
def _signatures(
    words: Hashes, bounds: Ints, layers: int, band_rows: int
) -> tuple[Hashes, NDArray[np.uint8]]:
    count = (len(bounds) - 1) // layers
    bands, low_bytes = np.zeros((count, BANDS), np.uint64), np.zeros((count, MINIMA), np.uint8)
    least = np.empty(MINIMA, np.uint32)
    so_far, in_layer = np.empty(MINIMA, np.uint32), np.empty(MINIMA, np.uint32)
    for document in range(count):
        first = document * layers
        if bounds[first] == bounds[first + layers]:
            continue
        _find_minima(words, bounds[first], bounds[first + 1], least)
        for layer in range(first + 1, first + layers):
            if layer == first + 1:
                so_far[:] = least
            _find_minima(words, bounds[layer], bounds[layer + 1], in_layer)
            for row in range(MINIMA):
                if in_layer[row] < so_far[row]:
                    so_far[row] = in_layer[row]
                    both = np.uint64(least[row]) << _HALF | np.uint64(in_layer[row])
                    least[row] = np.uint32(((both ^ (both >> np.uint64(29))) * _SPREAD) >> _HALF)
        for band in range(BANDS):
            key = np.uint64(band + 1)
            for row in range(band * band_rows, (band + 1) * band_rows):
                key = ((key ^ (key >> _HALF)) * _SPREAD + np.uint64(least[row])) * _SPREAD
            bands[document, band] = (key ^ (key >> _HALF)) | np.uint64(1)
        for row in range(MINIMA):
            low_bytes[document, row] = least[row] & 0xFF
    return bands, low_bytes


def signatures_of(texts: Texts, band_rows: int, are_chats: bool = False) -> Signatures:
    layers = texts
    if are_chats:
        layers = texts_of([layer for text in texts.to_pylist() for layer in layers_of(text)])
    words, _, bounds = words_of(layers)
    return Signatures(*_signatures(words, bounds, 3 if are_chats else 1, band_rows))


@kernel
def count_equal(
    left: NDArray[np.uint8], left_rows: Ints, right: NDArray[np.uint8], right_rows: Ints
) -> Ints:
    """Counts the equal bytes in pairs of signatures."""
    counts = np.empty(len(left_rows), np.int64)
    for pair in range(len(counts)):
        first, second, count = left[left_rows[pair]], right[right_rows[pair]], 0
        for row in range(MINIMA):
            count += first[row] == second[row]
        counts[pair] = count
    return counts


@kernel
def settle(later: Ints, earlier: Ints, is_dropped: NDArray[np.bool_]) -> Ints:
    """Takes pairs of duplicates in order, and returns those that drop their later one.

    That happens only if the earlier one is kept, which is certain by then.
    """
    deciding, count = np.empty(len(later), np.int64), 0
    for pair in range(len(later)):
        if not (is_dropped[later[pair]] or is_dropped[earlier[pair]]):
            is_dropped[later[pair]], deciding[count] = True, pair
            count += 1
    return deciding[:count]
