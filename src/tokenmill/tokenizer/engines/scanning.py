"""Kernels that search a batch of text for what gigatoken cannot be left to handle."""

import numpy as np

from tokenmill.kernels import Bytes, Ints, code_point, kernel
from tokenmill.tokenizer.training.count import NUMBER


@kernel
def cut_at_digits(
    data: Bytes, offsets: Ints, classes: Bytes, longest_run: int, around_runs: bool
) -> tuple[Ints, Ints]:
    """Cuts documents so that no piece has a longer run of digits than `longest_run`.

    Returns the offsets of the pieces, and where each of the documents' offsets is among them.
    """
    cuts, firsts = np.empty(len(data) + len(offsets), np.int64), np.empty(len(offsets), np.int64)
    count = 0
    for document in range(len(offsets)):
        start = at = offsets[document]
        firsts[document], cuts[count] = count, start
        count += 1
        run, stop = 0, offsets[min(document + 1, len(offsets) - 1)]
        while at < stop:
            point, after = code_point(data, at)
            is_digit = classes[np.uint64(point)] == NUMBER
            if is_digit or run:
                is_edge = is_digit != (run > 0)
                if (around_runs and at > start) if is_edge else run % longest_run == 0:
                    cuts[count] = at
                    count += 1
                run = run + 1 if is_digit else 0
            at = after
    return cuts[:count], firsts


@kernel
def count_marked_bytes(data: Bytes, offsets: Ints, is_marked: Bytes) -> Ints:
    """Counts, for each document, the bytes whose entry in `is_marked` is 1."""
    counts = np.empty(len(offsets) - 1, np.int64)
    for document in range(len(counts)):
        count = 0
        for byte in data[offsets[document] : offsets[document + 1]]:
            count += is_marked[byte]
        counts[document] = count
    return counts
