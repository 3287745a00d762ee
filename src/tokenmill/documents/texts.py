"""Batches of documents: Arrow arrays of UTF-8, with no Python object for each."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Texts: TypeAlias = pa.LargeBinaryArray


def texts_of(documents: Sequence[bytes]) -> Texts:
    # By hand, since pa.array imports pandas where that is installed.
    offsets = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    parts = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(documents))]
    return pa.Array.from_buffers(pa.large_binary(), len(documents), parts)


def buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes of all documents, not copied, and where each starts and the last ends."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def batches(texts: Texts, size: int) -> Iterator[Texts]:
    """Slices of at most `size` bytes, or of one larger document."""
    _, offsets = buffers(texts)
    start = 0
    while start < len(texts):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1)
        yield texts[start:stop]
        start = stop


def chosen(texts: Texts, wanted: NDArray[np.bool_]) -> Texts:
    """The wanted documents. They are copied only if there are gaps between them."""
    rows = np.flatnonzero(wanted)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return texts[rows[0] : rows[-1] + 1]
    bits = pa.py_buffer(np.packbits(wanted, bitorder="little"))
    return texts.filter(pa.Array.from_buffers(pa.bool_(), len(wanted), [None, bits]))
