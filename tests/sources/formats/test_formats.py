"""Each kind of file gives the documents that it holds, or a message that names the cause."""

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.building import build
from support.corpora import (
    COMPRESSIONS,
    CONTAINERS,
    arrow,
    jsonl,
    parquet,
    write,
)


@settings(max_examples=200)
@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(list(CONTAINERS)),
    st.sampled_from(list(COMPRESSIONS)),
    st.sampled_from([1, 7, 1 << 20]),
)
def test_any_text_comes_back_from_any_container(read, monkeypatch, documents, name, suffix, chunk):
    for module in ("stream", "archives", "json"):
        monkeypatch.setattr(f"tokenmill.sources.formats.{module}.CHUNK_BYTES", chunk)
    assert (
        read(name + suffix, COMPRESSIONS[suffix](CONTAINERS[name](documents)), keep_crlf=True)
        == documents
    )


@settings(max_examples=30)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=20))
def test_any_text_comes_back_from_the_shards(tmp_path_factory, small_tokenizer, documents):
    folder = tmp_path_factory.mktemp("whole")
    built = build(
        folder / "store",
        write(folder / "in", {"a.jsonl": jsonl(documents)}),
        tokenizer=small_tokenizer,
    )
    assert built.texts() == documents


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_text_inside_records_is_never_changed(read, container):
    documents = ["\ufeffa\r\nb\r", " e\u0301 \0 "]
    assert read("a", container(documents)) == documents


@pytest.mark.parametrize(
    "kind",
    [
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
        pa.binary(2),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
@pytest.mark.parametrize("container", [parquet, arrow])
def test_every_string_and_binary_type(read, container, kind):
    values = ["é", None, "ab", "é"]
    column = pa.array([v and v.encode() for v in values] if kind == pa.binary(2) else values, kind)
    assert read("a", container(pa.table({"text": column}))) == ["é", "ab", "é"]


def test_null_empty_and_blank_text_is_dropped_and_counted(store, data):
    built = build(store, write(data, {"a.jsonl": jsonl([None, "", " \n\t", "\u3000\xa0", "kept"])}))
    assert (built.texts(), built.source["dropped"]) == (["kept"], {"empty": 4})
