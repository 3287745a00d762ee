"""MinHash signatures of the runs of five words in a text.

Of two texts, each of the 256 minima is the same with a chance that equals their similarity: the
share of their distinct runs that both have. A signature keeps one byte of each minimum.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts
from tokenmill.kernels import Ints, kernel
from tokenmill.selectors.near.settings import BANDS, MINIMA, SHINGLE_WORDS
from tokenmill.selectors.ngrams import Hashes, words_of

_SPREAD = np.uint64(0x9E3779B97F4A7C15)
_RANDOM = np.frombuffer(hashlib.shake_128(b"tokenmill minhash").digest(8 * MINIMA), "<u4")
_FACTORS, _SHIFTS = _RANDOM[:MINIMA] | np.uint32(1), _RANDOM[MINIMA:].copy()


class Signatures(NamedTuple):
    bands: Hashes  # Texts that share one of these are candidates. A text with no words has zeros.
    minima: NDArray[np.uint8]


@kernel
def _sign(words: Hashes, bounds: Ints, band_rows: int) -> tuple[Hashes, NDArray[np.uint8]]:
    bands = np.zeros((len(bounds) - 1, BANDS), np.uint64)
    low_bytes = np.zeros((len(bounds) - 1, MINIMA), np.uint8)
    least = np.empty(MINIMA, np.uint32)
    for document in range(len(bounds) - 1):
        first, stop = bounds[document], bounds[document + 1]
        if first == stop:
            continue
        least[:] = 0xFFFFFFFF
        for start in range(first, max(first + 1, stop - SHINGLE_WORDS + 1)):
            mixed = np.uint64(0)
            for word in range(start, min(stop, start + SHINGLE_WORDS)):
                mixed = ((mixed ^ (mixed >> np.uint64(32))) + words[np.uint64(word)]) * _SPREAD
            shingle = np.uint32(mixed >> np.uint64(32))
            for row in range(MINIMA):
                least[row] = min(least[row], np.uint32(shingle * _FACTORS[row] + _SHIFTS[row]))
        for band in range(BANDS):
            key = np.uint64(band + 1)
            for row in range(band * band_rows, (band + 1) * band_rows):
                key = ((key ^ (key >> np.uint64(32))) * _SPREAD + np.uint64(least[row])) * _SPREAD
            bands[document, band] = (key ^ (key >> np.uint64(32))) | np.uint64(1)
        for row in range(MINIMA):
            low_bytes[document, row] = least[row] & 0xFF
    return bands, low_bytes


def signatures_of(texts: Texts, band_rows: int) -> Signatures:
    words, _, bounds = words_of(texts, every_script=True)
    return Signatures(*_sign(words, bounds, band_rows))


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
    """Takes pairs of copies in order, and returns the numbers of those that drop their later one.

    That happens only if the earlier one is kept, which is certain by then.
    """
    deciding, count = np.empty(len(later), np.int64), 0
    for pair in range(len(later)):
        if not (is_dropped[later[pair]] or is_dropped[earlier[pair]]):
            is_dropped[later[pair]], deciding[count] = True, pair
            count += 1
    return deciding[:count]
