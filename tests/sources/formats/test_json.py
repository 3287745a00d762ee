"""JSON records are read in any of their layouts, and a bad one is named."""

import json

import pytest

from support.building import build
from support.corpora import (
    TWO,
    write,
)
from tokenmill import InputError


def test_a_lone_surrogate_is_repaired_and_counted(store, data):
    built = build(
        store,
        write(
            data,
            {"a.jsonl": rb'{"text": "a\ud800b \ud83d\ude00"}', "b.json": rb'[{"text": "\udc80"}]'},
        ),
    )
    assert (built.texts(), built.source["counted"]) == (["a\ufffdb 😀", "\ufffd"], {"repaired": 2})


def test_odd_values_in_other_fields_do_no_harm(read):
    others = [
        "NaN",
        "-Infinity",
        r'"\ud800"',
        "1e999",
        "9" * 5000,
        "[1, {}]",
        "[" * 300 + "]" * 300,
        json.dumps("x" * 30_000_000),
    ]
    lines = [f'{{"other": {other}, "text": "{number}"}}' for number, other in enumerate(others)]
    assert (
        read("a.jsonl", "\n".join(lines))
        == read("a.json", f"[{','.join(lines)}]")
        == list("01234567")
    )


def test_records_may_follow_one_another_on_one_line(read):
    assert read("a.json", '{"text": "a}{"}{"text": "b"} {"text": "c"}') == ["a}{", "b", "c"]


def test_records_may_follow_one_another_over_several_lines(read):
    assert (
        read("a.json", "".join(json.dumps({"text": text}, indent=2) + "\n" for text in TWO)) == TWO
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a', "not valid JSON: Unterminated string at column 10"),
        (
            b'{"content": "a", "url": 1}',
            r'no field "text" \(it has "content", "url"\). Set text_field',
        ),
        (b'{"text": 1.5}', '"text" is a number, not text'),
        (b'{"text": ["a", 1]}', '"text" is a list, not text'),
        (b"7", "the record is a number, not an object"),
        (b'{"text": "caf\xe9"}', "the text is not valid UTF-8. Set `encoding`"),
        (
            b'{"text": "a", "b": ' + b"[" * 200_000 + b"]" * 200_000 + b"}",
            "the JSON is nested too deeply",
        ),
    ],
    ids=range(7),
)
def test_a_bad_record_names_its_line_and_can_be_skipped(read, line, cause):
    content = b'{"text": "before"}\n\n' + line + b'\n{"text": "after"}\n'
    with pytest.raises(InputError, match=f"^a.jsonl, line 3: {cause}.*max_bad_records"):
        read("a.jsonl", content)
    assert read("a.jsonl", content, max_bad_records=1) == ["before", "after"]


@pytest.mark.parametrize(
    ("content", "source"),
    [
        ({"n": [1], "data": [{"text": "a"}, {"text": "b"}], "z": {}}, {"records": "data"}),
        ({"r": {"docs": [{"t": "a"}, {"t": "b"}]}}, {"records": "r.docs", "text_field": "t"}),
        ({"r.docs": ["a", "b"]}, {"records": "r.docs"}),
        ({"d": [{"p": [{"text": "a"}]}, {"p": []}, {"p": [{"text": "b"}]}]}, {"records": "d.p"}),
        ([{"d": [{"text": "a"}]}, {"d": [{"text": "b"}]}], {"records": "d"}),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_records_are_read_out_of_a_wrapper(read, monkeypatch, content, source, indent):
    monkeypatch.setattr("tokenmill.sources.formats.stream.CHUNK_BYTES", 3)
    monkeypatch.setattr("tokenmill.sources.formats.json.CHUNK_BYTES", 3)
    assert read("a.json", json.dumps(content, indent=indent), **source) == ["a", "b"]


def test_a_wrapper_may_be_larger_than_a_record(read, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.json.MAX_RECORD_BYTES", 500)
    monkeypatch.setattr("tokenmill.sources.formats.stream.CHUNK_BYTES", 50)
    content = json.dumps({"data": [{"text": "a"}] * 200})
    assert read("a.json", content, records="data") == ["a"] * 200


def test_a_wrong_or_cut_wrapper_is_named(read):
    content = '{"data": [{"text": "a"}], "version": 1}'
    with pytest.raises(InputError, match=r'no field "rows" \(it has "data", "version"\)'):
        read("a.json", content, records="rows")
    for size in (12, 24, 25, len(content) - 1):
        with pytest.raises(InputError, match="cut off or malformed"):
            read("a.json", content[:size], records="data", max_bad_records=9)
    with pytest.raises(InputError, match="`records` is for JSON, and this is csv"):
        read("a.csv", "text\na", records="data")
