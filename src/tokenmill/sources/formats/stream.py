"""The bytes of a file on their way to a reader, in chunks."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from tokenmill import progress
from tokenmill.corpus.batch import MAX_RECORD_BYTES


class UnreadableFile(Exception):
    """Stops the build, whatever `max_bad_records` allows. The caller adds the file's name.

    `suggestion` has the source's settings that would very likely read the file. A build never
    applies them. `tokenmill init` writes them into its recipe, marked as a guess.
    """

    def __init__(
        self, cause: str, line: int | None = None, suggestion: dict[str, object] | None = None
    ) -> None:
        super().__init__(cause)
        self.line, self.suggestion = line, suggestion or {}


def damaged_file(kind: str, detail: object) -> UnreadableFile:
    cause = str(detail).strip().rstrip(".")
    return UnreadableFile(f"this {kind} file is cut off or damaged ({cause}). Get it again.")


CHUNK_BYTES = 1 << 20


class ByteStream:
    """Chunks of bytes that can be peeked at. `file`, if it is given, holds the same bytes."""

    def __init__(self, chunks: Iterable[bytes], file: BinaryIO | None = None) -> None:
        self._chunks: Iterator[bytes] = filter(None, chunks)
        self._file = file
        self._buffer, self._offset = b"", 0

    @classmethod
    def from_file(cls, file: BinaryIO) -> "ByteStream":
        return cls(chunks_of(file), file)

    def peek(self, size: int) -> bytes:
        while len(self._buffer) - self._offset < size and (chunk := next(self._chunks, b"")):
            self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return self._buffer[self._offset : self._offset + size]

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self._offset += len(data)
        return data

    def __iter__(self) -> Iterator[bytes]:
        rest, self._buffer, self._offset = self._buffer[self._offset :], b"", 0
        return itertools.chain([rest] if rest else [], self._chunks)

    def put_back(self, chunks: list[bytes]) -> None:
        """Has these chunks, which were taken by iterating, come again."""
        self._chunks = itertools.chain(filter(None, _popping(chunks)), self._chunks)

    def look_ahead(self) -> "ByteStream":
        """Returns a second stream of the same bytes. What it reads is kept for this one."""
        source, seen = iter(self), list[bytes]()

        def remembered() -> Iterator[bytes]:
            for chunk in source:
                seen.append(chunk)
                yield chunk

        self._chunks = itertools.chain(_popping(seen), source)
        return ByteStream(remembered())

    def as_file(self) -> BinaryIO:
        """Returns the whole stream as a file, for formats that keep their directory at the end."""
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (It lives as long as the stream.)
            self._file.writelines(self)
        self._file.seek(0)
        return self._file


def _popping(chunks: list[bytes]) -> Iterator[bytes]:
    """Yields each chunk and lets go of it."""
    chunks.reverse()
    while chunks:
        yield chunks.pop()


def whole_lines(stream: ByteStream) -> Iterator[bytes]:
    """Yields runs of whole lines, and leaves the rest in the stream once a line is too large."""
    held: list[bytes] = []
    size = 0
    for chunk in stream:
        cut = chunk.rfind(b"\n") + 1
        size += len(chunk)
        if size > MAX_RECORD_BYTES or not cut:
            held.append(chunk)
            if size > MAX_RECORD_BYTES:
                break
        else:
            lines = b"".join([*held, memoryview(chunk)[:cut]])
            held, size = [chunk[cut:]], len(chunk) - cut
            yield lines
    stream.put_back(held)


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        progress.advance(0)
        yield chunk


def without_crlf(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Turns each CRLF into LF, also where a chunk ends between the two."""
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held).replace(b"\r\n", b"\n") if b"\r" in chunk else chunk
    yield held


def split_at(chunks: Iterable[bytes], separator: bytes | None) -> Iterator[bytes | None]:
    """Works like `bytes.split`. A piece that is too large is None, as soon as that is known."""
    parts: list[bytes] = []  # The piece so far, less a tail that may begin a separator.
    tail, size = b"", 0
    tail_size = len(separator) - 1 if separator else 0
    for chunk in chunks:
        *complete, rest = (tail + chunk).split(separator) if separator else [chunk]
        if complete:
            if size <= MAX_RECORD_BYTES:
                yield _join_and_clear(parts, complete[0])
            yield from itertools.islice(complete, 1, None)
            size = 0
        cut = max(0, len(rest) - tail_size)
        tail = rest[cut:]
        if size <= MAX_RECORD_BYTES:
            parts.append(rest[:cut])
            size += cut
            if size > MAX_RECORD_BYTES:
                parts.clear()
                yield None
    if size <= MAX_RECORD_BYTES:
        yield _join_and_clear(parts, tail)


def _join_and_clear(parts: list[bytes], last: bytes) -> bytes | None:
    piece = b"".join([*parts, last])
    parts.clear()
    return piece if len(piece) <= MAX_RECORD_BYTES else None
