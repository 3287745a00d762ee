"""Settles a text file's encoding, and converts the file to UTF-8."""

import codecs
import re
from collections.abc import Iterator

from tokenmill.documents.texts import MARK_UNDECODABLE
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.spec import ReadSettings
from tokenmill.readers.stream import ByteStream

_SCANNED_BYTES = 64 << 10
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # This must come before UTF-16's, with which it starts.
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BYTE_ORDER_MARK = re.compile(b"|".join(_BYTE_ORDER_MARKS))


def as_utf8(stream: ByteStream, settings: ReadSettings) -> ByteStream:
    """Follows a byte-order mark, or else the source's setting. Validity is checked by record."""
    mark = stream.read(len(_byte_order_mark(stream.peek(4))))
    if not (mark or settings.encoding or settings.format == "code"):
        _refuse_unmarked_utf16(stream.peek(512))
    encoding = _BYTE_ORDER_MARKS.get(mark) or settings.encoding or "utf-8"
    if encoding in ("utf-8", "utf-8-sig"):
        return ByteStream(stream)
    if encoding in ("utf-16", "utf-32"):  # There is no mark to give the order.
        encoding += "-be" if stream.peek(1) == b"\0" else "-le"
    return ByteStream(_transcoded(stream, encoding), notices=stream.notices)


def is_binary(head: bytes, encoding: str | None) -> bool:
    """Says whether a file among source code is something other than text."""
    return head.startswith(b"%PDF-") or (b"\0" in head and not has_wide_characters(head, encoding))


def has_wide_characters(head: bytes, encoding: str | None) -> bool:
    """Says whether a file is UTF-16 or UTF-32, by its byte-order mark or else by the setting."""
    return _is_wide(_BYTE_ORDER_MARKS.get(_byte_order_mark(head), encoding))


def _byte_order_mark(head: bytes) -> bytes:
    found = _BYTE_ORDER_MARK.match(head)
    return found[0] if found else b""


def _is_wide(encoding: str | None) -> bool:
    """Says whether an encoding has NUL bytes inside ordinary characters."""
    return encoding is not None and encoding.startswith(("utf-16", "utf-32"))


def _refuse_unmarked_utf16(head: bytes) -> None:
    """Refuses ASCII that was saved as UTF-16, which is valid UTF-8 that is full of NULs."""
    if b"\0" not in head:
        return
    for order, high, low in (("le", head[1::2], head[::2]), ("be", head[::2], head[1::2])):
        if len(high) >= 8 and high.count(0) > 0.6 * len(high) and low.count(0) < 0.1 * len(low):
            raise UnreadableFile(
                "this looks like UTF-16 without a byte-order mark. "
                f"Set `encoding: utf-16-{order}` on its source."
            )


def _transcoded(stream: ByteStream, encoding: str) -> Iterator[bytes]:
    """Converts a file, unless it turns out to be UTF-8 at the point where its ASCII ends."""
    decoder = codecs.getincrementaldecoder(encoding)(MARK_UNDECODABLE)

    def converted(chunk: bytes, final: bool = False) -> bytes:
        return decoder.decode(chunk, final).encode(errors="surrogatepass")

    if not _is_wide(encoding):
        while (head := stream.peek(_SCANNED_BYTES)) and head.isascii():
            yield converted(stream.read(_SCANNED_BYTES))
        if head and _starts_as_utf8(stream, 2 * _SCANNED_BYTES):
            stream.notices.append("already_utf8")
            yield from stream
            return
    yield from map(converted, stream)
    yield converted(b"", final=True)


def _starts_as_utf8(stream: ByteStream, size: int) -> bool:
    head = stream.peek(size)
    try:
        codecs.utf_8_decode(head, "strict", len(head) < size)
    except UnicodeDecodeError:
        return False
    return True
