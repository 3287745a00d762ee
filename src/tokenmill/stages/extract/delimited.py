"""Reads CSV and TSV, finding the delimiter and the header."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from tokenmill.display import counted, quoted
from tokenmill.stages.extract.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    USUAL_FIELDS,
    Bad,
    NoTextField,
    Reading,
    Record,
    Unreadable,
)
from tokenmill.stages.extract.stream import HEAD, Stream, pieces, without_crlf

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\ud800"  # for a single column; decoding never gives it
_TITLE_ROWS = 30

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


class Cell(str):
    """A CSV value. It has no type, so a filter reads it as whatever it compares it with."""


class Header(NamedTuple):
    line: int  # on which it ends
    delimiter: str
    names: list[str]
    spaced: bool  # a space follows each delimiter


def _dialect(delimiter: str, reading: Reading) -> dict[str, Any]:
    quoting = csv.QUOTE_MINIMAL if reading.source.quoting else csv.QUOTE_NONE
    return {"delimiter": delimiter, "quoting": quoting}


def _first_rows(head: bytes, reading: Reading) -> Iterator[Header]:
    text = head.decode(errors="replace")
    for delimiter in reading.source.delimiter or _DELIMITERS:
        rows = csv.reader(io.StringIO(text, newline=""), **_dialect(delimiter, reading))
        for row in itertools.islice(filter(any, rows), _TITLE_ROWS):
            spaced = len(row) > 1 and all(cell.startswith(" ") for cell in row[1:])
            names = [cell.strip().strip('"') if spaced else cell.strip() for cell in row]
            yield Header(rows.line_num, delimiter, names, spaced)


def find_header(head: bytes, reading: Reading) -> Header | None:
    """The first row that names the text's column. Rows above it are a title."""
    given = reading.source.text_field
    wanted = {given.lower()} if given else set(USUAL_FIELDS)
    found = [row for row in _first_rows(head, reading) if wanted & {n.lower() for n in row.names}]
    if not found:
        return None
    found.sort(key=lambda row: (row.line, -len(row.names)))
    if len(found[0].names) > 1:
        return found[0]
    # A title can be the word "Text".
    below = (row for row in found if len(row.names) > 1 and row.line <= found[0].line + 2)
    return next(below, found[0]._replace(delimiter=reading.source.delimiter or _NO_DELIMITER))


def read_csv(stream: Stream, reading: Reading) -> Iterator[Record]:
    if not reading.source.keep_crlf:
        stream = Stream(filter(None, without_crlf(stream)))
    head = stream.peek(HEAD)
    if not head.strip():
        return
    header = find_header(head, reading)
    if header is None:
        top = sorted(_first_rows(head, reading), key=lambda row: (row.line, -len(row.names)))
        widest = next((row for row in top if len(row.names) > 1), top[0] if top else None)
        names = widest.names if widest else []
        raise NoTextField(reading.no_field(reading.source.text_field or "text", names), names)
    text_at, *others = (
        _column(name, header, reading)
        for name in [reading.text_field(header.names, []), *reading.fields]
    )
    dialect = _dialect(header.delimiter, reading)
    dialect["skipinitialspace"] = header.spaced
    end, skipped = _line_end(head, header)
    lines = _lines(stream, end, end.decode() if reading.source.keep_crlf else "\n")
    rows = csv.reader(itertools.islice(lines, skipped, None), strict=True, **dialect)
    width = len(header.names)
    while True:
        line = skipped + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise _misquoted(str(error), line) from None
        if row is None:
            return
        blank = not any(row) or (len(row) == 1 < width and row[0].isspace())
        if blank or (width > 1 and row == header.names):  # files joined by `cat`
            continue
        if len(row) < len(header.names) - _unnamed(header) or any(row[width:]):
            cause = f"the row has {counted(len(row), 'column')}, but the header has {width}."
            yield line, Bad(f"{cause} Mend its quotes, or set `delimiter` on the source."), ()
        else:
            text = row[text_at].encode(errors="surrogateescape")
            yield line, text, [Cell(row[at]) for at in others]


def _unnamed(header: Header) -> int:
    """How many columns at the end have no name, and may be left out."""
    return next(count for count, name in enumerate(reversed(header.names)) if name)


def _misquoted(problem: str, line: int) -> Unreadable:
    if "field limit" in problem:
        return Unreadable(f"{TOO_LARGE.cause} Or a quote is never closed.", line)
    if "end of data" in problem:
        problem = "a quote is never closed, so the file may be cut off"
    elif "new-line" in problem:
        problem = "a carriage return stands outside quotes"
    elif "expected after" in problem:
        problem = "text follows a closing quote"
    return Unreadable(
        f"not valid CSV: {problem}. Mend it, or set `quoting: false` if quotes are text.", line
    )


def _column(name: str, header: Header, reading: Reading) -> int:
    places = [at for at, found in enumerate(header.names) if found == name]
    places = places or [
        at for at, found in enumerate(header.names) if found.lower() == name.lower()
    ]
    if len(places) > 1:
        raise Unreadable(f"two columns are named {quoted(name)}. Rename one.", header.line)
    if not places:
        raise Unreadable(reading.no_field(name, header.names), header.line)
    return places[0]


def _line_end(head: bytes, header: Header) -> tuple[bytes, int]:
    """What ends the header ends every row; cells may hold other line breaks. Also gives how many
    such lines the title and the header take."""
    above = b"".join(head.splitlines(keepends=True)[: header.line])
    following = head[len(above) :].lstrip(b"\r")[:1]
    end = b"\r" if above.endswith(b"\r") and following not in b"\n" else b"\n"
    return end, above.count(end, 0, -1) + 1


def _lines(stream: Stream, end: bytes, new_end: str) -> Iterator[str]:
    for number, line in enumerate(pieces(stream, end), 1):
        if line is None:
            raise Unreadable(TOO_LARGE.cause, number)
        yield line.decode(errors="surrogateescape") + new_end
