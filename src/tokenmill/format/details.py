"""The files under details/: chunk hashes, statistics, origins and examples of drops."""

from typing import TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.errors import DatasetError

T = TypeVar("T")

CHUNK_HASH_SIZE = 8
_LEAST_CHUNK = 4096
_MOST_CHUNKS = 4096


def chunk_size(file_size: int) -> int:
    """The least power of two that keeps a shard's list of chunk hashes short."""
    return max(_LEAST_CHUNK, 1 << ((file_size - 1) // _MOST_CHUNKS).bit_length())


def chunk_hashes(data: bytes | memoryview, size: int) -> bytes:
    """XXH3-64 of each chunk. At ten times SHA-256's speed, a loader can check every read."""
    view = memoryview(data)
    return b"".join(xxhash.xxh3_64_digest(view[at : at + size]) for at in range(0, len(view), size))


class Statistics(Struct, frozen=True):
    token_counts: list[int]  # by id
    length_counts: list[int]  # entry k: documents of more than 2**(k-1) and at most 2**k tokens


class Origins(Struct, frozen=True):
    """Where a shard's documents came from, as runs of consecutive records."""

    file: list[int]  # counted from the shard's `first_file` among its source's files
    member: list[str | None]  # the name inside an archive
    record: list[int]  # the run's first line or row, from 1
    count: list[int]

    def find(self, document: int) -> tuple[int, str | None, int]:
        ends = np.cumsum(self.count)
        run = int(np.searchsorted(ends, document, "right"))
        return (
            self.file[run],
            self.member[run],
            self.record[run] + document - int(ends[run] - self.count[run]),
        )


def origins_of(
    files: NDArray[np.int64], members: NDArray[np.object_], records: NDArray[np.int64]
) -> Origins:
    breaks = (np.diff(files) != 0) | (np.diff(records) != 1) | (members[1:] != members[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    counts = np.diff(firsts, append=len(files))
    return Origins(
        files[firsts].tolist(), members[firsts].tolist(), records[firsts].tolist(), counts.tolist()
    )


class Example(Struct, frozen=True):
    """A record that was dropped, or that overlaps an evaluation file."""

    source: str
    reason: str
    file: str
    member: str | None
    record: int
    text: str  # its start, the cause if it is bad, or the words that it shares
    evaluation_file: str | None = None


def decode(data: bytes, kind: type[T], where: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DatasetError(f"{where} is damaged: {error}.") from None
