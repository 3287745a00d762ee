"""A batch from Parquet or Arrow is bounded by its decoded bytes, and damage is noticed."""

import io

import pyarrow as pa
import pytest

from support.building import extracted
from support.corpora import arrow, parquet, write
from tokenmill import InputError
from tokenmill.corpus.texts import buffers
from tokenmill.sources.formats.stream import ByteStream
from tokenmill.sources.reading import DocumentReader
from tokenmill.sources.records import DocumentSettings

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
    content, reader = make(), DocumentReader(DocumentSettings(), True)
    parts = reader.read(ByteStream.from_file(io.BytesIO(content)), "a", "a", len(content), 0)
    sizes = [len(buffers(batch["text"])[0]) for batch in reader.batches(parts)]
    assert len(content) < 500_000
    assert sum(sizes) // len(TEXT) == 500
    assert max(sizes) <= 160 * len(TEXT)


def test_a_changed_letter_in_a_parquet_page_with_a_checksum_is_an_error(store, data):
    file = parquet(["one fish"], write_page_checksum=True, compression="none")
    with pytest.raises(InputError, match="Parquet file is cut off or damaged"):
        extracted(store, write(data, {"a.parquet": file.replace(b"fish", b"dish", 1)}))


def test_a_parquet_file_with_fewer_rows_than_its_footer_says_is_an_error(store, data):
    # In Thrift, the footer's row count (0x16, then twice the count) precedes its list of groups.
    file = parquet(["a", "b", "c"]).replace(b"\x16\x06\x19\x1c", b"\x16\x08\x19\x1c")
    with pytest.raises(InputError, match="it gave 3 of 4 rows"):
        extracted(store, write(data, {"a.parquet": file}))


def test_two_arrow_streams_in_one_file_are_an_error(store, data):
    with pytest.raises(InputError, match="more follows the end of its stream"):
        extracted(store, write(data, {"a.arrow": arrow(["a"]) + arrow(["b"])}))
