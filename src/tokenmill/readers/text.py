"""Reads plain text: a whole file, or its lines, its paragraphs, or what lies between separators."""

from collections.abc import Iterable, Iterator

from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.documents.texts import BLANK
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.parts import FilePart, split_after
from tokenmill.readers.reader import Record, RecordReader
from tokenmill.readers.spec import ReadSpec, Separator
from tokenmill.readers.stream import ByteStream, split_at, without_crlf
from tokenmill.store.chunks import ChunkedFile


class TextReader(RecordReader):
    keys = ("documents", "keep_crlf")

    def unit(self, spec: ReadSpec) -> str:
        return "" if spec.settings.documents in (None, "file") else "line"

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        if spec.line_end != b"\n" or spec.settings.documents not in ("line", "paragraph"):
            return []
        return split_after(file, rb"\n" if spec.settings.documents == "line" else rb"\n\r?\n", size)

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.fields:
            raise UnreadableFile(
                "plain text has no fields for `where`, `join.by` or any other key. Remove those."
            )
        documents, keep_crlf = spec.settings.documents, spec.settings.keep_crlf
        chunks = stream if keep_crlf else without_crlf(stream)
        if isinstance(documents, Separator):
            separator = documents.separator.encode()
            if not keep_crlf:
                separator = separator.replace(b"\r\n", b"\n")
            yield from _between_separators(chunks, separator)
        elif documents == "line":
            yield from _between_separators(chunks, spec.line_end, ends_a_line=True)
        elif documents == "paragraph":
            yield from _paragraphs(split_at(chunks, spec.line_end))
        else:
            for text in split_at(chunks, None):
                yield Record.bad(1, TOO_LARGE) if text is None else Record(1, text)


def _between_separators(
    chunks: Iterable[bytes], separator: bytes, ends_a_line: bool = False
) -> Iterator[Record]:
    """Numbers each piece by the line on which its text starts."""
    line, lines_in_separator = 1, 1 if ends_a_line else separator.count(b"\n")
    blank: Record | None = None  # It is held back, since what follows the last separator is none.
    for text in split_at(chunks, separator):
        if blank:
            yield blank
            blank = None
        if text is None:
            yield Record.bad(line, TOO_LARGE)
        elif BLANK.fullmatch(text):
            blank = Record(line, text)
        else:
            yield Record(line + 1 if text.startswith(b"\n") else line, text)
        line += lines_in_separator
        if text and not ends_a_line:
            line += text.count(b"\n")


def _paragraphs(lines: Iterable[bytes | None]) -> Iterator[Record]:
    paragraph: list[bytes] = []
    first_line = size = 0
    for number, line in enumerate(lines, 1):
        if line is not None and BLANK.fullmatch(line):
            if paragraph:
                yield Record(first_line, b"\n".join(paragraph))
            paragraph, size = [], 0
        elif size <= MAX_RECORD_BYTES:
            if not size:
                first_line = number
            size += 1 + (MAX_RECORD_BYTES if line is None else len(line))
            paragraph.append(line or b"")
            if size > MAX_RECORD_BYTES:
                paragraph = []
                yield Record.bad(first_line, TOO_LARGE)
    if paragraph:
        yield Record(first_line, b"\n".join(paragraph))
