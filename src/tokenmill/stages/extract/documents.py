"""Turns records into documents, or into reasons: filtered, joined, empty or bad."""

import itertools
from collections.abc import Iterable, Iterator

import pyarrow as pa

from tokenmill.documents.texts import texts_of
from tokenmill.recipe import Join
from tokenmill.stages.extract.filters import filtered
from tokenmill.stages.extract.plain import BLANK
from tokenmill.stages.extract.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Bad,
    Dropped,
    Reading,
    Record,
)

Outcome = tuple[int, bytes | Bad | Dropped]

_EMPTY, _JOINED = Dropped("empty"), Dropped("joined")


def documents(records: Iterable[Record], unit: str, reading: Reading) -> Iterator[Outcome]:
    """One outcome for each record."""
    source = reading.source
    if source.where:
        records = filtered(records, source.where)
    records = _checked(records, unit, reading)
    if source.join:
        records = _joined(records, source.join)
    for number, text, _ in records:
        if type(text) is not bytes:
            yield number, text or _EMPTY
        elif not (text and 0x20 < text[0] < 0x80) and BLANK.fullmatch(text):
            yield number, _EMPTY
        else:
            yield number, text.decode().strip().encode() if source.strip else text


def _checked(records: Iterable[Record], unit: str, reading: Reading) -> Iterator[Record]:
    for record in records:
        number, text, _ = record
        if type(text) is bytes:
            if len(text) > MAX_RECORD_BYTES:
                record = number, TOO_LARGE, ()
            elif not text.isascii():
                try:
                    text.decode()
                except UnicodeDecodeError as error:
                    line = text.count(b"\n", 0, error.start) + 1
                    record = number if unit else line, reading.undecodable, ()
        yield record


def _starts(records: Iterable[Record], pattern: str | None) -> Iterator[tuple[Record, bool]]:
    """Whether each row matches. RE2 takes linear time, whatever the pattern and the text."""
    if pattern is None:
        yield from zip(records, itertools.repeat(False))
        return
    import pyarrow.compute as pc

    rest = iter(records)
    while batch := list(itertools.islice(rest, 256)):
        texts = texts_of([text if type(text) is bytes else b"" for _, text, _ in batch])
        found = pc.match_substring_regex(texts.view(pa.large_string()), pattern)
        yield from zip(batch, found.to_pylist(), strict=True)


def _joined(records: Iterable[Record], join: Join) -> Iterator[Record]:
    """A document takes the number of its first row. Its other rows count as joined."""
    separator = join.separator.encode()
    rows: list[bytes] = []
    first = count = size = 0
    group = None

    def document() -> Record:
        return first, TOO_LARGE if size > MAX_RECORD_BYTES else separator.join(rows), ()

    for record, starts in _starts(records, join.start):
        number, text, values = record
        if type(text) is not bytes:
            yield record
            continue
        if count and (starts or count == join.rows or (join.by and values[-1] != group)):
            yield document()
            rows, count, size = [], 0, 0
        if count:
            yield number, _JOINED, ()
        else:
            first, group = number, values[-1] if join.by else None
        count += 1
        size += len(text) + len(separator)
        if size <= MAX_RECORD_BYTES:
            rows.append(text)
    if count:
        yield document()
