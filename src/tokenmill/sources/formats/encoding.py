"""Converts text to UTF-8: by its byte-order mark, or else from the encoding that is stated."""

import codecs
import re
from collections.abc import Iterator

from tokenmill.corpus.texts import MARK_UNDECODABLE
from tokenmill.sources.formats.reader import ReadSettings
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile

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
    if encoding in ("utf-16", "utf-32") and stream.peek(1):
        raise UnreadableFile(
            f"it has no byte-order mark, which {encoding} needs. "
            f"Set `encoding` to {encoding}-le or {encoding}-be."
        )
    return ByteStream(_transcoded(stream, encoding))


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
    for text in codecs.iterdecode(stream, encoding, MARK_UNDECODABLE):
        yield text.encode(errors="surrogatepass")
