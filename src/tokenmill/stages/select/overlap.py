"""Finds the documents that share a run of words with evaluation files."""

import functools
from collections import Counter
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.documents.texts import Texts, batches, buffers
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Block, read_rows, read_texts

_BATCH_BYTES = 1 << 20

Ints = NDArray[np.int64]


class Evaluation(Struct, frozen=True):
    blocks: list[tuple[Block, int]]  # each with its first file, counted over all evaluation files
    words: int


class Hits(NamedTuple):
    """One entry for each document and each evaluation file that it overlaps."""

    rows: Ints
    files: Ints
    places: Ints  # the byte of the document at which the first shared run starts


class Screened(Struct, frozen=True):
    hits: list[Blob | None]  # for each block
    short_records: dict[int, int]  # by evaluation file


class _Index:
    def __init__(self, store: str, evaluation: Evaluation) -> None:
        from tokenmill.stages.select.words import runs_of

        self._length = evaluation.words
        self.short_records: Counter[int] = Counter()
        words, hashes, files = [], [], []
        for block, first_file in evaluation.blocks:
            runs = runs_of(read_texts(store, block), self._length)
            origins = read_rows(store, block).files.astype(np.int64) + first_file
            self.short_records.update(origins[np.diff(runs.bounds) < self._length].tolist())
            words.append(runs.words.copy())
            hashes.append(runs.hashes)
            files.append(np.repeat(origins, np.diff(runs.bounds)))
        self._words = np.concatenate(words)
        every, origin = np.concatenate(hashes), np.concatenate(files)
        order = np.lexsort((origin, every))
        every, origin = every[order], origin[order]
        keep = every != 0
        keep[1:] &= (every[1:] != every[:-1]) | (origin[1:] != origin[:-1])
        self._hashes, self._files, self._ends = every[keep], origin[keep], order[keep]
        # A sieve on the top bits spares most runs the search.
        bits = min(28, (64 * len(self._hashes) + 1).bit_length())
        self._shift = np.uint64(64 - bits)
        self._sieve = np.zeros(1 << bits, bool)
        self._sieve[self._hashes >> self._shift] = True

    def find(self, texts: Texts) -> Hits:
        from tokenmill.stages.select.words import runs_of

        runs = runs_of(texts, self._length)
        ends = np.flatnonzero(self._sieve.take((runs.hashes >> self._shift).view(np.int64)))
        low = np.searchsorted(self._hashes, runs.hashes[ends], "left")
        counts = np.searchsorted(self._hashes, runs.hashes[ends], "right") - low
        entries = np.repeat(low - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
        ends = np.repeat(ends, counts)
        same = np.ones(len(ends), bool)
        for back in range(self._length):  # among trillions of runs, some hashes agree by chance
            same &= runs.words[ends - back] == self._words[self._ends[entries] - back]
        starts, files = ends[same] - (self._length - 1), self._files[entries[same]]
        rows = np.searchsorted(runs.bounds, starts, "right") - 1
        _, first = np.unique(rows << 32 | files, return_index=True)
        places = runs.places[starts[first]] - buffers(texts)[1][rows[first]]
        return Hits(rows[first], files[first], places)


@functools.lru_cache(maxsize=1)
def _index(store: str, evaluation: bytes) -> _Index:
    return _Index(store, msgspec.json.decode(evaluation, type=Evaluation))


def screen(store: str, blocks: list[Block], evaluation: Evaluation) -> Screened:
    index = _index(store, msgspec.json.encode(evaluation))
    results = []
    for block in blocks:
        found, first_row = [], 0
        for texts in batches(read_texts(store, block), _BATCH_BYTES):
            hits = index.find(texts)
            found.append(hits._replace(rows=hits.rows + first_row))
            first_row += len(texts)
        columns = [np.concatenate(column) for column in zip(*found, strict=True)]
        results.append(blobs.put_columns(store, *columns) if len(columns[0]) else None)
        progress.advance(block.size)
    return Screened(results, dict(index.short_records))


def read_hits(store: str, blob: Blob) -> Hits:
    columns: Any = blobs.get_columns(store, blob)
    return Hits(*columns)
