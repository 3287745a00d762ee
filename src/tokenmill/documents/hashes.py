"""Hashes each document of a batch with SHA-256."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers

# hashlib holds the GIL for a text up to this size, and its call costs more than the hashing.
_SHORT_BYTES = 2047
_WORTH_A_KERNEL = 20_000


def hash_prefixes(texts: Texts) -> NDArray[np.uint64]:
    """Returns the first 128 bits of each document's SHA-256, as two columns."""
    data, offsets = buffers(texts)
    hashes = np.empty((len(texts), 2), np.uint64)
    is_short = np.diff(offsets) <= _SHORT_BYTES
    rows = np.arange(len(texts))
    if np.count_nonzero(is_short) >= _WORTH_A_KERNEL:
        from tokenmill.documents.sha256 import hash_rows  # It loads Numba, which takes a while.

        hashes[is_short], rows = hash_rows(data, offsets, rows[is_short]), rows[~is_short]
    hashes[rows] = digests_of(texts, rows).view(">u8")[:, :2]
    return hashes


def digests_of(texts: Texts, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Returns the whole SHA-256 of some documents, with a row of 32 bytes for each."""
    data, offsets = buffers(texts)
    view, spans = data.data, zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
    digests = b"".join([hashlib.sha256(view[start:stop]).digest() for start, stop in spans])
    return np.frombuffer(digests, np.uint8).reshape(-1, 32)
