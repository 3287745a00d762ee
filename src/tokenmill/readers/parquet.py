"""Reads Parquet, and only the columns that are needed."""

import itertools
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.readers import columns
from tokenmill.readers.errors import damaged_file
from tokenmill.readers.parts import FilePart
from tokenmill.readers.reader import BATCH_RECORDS, FieldSample, Reader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream
from tokenmill.store.chunks import ChunkedFile

_MOST_ROWS_IN_A_READ = 128  # This bounds what long texts cost when they follow short ones.


class ParquetReader(Reader):
    is_text = False
    keys = columns.KEYS

    def has_signature(self, head: bytes) -> bool:
        # A text can start with these letters too, but holds neither of these bytes.
        return head.startswith(b"PAR1") and (b"\0" in head or b"\x15" in head)

    def unit(self, spec: ReadSpec) -> str:
        return "row"

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample:
        def first_rows(names: list[str]) -> pa.RecordBatch | None:
            with columns.reporting_damage("Parquet"):
                tables = file.iter_batches(columns.SAMPLED_ROWS, columns=names, use_threads=False)
                return next(tables, None)

        with columns.reporting_damage("Parquet"):
            file = _open(stream)
            return columns.sample_of(file.schema_arrow, spec, first_rows)

    def count_records(self, stream: ByteStream) -> int:
        with columns.reporting_damage("Parquet"):
            return int(_open(stream).metadata.num_rows)

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        with columns.reporting_damage("Parquet"):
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

    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        with columns.reporting_damage("Parquet"):
            file = _open(stream)
            paths = columns.column_paths(file.schema_arrow, spec)
            groups, rows = range(file.num_row_groups), file.metadata.num_rows
            if spec.part:
                groups = range(spec.part.start, spec.part.stop)
                rows = sum(file.metadata.row_group(group).num_rows for group in groups)
            tables = _tables(file, groups, columns.columns_in(paths))
            count = yield from columns.document_batches(tables, paths, spec, origin)
        if count != rows:
            raise damaged_file("Parquet", f"it gave {count:,} of {rows:,} rows")


def _open(stream: ByteStream) -> pq.ParquetFile:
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
        fitting = len(table) * columns.BATCH_BYTES // max(1, table_size)
        file.reader.set_batch_size(max(1, min(fitting, 4 * len(table), _MOST_ROWS_IN_A_READ)))
        held.append(table)
        size, rows = size + table_size, rows + len(table)
        if 2 * size >= columns.BATCH_BYTES or rows >= BATCH_RECORDS:
            yield _concatenated(held)
            held, size, rows = [], 0, 0
    if held:
        yield _concatenated(held)


def _concatenated(tables: list[pa.RecordBatch]) -> pa.RecordBatch:
    return tables[0] if len(tables) == 1 else pa.concat_batches(tables)
