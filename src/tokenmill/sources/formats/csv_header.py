"""Guesses a CSV file's delimiter and header, and refuses a first row that may be data."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tokenmill.display import counted, listed, quoted
from tokenmill.sources.formats.csv import NUMBER, dialect
from tokenmill.sources.formats.reader import CsvLayout, FieldSample, ReadSettings, ReadSpec
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile, without_crlf
from tokenmill.sources.formats.text_field import (
    USUAL_FIELDS,
    choose_text_field,
    no_text_field_error,
)

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # A single column is read with this, which decoding never gives.
_MAX_TITLE_ROWS = 30
_MIN_TABLE_ROWS = 3
_TABLE_HEAD_BYTES = 32 << 10
_FIRST_TABLE_ROW = re.compile(rb'"?\w[\w ]{0,30}"?[,;|\t]\S')


class TopRow(NamedTuple):
    """A row near the top of the file, as one delimiter cuts it."""

    line: int  # The row ends on this line.
    delimiter: str
    cells: list[str]
    is_spaced: bool  # A space follows each delimiter.

    @property
    def filled(self) -> int:
        """Counts the cells that are not empty, and the unnamed index columns that pandas writes."""
        leading = len(list(itertools.takewhile(operator.not_, self.cells)))
        return sum(map(bool, self.cells)) + (leading if self.cells[-1] else 0)

    @property
    def is_label(self) -> bool:
        """Says whether it is a label and its value, such as `Type:,Story`."""
        return self.filled == 2 and self.cells[0].endswith(":")


class HeaderCandidate(NamedTuple):
    above: list[TopRow]
    row: TopRow
    below: list[TopRow]
    rows_passed_over: int  # The rows above it, and any comments.


def find_header(head: bytes, settings: ReadSettings) -> HeaderCandidate | None:
    """Returns the row that names the text's column. A title or a value may be such a word too."""
    text = head.decode(errors="replace")
    lowered = text.lower().replace('"', "")
    if not any(name.lower().replace('"', "") in lowered for name in _wanted_names(settings)):
        return None  # This spares nearly every plain text file the search below.
    naming = [found for found in _candidates(head, settings) if _text_names(found.row, settings)]
    title_lines = {found.row.line for found in naming if _is_title(found, settings)}
    for candidate in naming:
        if candidate.row.line not in title_lines and not _is_data(candidate):
            if len(candidate.row.cells) > 1:
                return candidate
            delimiter = settings.delimiter or _NO_DELIMITER
            rows = itertools.islice(_top_rows(text, delimiter, settings), _MAX_TITLE_ROWS)
            below = [row for row in rows if row.line > candidate.row.line]
            return candidate._replace(row=candidate.row._replace(delimiter=delimiter), below=below)
    return None


def starts_with_header(head: bytes, settings: ReadSettings) -> bool:
    """Says whether the first line is beyond doubt a header: a text column among short names."""
    first, second, *_ = *head[:4096].split(b"\n", 2), b""
    found = find_header(first[:1024], settings)
    if found is None or len(found.row.cells) < 2 or found.row.is_spaced:
        return False
    header = found.row
    if all(name.replace(".", "_").isidentifier() or not name for name in header.cells):
        return True
    are_short = all(len(name.split()) <= 3 for name in header.cells)
    return are_short and header.delimiter.encode() in second


def has_text_below_header(head: bytes, settings: ReadSettings) -> bool:
    """Says whether a usual name is borne out, since a list of words may start with one too."""
    if (found := find_header(head, settings)) is None:
        return False
    width = len(found.row.cells)
    rows = [row.cells for row in found.below if len(row.cells) == width]
    return any(
        name == "text" or any(" " in row[column] or not row[column].isascii() for row in rows)
        for column, name in _text_columns(found.row, settings)
    )


def is_table(head: bytes, settings: ReadSettings) -> bool:
    """Says whether a file that is not named as a table has columns, whatever their names.

    Prose is full of commas, so those count only below short names, or after a number on each line.
    """
    if not _FIRST_TABLE_ROW.match(head) and b"\t" not in head.lstrip()[:4096].partition(b"\n")[0]:
        return False  # This spares nearly every plain text file the work below.
    lines = list(filter(bytes.strip, head[:_TABLE_HEAD_BYTES].splitlines()))
    lines = (lines[:-1] if len(head) > _TABLE_HEAD_BYTES else lines)[:_MAX_TITLE_ROWS]
    if len(lines) < _MIN_TABLE_ROWS:
        return False
    if b"\t" in lines[0] and len({line.count(b"\t") for line in lines}) == 1:
        return all(b"\t" in line.lstrip() for line in lines[1:])  # Tabs may only indent.
    for rows in tables_by_delimiter(b"\n".join(lines), settings):
        if len(rows) < _MIN_TABLE_ROWS or len(first := rows[0].cells) < 2 or rows[0].is_spaced:
            continue
        has_names = all(name.replace(" ", "_").isidentifier() and name.isascii() for name in first)
        is_numbered = all(row.cells[0].isdigit() for row in rows)
        # The last row may be cut off inside its quotes.
        if (has_names or is_numbered) and all(len(row.cells) == len(first) for row in rows[:-1]):
            return True
    return False


def tables_by_delimiter(head: bytes, settings: ReadSettings) -> list[list[TopRow]]:
    """Returns the first rows as each possible delimiter cuts them."""
    text = head.decode(errors="replace")
    return [
        list(itertools.islice(_top_rows(text, delimiter, settings), _MAX_TITLE_ROWS))
        for delimiter in settings.delimiter or _DELIMITERS
    ]


def _candidates(head: bytes, settings: ReadSettings) -> list[HeaderCandidate]:
    """Lists the first rows under each delimiter, from the top, each line's widest reading first."""
    candidates = []
    for top in tables_by_delimiter(head, settings):
        rows = _below_comments(top, settings)
        candidates += [
            HeaderCandidate(rows[:n], row, rows[n + 1 :], len(top) - len(rows) + n)
            for n, row in enumerate(rows)
        ]
    return sorted(candidates, key=lambda found: (found.row.line, -len(found.row.cells)))


def _top_rows(text: str, delimiter: str, settings: ReadSettings) -> Iterator[TopRow]:
    rows = csv.reader(io.StringIO(text, newline=""), **dialect(delimiter, settings))
    for row in filter(any, rows):
        is_spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
        cells = [cell.strip().strip('"') if is_spaced else cell.strip() for cell in row]
        yield TopRow(rows.line_num, delimiter, cells, is_spaced)


def _below_comments(rows: list[TopRow], settings: ReadSettings) -> list[TopRow]:
    """Skips leading `#` lines, unless the header is only there, as NumPy writes it."""
    comments = list(itertools.takewhile(lambda row: row.cells[0].startswith("#"), rows))
    rest = rows[len(comments) :]
    columns = _text_columns(rest[0], settings) if rest else set()
    return rest if any(columns & _text_columns(row, settings) for row in comments) else rows


def _wanted_names(settings: ReadSettings) -> tuple[str, ...]:
    return (settings.text_field,) if settings.text_field else USUAL_FIELDS


def _text_names(row: TopRow, settings: ReadSettings) -> dict[str, bool]:
    """Maps the cells that could name the text's column to whether their letter case fits too."""
    wanted = _wanted_names(settings)
    folded = [name.lower() for name in wanted]
    return {name: name in wanted for name in row.cells if name.lower() in folded}


def _text_columns(row: TopRow, settings: ReadSettings) -> set[tuple[int, str]]:
    return {(row.cells.index(name), name.lower()) for name in _text_names(row, settings)}


def _is_title(candidate: HeaderCandidate, settings: ReadSettings) -> bool:
    """Says whether it is a sparse row above a fuller table, or a label and its value."""
    row, below = candidate.row, candidate.below
    exact = {name for name, is_exact in _text_names(row, settings).items() if is_exact}
    fuller = [other for other in below if other.filled > row.filled]
    if 2 * len(fuller) > len(below):
        if named_again := _text_names(fuller[0], settings):
            return not exact or bool(exact & named_again.keys())
        if row.filled == 1 and not fuller[0].is_spaced:
            return not exact
    return row.is_label and not exact


def _is_data(candidate: HeaderCandidate) -> bool:
    """Says whether a row above it is as full, so that the table may have begun there."""
    above, row = candidate.above, candidate.row
    if row.filled == 1:  # In a single column, only a space tells a title from a name.
        return len(above) > 1 or any(" " not in other.cells[0] for other in above)
    return any(
        other.filled >= row.filled and not (other.is_label or other.is_spaced > row.is_spaced)
        for other in above
    )


def likeliest_header(
    head: bytes, settings: ReadSettings
) -> tuple[HeaderCandidate | None, int | None]:
    """Returns the likeliest row where no header was found, and any line that names the text."""
    candidates = _candidates(head, settings)
    fitting = [found for found in candidates if not _is_title(found, settings)]
    likeliest = next((found for found in fitting if len(found.row.cells) > 1), None)
    naming = (found.row.line for found in candidates if _text_names(found.row, settings))
    return likeliest or next(iter(fitting), None), next(naming, None)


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
    found = find_header(head, settings)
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


def _sample(names: list[str], rows: list[TopRow]) -> FieldSample:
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
    likeliest, doubtful_line = likeliest_header(head, spec.settings)
    if likeliest is None:
        return UnreadableFile(spec.missing_field(spec.text_field, []).why)
    sample, more = _sample(likeliest.row.cells, likeliest.below), ""
    if doubtful_line:
        more = (
            f" If line {doubtful_line} is the header, give its name for the text exactly, and "
            "remove any lines above it."
        )
    role = "header" if spec.settings.header else _role_of(likeliest)
    if role == "header":
        return no_text_field_error(spec, sample, more)
    cause = f"{spec.missing_field(spec.text_field, sample.names).why}{more} {_SETTLE_HEADER}"
    is_headless = role == "data" and not likeliest.rows_passed_over
    return UnreadableFile(cause, suggestion={"header": False} if is_headless else {})


def _without_header(spec: ReadSpec, head: bytes) -> ReadSpec:
    tables = tables_by_delimiter(head, spec.settings)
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
