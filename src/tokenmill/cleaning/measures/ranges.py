"""Finds which ranges of some bytes equal an earlier one. Hashes only lead to the comparison."""

import numpy as np

from tokenmill.cleaning.measures.characters import NEWLINE, character_count
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel

# Each row of `slots` has a range's hash, start, stop and count. A count of 0 marks a free slot.
HASH, START, STOP, COUNT = range(4)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@kernel
def empty_slots(ranges: int) -> Ints:
    size = 16
    while size < ranges + ranges // 2:
        size *= 2
    return np.zeros((size, 4), np.int64)


@inline_kernel
def count_range(slots: Ints, data: Bytes, start: int, stop: int, digest: int) -> int:
    """Counts one more of a range's text, and returns its slot."""
    mixed = np.uint64(digest)
    mask = np.uint64(len(slots) - 1)
    slot = ((mixed ^ (mixed >> np.uint64(31))) * _SPREAD >> np.uint64(32)) & mask
    while slots[slot, COUNT]:
        first = slots[slot, START]
        if slots[slot, HASH] == digest and slots[slot, STOP] - first == stop - start:
            difference = 0
            for at in range(stop - start):
                difference |= data[np.uint64(start + at)] ^ data[np.uint64(first + at)]
            if not difference:
                break
        slot = (slot + np.uint64(1)) & mask
    if not slots[slot, COUNT]:
        slots[slot, HASH], slots[slot, START], slots[slot, STOP] = digest, start, stop
    slots[slot, COUNT] += 1
    return int(np.int64(slot))


@kernel
def count_repeats(data: Bytes, starts: Ints, stops: Ints) -> tuple[int, int]:
    """Returns how many ranges equal an earlier one, and how many characters those have."""
    slots, repeats, characters = empty_slots(len(starts)), 0, 0
    for number in range(len(starts)):
        start, stop, digest = starts[number], stops[number], 0
        for at in range(start, stop):
            digest = (digest ^ int(data[np.uint64(at)])) * 0x100000001B3
        if slots[count_range(slots, data, start, stop, digest), COUNT] > 1:
            repeats += 1
            characters += character_count(data, start, stop)
    return repeats, characters


@kernel
def between_newlines(data: Bytes, start: int, stop: int, least: int) -> tuple[Ints, Ints]:
    """Splits a range at each run of at least `least` newlines, as `re.split` would."""
    most = 1
    for at in range(start, stop):
        most += data[np.uint64(at)] == NEWLINE
    starts, stops, count = np.empty(most, np.int64), np.empty(most, np.int64), 0
    starts[0] = at = start
    while at < stop:
        end = at
        while end < stop and data[end] == NEWLINE:
            end += 1
        if end - at >= least:
            stops[count], starts[count + 1] = at, end
            count += 1
        at = max(end, at + 1)
    stops[count] = stop
    return starts[: count + 1], stops[: count + 1]
