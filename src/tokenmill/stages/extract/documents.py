"""Turns records into documents, or into reasons: filtered, joined, empty or bad."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from tokenmill.display import quoted
from tokenmill.recipe import Condition, Join
from tokenmill.stages.extract.delimited import Cell
from tokenmill.stages.extract.plain import BLANK
from tokenmill.stages.extract.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Bad,
    Dropped,
    Reading,
    Record,
)
from tokenmill.tokenizer.texts import texts_of

Outcome = tuple[int, bytes | Bad | Dropped]

_EMPTY, _FILTERED, _JOINED = Dropped("empty"), Dropped("filtered"), Dropped("joined")
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}


def documents(records: Iterable[Record], unit: str, reading: Reading) -> Iterator[Outcome]:
    """One outcome for each record."""
    source = reading.source
    if source.where:
        records = _filtered(records, source.where)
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


def _filtered(records: Iterable[Record], conditions: list[Condition]) -> Iterator[Record]:
    for number, text, values in records:
        for condition, value in zip(conditions, () if isinstance(text, Bad) else values):  # noqa: B905
            if (passed := _test(condition, value)) is not True:
                text = passed or _FILTERED
                break
        yield number, text, values


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)


def _test(condition: Condition, value: Any) -> bool | Bad:
    """A null or NaN passes no test."""
    examples = condition.value if isinstance(condition.value, list) else [condition.value]
    if isinstance(value, Cell):
        value = _typed(value, _kind(examples[0]))
    if value is None or value != value:
        return False
    if _kind(value) not in map(_kind, examples):
        return Bad(
            f"{quoted(condition.field)} is {quoted(str(value), 40)}, which has another type than "
            f"the filter's value, {condition.value!r}. Correct `where`, or mend the record."
        )
    return _OPERATORS[condition.op](value, condition.value)


def _typed(cell: str, kind: type) -> Any:
    if kind is str or not cell.strip():
        return str(cell) if kind is str else None
    if kind is bool:
        return {"true": True, "false": False}.get(cell.strip().lower(), str(cell))
    try:
        return int(cell) if cell.strip().isdigit() else float(cell)
    except ValueError:
        return str(cell)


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
