"""A source's files in the store: small ones in packs, and large ones in chunks that are read apart.

While fetch copies such a file, it notes a checksum and the number of lines of each chunk. With that
table, several tasks can each read a part, and know the number of its first line.
"""

import hashlib
import io
import itertools
import tempfile
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.corpus.store import HELD_IN_MEMORY, Blob, Store
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import sha256
from tokenmill.errors import MissingError
from tokenmill.parallel import prefetch_map
from tokenmill.sources import filenames
from tokenmill.storage import urls
from tokenmill.storage.faults import with_retries

CHUNK_BYTES = 1 << 20
_CHUNKS_IN_A_DOWNLOAD = 8
_MAX_DOWNLOADS_AHEAD = 3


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
            lambda number: self._read_chunks(number, count), firsts, _MAX_DOWNLOADS_AHEAD
        ):
            yield from (data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES))

    def _read_chunks(self, first: int, count: int) -> memoryview:
        stop = min(self.size, (first + count) * CHUNK_BYTES)
        try:
            return memoryview(storage.read(self._url, first * CHUNK_BYTES, stop))
        except MissingError:
            raise self._damage() from None


class PackedAt(Struct, frozen=True, gc=False):
    pack: Blob
    offset: int


class Pack(Struct, frozen=True):
    blob: Blob
    hashes: list[str]
    sizes: list[int]

    def files(self) -> Iterator[tuple[Blob, PackedAt]]:
        """Yields each file as the blob that it would be if it were stored alone, and its place."""
        offsets = itertools.accumulate(self.sizes, initial=0)
        for digest, size, offset in zip(self.hashes, self.sizes, offsets, strict=False):
            yield Blob(layout.RAW_FILE.path(sha256=digest), size), PackedAt(self.blob, offset)


def put_pack(store: Store, contents: Sequence[bytes], hashes: list[str]) -> Pack:
    data = b"".join(contents)
    blob = Blob(layout.RAW_FILE.path(sha256=sha256(data)), len(data))
    storage.write(store.url_of(blob.path), data, durable=False)
    return Pack(blob, hashes, list(map(len, contents)))


def read_packed(store: Store, files: Sequence[tuple[Blob, PackedAt]]) -> Iterator[bytes]:
    """Yields some files of one pack, which it reads with one request."""
    pack, start = files[0][1].pack, min(place.offset for _, place in files)
    stop = max(place.offset + blob.size for blob, place in files)
    try:
        data = storage.read(store.url_of(pack.path), start, stop) if start < stop else b""
    except MissingError:
        raise store.damage_error(pack) from None
    for blob, place in files:
        content = data[place.offset - start : place.offset - start + blob.size]
        if sha256(content) != blob.sha256:
            raise store.damage_error(pack)
        yield content


class RawFile(Struct, frozen=True, gc=False):
    """A source's file, and its copy in the store."""

    name: str
    url: str  # Errors give this. It has no password or signature.
    blob: Blob
    chunks: Blob | None = None  # A large file has a `ChunkTable`.
    packed: PackedAt | None = None  # One of many small files lies here, and not at the blob's path.

    def fingerprint(self) -> object:
        """Identifies it by its content and by what its name suggests, so renaming costs nothing."""
        return self.blob.sha256, filenames.what_it_suggests(self.name)


def open_raw_files(store: Store, files: list[RawFile]) -> Iterator[BinaryIO]:
    for pack, group in itertools.groupby(files, lambda file: file.packed and file.packed.pack):
        run = list(group)
        if pack:
            places = [(file.blob, file.packed) for file in run if file.packed]
            yield from map(io.BytesIO, read_packed(store, places))
        else:
            concurrency = min(len(run), store.io_concurrency)
            yield from prefetch_map(lambda f: open_blob(store, f.blob, f.chunks), run, concurrency)


def open_chunked(store: Store, blob: Blob, chunks: Blob) -> ChunkedFile:
    table = ChunkTable._make(store.get_arrays(chunks))
    return ChunkedFile(store.url_of(blob.path), blob.size, table, lambda: store.damage_error(blob))


def open_blob(store: Store, blob: Blob, chunks: Blob | None = None) -> BinaryIO:
    """Opens a blob of any size as a file that can seek.

    With a table of its `chunks`, each is checked as it is read. Otherwise the whole blob is
    checked first, and a large remote one is downloaded for that.
    """
    if chunks:
        return cast(BinaryIO, open_chunked(store, blob, chunks))
    if blob.size <= HELD_IN_MEMORY:
        return io.BytesIO(store.get(blob))
    url, digest = store.url_of(blob.path), hashlib.sha256()
    try:
        file = with_retries("read", url, lambda: _open_or_create_copy(url))
        for chunk in storage.stream(storage.FileInfo(url, blob.size, blob.sha256)):
            progress.advance(0)
            digest.update(chunk)
            if not urls.is_local(url):
                with_retries("write to", tempfile.gettempdir(), lambda: file.write(chunk))  # noqa: B023
    except MissingError:
        raise store.damage_error(blob) from None
    if digest.hexdigest() != blob.sha256:
        raise store.damage_error(blob)
    file.seek(0)
    return file


def _open_or_create_copy(url: str) -> BinaryIO:
    return open(url, "rb") if urls.is_local(url) else tempfile.TemporaryFile()
