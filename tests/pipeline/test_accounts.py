"""Every record is published, or counted as dropped with an example."""

import json

from support.building import build
from support.corpora import jsonl, write

ROWS = [
    {"text": "a", "language": "en"},
    {"text": "bb", "language": "de"},
    {"text": "ccc", "language": "en"},
    {"text": "dddd", "language": "fr"},
]


def test_every_drop_is_in_the_accounts(store, data):
    write(data, {"a.jsonl": jsonl([*ROWS, ROWS[2], ROWS[0] | {"text": ""}]) + b"bad"})
    source = {
        "path": str(data),
        "min_length": 2,
        "max_length": 3,
        "where": [{"field": "language", "op": "!=", "value": "de"}],
    }
    built = build(store, source, dedup=True, max_bad_records=1)
    assert (built.texts(), built.source["records_read"]) == (["ccc"], 7)
    assert built.source["dropped"] == dict.fromkeys(
        ["bad", "duplicate", "empty", "filtered", "too_long", "too_short"], 1
    )
    examples = json.loads(built.read(built.manifest["examples_path"]))
    assert {e["reason"]: e["record"] for e in examples} == {
        "too_short": 1,
        "filtered": 2,
        "too_long": 4,
        "duplicate": 5,
        "empty": 6,
        "bad": 7,
    }


def test_bad_records_are_listed_in_order_whichever_step_finds_them(store, data):
    lines = [
        b'{"text": "\xff", "n": 1}',
        b'{"text": "a", "n": "1"}',
        b"{",
        b'{"text": "b", "n": 1}',
    ]
    write(data, {"a.jsonl": b"\n".join(lines)})
    built = build(
        store, {"path": str(data), "where": [{"field": "n", "value": 1}]}, max_bad_records=3
    )
    rejects = built.read(built.manifest["rejects_path"]).splitlines()
    assert [json.loads(line)["line"] for line in rejects] == [1, 2, 3]


def test_nothing_past_max_bytes_is_counted_or_refused(store, data):
    before, after = jsonl(["aaaa", "", "bbbb"]), b'{"text": ""}\n{"text": "\\ud800"}\nbad\n'
    built = build(store, {"path": write(data, {"a.jsonl": before + after}), "max_bytes": 8})
    assert built.texts() == ["aaaa", "bbbb"]
    assert (built.source["dropped"], built.source["counted"]) == ({"empty": 1}, {})
