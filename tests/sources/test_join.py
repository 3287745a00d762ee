"""Consecutive rows are joined into documents, and every row is accounted for."""

import pytest

from support.building import build
from support.corpora import (
    jsonl,
    parquet,
    write,
)
from tokenmill import InputError


@pytest.mark.parametrize(
    ("join", "documents"),
    [
        ({}, ["= A =\na\n\n= B =\nb"]),
        ({"start": "^= ", "separator": "|"}, ["= A =|a|", "= B =|b"]),
        ({"by": "page"}, ["= A =\na", "\n= B =\nb"]),
        ({"rows": 4}, ["= A =\na\n\n= B =", "b"]),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 2, 100])
def test_rows_are_joined_and_accounted_for(store, data, monkeypatch, join, documents, batch_size):
    monkeypatch.setattr("tokenmill.sources.formats.tables.BATCH_RECORDS", batch_size)
    rows = [
        {"text": text, "page": page}
        for text, page in zip(["= A =", "a", "", "= B =", "b"], [1, 1, 2, 2, 2], strict=True)
    ]
    built = build(store, {"path": write(data, {"a.parquet": parquet(rows)}), "join": join})
    assert built.texts() == documents
    assert (built.source["records_read"], built.source["dropped"]) == (
        5,
        {"joined": 5 - len(documents)},
    )


def test_a_document_never_runs_on_into_the_next_file(store, data):
    write(data, {"a.jsonl": jsonl(["a", "b"]), "b.jsonl": jsonl(["c", None, "d"])})
    assert build(store, {"path": str(data), "join": {}}).texts() == ["a\nb", "c\nd"]


def test_a_joined_document_past_the_limit_is_a_bad_record(read, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.join.MAX_RECORD_BYTES", 10)
    content, join = jsonl(["123456", "123456", "a", "b"]), {"rows": 2}
    with pytest.raises(InputError, match="line 1: the record is larger than"):
        read("a.jsonl", content, join=join)
    assert read("a.jsonl", content, join=join, max_bad_records=1) == ["a\nb"]


@pytest.mark.parametrize("recent", [1, 2, 100])
def test_rows_that_are_not_grouped_by_their_key_stop_the_build(read, monkeypatch, recent):
    monkeypatch.setattr("tokenmill.sources.join._MAX_RECENT_KEYS", recent)
    content = jsonl({"text": str(page), "page": page} for page in (1, 1, 2, 3, 4, 5, 2))
    with pytest.raises(InputError, match=r'a\.jsonl, line 7: its value of "page".*consecutive'):
        read("a.jsonl", content, join={"by": "page"}, max_bad_records=9)
    assert read("a.jsonl", content, join={"by": "page", "consecutive": True}) == ["1\n1", *"23452"]
