"""Reads Arrow's two formats: the file, which has a footer, and the stream."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import pyarrow as pa

from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.readers import columns
from tokenmill.readers.errors import damaged_file
from tokenmill.readers.reader import FieldSample, Reader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream

_FILE_SIGNATURE = b"ARROW1\0\0"
_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


class ArrowReader(Reader):
    is_text = False
    keys = columns.KEYS

    def has_signature(self, head: bytes) -> bool:
        return head.startswith((_FILE_SIGNATURE, _STREAM_SIGNATURE))

    def unit(self, spec: ReadSpec) -> str:
        return "row"

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample:
        def first_rows(names: list[str]) -> pa.RecordBatch | None:
            with columns.reporting_damage("Arrow"):
                return next(tables, None)

        with columns.reporting_damage("Arrow"):
            schema, tables = _open(stream.as_file())
            return columns.sample_of(schema, spec, first_rows)

    def count_records(self, stream: ByteStream) -> int:
        with columns.reporting_damage("Arrow"):
            return sum(map(len, _open(stream.as_file())[1]))

    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        with columns.reporting_damage("Arrow"):
            schema, tables = _open(stream.as_file())
            paths = columns.column_paths(schema, spec)
            yield from columns.document_batches(tables, paths, spec, origin)


def _open(file: BinaryIO) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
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
