"""The kernels that find repeated passages.

A window is a piece of text as long as the shortest passage. Of every run of windows that starts
within a fifth of that length, the one with the least hash is kept (winnowing). So two copies of a
passage of 1.2 times that length have a kept window in common, wherever they start.
"""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, kernel, prefetch

Hashes = NDArray[np.uint64]

_BASE = np.uint64(0x9E3779B97F4A7C15)
_RANDOM = np.frombuffer(hashlib.shake_128(b"tokenmill windows").digest(8 * 256), "<u8").copy()
_AHEAD = 16


@kernel
def kept_windows(
    data: Bytes, offsets: Ints, is_skipped: NDArray[np.bool_], length: int, run: int
) -> tuple[Hashes, Ints]:
    """Returns their hashes and starts. In a tie the old one stays, so a repeated byte gives few."""
    room = 3 * len(data) // run + len(offsets)
    hashes, places, count = np.empty(room, np.uint64), np.empty(room, np.int64), 0
    leaving = _RANDOM.copy()
    for _ in range(length):
        leaving *= _BASE
    size = 1
    while size < run:
        size *= 2
    recent, mask = np.empty(size, np.uint64), np.uint64(size - 1)
    for document in range(len(offsets) - 1):
        start, end = offsets[document], offsets[document + 1] - length + 1
        if is_skipped[document] or end <= start:
            continue
        value = np.uint64(0)
        for at in range(start, start + length):
            value = value * _BASE + _RANDOM[data[np.uint64(at)]]
        least, due = np.uint64(0), min(start + run, end) - 1
        for at in range(start, end):
            recent[np.uint64(at) & mask] = value
            if value < least or at == due:
                least, chosen = value, at
                for earlier in range(at - 1, max(start - 1, at - run) if at == due else at, -1):
                    if recent[np.uint64(earlier) & mask] < least:
                        least, chosen = recent[np.uint64(earlier) & mask], earlier
                if count == len(hashes):
                    hashes, places = np.append(hashes, hashes), np.append(places, places)
                mixed = (least ^ (least >> np.uint64(32))) * _BASE
                hashes[count], places[count] = mixed ^ (mixed >> np.uint64(32)), chosen
                count, due = count + 1, chosen + run
            if at + 1 < end:
                entering = _RANDOM[data[np.uint64(at + length)]]
                value = value * _BASE + (entering - leaving[data[np.uint64(at)]])
    return hashes[:count], places[:count]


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
