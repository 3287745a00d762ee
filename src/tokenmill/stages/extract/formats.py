"""Decides a file's format, by its content first, and reads its records."""

from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.display import quoted
from tokenmill.stages import filenames
from tokenmill.stages.extract.columnar import ARROW_MARKS, read_arrow, read_parquet
from tokenmill.stages.extract.delimited import read_csv
from tokenmill.stages.extract.header import find_header, starts_with_header
from tokenmill.stages.extract.jsontext import is_lines, looks_like_json, read_json
from tokenmill.stages.extract.plain import read_text
from tokenmill.stages.extract.records import Dropped, Reading, Record, Unreadable
from tokenmill.stages.extract.stream import HEAD, Stream, as_utf8, has_nuls_in_text

_POINTERS = (b"version https://git-lfs.github.com/spec/", b"/annex/objects/")
_TEXT_SETTINGS = ("text", "code")


class Opened(NamedTuple):
    format: str
    unit: str  # what its records' numbers count
    records: Iterator[Record]


def open_records(stream: Stream, name: str, reading: Reading) -> Opened:
    source, head = reading.source, stream.peek(8192)
    if source.format == "code":
        if _is_binary(head, source.encoding):
            return Opened("code", "", iter([(1, Dropped("binary"), ())]))
        return _text("code", as_utf8(stream, reading), reading)
    if head.startswith(b"PAR1") and (b"\0" in head or b"\x15" in head):
        return Opened("parquet", "row", read_parquet(stream, reading))
    if head.startswith(ARROW_MARKS):
        return Opened("arrow", "row", read_arrow(stream, reading))
    if head.startswith(_POINTERS) and len(head) < 1024:
        raise Unreadable("this is a pointer to a file, not the file. Run `git lfs pull`.")

    stream = as_utf8(stream, reading)
    head = stream.peek(HEAD)
    kind = source.format if source.format != "auto" else _guess(head, name, reading)
    if kind == "json":
        return Opened(kind, "line" if is_lines(head) else "record", read_json(stream, reading))
    if kind == "csv":
        return Opened(kind, "line", read_csv(stream, reading))
    if kind in _TEXT_SETTINGS:
        return _text(kind, stream, reading)
    start = quoted(head.decode(errors="replace"), 40)
    raise Unreadable(f"this is not Parquet or Arrow: it starts with {start}. Get it again.")


def _is_binary(head: bytes, encoding: str | None) -> bool:
    return head.startswith(b"%PDF-") or (b"\0" in head and not has_nuls_in_text(head, encoding))


def _guess(head: bytes, name: str, reading: Reading) -> str:
    hint = filenames.hint(name)
    if reading.source.documents:
        return "text"
    if looks_like_json(head) and hint != "code":
        return "json"
    has_header = starts_with_header(head, reading)
    if hint == "json" and has_header and not head.lstrip().startswith((b"{", b"[")):
        return "csv"
    if hint in ("json", "csv", "table"):
        return hint
    if hint == "archive":
        raise Unreadable("this is not a tar or a zip file, or it is damaged. Get it again.")
    if has_header or (reading.source.text_field and find_header(head, reading)):
        return "csv"
    if reading.source.text_field and head.strip():
        raise Unreadable(
            f"source {quoted(reading.source.label)} has a text_field, but this is plain text. "
            "Leave the file out of the source's path, or set its format."
        )
    return "code" if hint == "code" else "text"


def _text(kind: str, stream: Stream, reading: Reading) -> Opened:
    if reading.fields:
        raise Unreadable("plain text has no fields for `where` or `join.by`. Remove those.")
    by_file = reading.source.documents in (None, "file")
    return Opened(kind, "" if by_file else "line", read_text(stream, reading, kind == "code"))
