"""Gathers rows of tokens into the arrays that a model takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.format.manifest import Manifest
from tokenmill.loader.order import Ints
from tokenmill.loader.samples import Row
from tokenmill.loader.stream import TokenStream

IGNORED = -100  # the target that PyTorch's losses skip


@dataclass(frozen=True)
class Batch:
    inputs: Ints
    targets: Ints  # the next token of each input; -100 where there is none
    lengths: Ints  # how many inputs of each row are not padding
    consumed: int  # samples taken by all ranks with this batch: the `start` to resume from
    position_ids: Ints | None = None  # from 0 in each document and row
    cu_seqlens: NDArray[np.int32] | None = None  # where those start in the flat batch, and its end

    def as_hf(self) -> dict[str, Ints]:
        """Keyword arguments for a Hugging Face model, which shifts `labels` itself.

        A model parts documents by their `position_ids` only if it gets no `attention_mask`.
        """
        real = np.arange(self.inputs.shape[1]) < self.lengths[:, None]
        labels = np.where(real, self.inputs, IGNORED)
        labels[:, 1:][self.targets[:, :-1] == IGNORED] = IGNORED
        block = {"input_ids": self.inputs, "labels": labels}
        if self.position_ids is None:
            return block | {"attention_mask": real.astype(np.int64)}
        return block | {"position_ids": self.position_ids}


def padding_id(manifest: Manifest) -> int:
    ids = manifest.special_token_ids
    return ids.get("pad", ids.get("eos", 0))


def gather(
    rows: list[Row], seq_len: int, like: TokenStream, consumed: int, boundaries: bool
) -> Batch:
    """`like` is any of the tapes: they share a tokenizer."""
    if all(len(row) == 1 and row[0][3] and row[0][2] - row[0][1] == seq_len for row in rows):
        parts = [tape.read(start, stop + 1) for ((tape, start, stop, _),) in rows]
        windows = np.frombuffer(b"".join(parts), like.token_type).reshape(len(rows), seq_len + 1)
        inputs, targets = windows[:, :-1].astype(np.int64), windows[:, 1:].astype(np.int64)
        lengths = np.full(len(rows), seq_len)
    else:
        inputs, targets, lengths = _padded(rows, seq_len, like)
    extras: Any = _boundaries(rows, seq_len) if boundaries else ()
    return Batch(inputs, targets, lengths, consumed, *extras)


def _padded(rows: list[Row], seq_len: int, like: TokenStream) -> tuple[Ints, Ints, Ints]:
    inputs = np.full((len(rows), seq_len), padding_id(like.manifest), np.int64)
    targets = np.full((len(rows), seq_len), IGNORED, np.int64)
    lengths = np.zeros(len(rows), np.int64)
    for number, row in enumerate(rows):
        at = 0
        for tape, start, stop, goes_on in row:
            tokens = np.frombuffer(tape.read(start, stop + goes_on), like.token_type)
            inputs[number, at : at + stop - start] = tokens[: stop - start]
            targets[number, at : at + len(tokens) - 1] = tokens[1:]
            at += stop - start
        lengths[number] = at
    return inputs, targets, lengths


def _boundaries(rows: list[Row], seq_len: int) -> tuple[Ints, NDArray[np.int32]]:
    """Padding counts as a document of its own."""
    starts = np.zeros((len(rows), seq_len + 1), bool)
    for number, row in enumerate(rows):
        at = 0
        for tape, start, stop, _ in row:
            starts[number, tape.starts_in(start, stop) - start + at] = starts[number, at] = True
            at += stop - start
        starts[number, at] = True
    edges = np.append(np.flatnonzero(starts[:, :-1]), len(rows) * seq_len)
    positions = np.arange(edges[-1]) - np.repeat(edges[:-1], np.diff(edges))
    return positions.reshape(len(rows), seq_len), edges.astype(np.int32)
