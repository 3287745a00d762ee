"""Bytes on their way from a raw file: looked ahead in, cut at separators, and made UTF-8."""

import codecs
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from tokenmill import progress
from tokenmill.stages.extract.records import MAX_RECORD_BYTES, Reading, Unreadable

CHUNK = 1 << 20
HEAD = 64 << 10

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
# What cannot be decoded becomes a lone surrogate, so the record that holds it is found to be bad.
codecs.register_error("tokenmill-mark", lambda error: ("\udcff", error.end))


class Stream:
    """Chunks of bytes that can be peeked at. `file`, if given, holds the same bytes."""

    def __init__(self, chunks: Iterable[bytes], file: BinaryIO | None = None) -> None:
        self._chunks = iter(chunks)
        self._file = file
        self._buffer, self._at = b"", 0

    @classmethod
    def of(cls, file: BinaryIO) -> "Stream":
        return cls(chunks_of(file), file)

    def peek(self, size: int) -> bytes:
        while len(self._buffer) - self._at < size and (chunk := next(self._chunks, b"")):
            self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return self._buffer[self._at : self._at + size]

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self._at += len(data)
        return data

    def __iter__(self) -> Iterator[bytes]:
        rest, self._buffer, self._at = self._buffer[self._at :], b"", 0
        return itertools.chain([rest] if rest else [], self._chunks)

    @contextmanager
    def seekable(self) -> Iterator[BinaryIO]:
        """The whole stream as a file, for the formats that have their directory at the end."""
        if self._file:
            self._file.seek(0)
            yield self._file
            return
        with tempfile.TemporaryFile() as spool:
            spool.writelines(self)
            spool.seek(0)
            yield spool


def chunks_of(file: BinaryIO) -> Iterator[bytes]:
    while chunk := file.read(CHUNK):
        progress.advance(0)
        yield chunk


def _byte_order_mark(head: bytes) -> bytes:
    return next((mark for mark in _MARKS if head.startswith(mark)), b"")


def has_nuls_in_text(head: bytes, encoding: str | None) -> bool:
    return (_MARKS.get(_byte_order_mark(head)) or encoding or "").startswith(("utf-16", "utf-32"))


def as_utf8(stream: Stream, reading: Reading) -> Stream:
    """A byte-order mark decides, then the source's setting. UTF-8 is checked later, by record."""
    mark = stream.read(len(_byte_order_mark(stream.peek(4))))
    if not (mark or reading.source.encoding or reading.source.format == "code"):
        _refuse_unmarked_utf16(stream.peek(512))
    encoding = _MARKS.get(mark) or reading.source.encoding or "utf-8"
    if encoding in ("utf-8", "utf-8-sig"):
        return Stream(stream)
    if encoding in ("utf-16", "utf-32"):  # with no mark to give the order
        encoding += "-be" if stream.peek(1) == b"\0" else "-le"
    return Stream(filter(None, _transcoded(stream, encoding, reading)))


def _refuse_unmarked_utf16(head: bytes) -> None:
    """Its ASCII is valid UTF-8, so it would pass as text full of NULs."""
    for order, high, low in (("le", head[1::2], head[::2]), ("be", head[::2], head[1::2])):
        if len(high) >= 8 and high.count(0) > 0.6 * len(high) and low.count(0) < 0.1 * len(low):
            raise Unreadable(
                "this looks like UTF-16 without a byte-order mark. "
                f"Set `encoding: utf-16-{order}` on its source."
            )


def _transcoded(stream: Stream, encoding: str, reading: Reading) -> Iterator[bytes]:
    """A source may hold files in UTF-8 beside the others. They show where their ASCII ends."""
    decoder = codecs.getincrementaldecoder(encoding)("tokenmill-mark")

    def decoded(chunk: bytes, final: bool = False) -> bytes:
        return decoder.decode(chunk, final).encode(errors="surrogatepass")

    if not has_nuls_in_text(b"", encoding):
        while (head := stream.peek(HEAD)) and head.isascii():
            yield decoded(stream.read(HEAD))
        if head and _starts_as_utf8(stream, 2 * HEAD):
            reading.counted["already_utf8"] += 1
            yield from stream
            return
    yield from map(decoded, stream)
    yield decoded(b"", final=True)


def _starts_as_utf8(stream: Stream, size: int) -> bool:
    try:
        codecs.utf_8_decode(head := stream.peek(size), "strict", len(head) < size)
    except UnicodeDecodeError:
        return False
    return True


def without_crlf(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = b""
    for chunk in chunks:
        chunk = held + chunk
        held = b"\r" if chunk.endswith(b"\r") else b""
        yield chunk.removesuffix(held).replace(b"\r\n", b"\n") if b"\r" in chunk else chunk
    yield held


def line_end(head: bytes) -> bytes:
    """LF, but for a file whose lines end in CR alone."""
    return b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"


def pieces(chunks: Iterable[bytes], separator: bytes | None) -> Iterator[bytes | None]:
    """Like `bytes.split`. A piece past the limit is None, as soon as that is known."""
    parts: list[bytes] = []  # of the piece so far, less a tail that may begin a separator
    tail, size = b"", 0
    keep = len(separator) - 1 if separator else 0
    for chunk in chunks:
        *whole, rest = (tail + chunk).split(separator) if separator else [chunk]
        if whole:
            if size <= MAX_RECORD_BYTES:
                yield _joined(parts, whole[0])
            yield from itertools.islice(whole, 1, None)
            size = 0
        cut = max(0, len(rest) - keep)
        tail = rest[cut:]
        if size <= MAX_RECORD_BYTES:
            parts.append(rest[:cut])
            size += cut
            if size > MAX_RECORD_BYTES:
                parts.clear()
                yield None
    if size <= MAX_RECORD_BYTES:
        yield _joined(parts, tail)


def _joined(parts: list[bytes], last: bytes) -> bytes | None:
    piece = b"".join([*parts, last])
    parts.clear()
    return piece if len(piece) <= MAX_RECORD_BYTES else None
