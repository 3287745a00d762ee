"""Reads Parquet, and only the columns that are needed."""

from collections.abc import Iterator

import pyarrow.parquet as pq

from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.readers import columns
from tokenmill.readers.errors import damaged_file
from tokenmill.readers.reader import BATCH_RECORDS, FieldSample, Reader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream

_BATCH_BYTES = 4 << 20


class ParquetReader(Reader):
    is_text = False

    def has_signature(self, head: bytes) -> bool:
        # A text can start with these letters too, but holds neither of these bytes.
        return head.startswith(b"PAR1") and (b"\0" in head or b"\x15" in head)

    def unit(self, spec: ReadSpec) -> str:
        return "row"

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample:
        with columns.reporting_damage("Parquet"):
            return columns.fields_of(_open(stream).schema_arrow)

    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        with columns.reporting_damage("Parquet"):
            file = _open(stream)
            paths = columns.column_paths(file.schema_arrow, spec)
            tables = file.iter_batches(
                _rows_in_a_batch(file), columns=list({path[0] for path in paths}), use_threads=False
            )
            count = yield from columns.document_batches(tables, paths, spec, origin)
        if count != file.metadata.num_rows:
            raise damaged_file("Parquet", f"it gave {count:,} of {file.metadata.num_rows:,} rows")


def _open(stream: ByteStream) -> pq.ParquetFile:
    return pq.ParquetFile(
        stream.as_file(), buffer_size=CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
    )


def _rows_in_a_batch(file: pq.ParquetFile) -> int:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((g.total_byte_size // max(1, g.num_rows) for g in groups), default=0)
    return min(BATCH_RECORDS, _BATCH_BYTES // (row_bytes + 1) + 1)
