"""Reads Parquet and Arrow, and only the columns that are needed."""

import itertools
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from tokenmill.corpus.fields import (
    RECORD,
    SURROGATE,
    decode_json,
    field_column,
    field_values,
    has_json,
    is_text,
    value_below,
)
from tokenmill.corpus.texts import MARK_UNDECODABLE, Texts, buffers, is_utf8, texts_of
from tokenmill.display import quoted
from tokenmill.sources.formats.reader import (
    BATCH_RECORDS,
    FieldSample,
    FilePart,
    Reader,
    ReadSpec,
    Record,
    RecordColumns,
)
from tokenmill.sources.formats.stream import CHUNK_BYTES, ByteStream, UnreadableFile, damaged_file
from tokenmill.sources.raw import ChunkedFile

# A column's name, and then the names of the struct fields below it. The whole record has
# an empty path.
ColumnPath = list[str]

KEYS = ("text_field", "list_separator", "html")
BATCH_BYTES = 4 << 20
SAMPLED_ROWS = 32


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
    paths = [path for path, kind in leaves if is_text(kind) or _has_strings(kind)]

    def read_records() -> list[dict[str, Any]]:
        table = read(list({path[0] for path in paths})) if paths else None
        if table is None or len(set(table.schema.names)) < table.num_columns:
            return []
        with reporting_damage("table"):
            values = [
                field_values(_expanded(_column(table[:SAMPLED_ROWS], path))) for path in paths
            ]
        return [
            dict(zip(map(".".join, paths), row, strict=True)) for row in zip(*values, strict=True)
        ]

    names = [*types, RECORD] if RECORD in spec.fields else list(types)
    return FieldSample(names, [name for name in types if is_text(types[name])], read_records)


def column_paths(schema: pa.Schema, spec: ReadSpec) -> dict[str, ColumnPath]:
    """Returns the column in which each field that is to be read lies, and that of the text."""
    leaves = list(_leaf_columns(schema))
    names = [".".join(path) for path, _ in leaves]
    paths: dict[str, ColumnPath] = {}
    for name in [*[spec.text_field] * spec.has_text, *spec.fields]:
        if (path := [] if name == RECORD else _path_to(schema, name)) is None:
            raise UnreadableFile(spec.missing_field(name, names).why)
        for twin in names if name == RECORD else [".".join(path)]:
            if names.count(twin) > 1:
                raise UnreadableFile(f"two columns are named {quoted(twin)}. Rename one.")
        paths[name] = path
    if spec.has_text:
        if (kind := dict(zip(names, leaves, strict=True)).get(spec.text_field)) is None:
            raise UnreadableFile(spec.missing_field(spec.text_field, names).why)
        if not (is_text(kind[1]) or _is_list_of_strings(kind[1]) or kind[1] == pa.null()):
            raise UnreadableFile(
                f"column {quoted(spec.text_field)} holds {kind[1]}, not text. Set text_field."
            )
    return paths


def _path_to(fields: Iterable[pa.Field], name: str) -> ColumnPath | None:
    """Follows a dotted name through structs, up to a list or JSON that may hold the rest of it."""
    fields = list(fields)
    if any(found.name == name for found in fields):
        return [name]
    for found in (found for found in fields if name.startswith(f"{found.name}.")):
        kind, rest = found.type, name[len(found.name) + 1 :]
        if pa.types.is_struct(kind):
            if below := _path_to(kind, rest):
                return [found.name, *below]
            continue
        item = getattr(kind, "value_type", kind)
        is_open = isinstance(item, pa.JsonType) or pa.types.is_map(kind)
        if is_open or (pa.types.is_struct(item) and _path_to(item, rest)):
            return [found.name]
    return None


def columns_in(paths: dict[str, ColumnPath]) -> list[str] | None:
    """Names the columns that must be read. None stands for all."""
    return list({path[0] for path in paths.values()}) if all(paths.values()) else None


def _read_tables(
    tables: Iterable[pa.RecordBatch], paths: dict[str, ColumnPath], spec: ReadSpec
) -> Generator[Record | RecordColumns, None, int]:
    """Yields the rows of Arrow batches, and returns how many there were."""
    count = 0
    for table in tables:
        for part in _slices([_column(table, path) for path in paths.values()]):
            columns = dict(zip(paths, part, strict=True))
            numbers = np.arange(count + 1, (count := count + len(part[0])) + 1)
            fields = [_field(name, paths[name], columns[name]) for name in spec.fields]
            if spec.has_text:
                own = columns[spec.text_field]
                is_binary = "binary" in str(own.type) and not spec.settings.encoding
                yield RecordColumns(numbers, _texts(own, spec), fields, is_binary)
            else:  # The text is made of these values, record by record.
                values = [
                    _records(column) if name == RECORD else field_values(column)
                    for name, column in zip(spec.fields, fields, strict=True)
                ]
                rows = zip(numbers.tolist(), zip(*values, strict=True), strict=True)
                yield from (Record(number, values=own) for number, own in rows)
    return count


def _field(name: str, path: ColumnPath, column: pa.Array) -> pa.Array:
    if name == RECORD:
        return column
    if below := name.removeprefix(".".join(path)).split(".")[1:]:
        return field_column([value_below(value, below, None) for value in field_values(column)])
    if is_text(column.type):
        texts = _as_bytes(column)
        return texts.view(pa.large_string()) if is_utf8(texts) else texts
    column.validate(full=True)
    return column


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
    elif pa.types.is_dictionary(column.type) and is_text(column.type.value_type):
        entries = np.append(np.diff(buffers(_as_bytes(column.dictionary))[1]), 0)
        indices = column.indices.cast(pa.int64())
        numbers = np.frombuffer(indices.buffers()[1], np.int64, len(column), 8 * indices.offset)
        lengths += entries.take(numbers, mode="clip")  # A null's index may be anything.
    return lengths


def _texts(column: pa.Array, spec: ReadSpec) -> Texts:
    if isinstance(column.type, pa.JsonType):
        return texts_in(_as_bytes(column.storage), spec)
    if _is_list_of_strings(column.type):
        lists = column.to_pylist()
        return texts_of([None if own is None else spec.join_list(own).encode() for own in lists])
    if encoding := spec.settings.encoding:
        return _transcoded(_as_bytes(column), encoding, declared_utf8="string" in str(column.type))
    return _as_bytes(column)


def _leaf_columns(fields: Iterable[pa.Field]) -> Iterator[tuple[ColumnPath, pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (([field.name, *path], kind) for path, kind in _leaf_columns(field.type))
        else:
            yield [field.name], _value_type(field.type)


def _value_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _value_type(kind.storage_type)
    return _value_type(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _has_strings(kind: pa.DataType) -> bool:
    return "string" in str(kind) or has_json(kind)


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
        values = values.cast(pa.large_binary()) if is_text(values.type) else values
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

    return texts_of([text and as_utf8(text) for text in texts.to_pylist()])


def _records(rows: pa.StructArray) -> list[dict[str, Any]]:
    columns = {
        field.name: field_values(_expanded(_unwrapped(column)), keeps_spelling=True)
        for field, column in zip(rows.type, rows.flatten(), strict=True)
    }
    return [{name: values[row] for name, values in columns.items()} for row in range(len(rows))]


def texts_in(column: Texts, spec: ReadSpec) -> Texts:
    """Returns the strings of a column of JSON. Any other value is a text as it is spelled."""

    def text_of(spelling: bytes | None) -> bytes | None:
        try:
            value = decode_json(None if spelling is None else spelling.decode())
        except UnicodeDecodeError:
            return spelling
        if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
            value = spec.join_list(value)
        if isinstance(value, str):
            return SURROGATE.sub("\ufffd", value).encode()
        return None if value is None else spelling

    return texts_of(list(map(text_of, column.to_pylist())))


_MAX_ROWS_IN_A_READ = 128  # This bounds what long texts cost when they follow short ones.


class ParquetReader(Reader):
    is_text = False
    keys = KEYS

    def has_signature(self, head: bytes) -> bool:
        # A text can start with these letters too, but holds neither of these bytes.
        return head.startswith(b"PAR1") and (b"\0" in head or b"\x15" in head)

    def unit(self, spec: ReadSpec) -> str:
        return "row"

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample:
        def first_rows(names: list[str]) -> pa.RecordBatch | None:
            with reporting_damage("Parquet"):
                tables = file.iter_batches(SAMPLED_ROWS, columns=names, use_threads=False)
                return next(tables, None)

        with reporting_damage("Parquet"):
            file = _open_parquet(stream)
            return sample_of(file.schema_arrow, spec, first_rows)

    def count_records(self, stream: ByteStream) -> int:
        with reporting_damage("Parquet"):
            return int(_open_parquet(stream).metadata.num_rows)

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        with reporting_damage("Parquet"):
            metadata = pq.read_metadata(file)
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        rows = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
        ends = np.cumsum([0, *(max(1, group.total_byte_size) for group in groups)])
        if rows[-1] != metadata.num_rows:  # Reading it whole will name the damage.
            return []
        targets = np.linspace(0, ends[-1], 1 + max(1, round(ends[-1] / size)))
        offsets = (ends / max(1, ends[-1]) * file.size).astype(int).tolist()
        return [
            FilePart(start, stop, rows[start], offsets[stop] - offsets[start])
            for start, stop in itertools.pairwise(np.unique(ends.searchsorted(targets)).tolist())
        ]

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record | RecordColumns]:
        with reporting_damage("Parquet"):
            file = _open_parquet(stream)
            paths = column_paths(file.schema_arrow, spec)
            groups, rows = range(file.num_row_groups), file.metadata.num_rows
            if spec.part:
                groups = range(spec.part.start, spec.part.stop)
                rows = sum(file.metadata.row_group(group).num_rows for group in groups)
            tables = _tables(file, groups, columns_in(paths))
            count = yield from _read_tables(tables, paths, spec)
        if count != rows:
            raise damaged_file("Parquet", f"it gave {count:,} of {rows:,} rows")


def _open_parquet(stream: ByteStream) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream.as_file(), buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _tables(
    file: pq.ParquetFile, groups: range, names: list[str] | None
) -> Iterator[pa.RecordBatch]:
    """Reads a few rows at a time, and gathers them into batches of a few megabytes.

    The metadata does not tell how large rows are once decoded: a dictionary stores a text once,
    however many rows repeat it. So each read is sized by the one before it.
    """
    held: list[pa.RecordBatch] = []
    size = rows = 0
    for table in file.iter_batches(1, list(groups), names, use_threads=False):
        table_size = table.get_total_buffer_size()
        fitting = len(table) * BATCH_BYTES // max(1, table_size)
        file.reader.set_batch_size(max(1, min(fitting, 4 * len(table), _MAX_ROWS_IN_A_READ)))
        held.append(table)
        size, rows = size + table_size, rows + len(table)
        if 2 * size >= BATCH_BYTES or rows >= BATCH_RECORDS:
            yield _concatenated(held)
            held, size, rows = [], 0, 0
    if held:
        yield _concatenated(held)


def _concatenated(tables: list[pa.RecordBatch]) -> pa.RecordBatch:
    return tables[0] if len(tables) == 1 else pa.concat_batches(tables)


_FILE_SIGNATURE = b"ARROW1\0\0"
_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ArrowReader(Reader):
    is_text = False
    keys = KEYS

    def has_signature(self, head: bytes) -> bool:
        return head.startswith((_FILE_SIGNATURE, _STREAM_SIGNATURE))

    def unit(self, spec: ReadSpec) -> str:
        return "row"

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample:
        def first_rows(names: list[str]) -> pa.RecordBatch | None:
            with reporting_damage("Arrow"):
                return next(tables, None)

        with reporting_damage("Arrow"):
            schema, tables = _open_arrow(stream.as_file())
            return sample_of(schema, spec, first_rows)

    def count_records(self, stream: ByteStream) -> int:
        with reporting_damage("Arrow"):
            return sum(map(len, _open_arrow(stream.as_file())[1]))

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record | RecordColumns]:
        with reporting_damage("Arrow"):
            schema, tables = _open_arrow(stream.as_file())
            paths = column_paths(schema, spec)
            yield from _read_tables(tables, paths, spec)


def _open_arrow(file: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if file.read(len(_FILE_SIGNATURE)) == _FILE_SIGNATURE:
        reader = pa.ipc.open_file(file)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    # pyarrow would read a stream that is cut between two batches as if it were whole.
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_OF_STREAM)))
    if file.read() != _END_OF_STREAM:
        raise damaged_file("Arrow", "it has no end mark")
    file.seek(0)
    reader = pa.ipc.open_stream(file)
    return reader.schema, _to_the_end(reader, file)


def _to_the_end(reader: pa.RecordBatchReader, file: BinaryIO) -> Iterator[pa.RecordBatch]:
    yield from reader
    if file.read(1):
        raise damaged_file("Arrow", "more follows the end of its stream")
