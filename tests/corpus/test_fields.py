import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import strategies as st

from support.building import build
from support.corpora import jsonl, write
from tokenmill.corpus.blocks import Columns
from tokenmill.corpus.fields import (
    Absent,
    CsvCell,
    Timestamp,
    concat_columns,
    field_column,
    field_values,
)
from tokenmill.corpus.store import Store

STRINGS = st.text(st.sampled_from("a\xe9\udcff\0"), max_size=3)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.sampled_from([1.0, 0.5, math.inf]) | STRINGS
)
NESTED = st.recursive(
    SCALARS,
    lambda v: st.lists(v, max_size=2) | st.dictionaries(STRINGS, v, max_size=2),
    max_leaves=3,
)
VALUES = NESTED | STRINGS.map(CsvCell) | STRINGS.map(Absent) | st.integers().map(Timestamp)


def test_any_values_come_back_from_the_store_with_their_types(fuzz, store):
    @fuzz
    def _(data):
        parts = data.draw(st.lists(st.lists(VALUES, max_size=5), min_size=1, max_size=4))
        column = concat_columns([field_column(["skipped", *part])[1:] for part in parts])
        stored = Columns.put(Store(store), {"a": column}).read(Store(store))["a"]
        values, start = [value for part in parts for value in part], data.draw(st.integers(0, 3))
        found = field_values(stored[start:])
        assert [(type(v), repr(v)) for v in found] == [(type(v), repr(v)) for v in values[start:]]


ROWS = [
    {
        "text": "a",
        "meta": {"lang": "en", "scores": {"edu": 3}},
        "links": [{"to": "x"}, {"to": "y"}],
    },
    {"text": "b", "meta": {"lang": "de", "scores": {"edu": 1}}, "links": []},
]


def as_json_column(rows):
    spellings = pa.array([json.dumps(row["meta"]) for row in rows])
    return pa.Table.from_pylist(rows).set_column(1, "meta", pa.json_().wrap_array(spellings))


@pytest.mark.parametrize(
    "table", [None, pa.Table.from_pylist, as_json_column], ids=["json", "struct", "arrow.json"]
)
def test_nested_fields_are_alike_from_json_and_parquet(store, data, small_tokenizer, table):
    if table:
        pq.write_table(table(ROWS), data / "a.parquet")
    else:
        write(data, {"a.jsonl": jsonl(ROWS)})
    code = data.parent / "show.py"
    code.write_text("import json\ndef show(document): return json.dumps(document.fields)")
    source = {
        "path": str(data),
        "where": [{"field": "meta.scores.edu", "op": ">", "value": 2}],
        "steps": [
            {"python": {"call": f"{code}:show", "fields": ["meta", "meta.lang", "links.to"]}}
        ],
    }
    (shown,) = build(store, source, tokenizer=small_tokenizer).texts()
    assert json.loads(shown) == {"meta": ROWS[0]["meta"], "meta.lang": "en", "links.to": ["x", "y"]}


def test_a_field_may_have_another_type_in_each_file(store, data, small_tokenizer):
    write(
        data,
        {"a.csv": "text,n\nin CSV,7\nlow,1\n", "b.jsonl": jsonl([{"text": "in JSON", "n": 7.5}])},
    )
    pq.write_table(
        pa.table({"text": ["in Parquet"], "n": pa.array([9], pa.int8())}), data / "c.parquet"
    )
    source = {"path": str(data), "where": [{"field": "n", "op": ">", "value": 5}], "id_field": "n"}
    train = build(store, source, tokenizer=small_tokenizer).open()["train"]
    found = [(train.text(n), train.origin(n).id) for n in range(train.document_count)]
    assert found == [("in CSV", "7"), ("in JSON", "7.5"), ("in Parquet", "9")]
