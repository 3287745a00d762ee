"""Attributes: the values that a document has beside its text, such as a score or a URL.

An attribute's column holds flags, whole numbers, floats, times or text. A cell of CSV is text that
a test may read as a number. Values of mixed types are held as JSON, so that an odd one spoils no
other.
"""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.corpus.fields import (
    SURROGATE,
    Absent,
    CsvCell,
    Timestamp,
    as_text,
    field_column,
    field_values,
)
from tokenmill.corpus.texts import is_utf8
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError

ID = "id"  # The attribute that `id_field` gives.
# The table `documents` has these beside the attributes. The last two are DuckDB's.
OWN_COLUMNS = ("source", "split", "document", ID, "sha256", "bytes", "tokens", "dropped")
_RESERVED = {*OWN_COLUMNS, "text", "file_index", "file_row_number"}
ORIGIN_PREFIX = "origin:"
_PREFIX = "attribute:"
_CELL = field_column([CsvCell()]).type
_MIXED = pa.json_(pa.large_string())


def attribute_column(name: str) -> str:
    """Names the column in which a block holds an attribute."""
    return _PREFIX + name


def attributes_among(columns: Iterable[str]) -> list[str]:
    return [name.removeprefix(_PREFIX) for name in columns if name.startswith(_PREFIX)]


def checked_name(name: str) -> str:
    """Raises ValueError for a name that an attribute cannot have."""
    if name.lower() in _RESERVED or name.lower().startswith(ORIGIN_PREFIX):
        raise ValueError(
            f"{quoted(name)} cannot name an attribute, since every document has "
            f"{listed([*OWN_COLUMNS, 'text'])}. Choose another name"
        )
    if not name or not name.isprintable():
        raise ValueError(f"{quoted(name)} cannot name an attribute. Use printable characters")
    return name


def as_attribute(column: pa.Array) -> pa.Array:
    """Gives a field or a measure one of the types of an attribute."""
    kind = column.type
    if kind in (pa.null(), pa.bool_(), pa.int64(), pa.float64(), _CELL):
        return column
    if pa.types.is_integer(kind) and kind != pa.uint64():
        return column.cast(pa.int64())
    if kind in (pa.string(), pa.large_string()):
        strings = column.cast(pa.large_string())
        if is_utf8(strings):
            return strings
    return attribute_of(field_values(column))


def attribute_of(values: Sequence[Any]) -> pa.Array:
    """Makes a column of Python values. Nested ones become text."""
    values = [None if isinstance(value, Absent) else value for value in values]
    kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {CsvCell}:
        return field_column(values)
    if kinds == {Timestamp}:
        return pa.array([v and v // 1000 for v in values], pa.int64()).cast(pa.timestamp("us"))
    if kinds == {bool}:
        return pa.array(values, pa.bool_())
    if kinds == {int} and all(abs(value or 0) < 2**63 for value in values):
        return pa.array(values, pa.int64())
    if kinds in ({float}, {int, float}):
        return pa.array([None if value is None else float(value) for value in values])
    texts = list(map(_spelled, values))
    if CsvCell in kinds:
        return field_column([None if text is None else CsvCell(text) for text in texts])
    if len(kinds) > 1 and kinds & {int, float, bool}:
        pairs = zip(values, texts, strict=True)
        own = (v if type(v) in (int, float, bool) else text for v, text in pairs)
        spelled = [None if value is None else json.dumps(value) for value in own]
        return _MIXED.wrap_array(pa.array(spelled, pa.large_string()))
    return pa.array(texts, pa.large_string())


def _spelled(value: Any) -> str | None:
    if value is None:
        return None
    text = as_text(value)
    text = json.dumps(value, ensure_ascii=False, default=str) if text is None else text
    return SURROGATE.sub("\ufffd", text)


def as_published(column: pa.Array) -> pa.Array:
    """Returns a column in which cells of CSV, and values whose types still differ, are text."""
    if column.type == _MIXED:
        column = attribute_of(field_values(column))
    if column.type in (_CELL, _MIXED):
        return pa.array(list(map(_spelled, field_values(column))), pa.large_string())
    return column


def concat_attributes(parts: Sequence[pa.Array]) -> pa.Array:
    kinds = {str(part.type): part.type for part in parts if part.type != pa.null()}
    if len(kinds) > 1:
        return attribute_of([value for part in parts for value in field_values(part)])
    kind = next(iter(kinds.values()), pa.null())
    return pa.concat_arrays([p if p.type == kind else pa.nulls(len(p), kind) for p in parts])


def with_values(column: pa.Array, rows: NDArray[np.intp], values: pa.Array) -> pa.Array:
    """Gives some rows of a column new values. A null leaves the old one."""
    if values.null_count:
        rows, values = rows[np.asarray(values.is_valid())], values.drop_null()
    places = np.arange(len(column))
    is_old = ~np.isin(places, rows) & np.asarray(column.is_valid())
    places[is_old], places[rows] = len(rows) + np.arange(is_old.sum()), np.arange(len(rows))
    is_null = ~(is_old | np.isin(np.arange(len(column)), rows))
    old = column.filter(is_old) if is_old.any() else pa.nulls(0)
    return concat_attributes([values, old]).take(pa.array(places, mask=is_null))


def numbers_of(column: pa.Array, name: str) -> NDArray[np.float64]:
    """Returns the values by which documents are ranked, with NaN for a null."""
    column = as_published(column) if column.type == _MIXED else column
    if column.null_count == len(column):
        return np.full(len(column), np.nan)
    if pa.types.is_timestamp(column.type):
        column = column.cast(pa.int64())
    if column.type in (pa.int64(), pa.float64(), pa.bool_()):
        return np.asarray(column.cast(pa.float64(), safe=False).fill_null(np.nan))
    try:
        encoded = as_published(column).dictionary_encode("encode")
        texts, is_cell = encoded.dictionary.to_pylist(), column.type == _CELL
        return np.take([_number(text, is_cell) for text in texts], np.asarray(encoded.indices))
    except ValueError:
        raise InputError(
            f"The attribute {quoted(name)} holds text, and only numbers or dates such as "
            "2024-01-31 can be ranked. Name another, or make a number of it in a python step."
        ) from None


def _number(text: str | None, is_cell: bool) -> float:
    """JSON and WARC have their times as text. Those count microseconds, as a table's do."""
    if not (text := (text or "").strip()):
        return np.nan
    with suppress(ValueError):
        if is_cell:
            return float(text)
    time = datetime.fromisoformat(text)
    return round(time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6)
