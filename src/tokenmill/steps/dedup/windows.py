"""The kernels that find repeated passages.

A window is a piece of text as long as the shortest passage. Of every run of windows that starts
within a fifth of that length, the one with the least hash is kept (winnowing). So two copies of a
passage of 1.2 times that length have a kept window in common, wherever they start.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, prefetch

Hashes = NDArray[np.uint64]

_BASE = np.uint64(0x9E3779B97F4A7C15)
_RANDOM = np.frombuffer(hashlib.shake_128(b"tokenmill windows").digest(8 * 256), "<u8").copy()
_AHEAD = 16
_WINDOWS_AT_ONCE = 1 << 15


@inline_kernel
def _hash_windows(data: Bytes, length: int, leaving: Hashes, values: Hashes) -> None:
    value = np.uint64(0)
    for at in range(length):
        value = value * _BASE + _RANDOM[data[np.uint64(at)]]
    values[0] = value
    for at in range(len(values) - 1):
        change = _RANDOM[data[np.uint64(at + length)]] - leaving[data[np.uint64(at)]]
        values[np.uint64(at + 1)] = value = value * _BASE + change


@inline_kernel
def _winnow(values: Hashes, run: int, chosen: Ints) -> int:
    """Returns how many it has chosen. In a tie the old one stays, so a repeated byte gives few."""
    count = start = 0
    while not count or start + run <= len(values):
        stop = min(start + run, len(values))
        least, best = values[np.uint64(start)], start
        for at in range(start + 1, stop):
            is_less = values[np.uint64(at)] <= least
            least, best = min(least, values[np.uint64(at)]), at if is_less else best
        chosen[count], count = best, count + 1
        while stop < best + run and stop < len(values):
            if values[np.uint64(stop)] < least:
                least, best = values[np.uint64(stop)], stop
                chosen[count], count = best, count + 1
            stop += 1
        start = best + 1
    return count


@kernel
def kept_windows(
    data: Bytes, offsets: Ints, is_skipped: NDArray[np.bool_], length: int, run: int
) -> tuple[Hashes, Ints]:
    """Returns their hashes, and where they start."""
    leaving = _RANDOM.copy()
    for _ in range(length):
        leaving *= _BASE
    size = max(_WINDOWS_AT_ONCE, 16 * length)
    values, chosen = np.empty(size + run, np.uint64), np.empty(size + run, np.int64)
    hashes, places, total = np.empty(size, np.uint64), np.empty(size, np.int64), 0
    for document in range(len(offsets) - 1):
        first, end = offsets[document], offsets[document + 1] - length + 1
        for start in range(first, first if is_skipped[document] else end, size):
            if first < start and end - start < run:  # The piece before has all its runs.
                break
            own = values[: min(size + run - 1, end - start)]
            _hash_windows(data[start:], length, leaving, own)
            count = _winnow(own, run, chosen)
            while total + count > len(hashes):
                hashes, places = np.append(hashes, hashes), np.append(places, places)
            for at in chosen[:count]:
                if not total or start + at > places[total - 1]:
                    mixed = (own[at] ^ (own[at] >> np.uint64(32))) * _BASE
                    hashes[total], places[total] = mixed ^ (mixed >> np.uint64(32)), start + at
                    total += 1
    return hashes[:total], places[:total]


@kernel
def lowest_of_each(keys: Hashes, ranks: Ints) -> Ints:
    """Says for each entry which one with its key has the lowest rank."""
    size = 16
    while size < len(keys) + len(keys) // 2:
        size *= 2
    table, mask = np.zeros((size, 2), np.uint64), np.uint64(size - 1)  # A key, and an entry + 1.
    slots = np.empty(len(keys), np.int64)
    for entry in range(len(keys)):
        prefetch(table, keys[min(entry + _AHEAD, len(keys) - 1)] & mask)
        slot = keys[entry] & mask
        while table[slot, 1] and table[slot, 0] != keys[entry]:
            slot = (slot + np.uint64(1)) & mask
        if not table[slot, 1] or ranks[entry] < ranks[table[slot, 1] - np.uint64(1)]:
            table[slot, 0], table[slot, 1] = keys[entry], entry + 1
        slots[entry] = slot
    for entry in range(len(keys)):
        prefetch(table, slots[min(entry + _AHEAD, len(keys) - 1)])
        slots[entry] = np.int64(table[slots[entry], 1]) - 1
    return slots


@kernel
def count_documents(firsts: Ints, documents: Ints) -> Ints:
    """Counts, at the first entry with each key, the documents that have it. Those are in order."""
    counts, last = np.zeros(len(firsts), np.int64), np.full(len(firsts), -1)
    for entry in range(len(firsts)):
        counts[firsts[entry]] += last[firsts[entry]] != documents[entry]
        last[firsts[entry]] = documents[entry]
    return counts
