"""Reads and writes a shard's .idx file, which has the format of Megatron's index.

After the header come each document's length in tokens, each document's offset in bytes, and the
numbers from 0 to the count of documents.
"""

import struct

import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import DatasetError

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
# These are Megatron's codes by bytes per token. It has no uint32, but its int32 is the same here.
_TYPE_CODES = {2: 8, 4: 4}
_BYTES_PER_DOCUMENT = 4 + 8 + 8


def index_size(document_count: int) -> int:
    return _HEADER.size + _BYTES_PER_DOCUMENT * document_count + 8


def encode_index(lengths: NDArray[np.int64], token_size: int) -> bytes:
    count = len(lengths)
    return b"".join(
        [
            _HEADER.pack(_MAGIC, 1, _TYPE_CODES[token_size], count, count + 1),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * token_size).astype("<i8").tobytes(),
            np.arange(count + 1, dtype="<i8").tobytes(),
        ]
    )


def decode_index(data: bytes, token_size: int, where: str) -> NDArray[np.int64]:
    """Returns the token offset at which each document starts, followed by the token count."""
    count = (len(data) - index_size(0)) // _BYTES_PER_DOCUMENT
    if count > 0:
        lengths = np.frombuffer(data, "<i4", count, _HEADER.size).astype(np.int64)
        # The lengths decide every other byte, so writing the index again checks all of them.
        if lengths.min() > 0 and encode_index(lengths, token_size) == data:
            return np.concatenate([[0], np.cumsum(lengths)])
    raise DatasetError(f"{where} is not a well-formed index of {token_size}-byte tokens.")
