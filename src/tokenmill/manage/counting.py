"""Counts how often each id occurs, in a kernel that is several times as fast as NumPy's."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.kernels import Ints, kernel


@kernel
def count_ids(tokens: NDArray[Any], vocab_size: int) -> Ints:
    """Every id must be below `vocab_size`, and there must be fewer than 2**32 of them."""
    # In a run of one id, a single counter would have to wait for itself at each token.
    counters = np.zeros((vocab_size, 2), np.uint32)
    for at in range(len(tokens) // 2):
        counters[tokens[2 * at], 0] += 1
        counters[tokens[2 * at + 1], 1] += 1
    if len(tokens) % 2:
        counters[tokens[-1], 0] += 1
    counts = np.empty(vocab_size, np.int64)
    for token in range(vocab_size):
        counts[token] = counters[token, 0] + counters[token, 1]
    return counts
