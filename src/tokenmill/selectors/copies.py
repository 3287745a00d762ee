"""Finds the documents that have equal hashes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.selectors.verdicts import (
    DROPPED,
    TRAIN,
    SelectedBlock,
    VerdictChanges,
    open_blocks,
)
from tokenmill.store.store import Store

# The rank is a document's number in the corpus. Of equal hashes, the lowest rank is kept.
ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("rank", "<i8")])
IN_TRAIN = 1 << 62  # This is added to a rank, so that a held-out copy wins over any in train.


class Copies(NamedTuple):
    """Documents, by their numbers in the corpus."""

    redundant: NDArray[np.int64]  # These are all copies but the one that is kept.
    leaked: NDArray[np.int64]  # These are held out, and have a copy in train.
    kept: NDArray[np.int64]  # For each redundant document, this is the copy that is kept.
    is_leak: NDArray[np.bool_]  # For each, whether it is in train and the kept one is held out.


def read_entries(
    store: Store, blocks: Sequence[SelectedBlock], first_document: int
) -> NDArray[np.void]:
    """Returns an entry for each document of these blocks that has not been dropped."""
    parts = []
    for block in open_blocks(store, blocks, VerdictChanges()):
        rows = np.flatnonzero(block.verdicts != DROPPED)
        entries = np.empty(len(rows), ENTRY)
        entries["high"], entries["low"] = block.table.hashes[rows].T
        entries["rank"] = rows + first_document + IN_TRAIN * (block.verdicts[rows] == TRAIN)
        parts.append(entries)
        first_document += len(block.verdicts)
    return np.concatenate(parts)


def with_repeated(entries: NDArray[np.void], column: str) -> NDArray[np.void]:
    """Leaves out nearly all entries whose value is unique, which is faster than sorting them."""
    ordered = np.sort(entries[column])
    repeated = np.append(ordered[1:][ordered[1:] == ordered[:-1]], ordered[-1:])
    is_repeated: NDArray[np.bool_] = (
        repeated[repeated.searchsorted(entries[column])] == entries[column]
    )
    return entries[is_repeated]


def starts_a_text(entries: NDArray[np.void]) -> NDArray[np.bool_]:
    """Marks the first entry with each hash, given entries that are sorted by it."""
    high, low = entries["high"], entries["low"]
    is_first = np.ones(len(entries), bool)
    is_first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    return is_first


def find_copies(entries: NDArray[np.void]) -> Copies:
    entries = with_repeated(entries, "high")
    entries = entries[np.lexsort((entries["rank"], entries["low"], entries["high"]))]
    ranks, is_first = entries["rank"], starts_a_text(entries)
    texts = np.cumsum(is_first)
    in_train = ranks >= IN_TRAIN
    leaked = ~in_train & np.isin(texts, texts[in_train])
    kept = ranks[is_first][texts[~is_first] - 1]
    is_leak = in_train[~is_first] & (kept < IN_TRAIN)
    return Copies(ranks[~is_first] % IN_TRAIN, ranks[leaked], kept % IN_TRAIN, is_leak)
