"""Streams a split's documents for an export, in their stored order or shuffled by a seed."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.loader.files import VersionFiles
from tokenmill.loader.order import key_of, permute
from tokenmill.loader.stream import TokenStream
from tokenmill.threads import prefetch_map

Tokens = NDArray[Any]

_BATCH_TOKENS = 4 << 20
_SHUFFLED_AT_ONCE = 1 << 16


class TokenBatch(NamedTuple):
    """The tokens of some whole documents, and the length of each document."""

    tokens: Tokens
    lengths: NDArray[np.int64]


class ExportSource(NamedTuple):
    """The version to export, and the options of the export."""

    files: VersionFiles
    seed: int | None
    seq_len: int
    tokenizer_folder: str  # The exported tokenizer will be here once the export is complete.

    def batches(self, split: str) -> Iterator[TokenBatch]:
        """Yields all documents of a split, shuffled if there is a seed."""
        stream = TokenStream(self.files, split)
        batches = _in_order(stream) if self.seed is None else _shuffled(stream, self.seed)
        for batch in batches:
            yield batch
            progress.advance(batch.tokens.nbytes)

    def tokens(self, split: str) -> Iterator[Tokens]:
        return (batch.tokens for batch in self.batches(split))


def _group_into_batches(lengths: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Returns the indexes of these documents, in groups of about `_BATCH_TOKENS` tokens."""
    batch_numbers = (np.cumsum(lengths) - lengths) // _BATCH_TOKENS
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(batch_numbers)) + 1)


def _in_order(stream: TokenStream) -> Iterator[TokenBatch]:
    def spans() -> Iterator[NDArray[np.int64]]:
        for shard, first in zip(stream.shards, stream.token_starts, strict=False):
            offsets = stream.files.offsets(shard) + first
            yield from (
                offsets[group[0] : group[-1] + 2] for group in _group_into_batches(np.diff(offsets))
            )

    def read(offsets: NDArray[np.int64]) -> TokenBatch:
        return TokenBatch(stream.tokens(int(offsets[0]), int(offsets[-1])), np.diff(offsets))

    return prefetch_map(read, spans(), min(4, storage.io_concurrency(stream.files.folder)))


def _shuffled(stream: TokenStream, seed: int) -> Iterator[TokenBatch]:
    count, key = stream.document_starts[-1], key_of(seed, stream.name, "export")
    concurrency = storage.io_concurrency(stream.files.folder)
    for first in range(0, count, _SHUFFLED_AT_ONCE):
        documents = permute(np.arange(first, min(count, first + _SHUFFLED_AT_ONCE)), count, key)
        order = np.argsort(documents)  # Looking them up in order opens each index once.
        spans = np.empty((len(documents), 2), np.int64)
        spans[order] = [stream.document_span(document) for document in documents[order].tolist()]
        lengths = spans[:, 1] - spans[:, 0]
        for group in _group_into_batches(lengths):
            tokens = prefetch_map(
                lambda span: stream.tokens(*span), spans[group].tolist(), concurrency
            )
            yield TokenBatch(np.concatenate(list(tokens)), lengths[group])


def recut(arrays: Iterable[Tokens], sizes: Iterable[int]) -> Iterator[tuple[int, Tokens]]:
    """Cuts arrays of tokens at the ends of parts of these sizes.

    It yields each slice with the number of its part, so no part has to be held in memory.
    """
    parts = enumerate(sizes)
    number = room = 0
    for tokens in arrays:
        while len(tokens):
            if not room:
                number, room = next(parts)
            piece, tokens = tokens[:room], tokens[room:]
            room -= len(piece)
            yield number, piece
