"""Reads Parquet and Arrow."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.display import quoted
from tokenmill.stages.extract.records import Moment, Reading, Record, Unreadable, cut_off
from tokenmill.stages.extract.stream import CHUNK, Stream

ARROW_MARKS = (b"ARROW1\0\0", b"\xff\xff\xff\xff")
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 8192
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_FAULTS = (pa.ArrowException, OSError, UnicodeDecodeError)


def read_parquet(stream: Stream, reading: Reading) -> Iterator[Record]:
    with stream.seekable() as file:
        try:
            table = pq.ParquetFile(
                file, buffer_size=CHUNK, pre_buffer=False, page_checksum_verification=True
            )
            paths = _paths(table.schema_arrow, reading)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            widest = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
            batches = table.iter_batches(
                min(_BATCH_ROWS, _BATCH_BYTES // (widest + 1) + 1),
                columns=list({path[0] for path in paths}),
                use_threads=False,
            )
            count = yield from _records(batches, paths, reading)
        except _FAULTS as error:
            raise cut_off("Parquet", error) from None
        if count != table.metadata.num_rows:
            raise cut_off("Parquet", f"it gave {count:,} of {table.metadata.num_rows:,} rows")


def read_arrow(stream: Stream, reading: Reading) -> Iterator[Record]:
    has_footer = stream.peek(8) == ARROW_MARKS[0]
    with stream.seekable() as file:
        try:
            if has_footer:
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                _require_end_mark(file)
                batches = reader = pa.ipc.open_stream(file)
            yield from _records(batches, _paths(reader.schema, reading), reading)
            if not has_footer and file.read(1):
                raise cut_off("Arrow", "more follows the end of its stream")
        except _FAULTS as error:
            raise cut_off("Arrow", error) from None


def _require_end_mark(file: BinaryIO) -> None:
    """pyarrow reads a stream that is cut between two batches as if it were whole."""
    file.seek(max(0, file.seek(0, os.SEEK_END) - len(_END_OF_STREAM)))
    if file.read() != _END_OF_STREAM:
        raise cut_off("Arrow", "it has no end mark")
    file.seek(0)


def _plain(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(kind.storage_type)
    return _plain(kind.value_type) if pa.types.is_dictionary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind) and any(word in str(kind) for word in ("string", "binary"))


def _leaves(fields: Iterable[pa.Field]) -> Iterator[tuple[list[str], pa.DataType]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from (([field.name, *path], kind) for path, kind in _leaves(field.type))
        else:
            yield [field.name], _plain(field.type)


def _paths(schema: pa.Schema, reading: Reading) -> list[list[str]]:
    """The way to the text's column, and to each of the others that the source looks at."""
    found = list(_leaves(schema))
    leaves = {".".join(path): (path, kind) for path, kind in found}
    strings = [name for name, (_, kind) in leaves.items() if _is_text(kind)]
    names = [reading.text_field(list(leaves), strings), *reading.fields]
    for name in names:
        if name not in leaves:
            raise Unreadable(reading.no_field(name, list(leaves)))
        if [path for path, _ in found].count(leaves[name][0]) > 1:
            raise Unreadable(f"two columns are named {quoted(name)}. Rename one.")
    kind = leaves[names[0]][1]
    if not (_is_text(kind) or pa.types.is_null(kind)):
        raise Unreadable(f"column {quoted(names[0])} holds {kind}, not text. Set text_field.")
    return [leaves[name][0] for name in names]


def _column(batch: pa.RecordBatch, path: list[str]) -> pa.Array:
    column = batch.column(path[0])
    for step in path[1:]:
        column = column.flatten()[column.type.get_field_index(step)]  # with its parent's nulls
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        values = column.dictionary
        values = values.cast(pa.large_binary()) if _is_text(values.type) else values
        column = values.take(column.indices)
    return column


def _texts(column: pa.Array, encoding: str | None) -> list[bytes | None]:
    binary = column.cast(pa.large_binary())
    binary.validate(full=True)  # its offsets
    texts: list[bytes | None] = binary.to_pylist()
    if encoding:
        declared = "string" in str(column.type)
        return [text and _transcoded(text, encoding, declared) for text in texts]
    return texts


def _transcoded(text: bytes, encoding: str, declared_utf8: bool) -> bytes:
    with suppress(UnicodeDecodeError):
        if declared_utf8 and text.decode():
            return text
    return text.decode(encoding, "tokenmill-mark").encode(errors="surrogatepass")


def _values(column: pa.Array) -> list[Any]:
    if _is_text(column.type):
        return [None if t is None else t.decode(errors="replace") for t in _texts(column, None)]
    if pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("ms"))
    if pa.types.is_timestamp(column.type):
        scale, ticks = _NANOSECONDS[column.type.unit], column.view(pa.int64()).to_pylist()
        return [None if count is None else Moment(count * scale) for count in ticks]
    if pa.types.is_float32(column.type) or pa.types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # so that its 0.7 is not below 0.7
    elif pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    values: list[Any] = column.to_pylist()
    return values


def _records(
    batches: Iterable[pa.RecordBatch], paths: list[list[str]], reading: Reading
) -> Generator[Record, None, int]:
    count = 0
    for whole in batches:
        for start in range(0, len(whole), _BATCH_ROWS):
            column, *others = (_column(whole.slice(start, _BATCH_ROWS), path) for path in paths)
            texts = _texts(column, reading.source.encoding)
            values = zip(*map(_values, others), strict=True) if others else [()] * len(texts)
            yield from zip(range(count + 1, count + len(texts) + 1), texts, values, strict=True)
            count += len(texts)
    return count
