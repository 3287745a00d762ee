"""A batch from Parquet or Arrow is bounded by its decoded bytes, however the file stores them."""

import io

import pyarrow as pa
import pytest

from support.corpora import parquet
from tokenmill.readers.stream import ByteStream
from tokenmill.sources.model import DocumentSettings
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.reading import DocumentReader

TEXT = "word " * 20_000
REPEATED = pa.DictionaryArray.from_arrays(pa.array([0] * 500 + [None], pa.int32()), [TEXT])


def one_arrow_batch(column):
    sink, table = io.BytesIO(), pa.table({"text": column})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def repeated_views():
    first = pa.array([TEXT], pa.string_view())
    views = pa.py_buffer(first.buffers()[1].to_pybytes()[:16] * 500)
    return pa.Array.from_buffers(pa.string_view(), 500, [None, views, *first.buffers()[2:]])


@pytest.mark.parametrize(
    "make",
    [
        lambda: parquet(pa.table({"text": REPEATED}), store_schema=False),
        lambda: parquet(pa.table({"text": REPEATED})),
        lambda: parquet(["a"] * 20_000 + [TEXT] * 500, use_dictionary=False, compression="zstd"),
        lambda: one_arrow_batch(REPEATED),
        lambda: one_arrow_batch(repeated_views()),
    ],
    ids=["dictionary page", "dictionary type", "long after short", "arrow dictionary", "views"],
)
def test_a_text_that_is_repeated_comes_in_small_batches(make):
    content, reader = make(), DocumentReader(DocumentSettings(), True, ReadingNotes())
    parts = reader.read(ByteStream.from_file(io.BytesIO(content)), "a", "a", len(content), 0)
    sizes = [batch.text_bytes for part in parts for batch in part.batches]
    assert len(content) < 500_000
    assert sum(sizes) // len(TEXT) == 500
    assert max(sizes) <= 160 * len(TEXT)
