"""Reads CSV and TSV."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.display import counted, quoted
from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.documents.fields import CsvCell
from tokenmill.readers.csv_quotes import QuoteChecker
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.reader import Record, RecordReader
from tokenmill.readers.spec import CsvLayout, ReadSettings, ReadSpec
from tokenmill.readers.stream import ByteStream, split_at, without_crlf

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))

_ESCAPE = re.compile(r"\\(.)", re.S)
_CONTROL_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\n": "\n"}


def dialect(delimiter: str, settings: ReadSettings) -> dict[str, Any]:
    """Returns the arguments for the standard library's `csv.reader`."""
    return {
        "delimiter": delimiter,
        "quoting": csv.QUOTE_NONE if settings.quoting is False else csv.QUOTE_MINIMAL,
        "escapechar": "\\" if settings.escape else None,
    }


def _named_width(names: list[str]) -> int:
    """Counts a row's cells up to the last that is not empty."""
    return max((number for number, name in enumerate(names, 1) if name), default=0)


class CsvReader(RecordReader):
    keys = ("text_field", "keep_crlf", "delimiter", "quoting", "header", "escape")

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if (layout := spec.csv_layout) is None:
            return
        text_column = _column(spec.text_field, layout, spec) if spec.has_text else None
        columns = [_column(name, layout, spec) for name in spec.fields]
        width, least_width = len(layout.names), _named_width(layout.names)
        for line, row in _rows(stream, layout, spec):
            if _is_blank(row, width) or _repeats_header(row, layout):
                continue
            if len(row) < least_width or any(row[width:]):
                standard = "the header" if layout.header_line else "the first row"
                yield Record.bad(
                    line,
                    f"the row has {counted(len(row), 'column')}, but {standard} has {width}. "
                    "Mend its quotes, or set `delimiter` on the source.",
                )
            else:
                text = "" if text_column is None else row[text_column]
                values = [CsvCell(row[column]) for column in columns]
                yield Record(line, text.encode(errors="surrogateescape"), values)


def _rows(stream: ByteStream, layout: CsvLayout, spec: ReadSpec) -> Iterator[tuple[int, list[str]]]:
    """Yields each row below the header, with the line on which it starts."""
    quotes = QuoteChecker(layout, spec)
    row_lines: list[str] = []

    def lines() -> Iterator[str]:
        for text in itertools.islice(_lines(stream, spec), layout.skipped_lines, None):
            row_lines.append(text)
            yield _with_plain_escapes(text, layout, spec) if spec.settings.escape else text

    options = dialect(layout.delimiter, spec.settings)
    rows = csv.reader(
        lines(), strict=True, skipinitialspace=layout.space_after_delimiter, **options
    )
    line = layout.skipped_lines + 1
    try:
        for row in rows:
            quotes.check_row(row, row_lines, line)
            yield line, row
            line += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise quotes.explain(str(error), row_lines, line) from None


def _with_plain_escapes(line: str, layout: CsvLayout, spec: ReadSpec) -> str:
    """Rewrites a line for `csv`, which takes whatever follows a backslash as it is.

    Where quotes are text, as in the dumps of MySQL and PostgreSQL, \\n is a line break. Where they
    enclose values, as Spark writes them, such a backslash is part of the text.
    """

    def rewrite(escape: re.Match[str]) -> str:
        character = escape[1]
        if spec.settings.quoting is False and character in _CONTROL_ESCAPES:
            return "\\" + _CONTROL_ESCAPES[character]
        return escape[0] if character in f'"\\{layout.delimiter}' else "\\" + escape[0]

    return _ESCAPE.sub(rewrite, line)


def _lines(stream: ByteStream, spec: ReadSpec) -> Iterator[str]:
    keep_crlf = spec.settings.keep_crlf
    chunks, ending = (stream, spec.line_end.decode()) if keep_crlf else (without_crlf(stream), "\n")
    for number, line in enumerate(split_at(chunks, spec.line_end), 1):
        if line is None:
            raise UnreadableFile(TOO_LARGE, number)
        yield line.decode(errors="surrogateescape") + ending


def _is_blank(row: list[str], width: int) -> bool:
    """Says whether a row is only spacing. In a single column, an empty cell is a record."""
    return not row or (width > 1 and (not any(row) or (len(row) == 1 and row[0].isspace())))


def _repeats_header(row: list[str], layout: CsvLayout) -> bool:
    """Finds the header again, with its byte-order mark, in files that were joined by `cat`."""
    if layout.header_line is None:
        return False
    if row[0].startswith("\ufeff"):
        return [row[0][1:].strip('"'), *row[1:]] == layout.names
    return len(row) > 1 and row == layout.names


def _column(name: str, layout: CsvLayout, spec: ReadSpec) -> int:
    """Finds a column by its exact name, or else by its name in any letter case."""
    numbered = list(enumerate(layout.names))
    columns = [column for column, found in numbered if found == name]
    columns = columns or [column for column, found in numbered if found.lower() == name.lower()]
    if len(columns) > 1:
        cause = f"two columns are named {quoted(name)}. Rename one."
        raise UnreadableFile(cause, layout.header_line)
    if not columns:
        raise UnreadableFile(spec.missing_field_cause(name, layout.names), layout.header_line)
    return columns[0]
