"""A record's fields as Arrow columns, which give the same values from JSON, CSV and Parquet.

A table's column stays as it is. JSON has no schema, so its values go into a column of their own
type, or into a union where they differ. Nested ones go into `arrow.json`, which loses nothing.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.corpus.texts import texts_of
from tokenmill.errors import InputError

RECORD = "\0record"  # Stands for the whole record, whose fields a chat cannot foresee.
_ABSENT = object()


class CsvCell(str):
    """A field from CSV or a path. It has no type, so a filter reads it as the one it needs."""


class Absent(str):
    """Stands for a field that a record lacks. Its text lists the fields that the record has."""


class JsonLiteral:
    """A value from a column of JSON, with its spelling.

    `datasets` stores a string that happens to be valid JSON, such as 42, without quotes. So where
    only text makes sense, the spelling is the text.
    """

    spelling: str


_LITERALS = {
    kind: type(kind.__name__, (kind, JsonLiteral), {}) for kind in (dict, list, int, float)
}


def with_spelling(value: Any, spelling: str) -> Any:
    if type(value) in _LITERALS:
        value = _LITERALS[type(value)](value)
        value.spelling = spelling
    return value


class Timestamp(int):
    """A field from a column of dates or times, in nanoseconds since 1970."""

    def as_text(self) -> str:
        return str(np.datetime_as_string(np.datetime64(self // 10**9, "s"), timezone="UTC"))


def as_text(value: Any) -> str | None:
    """Spells out a single value. Returns None for a null, a list or an object."""
    if isinstance(value, Timestamp):
        return value.as_text()
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return str(value) if isinstance(value, str) else None


SURROGATE = re.compile("[\ud800-\udfff]")


# This decoder takes what msgspec refuses: NaN, lone surrogates, and numbers of any length.
LENIENT_DECODER = json.JSONDecoder(
    parse_int=lambda digits: int(digits) if len(digits) < 99 else float(digits)
)


def value_below(value: Any, names: list[str], default: Any) -> Any:
    """Looks up a nested field. Below a null it is null, and below a list of objects a list."""
    for depth, name in enumerate(names):
        if value is None:
            return None
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            found = [value_below(item, names[depth:], _ABSENT) for item in value]
            if found and all(item is _ABSENT for item in found):
                return default
            return [None if item is _ABSENT else item for item in found]
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


_PLAIN_TYPES = {str: pa.large_string(), bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_TAGS: dict[type, str] = {CsvCell: "cell", Absent: "absent", Timestamp: "time"}


def field_column(values: Sequence[Any]) -> pa.Array:
    """Puts Python values into a column from which `field_values` gives equal ones."""
    kinds = [kind for kind in dict.fromkeys(map(type, values)) if kind is not type(None)]
    if len(kinds) <= 1:
        return _typed_column(kinds[0], values) if kinds else pa.nulls(len(values))
    codes = np.array([0 if value is None else kinds.index(type(value)) for value in values])
    groups = [list(compress(values, codes == code)) for code in range(len(kinds))]
    return _union(codes, list(map(_typed_column, kinds, groups)))


def _typed_column(kind: type, values: Sequence[Any]) -> pa.Array:
    if kind in _TAGS:
        spelled = [None if v is None else str(v).encode(errors="surrogatepass") for v in values]
        return pa.opaque(pa.large_binary(), _TAGS[kind], "tokenmill").wrap_array(texts_of(spelled))
    if kind in _PLAIN_TYPES:
        with suppress(UnicodeEncodeError, OverflowError):  # JSON can spell what Arrow cannot hold.
            return pa.array(values, _PLAIN_TYPES[kind])
    spellings = [None if value is None else json.dumps(value, default=str) for value in values]
    return pa.json_(pa.large_string()).wrap_array(pa.array(spellings, pa.large_string()))


def _union(codes: NDArray[np.int64], children: list[pa.Array]) -> pa.Array:
    offsets = np.empty(len(codes), np.int32)
    for code, child in enumerate(children):
        offsets[codes == code] = np.arange(len(child))
    return pa.UnionArray.from_dense(pa.array(codes, pa.int8()), pa.array(offsets), children)


def _branches(column: pa.UnionArray) -> Iterator[tuple[NDArray[np.intp], pa.Array]]:
    """Yields the rows that have each type of a union, and their values."""
    _, types, positions = column.buffers()[:3]
    codes = np.frombuffer(types, np.int8, len(column), column.offset)
    offsets = np.frombuffer(positions, np.int32, len(column), 4 * column.offset)
    for code in np.unique(codes).tolist():
        rows = np.flatnonzero(codes == code)
        yield rows, column.field(code).take(offsets[rows])


def concat_columns(parts: Sequence[pa.Array]) -> pa.Array:
    """Joins the parts of a column, whose types may differ from file to file."""
    kinds = list(dict.fromkeys(str(part.type) for part in parts if part.type != pa.null()))
    if len(kinds) <= 1:
        kind = next((part.type for part in parts if part.type != pa.null()), pa.null())
        return pa.concat_arrays([p if p.type == kind else pa.nulls(len(p), kind) for p in parts])
    if len(kinds) > np.iinfo(np.int8).max:
        return field_column([value for part in parts for value in field_values(part)])
    kinds = list(dict.fromkeys(str(part.type) for part in parts))
    codes = np.repeat([kinds.index(str(part.type)) for part in parts], list(map(len, parts)))
    groups = ([part for part in parts if str(part.type) == kind] for kind in kinds)
    return _union(codes, list(map(pa.concat_arrays, groups)))


def field_values(column: pa.Array, keeps_spelling: bool = False) -> list[Any]:
    """Returns a field's values as the Python objects that steps see."""
    kind = column.type
    if pa.types.is_union(kind):
        mixed: list[Any] = [None] * len(column)
        for rows, branch in _branches(column):
            for row, value in zip(rows.tolist(), field_values(branch), strict=True):
                mixed[row] = value
        return mixed
    if isinstance(kind, pa.OpaqueType) and kind.vendor_name == "tokenmill":
        (tagged,) = (tagged for tagged, tag in _TAGS.items() if tag == kind.type_name)
        spelled = column.storage.to_pylist()
        return [None if v is None else tagged(v.decode(errors="surrogatepass")) for v in spelled]
    if is_text(kind):
        texts = column.cast(pa.large_binary()).to_pylist()
        return [None if text is None else text.decode(errors="surrogateescape") for text in texts]
    if pa.types.is_date(kind):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        scale, ticks = _NANOSECONDS[column.type.unit], column.view(pa.int64()).to_pylist()
        return [None if count is None else Timestamp(count * scale) for count in ticks]
    if pa.types.is_float32(kind) or pa.types.is_decimal(kind):
        # Going through text keeps a float32's 0.7 from being less than 0.7.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_temporal(kind):
        column = column.cast(pa.string())
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError) as error:  # Python has no such time, for example.
        if isinstance(error, pa.ArrowException | UnicodeDecodeError):
            raise
        raise InputError(f"A column of {kind} cannot be read. Remove it.") from None
    if str(kind).count("struct<") > 1:
        values = _without_null_fields(values)
    return list(map(_decoder_for(kind, keeps_spelling), values)) if has_json(kind) else values


def is_text(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary"))


def absent_rows(column: pa.Array) -> dict[int, str]:
    """Returns the rows whose records lack this field, each with the fields that it has."""
    if "type_name=absent" not in str(column.type):
        return {}
    return {row: v for row, v in enumerate(field_values(column)) if isinstance(v, Absent)}


def plain_values(column: pa.Array) -> list[Any]:
    """Returns the values as JSON would have them, with times and the like as strings."""
    values = [v.as_text() if isinstance(v, Timestamp) else v for v in field_values(column)]
    return list(json.loads(json.dumps(values, default=str)))


Decoder = Callable[[Any], Any]


def has_json(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, pa.JsonType) or any(map(has_json, inner))


def _decoder_for(kind: pa.DataType, keeps_spelling: bool) -> Decoder:
    """Returns a function that decodes the JSON in one Python value of this type."""
    if isinstance(kind, pa.JsonType):
        return partial(decode_json, keeps_spelling=keeps_spelling)
    if pa.types.is_struct(kind):
        fields = {f.name: _decoder_for(f.type, keeps_spelling) for f in kind if has_json(f.type)}
        return lambda row: row and {k: fields[k](v) if k in fields else v for k, v in row.items()}
    if pa.types.is_map(kind):
        decode = _decoder_for(kind.item_type, keeps_spelling)
        return lambda entries: entries and {key: decode(item) for key, item in entries.items()}
    if not has_json(kind):
        return lambda value: value
    decode = _decoder_for(kind.value_type, keeps_spelling)
    return lambda items: items and list(map(decode, items))


def decode_json(spelling: str | None, keeps_spelling: bool = False) -> Any:
    if spelling is None:
        return None
    try:
        value = LENIENT_DECODER.decode(spelling)
    except (ValueError, RecursionError):  # Arrow does not check that it is JSON.
        return spelling
    return with_spelling(value, spelling) if keeps_spelling else value


def _without_null_fields(value: Any) -> Any:
    """Every struct of a column has the fields of all, so a null stands for a field not given."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(_without_null_fields, value)) if isinstance(value, list) else value


_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
