"""Reads plain text and source code, and guesses where the documents in plain text end."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator

from tokenmill.corpus.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.corpus.ledger import Drop, bad
from tokenmill.corpus.texts import BLANK
from tokenmill.display import byte_size, quoted
from tokenmill.sources.formats.reader import (
    FilePart,
    Reader,
    ReadSpec,
    Record,
    Separator,
    split_after,
)
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile, split_at, without_crlf
from tokenmill.sources.raw import ChunkedFile


class TextReader(Reader):
    keys = ("documents", "keep_crlf")

    def unit(self, spec: ReadSpec) -> str:
        return "" if spec.settings.documents in (None, "file") else "line"

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        if spec.line_end != b"\n" or spec.settings.documents not in ("line", "paragraph"):
            return []
        return split_after(file, rb"\n" if spec.settings.documents == "line" else rb"\n\r?\n", size)

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.fields and spec.settings.format == "code":
            raise UnreadableFile(spec.missing_field(spec.fields[0], ["path", "repository"]).why)
        if spec.fields:
            raise UnreadableFile(
                "plain text has no fields for `where`, `join.by` or any other key. Remove those."
            )
        if spec.binary_kind:
            why = f"{spec.settings.undecodable().why} This seems to be {spec.binary_kind}."
            yield Record(1, drop=bad("binary_file", why))
            return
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
                _require_one_document(spec, text or b"")
                yield Record(1, drop=TOO_LARGE) if text is None else Record(1, text)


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
            yield Record(line, drop=TOO_LARGE)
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
                yield Record(first_line, drop=TOO_LARGE)
    if paragraph:
        yield Record(first_line, b"\n".join(paragraph))


class CodeReader(TextReader):
    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        return [] if spec.is_binary else super().split(file, spec, size)

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.is_binary:
            yield Record(1, drop=Drop("binary"))
        else:
            yield from super().read(stream, spec)


# Each of these is taken for a separator once it occurs this many times.
_SEPARATORS = {b"<|endoftext|>": 1, b"<|end_of_text|>": 1, b"<eos>": 2, b"[EOS]": 2, b"</doc>": 2}
LONGER_THAN_A_BOOK = 2 * 10**6
_MANY_LINES = 1000
_MANY_FILES = 10


def _separator_in(text: bytes) -> bytes | None:
    # In Markdown and HTML, <s> and </s> strike out some words of a line.
    if text.count(b"</s>\n" if b"<s>" in text else b"</s>") >= 2:
        return b"</s>"
    return next((mark for mark, least in _SEPARATORS.items() if text.count(mark) >= least), None)


def _require_one_document(spec: ReadSpec, text: bytes) -> None:
    """Refuses a file that is read as one document by default, and probably holds many."""
    if spec.settings.documents or spec.settings.format == "code":
        return
    if separator := spec.format == "text" and _separator_in(text):
        mark = quoted(separator.decode())
        problem, remedy = f"it holds {mark}", f"`documents: {{separator: {mark}}}`"
    elif len(text) > LONGER_THAN_A_BOOK and text.count(b"\n") >= _MANY_LINES:
        problem = f"it has {byte_size(len(text))} of text"
        remedy = "`documents` to line, paragraph or {separator: ...}"
    else:
        return
    raise UnreadableFile(
        f"{problem}, so it may be many documents. Set {remedy}, or `documents: file` if it is one.",
        suggestion={"documents": "file"},
    )


def guess_documents(texts: list[bytes], file_count: int) -> tuple[object, str]:
    """Guesses a source's `documents` from the texts of some of its files, and gives the reason."""
    reason = "a guess: file, line, paragraph or {separator: ...}"
    separator, count = Counter(map(_separator_in, texts)).most_common(1)[0]
    if separator and 2 * count > len(texts):
        return {"separator": separator.decode()}, "a guess: it is found in the text"
    if file_count >= _MANY_FILES:
        return "file", reason
    text = texts[0].strip()
    has_paragraphs = 20 * len(re.findall(rb"\n\s*\n", text)) > text.count(b"\n")
    return "paragraph" if has_paragraphs else "line", reason
