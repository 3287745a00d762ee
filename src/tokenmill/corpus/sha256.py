"""SHA-256 (FIPS 180-4) of many short texts at once, each in a lane of the processor's vectors."""

import math

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only

Words = NDArray[np.uint32]

_LANES = 64
_PRIMES = [n for n in range(2, 312) if all(n % divisor for divisor in range(2, n))]
# The standard takes its constants from the fractions of the primes' square and cube roots.
_START = np.array([int(math.sqrt(prime) % 1 * 2**32) for prime in _PRIMES[:8]], np.uint32)
_ROUNDS = np.array([int(math.cbrt(prime) % 1 * 2**32) for prime in _PRIMES], np.uint32)
_word = np.uint32


@inline_kernel
def _rotated(word: np.uint32, bits: int) -> np.uint32:
    return _word(_word(word >> _word(bits)) | _word(word << _word(32 - bits)))


@inline_kernel
def _load_block(data: Bytes, start: int, size: int, block: int, words: Words, lane: int) -> None:
    """Puts 64 bytes of a padded text into a lane of the first 16 rows of `words`."""
    for row in range(16):
        at, word = 64 * block + 4 * row, 0
        if at + 4 <= size:
            for byte in range(4):
                word = word << 8 | int(data[np.uint64(start + at + byte)])
        elif at <= size:
            for byte in range(at, at + 4):
                word = word << 8 | (
                    int(data[start + byte]) if byte < size else 128 * (byte == size)
                )
        words[row * _LANES + lane] = word
    if block == (size + 8) // 64:
        words[15 * _LANES + lane] = 8 * size


@kernel
def _compress(state: Words, words: Words, work: Words) -> None:
    """Mixes a block into the state of each lane. Every array has rows of _LANES words.

    A round replaces two of the eight working variables. Here each new `a` and `e` gets a row of its
    own in `work`, and b, c, d and f, g, h are the three rows before them.
    """
    for at in range(16 * _LANES, 64 * _LANES):
        early, late = words[np.uint64(at - 15 * _LANES)], words[np.uint64(at - 2 * _LANES)]
        words[np.uint64(at)] = (
            words[np.uint64(at - 16 * _LANES)]
            + words[np.uint64(at - 7 * _LANES)]
            + _word(_rotated(early, 7) ^ _rotated(early, 18) ^ _word(early >> _word(3)))
            + _word(_rotated(late, 17) ^ _rotated(late, 19) ^ _word(late >> _word(10)))
        )
    uppers, lowers = work[: 68 * _LANES], work[68 * _LANES :]
    for at in range(4 * _LANES):
        row = (3 - at // _LANES) * _LANES + at % _LANES
        uppers[at], lowers[at] = state[row], state[row + 4 * _LANES]
    for step in range(64):
        upper, lower = uppers[step * _LANES :], lowers[step * _LANES :]
        constant, schedule = _ROUNDS[step], words[step * _LANES :]
        for lane in range(_LANES):
            a, b, c = upper[lane + 3 * _LANES], upper[lane + 2 * _LANES], upper[lane + _LANES]
            e, f, g = lower[lane + 3 * _LANES], lower[lane + 2 * _LANES], lower[lane + _LANES]
            mixed_e = _word(_rotated(e, 6) ^ _rotated(e, 11) ^ _rotated(e, 25))
            mixed_a = _word(_rotated(a, 2) ^ _rotated(a, 13) ^ _rotated(a, 22))
            total = _word(
                lower[lane] + mixed_e + _word(g ^ (e & (f ^ g))) + constant + schedule[lane]
            )
            lower[lane + 4 * _LANES] = upper[lane] + total
            upper[lane + 4 * _LANES] = total + mixed_a + _word((a & b) | (c & (a | b)))
    for row in range(4):
        for lane in range(_LANES):
            state[row * _LANES + lane] += uppers[(67 - row) * _LANES + lane]
            state[(row + 4) * _LANES + lane] += lowers[(67 - row) * _LANES + lane]


@kernel
def _hash_rows(data: Bytes, offsets: Ints, rows: Ints) -> Words:
    digests = np.empty((len(rows), 8), np.uint32)
    state, words = np.zeros(8 * _LANES, np.uint32), np.zeros(64 * _LANES, np.uint32)
    work = np.empty(2 * 68 * _LANES, np.uint32)
    # Each lane has a text, or -1, and takes the next one as soon as that is done.
    texts, blocks = np.full(_LANES, -1), np.zeros(_LANES, np.int64)
    started = finished = 0
    while finished < len(rows):
        for lane in range(_LANES):
            if texts[lane] < 0 and started < len(rows):
                texts[lane], blocks[lane] = started, 0
                started += 1
                for row in range(8):
                    state[row * _LANES + lane] = _START[row]
            if texts[lane] >= 0:
                start, stop = offsets[rows[texts[lane]]], offsets[rows[texts[lane]] + 1]
                _load_block(data, start, stop - start, blocks[lane], words, lane)
                is_last = blocks[lane] == (stop - start + 8) // 64
                blocks[lane] = -1 if is_last else blocks[lane] + 1
        _compress(state, words, work)
        for lane in range(_LANES):
            if texts[lane] >= 0 and blocks[lane] < 0:
                for row in range(8):
                    digests[texts[lane], row] = state[row * _LANES + lane]
                texts[lane] = -1
                finished += 1
    return digests


def hash_rows(data: Bytes, offsets: Ints, rows: Ints) -> NDArray[np.uint64]:
    """Returns the hashes of these texts, which are below 512 MB each."""
    words = _hash_rows(read_only(data), offsets, rows).astype(np.uint64)
    return words[:, ::2] << np.uint64(32) | words[:, 1::2]
