"""Reads plain text, and source code."""

import re
from collections.abc import Iterable, Iterator

from tokenmill.recipe import Separator
from tokenmill.stages.extract.records import MAX_RECORD_BYTES, TOO_LARGE, Reading, Record
from tokenmill.stages.extract.stream import HEAD, Stream, line_end, pieces, without_crlf

SEPARATORS = (b"<|endoftext|>", b"</s>", b"<eos>", b"[EOS]", b"</doc>")
_LONGER_THAN_A_BOOK = 2 * 10**6
# The UTF-8 of all that `str.isspace` accepts.
BLANK = re.compile(
    rb"(?:[\t-\r\x1c- ]|\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]"
    rb"|\xe2\x81\x9f|\xe3\x80\x80)*+"
)


def read_text(stream: Stream, reading: Reading, code: bool = False) -> Iterator[Record]:
    documents, keep_crlf = reading.source.documents, reading.source.keep_crlf
    end = line_end(stream.peek(HEAD))
    chunks = stream if keep_crlf else without_crlf(stream)
    if isinstance(documents, Separator):
        separator = documents.separator if keep_crlf else documents.separator.replace("\r\n", "\n")
        yield from _separated(chunks, separator.encode())
    elif documents == "line":
        yield from _separated(chunks, end, lines=True)
    elif documents == "paragraph":
        yield from _paragraphs(pieces(chunks, end))
    else:
        for text in pieces(chunks, None):
            if text and not (documents or code) and needs_separator(text):
                reading.counted["may_need_separator"] += 1
            yield 1, TOO_LARGE if text is None else text, ()


def needs_separator(text: bytes) -> bool:
    return len(text) > _LONGER_THAN_A_BOOK or separator_in(text) is not None


def separator_in(text: bytes) -> bytes | None:
    return next((mark for mark in SEPARATORS if text.count(mark) > (mark != SEPARATORS[0])), None)


def _separated(chunks: Iterable[bytes], separator: bytes, lines: bool = False) -> Iterator[Record]:
    """Numbers each piece by the line on which its text starts."""
    line, step = 1, 1 if lines else separator.count(b"\n")
    blank: Record | None = None  # held back, since nothing follows the last separator
    for text in pieces(chunks, separator):
        if blank:
            yield blank
            blank = None
        if text is None:
            yield line, TOO_LARGE, ()
        elif BLANK.fullmatch(text):
            blank = line, text, ()
        else:
            yield line + text.startswith(b"\n"), text, ()
        line += step if lines or not text else step + text.count(b"\n")


def _paragraphs(lines: Iterable[bytes | None]) -> Iterator[Record]:
    held: list[bytes] = []
    first = size = 0
    for number, line in enumerate(lines, 1):
        if line is not None and BLANK.fullmatch(line):
            if held:
                yield first, b"\n".join(held), ()
            held, size = [], 0
        elif size <= MAX_RECORD_BYTES:
            first = first if size else number
            size += 1 + (MAX_RECORD_BYTES if line is None else len(line))
            held.append(line or b"")
            if size > MAX_RECORD_BYTES:
                held = []
                yield first, TOO_LARGE, ()
    if held:
        yield first, b"\n".join(held), ()
