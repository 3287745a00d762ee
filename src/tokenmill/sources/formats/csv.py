"""Reads CSV and TSV."""

import csv
import itertools
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.corpus.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.corpus.fields import CsvCell
from tokenmill.corpus.ledger import bad
from tokenmill.display import counted, quoted
from tokenmill.sources.formats.reader import CsvLayout, Reader, ReadSettings, ReadSpec, Record
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile, split_at, without_crlf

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


class CsvReader(Reader):
    keys = ("text_field", "keep_crlf", "delimiter", "quoting", "header", "escape", "html")

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if (layout := spec.csv_layout) is None:
            return
        text_column = _column(spec.text_field, layout, spec) if spec.has_text else None
        columns = [_column(name, layout, spec) for name in spec.fields]
        width, min_width = len(layout.names), _named_width(layout.names)
        for line, row in _rows(stream, layout, spec):
            if _is_blank(row, width) or _repeats_header(row, layout):
                continue
            if len(row) < min_width or any(row[width:]):
                standard = "the header" if layout.header_line else "the first row"
                why = (
                    f"the row has {counted(len(row), 'column')}, but {standard} has {width}. "
                    "Fix its quotes, or set `delimiter` on the source."
                )
                yield Record(line, drop=bad("wrong_columns", why))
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
            raise UnreadableFile(TOO_LARGE.why, number)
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
        raise UnreadableFile(spec.missing_field(name, layout.names).why, layout.header_line)
    return columns[0]


# Catches CSV whose quotes mean something else than the source's settings say. A file that never
# quotes its values still parses as CSV, until a text starts with a quote. That text then loses its
# quotes, or swallows every row up to the next quote.

NUMBER = re.compile(r"[-+]?\d[\d.,:/-]*")  # Dates and times count too.
_SETTLE_QUOTING = "Set `quoting: false` if quotes are text, or `quoting: true` if they are not."
_SET_ESCAPE = "Set `escape: backslash` on the source."


class QuoteChecker:
    def __init__(self, layout: CsvLayout, spec: ReadSpec) -> None:
        self._delimiter, self._width, self._spec = layout.delimiter, len(layout.names), spec
        self._saw_enclosed = self._saw_bare = False

    def check_row(self, row: list[str], lines: list[str], line: int) -> None:
        """Looks at a parsed row beside the lines that it was made from."""
        settings = self._spec.settings
        if '"' not in lines[0] or settings.quoting is not None:
            return
        if lines[0].startswith("\ufeff"):  # A header, in files that were joined by `cat`.
            return
        written = "".join(lines)
        if not settings.escape and '\\"' in written and '\\""' not in written:
            if len(row) != self._width:
                raise self._escape_error(line)
            if any('\\"' in cell for cell in row):
                raise self._escape_error(line, " If the backslashes are text, set `quoting`.")
        if len(lines) > 1 and self._are_rows_of_their_own(row, lines):
            raise UnreadableFile(
                f"a quote joins {len(lines):,} lines into one row, though each of them looks like "
                f"a row of its own. {_SETTLE_QUOTING}",
                line,
                {"quoting": False},
            )
        self._saw_enclosed |= written.startswith('"') or f'{self._delimiter}"' in written
        if not (settings.escape or '""' in written):
            self._saw_bare |= any('"' in cell for cell in row)
        if self._saw_enclosed and self._saw_bare:
            raise UnreadableFile(
                "some values are enclosed in quotes while others hold bare ones, so quotes may be "
                f"lost and rows joined. {_SETTLE_QUOTING}",
                line,
                {"quoting": self._delimiter != "\t"},
            )

    def _are_rows_of_their_own(self, row: list[str], lines: list[str]) -> bool:
        """Says whether every line has all columns, and the same kinds of value beside the text."""
        rows = [line.rstrip("\r\n").split(self._delimiter) for line in lines if line.strip()]
        if self._width == 1 or any(len(cells) != self._width for cells in rows):
            return False
        joined = next((n for n, cell in enumerate(row) if "\n" in cell or "\r" in cell), None)
        shapes = {
            tuple(
                cell.startswith(" ") if n == joined else _kind(cell) for n, cell in enumerate(cells)
            )
            for cells in rows
        }
        return len(shapes) == 1

    def explain(self, problem: str, lines: list[str], line: int) -> UnreadableFile:
        """Turns an error of the `csv` module into one that names the likely setting."""
        if "field limit" in problem:
            return UnreadableFile(f"{TOO_LARGE.why} Or a quote is never closed.", line)
        if not self._spec.settings.escape and lines and '\\"' in lines[0] + lines[-1]:
            return self._escape_error(line)
        suggestion: dict[str, object] = {}
        if "end of data" in problem:
            problem = "a quote is never closed, so the file may be cut off"
        elif "new-line" in problem:
            problem = "a carriage return stands outside quotes"
        elif "expected after" in problem:
            problem = "text follows a closing quote"
            if self._delimiter == "\t":
                suggestion = {"quoting": False}
        remedy = "Fix it, or set `quoting: false` if quotes are text."
        return UnreadableFile(f"not valid CSV: {problem}. {remedy}", line, suggestion)

    def _escape_error(self, line: int, more: str = "") -> UnreadableFile:
        cause = f"not valid CSV: its quotes seem to be escaped with backslashes. {_SET_ESCAPE}"
        return UnreadableFile(cause + more, line, {"escape": "backslash"})


def _kind(cell: str) -> str:
    if NUMBER.fullmatch(cell.strip()):
        return "number"
    if not cell.strip():
        return "empty"
    return "words" if " " in cell or '"' in cell else "word"
