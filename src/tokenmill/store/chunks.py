"""Reads any part of a large raw file, and checks only that part.

While fetch copies such a file, it notes a checksum and the number of lines of each chunk. With that
table, several tasks can each read a part, and know the number of its first line.
"""

import io
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.errors import MissingError
from tokenmill.threads import prefetch_map

CHUNK_BYTES = 1 << 20
_CHUNKS_IN_A_DOWNLOAD = 8
_MOST_DOWNLOADS_AHEAD = 3


class ChunkTable(NamedTuple):
    checksums: NDArray[np.uint8]  # Each row is a chunk's XXH3-128.
    newlines: NDArray[np.int64]


class ChunkTableWriter:
    def __init__(self) -> None:
        self._checksums: list[bytes] = []
        self._newlines: list[int] = []
        self._open, self._room = xxhash.xxh3_128(), 0

    def add(self, data: bytes) -> None:
        rest = np.frombuffer(data, np.uint8)
        while len(rest):
            if not self._room:
                self._open, self._room = xxhash.xxh3_128(), CHUNK_BYTES
                self._checksums.append(b"")
                self._newlines.append(0)
            part, rest = rest[: self._room], rest[self._room :]
            self._open.update(part.data)
            self._checksums[-1] = self._open.digest()
            self._newlines[-1] += int(np.count_nonzero(part == ord("\n")))
            self._room -= len(part)

    def table(self) -> ChunkTable:
        checksums = np.frombuffer(b"".join(self._checksums), np.uint8).reshape(-1, 16)
        return ChunkTable(checksums, np.array(self._newlines, np.int64))


class ChunkedFile(io.RawIOBase):
    """A stored file that can seek. While it is read in order, the next chunks are downloaded."""

    def __init__(
        self, url: str, size: int, table: ChunkTable, damage: Callable[[], Exception]
    ) -> None:
        self._url, self.size, self._table, self._damage = url, size, table, damage
        self._position, self._number, self._chunk = 0, -2, memoryview(b"")
        self._following: Generator[memoryview, None, None] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("The file has no byte before its start.")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        stop = self.size if size < 0 else min(self.size, self._position + size)
        parts = []
        while self._position < stop:
            number, offset = divmod(self._position, CHUNK_BYTES)
            parts.append(self._load(number)[offset : offset + stop - self._position])
            self._position += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def lines_before(self, position: int) -> int:
        """Counts the newlines before a position in the file."""
        number, offset = divmod(position, CHUNK_BYTES)
        in_chunk = bytes(self._load(number)[:offset]).count(b"\n") if offset else 0
        return int(self._table.newlines[:number].sum()) + in_chunk

    def close(self) -> None:
        self._stop_downloading()
        super().close()

    def _stop_downloading(self) -> None:
        if self._following:
            self._following.close()
        self._following = None

    def _load(self, number: int) -> memoryview:
        if number == self._number:
            return self._chunk
        if number == self._number + 1 and storage.io_concurrency(self._url) > 1:
            self._following = self._following or self._chunks_from(number)
            chunk = next(self._following, memoryview(b""))
        else:
            self._stop_downloading()
            chunk = self._read_chunks(number, 1)
        if xxhash.xxh3_128_digest(chunk) != self._table.checksums[number].tobytes():
            raise self._damage()
        progress.advance(len(chunk))
        self._number, self._chunk = number, chunk
        return chunk

    def _chunks_from(self, first: int) -> Generator[memoryview, None, None]:
        count = _CHUNKS_IN_A_DOWNLOAD
        firsts = range(first, len(self._table.newlines), count)
        for data in prefetch_map(
            lambda number: self._read_chunks(number, count), firsts, _MOST_DOWNLOADS_AHEAD
        ):
            yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))

    def _read_chunks(self, first: int, count: int) -> memoryview:
        stop = min(self.size, (first + count) * CHUNK_BYTES)
        try:
            return memoryview(storage.read(self._url, first * CHUNK_BYTES, stop))
        except MissingError:
            raise self._damage() from None
