"""Reads CSV and TSV."""

import csv
import itertools
from collections.abc import Iterator

from tokenmill.display import counted, quoted
from tokenmill.stages.extract.header import Header, dialect, find_header, no_header
from tokenmill.stages.extract.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Bad,
    Cell,
    Reading,
    Record,
    Unreadable,
)
from tokenmill.stages.extract.stream import HEAD, Stream, pieces, without_crlf

csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))


def read_csv(stream: Stream, reading: Reading) -> Iterator[Record]:
    if not reading.source.keep_crlf:
        stream = Stream(filter(None, without_crlf(stream)))
    head = stream.peek(HEAD)
    if not head.strip():
        return
    header = find_header(head, reading)
    if header is None:
        raise no_header(head, reading)
    text_at, *others = (
        _column(name, header, reading)
        for name in [reading.text_field(header.names, []), *reading.fields]
    )
    options = dialect(header.delimiter, reading)
    options["skipinitialspace"] = header.spaced
    end, skipped = _line_end(head, header)
    lines = _lines(stream, end, end.decode() if reading.source.keep_crlf else "\n")
    rows = csv.reader(itertools.islice(lines, skipped, None), strict=True, **options)
    width, named = len(header.names), header.width
    while True:
        line = skipped + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise _misquoted(str(error), line) from None
        if row is None:
            return
        blank = not row or (width > 1 and (not any(row) or (len(row) == 1 and row[0].isspace())))
        if blank or _repeats(header, row):
            continue
        if len(row) < named or any(row[width:]):
            cause = f"the row has {counted(len(row), 'column')}, but the header has {width}."
            yield line, Bad(f"{cause} Mend its quotes, or set `delimiter` on the source."), ()
        else:
            text = row[text_at].encode(errors="surrogateescape")
            yield line, text, [Cell(row[at]) for at in others]


def _repeats(header: Header, row: list[str]) -> bool:
    """Files joined by `cat` repeat their header, with its byte-order mark."""
    if row[0].startswith("\ufeff"):
        return [row[0][1:].strip('"'), *row[1:]] == header.names
    return len(row) > 1 and row == header.names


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
