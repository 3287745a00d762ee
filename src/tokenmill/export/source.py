"""Streams a split's documents for an export: in order, or shuffled by a seed."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.loader.files import Files
from tokenmill.loader.order import key_of, permute
from tokenmill.loader.stream import TokenStream
from tokenmill.threads import prefetch_map

Tokens = NDArray[Any]

_RUN_TOKENS = 4 << 20
_SHUFFLED_AT_ONCE = 1 << 16


class Run(NamedTuple):
    """Some whole documents."""

    tokens: Tokens
    lengths: NDArray[np.int64]


class Export(NamedTuple):
    files: Files
    seed: int | None
    seq_len: int

    def runs(self, split: str) -> Iterator[Run]:
        tape = TokenStream(self.files, split)
        for run in _in_order(tape) if self.seed is None else _shuffled(tape, self.seed):
            yield run
            progress.advance(run.tokens.nbytes)

    def tokens(self, split: str) -> Iterator[Tokens]:
        return (run.tokens for run in self.runs(split))


def _groups(lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """The documents' numbers, in groups of about one run."""
    runs = (np.cumsum(lengths) - lengths) // _RUN_TOKENS
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(runs)) + 1)


def _in_order(tape: TokenStream) -> Iterator[Run]:
    def spans() -> Iterator[NDArray[np.int64]]:
        for shard, first in zip(tape.shards, tape.token_starts, strict=False):
            offsets = tape.files.offsets(shard) + first
            yield from (offsets[group[0] : group[-1] + 2] for group in _groups(np.diff(offsets)))

    def read(offsets: NDArray[np.int64]) -> Run:
        return Run(tape.tokens(int(offsets[0]), int(offsets[-1])), np.diff(offsets))

    return prefetch_map(read, spans(), min(4, storage.io_concurrency(tape.files.folder)))


def _shuffled(tape: TokenStream, seed: int) -> Iterator[Run]:
    count, key = tape.document_starts[-1], key_of(seed, tape.name, "export")
    width = storage.io_concurrency(tape.files.folder)
    for first in range(0, count, _SHUFFLED_AT_ONCE):
        documents = permute(np.arange(first, min(count, first + _SHUFFLED_AT_ONCE)), count, key)
        order = np.argsort(documents)  # so that each index is opened once
        spans = np.empty((len(documents), 2), np.int64)
        spans[order] = [tape.document_span(document) for document in documents[order].tolist()]
        lengths = spans[:, 1] - spans[:, 0]
        for group in _groups(lengths):
            texts = prefetch_map(lambda span: tape.tokens(*span), spans[group].tolist(), width)
            yield Run(np.concatenate(list(texts)), lengths[group])


def recut(stream: Iterable[Tokens], sizes: Iterable[int]) -> Iterator[tuple[int, Tokens]]:
    """Cuts a stream into parts of these sizes. Each piece comes with its part's number."""
    parts = enumerate(sizes)
    number = room = 0
    for tokens in stream:
        while len(tokens):
            if not room:
                number, room = next(parts)
            piece, tokens = tokens[:room], tokens[room:]
            room -= len(piece)
            yield number, piece
