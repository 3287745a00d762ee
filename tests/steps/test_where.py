"""`where` keeps the records that pass its tests, and never drops one that it cannot test."""

from datetime import datetime

import pyarrow as pa
import pytest

from support.building import build, extracted
from support.corpora import jsonl, parquet, write
from tokenmill import InputError

ROWS = [
    {"text": "a", "language": "en", "score": 3, "safe": True},
    {"text": "bb", "language": "de", "score": 4.5, "safe": False},
    {"text": "ccc", "language": "en", "score": 2.9, "safe": True},
    {"text": "dddd", "language": "fr", "score": None, "safe": None},
]
CSV = "text,language,score,safe\na,en,3,true\nbb,de,4.5,False\nccc,en,2.9,TRUE\ndddd,fr,,\n"


@pytest.mark.parametrize(
    "content", [jsonl(ROWS), parquet(ROWS), CSV], ids=["jsonl", "parquet", "csv"]
)
@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ([("language", "==", "en")], ["a", "ccc"]),
        ([("score", ">=", 3)], ["a", "bb"]),
        ([("score", "!=", 3)], ["bb", "ccc"]),
        ([("language", "not in", ["de", "fr"]), ("score", "<", 3)], ["ccc"]),
        ([("safe", "==", False)], ["bb"]),
    ],
)
def test_filters(store, data, content, where, kept):
    conditions = [
        dict(zip(("field", "op", "value"), condition, strict=True)) for condition in where
    ]
    assert extracted(store, {"path": write(data, {"a": content}), "where": conditions}) == kept


def test_a_float32_equals_the_number_that_it_shows(store, data):
    table = pa.table(
        {"text": ["a"], "meta": pa.array([{"p": 0.7}], pa.struct({"p": pa.float32()}))}
    )
    source = {
        "path": write(data, {"a": parquet(table)}),
        "where": [{"field": "meta.p", "op": ">=", "value": 0.7}],
    }
    assert extracted(store, source) == ["a"]


@pytest.mark.parametrize(
    ("kind", "op", "value", "kept"),
    [
        (pa.timestamp("us"), ">=", "2024-01-01T12:00:00", "bc"),
        (pa.timestamp("ns"), "<", "2024-01-01 12:00", "a"),
        (pa.timestamp("s"), "!=", "2024-01-01T08:00:00", "bc"),
        (pa.timestamp("ms", "Asia/Tokyo"), "<=", "2024-01-01T21:00:00+01:00", "ab"),
        (pa.timestamp("us"), ">=", "2024-01-02", "c"),
        (pa.date32(), "in", ["2024-01-01", "1999-01-01"], "ab"),
    ],
    ids=str,
)
def test_times_are_compared_as_times(store, data, kind, op, value, kept):
    times = [datetime(2024, 1, 1, 8), datetime(2024, 1, 1, 20), datetime(2024, 1, 2, 8), None]
    table = pa.table({"text": list("abcd"), "at": pa.array(times).cast(kind)})
    source = {"path": write(data, {"a": parquet(table)})}
    test = {"field": "at", "op": op, "value": value}
    assert extracted(store, source | {"where": [test]}) == list(kept)
    with pytest.raises(InputError, match="holds times, but the filter's value is 'May'"):
        extracted(store, source | {"where": [{"field": "at", "value": "May"}]})


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ({"field": "lang", "value": "en"}, 'no field "lang" .*Correct its name'),
        ({"field": "score", "value": "3"}, "has another type"),
    ],
)
@pytest.mark.parametrize("container", [jsonl, parquet])
def test_a_filter_that_cannot_apply_is_not_a_silent_drop(
    store, data, container, condition, message
):
    with pytest.raises(InputError, match=message):
        build(store, {"path": write(data, {"a": container(ROWS)}), "where": [condition]})
