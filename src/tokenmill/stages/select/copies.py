"""Finds exact copies among any number of documents, one partition of their hashes at a time."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress

PARTITION_DOCUMENTS = 1 << 21

_ENTRY = np.dtype([("high", "<u8"), ("low", "<u8"), ("rank", "<i8")])
_IN_TRAIN = 1 << 62  # sorts a train copy after every held-out one


class Copies(NamedTuple):
    """Documents, by their number in the corpus."""

    later: NDArray[np.int64]  # all copies but the first, or the first held-out one
    leaked: NDArray[np.int64]  # held out, with a copy in train


class Partitions:
    def __init__(self, folder: str, documents: int) -> None:
        count = max(1, -(-documents // PARTITION_DOCUMENTS))
        self._paths = [os.path.join(folder, f"partition-{number}") for number in range(count)]
        self._held: list[NDArray[np.void]] = []
        self._held_count = 0

    def add(
        self, hashes: NDArray[np.uint64], numbers: NDArray[np.int64], in_train: NDArray[np.bool_]
    ) -> None:
        entries = np.empty(len(numbers), _ENTRY)
        entries["high"], entries["low"] = hashes.T
        entries["rank"] = numbers + in_train * _IN_TRAIN
        self._held.append(entries)
        self._held_count += len(entries)
        if self._held_count >= PARTITION_DOCUMENTS // 2:
            self._spill()

    def _spill(self) -> None:
        entries = np.concatenate([np.empty(0, _ENTRY), *self._held])
        self._held, self._held_count = [], 0
        partitions = (entries["low"] % np.uint64(len(self._paths))).astype(np.int64)
        ends = np.cumsum(np.bincount(partitions, minlength=len(self._paths)))
        groups = np.split(entries[np.argsort(partitions, kind="stable")], ends[:-1])
        for path, group in zip(self._paths, groups, strict=True):
            with open(path, "ab") as file:
                file.write(group.data)

    def copies(self) -> Iterator[Copies]:
        self._spill()
        for path in self._paths:
            progress.advance(0)
            yield _copies(np.fromfile(path, _ENTRY))


def _copies(entries: NDArray[np.void]) -> Copies:
    # Sorting one column is several times faster than three, and leaves few entries that repeat.
    entries = entries[np.argsort(entries["high"])]
    same = entries["high"][1:] == entries["high"][:-1]
    repeats = np.zeros(len(entries), bool)
    repeats[1:] |= same
    repeats[:-1] |= same
    entries = entries[repeats]
    entries = entries[np.lexsort((entries["rank"], entries["low"], entries["high"]))]

    high, low, ranks = entries["high"], entries["low"], entries["rank"]
    first = np.ones(len(entries), bool)
    first[1:] = (high[1:] != high[:-1]) | (low[1:] != low[:-1])
    texts = np.cumsum(first)
    in_train = ranks >= _IN_TRAIN
    leaked = ~in_train & np.isin(texts, texts[in_train])
    return Copies(ranks[~first] % _IN_TRAIN, ranks[leaked])
