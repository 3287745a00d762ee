"""Settles how a CSV file is laid out, and doubts a first row that may be data and not a header."""

from typing import Literal

from msgspec.structs import replace

from tokenmill.detect import csv_header
from tokenmill.detect.csv_header import HeaderCandidate
from tokenmill.detect.text_field import choose_text_field, no_text_field_error
from tokenmill.display import counted, listed, quoted
from tokenmill.readers.csv_quotes import NUMBER
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.reader import FieldSample
from tokenmill.readers.spec import CsvLayout, ReadSpec
from tokenmill.readers.stream import ByteStream, without_crlf

_HEAD_BYTES = 64 << 10
_SETTLE_HEADER = (
    "If the file has no header, set `header: false`, and text_field to a column's number from 1. "
    "If it has one, set `header: true`."
)


def with_layout(spec: ReadSpec, stream: ByteStream) -> ReadSpec:
    """Fills in a CSV file's layout and its text's column."""
    settings, start = spec.settings, stream.look_ahead()
    head = (start if settings.keep_crlf else ByteStream(without_crlf(start))).peek(_HEAD_BYTES)
    if not head.strip():
        return spec
    if settings.header is False:
        return _without_header(spec, head)
    found = csv_header.find_header(head, settings)
    if found is None:
        raise _no_header_error(head, spec)
    header = found.row
    line_end, skipped = _line_end(head, header.line)
    layout = CsvLayout(header.delimiter, header.cells, header.line, skipped, header.is_spaced)
    spec = replace(spec, line_end=line_end, csv_layout=layout)
    if not settings.text_field:
        spec = choose_text_field(spec, _sample(header.cells, found.below))
    if settings.header is None:
        _check_header(spec, found)
    return spec


def _line_end(head: bytes, line: int) -> tuple[bytes, int]:
    """Returns what ends the first row, and so every row, and how many lines it takes to there."""
    top = b"".join(head.splitlines(keepends=True)[:line])
    following = head[len(top) :].lstrip(b"\r")[:1]
    line_end = b"\r" if top.endswith(b"\r") and following not in (b"", b"\n") else b"\n"
    return line_end, top.count(line_end, 0, -1) + 1


def _sample(names: list[str], rows: list[csv_header.TopRow]) -> FieldSample:
    records = [dict(zip(names, row.cells, strict=False)) for row in rows]
    return FieldSample(names, [], lambda: records)


def _check_header(spec: ReadSpec, found: HeaderCandidate) -> None:
    """Makes sure that no row is passed over without a word."""
    line = found.row.line
    if _role_of(found) == "data":
        doubt = f"line {line} is taken for the header, but it looks like the rows below it."
        if spec.text_field_was_chosen and spec.text_field.lower() != "text":
            cause = f"{doubt} {quoted(spec.text_field)} may be a value. {_SETTLE_HEADER}"
            raise UnreadableFile(cause, suggestion={"header": False})
        raise UnreadableFile(f"{doubt} {_SETTLE_HEADER}")
    if found.rows_passed_over:
        spec.warn(
            f"line {line} is taken for the header, which passes over "
            f"{counted(found.rows_passed_over, 'row')} above it. "
            "Set `header: true` to confirm that."
        )


def _role_of(found: HeaderCandidate) -> Literal["header", "data", "unclear"]:
    """Judges a row by whether its cells are of the same kind as those below them."""
    cells = found.row.cells
    rows = [row.cells for row in found.below if len(row.cells) == len(cells) and row.cells != cells]
    rows = [row for row in rows if not row[0].startswith("\ufeff")]  # A header, after `cat`.
    pairs = [(cell, [row[n] for row in rows if row[n]]) for n, cell in enumerate(cells) if cell]
    over_numbers = [cell for cell, below in pairs if below and all(map(NUMBER.fullmatch, below))]
    is_numbering = len(pairs) > 1 and all(cell == str(n) for n, (cell, _) in enumerate(pairs))
    if is_numbering or not all(map(NUMBER.fullmatch, over_numbers)):
        return "header"  # pandas names columns 0, 1 and so on, and a word over numbers is a name.
    if over_numbers or any(_is_sentence(cell) or cell in below for cell, below in pairs):
        return "data"
    if any(2 * sum(map(_is_sentence, below)) > len(below) for _, below in pairs):
        return "header"
    return "unclear"


def _is_sentence(cell: str) -> bool:
    words = len(cell.split())
    return words > 3 or (words > 1 and cell.endswith((".", "!", "?"))) or "。" in cell


def _no_header_error(head: bytes, spec: ReadSpec) -> UnreadableFile:
    """Lists the names in the row that is most likely the header, and says if it seems none."""
    likeliest, doubtful_line = csv_header.likeliest_header(head, spec.settings)
    if likeliest is None:
        return UnreadableFile(spec.missing_field_cause(spec.text_field, []))
    sample, more = _sample(likeliest.row.cells, likeliest.below), ""
    if doubtful_line:
        more = (
            f" If line {doubtful_line} is the header, give its name for the text exactly, and "
            "remove any lines above it."
        )
    role = "header" if spec.settings.header else _role_of(likeliest)
    if role == "header":
        return no_text_field_error(spec, sample, more)
    cause = f"{spec.missing_field_cause(spec.text_field, sample.names)}{more} {_SETTLE_HEADER}"
    is_headless = role == "data" and not likeliest.rows_passed_over
    return UnreadableFile(cause, suggestion={"header": False} if is_headless else {})


def _without_header(spec: ReadSpec, head: bytes) -> ReadSpec:
    tables = csv_header.tables_by_delimiter(head, spec.settings)
    # Text is full of commas, so a delimiter must cut nearly every row into the same columns.
    fitting = [
        rows
        for rows in tables
        if 5 * sum(len(row.cells) == len(rows[0].cells) > 1 for row in rows) >= 4 * len(rows) > 0
    ]
    fitting = [rows for rows in fitting if not rows[0].is_spaced or spec.settings.delimiter]
    fitting = [rows for rows in fitting if rows[0].delimiter == "\t"] or fitting
    if len(fitting) > 1:
        delimiters = listed(rows[0].delimiter for rows in fitting)
        raise UnreadableFile(f"its delimiter may be any of {delimiters}. Set `delimiter`.")
    if not (fitting or spec.settings.delimiter):
        raise UnreadableFile(
            "no delimiter cuts its rows into equal columns. Set `delimiter`, or for one text on "
            "each line, set `documents: line` in place of `header`."
        )
    if not (rows := (fitting or tables)[0]):
        return spec
    names = [str(number) for number in range(1, len(rows[0].cells) + 1)]
    layout = CsvLayout(rows[0].delimiter, names, None, 0, False)
    spec = replace(spec, line_end=_line_end(head, rows[0].line)[0], csv_layout=layout)
    if spec.settings.text_field:
        return spec
    if len(names) == 1:
        return replace(spec, text_field="1")
    raise no_text_field_error(spec, _sample(names, rows))
