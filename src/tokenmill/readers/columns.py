"""What the Parquet and Arrow readers share: from a table's columns to batches of documents."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.display import quoted
from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.documents.fields import Timestamp
from tokenmill.documents.texts import MARK_UNDECODABLE, Texts, buffers, texts_of, with_nulls
from tokenmill.documents.whole_record import RECORD
from tokenmill.readers import json_columns
from tokenmill.readers.errors import UnreadableFile, damaged_file
from tokenmill.readers.json_values import value_below
from tokenmill.readers.reader import BATCH_RECORDS, FieldSample
from tokenmill.readers.spec import ReadSpec

# This is a column's name, and then the names of the struct fields below it. The whole record has
# an empty path.
ColumnPath = list[str]

KEYS = ("text_field", "list_separator")
BATCH_BYTES = 4 << 20
SAMPLED_ROWS = 32
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


@contextmanager
def reporting_damage(format_name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged_file(format_name, error) from None


def sample_of(
    schema: pa.Schema, spec: ReadSpec, read: Callable[[list[str]], pa.RecordBatch | None]
) -> FieldSample:
    """Lists a table's fields. `read` gives the first rows of some columns, if they are wanted."""
    leaves = list(_leaf_columns(schema))
    types = {".".join(path): kind for path, kind in leaves}
    paths = [path for path, kind in leaves if _is_text(kind) or _has_strings(kind)]

    def read_records() -> list[dict[str, Any]]:
        table = read(list({path[0] for path in paths})) if paths else None
        if table is None or len(set(table.schema.names)) < table.num_columns:
            return []
        with reporting_damage("table"):
            values = [_values(_expanded(_column(table[:SAMPLED_ROWS], path))) for path in paths]
        return [
            dict(zip(map(".".join, paths), row, strict=True)) for row in zip(*values, strict=True)
        ]

    names = [*types, RECORD] if RECORD in spec.fields else list(types)
    return FieldSample(names, [name for name in types if _is_text(types[name])], read_records)


def column_paths(schema: pa.Schema, spec: ReadSpec) -> list[ColumnPath]:
    """Returns the path of the text's column, and then those of the fields that steps ask for."""
    leaves = list(_leaf_columns(schema))
    by_name = {".".join(path): (path, kind) for path, kind in leaves}
    names = [spec.text_field, *spec.fields] if spec.has_text else spec.fields
    for path, kind in leaves:
        for below in _fields_in_lists(kind):
            by_name.setdefault(".".join([*path, *below]), (path, kind))
    for name in [*names, *(".".join(path) for path, _ in leaves if RECORD in names)]:
        if name == RECORD:
            continue
        if name not in by_name:
            raise UnreadableFile(spec.missing_field_cause(name, list(by_name)))
        if [path for path, _ in leaves].count(by_name[name][0]) > 1:
            raise UnreadableFile(f"two columns are named {quoted(name)}. Rename one.")
    kind = by_name[spec.text_field][1] if spec.has_text else pa.null()
    if not (_is_text(kind) or _is_list_of_strings(kind) or pa.types.is_null(kind)):
        raise UnreadableFile(
            f"column {quoted(spec.text_field)} holds {kind}, not text. Set text_field."
        )
    return [[] if name == RECORD else by_name[name][0] for name in names]


def columns_in(paths: list[ColumnPath]) -> list[str] | None:
    """Names the columns that must be read. None stands for all."""
    return list({path[0] for path in paths}) if all(paths) else None


def document_batches(
    tables: Iterable[pa.RecordBatch], paths: list[ColumnPath], spec: ReadSpec, origin: FileOrigin
) -> Generator[DocumentBatch, None, int]:
    """Yields the rows of Arrow batches as documents, and returns how many there were."""
    count = 0
    for table in tables:
        for columns in _slices([_column(table, path) for path in paths]):
            if spec.has_text:
                texts = _texts(columns.pop(0), spec)
            else:
                texts = texts_of([b""] * len(columns[0]))
            rows = np.arange(count + 1, count + len(texts) + 1)
            fields = {
                name: _field_values(name, path, column)
                for name, path, column in zip(
                    spec.fields, paths[spec.has_text :], columns, strict=True
                )
            }
            yield DocumentBatch([origin], texts, rows, rows, fields)
            count += len(texts)
    return count


def _slices(columns: list[pa.Array]) -> Iterator[list[pa.Array]]:
    """Cuts columns into batches by their decoded size, which a dictionary can make enormous."""
    for first in range(0, len(columns[0]), BATCH_RECORDS):
        window = [column.slice(first, BATCH_RECORDS) for column in columns]
        ends = np.cumsum(sum(map(_expanded_lengths, window)))
        cuts = (np.flatnonzero(np.diff(ends // BATCH_BYTES)) + 1).tolist()
        for start, stop in itertools.pairwise([0, *cuts, len(ends)]):
            yield [_expanded(column[start:stop]) for column in window]


def _expanded_lengths(column: pa.Array) -> NDArray[np.int64]:
    """Returns the bytes that each row takes once its text is copied, where rows can share text."""
    lengths = np.zeros(len(column), np.int64)
    if pa.types.is_struct(column.type):
        lengths += sum(map(_expanded_lengths, column.flatten()))
    elif pa.types.is_string_view(column.type) or pa.types.is_binary_view(column.type):
        views = np.frombuffer(column.buffers()[1], "<i4", 4 * len(column), 16 * column.offset)
        lengths += views[::4].clip(0)
    elif pa.types.is_dictionary(column.type) and _is_text(column.type.value_type):
        entries = np.append(np.diff(buffers(_as_bytes(column.dictionary))[1]), 0)
        indices = column.indices.cast(pa.int64())
        numbers = np.frombuffer(indices.buffers()[1], np.int64, len(column), 8 * indices.offset)
        lengths += entries.take(numbers, mode="clip")  # A null's index may be anything.
    return lengths


def _texts(column: pa.Array, spec: ReadSpec) -> Texts:
    if isinstance(column.type, pa.JsonType):
        return json_columns.texts_in(_as_bytes(column.storage), spec)
    if _is_list_of_strings(column.type):
        lists = column.to_pylist()
        joined = texts_of([spec.join_list(strings or ()).encode() for strings in lists])
        return with_nulls(joined, [row for row, strings in enumerate(lists) if strings is None])
    if encoding := spec.settings.encoding:
        return _transcoded(_as_bytes(column), encoding, declared_utf8="string" in str(column.type))
    return _as_bytes(column)


def _leaf_columns(fields: Iterable[pa.Field]) -> Iterator[tuple[ColumnPath, pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (([field.name, *path], kind) for path, kind in _leaf_columns(field.type))
        else:
            yield [field.name], _value_type(field.type)


def _fields_in_lists(kind: pa.DataType) -> Iterator[ColumnPath]:
    """Yields the paths of the fields in a list of structs."""
    item = getattr(kind, "value_type", None)
    if item is not None and pa.types.is_struct(item):
        for path, inner in _leaf_columns(item):
            yield path
            yield from ([*path, *below] for below in _fields_in_lists(inner))


def _value_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _value_type(kind.storage_type)
    return _value_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary"))


def _has_strings(kind: pa.DataType) -> bool:
    return "string" in str(kind) or json_columns.has_json(kind)


def _is_list_of_strings(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", None)
    return item is not None and not pa.types.is_nested(item) and "string" in str(item)


def _column(table: pa.RecordBatch, path: ColumnPath) -> pa.Array:
    column = table.column(path[0]) if path else table.to_struct_array()
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]  # This keeps a parent's nulls.
    return _unwrapped(column)


def _unwrapped(column: pa.Array) -> pa.Array:
    is_wrapped = isinstance(column, pa.ExtensionArray) and not isinstance(column.type, pa.JsonType)
    return column.storage if is_wrapped else column


def _expanded(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        values = column.dictionary
        values = values.cast(pa.large_binary()) if _is_text(values.type) else values
        column = values.take(column.indices)
    return column


def _as_bytes(column: pa.Array) -> Texts:
    texts = column.cast(pa.large_binary())
    texts.validate(full=True)  # A damaged file may have offsets that point anywhere.
    return texts


def _transcoded(texts: Texts, encoding: str, declared_utf8: bool) -> Texts:
    """Converts from the source's encoding. A string column's valid UTF-8 is left as it is."""

    def as_utf8(text: bytes) -> bytes:
        with suppress(UnicodeDecodeError):
            if declared_utf8 and text.decode():
                return text
        return text.decode(encoding, MARK_UNDECODABLE).encode(errors="surrogatepass")

    values = texts.to_pylist()
    converted = texts_of([as_utf8(text or b"") for text in values])
    return with_nulls(converted, [row for row, text in enumerate(values) if text is None])


def _field_values(name: str, path: ColumnPath, column: pa.Array) -> list[Any]:
    if name == RECORD:
        return _records(column)
    values, below = _values(column), name.removeprefix(".".join(path)).split(".")[1:]
    return [value_below(value, below, None) for value in values] if below else values


def _records(rows: pa.StructArray) -> list[dict[str, Any]]:
    columns = {
        field.name: _values(_expanded(_unwrapped(column)), keeps_spelling=True)
        for field, column in zip(rows.type, rows.flatten(), strict=True)
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(rows))]


def _values(column: pa.Array, keeps_spelling: bool = False) -> list[Any]:
    """Returns a field's values as the Python objects that steps see."""
    if _is_text(column.type):
        texts = _as_bytes(column).to_pylist()
        return [None if text is None else text.decode(errors="surrogateescape") for text in texts]
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        scale, ticks = _NANOSECONDS[column.type.unit], column.view(pa.int64()).to_pylist()
        return [None if count is None else Timestamp(count * scale) for count in ticks]
    if pa.types.is_float32(column.type) or pa.types.is_decimal(column.type):
        # Going through text keeps a float32's 0.7 from being less than 0.7.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    try:
        values: list[Any] = column.to_pylist(maps_as_pydicts="lossy")
    except (OverflowError, ValueError) as error:  # Python has no such time, for example.
        if isinstance(error, pa.ArrowException | UnicodeDecodeError):
            raise
        raise UnreadableFile(f"a column of {column.type} cannot be read. Remove it.") from None
    if str(column.type).count("struct<") > 1:
        values = _without_null_fields(values)
    if json_columns.has_json(column.type):
        values = list(map(json_columns.decoder_for(column.type, keeps_spelling), values))
    return values


def _without_null_fields(value: Any) -> Any:
    """Every struct of a column has the fields of all, so a null stands for a field not given."""
    if isinstance(value, dict):
        return {key: _without_null_fields(item) for key, item in value.items() if item is not None}
    return list(map(_without_null_fields, value)) if isinstance(value, list) else value
