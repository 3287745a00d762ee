"""Merges the batches of small files, since every batch costs each step the same few calls."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from tokenmill.documents.batch import DocumentBatch
from tokenmill.errors import InputError

_ENOUGH_BYTES = 256 << 10
_ENOUGH_BATCHES = 1000


def merge_small(batches: Iterable[DocumentBatch]) -> Iterator[DocumentBatch]:
    held: list[DocumentBatch] = []
    size = 0
    try:
        for batch in batches:
            own_size = batch.texts.get_total_buffer_size()
            if held and own_size >= _ENOUGH_BYTES:
                yield _merged(held)
                held, size = [], 0
            held.append(batch)
            size += own_size
            # A bad record may end the build, which then need not read on.
            if size >= _ENOUGH_BYTES or len(held) == _ENOUGH_BATCHES or batch.drops:
                yield _merged(held)
                held, size = [], 0
    except InputError:
        if held:  # A bad record among these comes before the fault.
            yield _merged(held)
        raise
    if held:
        yield _merged(held)


def _merged(batches: list[DocumentBatch]) -> DocumentBatch:
    """Returns one batch with the documents, the drops and the notices of all, in order."""
    if len(batches) == 1:
        return batches[0]
    counts = list(map(len, batches))
    shifts = np.arange(len(batches)) << 40  # No position within one file reaches this.
    shifted = list(zip(batches, shifts.tolist(), strict=True))
    first_origins = np.cumsum([0, *(len(batch.origins) for batch in batches[:-1])], dtype=np.int32)
    return DocumentBatch(
        [origin for batch in batches for origin in batch.origins],
        pa.concat_arrays([batch.texts for batch in batches]),
        np.concatenate([batch.records for batch in batches]),
        np.concatenate([batch.positions for batch in batches]) + np.repeat(shifts, counts),
        {
            name: list(itertools.chain.from_iterable(batch.fields[name] for batch in batches))
            for name in batches[0].fields
        },
        [(shift + at, drop) for batch, shift in shifted for at, drop in batch.drops],
        [(shift + at, notice) for batch, shift in shifted for at, notice in batch.notices],
        np.repeat(first_origins, counts) + np.concatenate([b.numbered_origins() for b in batches]),
    )
