"""Finds a CSV file's delimiter and its header, which may stand below a title."""

import csv
import io
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.stages.extract.records import USUAL_FIELDS, NoTextField, Reading

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # for a single column; decoding never gives it
_TITLE_ROWS = 30


class Header(NamedTuple):
    """A row near the top, as one delimiter cuts it."""

    line: int  # on which it ends
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter

    @property
    def width(self) -> int:
        """Up to its last cell that is not empty."""
        return max((at for at, name in enumerate(self.names, 1) if name), default=0)

    @property
    def filled(self) -> int:
        """The cells that are not empty, and the unnamed index columns that pandas writes first."""
        leading = len(list(itertools.takewhile(operator.not_, self.names)))
        return sum(map(bool, self.names)) + (leading if self.names[-1] else 0)

    @property
    def is_labelled(self) -> bool:
        """Such as `Type:,Story`, above a table."""
        return self.filled == 2 and self.names[0].endswith(":")


class _Place(NamedTuple):
    above: list[Header]
    row: Header
    below: list[Header]


def dialect(delimiter: str, reading: Reading) -> dict[str, Any]:
    quoting = csv.QUOTE_MINIMAL if reading.source.quoting else csv.QUOTE_NONE
    return {"delimiter": delimiter, "quoting": quoting}


def _rows(text: str, delimiter: str, reading: Reading) -> Iterator[Header]:
    rows = csv.reader(io.StringIO(text, newline=""), **dialect(delimiter, reading))
    for row in filter(any, rows):
        spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
        names = [cell.strip().strip('"') if spaced else cell.strip() for cell in row]
        yield Header(rows.line_num, delimiter, names, spaced)


def _below_comments(rows: list[Header], reading: Reading) -> list[Header]:
    """Leading `#` lines may hold the header, as NumPy writes it, unless the next row repeats it."""
    marked = list(itertools.takewhile(lambda row: row.names[0].startswith("#"), rows))
    rest = rows[len(marked) :]
    columns = _text_columns(rest[0], reading) if rest else set()
    return rest if any(columns & _text_columns(row, reading) for row in marked) else rows


def _places(head: bytes, reading: Reading) -> list[_Place]:
    """The first rows under each delimiter, from the top, and the widest reading of each first."""
    text, places = head.decode(errors="replace"), []
    for delimiter in reading.source.delimiter or _DELIMITERS:
        top = list(itertools.islice(_rows(text, delimiter, reading), _TITLE_ROWS))
        rows = _below_comments(top, reading)
        places += [_Place(rows[:at], row, rows[at + 1 :]) for at, row in enumerate(rows)]
    return sorted(places, key=lambda place: (place.row.line, -len(place.row.names)))


def _text_names(row: Header, reading: Reading) -> dict[str, bool]:
    """Its cells that name the text's column, and whether they do so in the very letter case."""
    wanted = [reading.source.text_field] if reading.source.text_field else USUAL_FIELDS
    folded = [name.lower() for name in wanted]
    return {name: name in wanted for name in row.names if name.lower() in folded}


def _text_columns(row: Header, reading: Reading) -> set[tuple[int, str]]:
    return {(row.names.index(name), name.lower()) for name in _text_names(row, reading)}


def _is_title(place: _Place, reading: Reading) -> bool:
    """A sparse row above a fuller table, or a label and its value."""
    _, row, below = place
    exact = {name for name, is_exact in _text_names(row, reading).items() if is_exact}
    fuller = [other for other in below if other.filled > row.filled]
    if 2 * len(fuller) > len(below):
        if again := _text_names(fuller[0], reading):
            return not exact or bool(exact & again.keys())
        if row.filled == 1 and not fuller[0].spaced:
            return not exact
    return row.is_labelled and not exact


def _is_data(place: _Place) -> bool:
    """A row above it is as full, so the table may have begun there."""
    above, row, _ = place
    if row.filled == 1:  # in a single column, only a space tells a title from a name
        return len(above) > 1 or any(" " not in other.names[0] for other in above)
    return any(
        other.filled >= row.filled and not (other.is_labelled or other.spaced > row.spaced)
        for other in above
    )


def find_header(head: bytes, reading: Reading) -> Header | None:
    """The row that names the text's column. A title or a value can be such a word too."""
    found = [place for place in _places(head, reading) if _text_names(place.row, reading)]
    titles = {place.row.line for place in found if _is_title(place, reading)}
    fit = [place for place in found if place.row.line not in titles and not _is_data(place)]
    if not fit:
        return None
    header = fit[0].row
    if len(header.names) > 1:
        return header
    return header._replace(delimiter=reading.source.delimiter or _NO_DELIMITER)


def no_header(head: bytes, reading: Reading) -> NoTextField:
    """Lists the names in the likeliest row."""
    places = _places(head, reading)
    rows = [place.row for place in places if not _is_title(place, reading)]
    names = next((row.names for row in rows if len(row.names) > 1), rows[0].names if rows else [])
    cause = reading.no_field(reading.source.text_field or "text", names)
    if doubtful := [place.row for place in places if _text_names(place.row, reading)]:
        cause += (
            f" If line {doubtful[0].line} is the header, give its name for the text exactly, and "
            "remove any lines above it."
        )
    return NoTextField(cause, names)


def starts_with_header(head: bytes, reading: Reading) -> bool:
    """Whether the first line is beyond doubt a header: a text column among short names."""
    first, second, *_ = *head[:4096].split(b"\n", 2), b""
    header = find_header(first[:1024], reading)
    if header is None or len(header.names) < 2 or header.spaced:
        return False
    if all(name.replace(".", "_").isidentifier() or not name for name in header.names):
        return True
    short = all(len(name.split()) <= 3 for name in header.names)
    return short and header.delimiter.encode() in second
