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
        (b'{"text": ["a"]}', '"text" is a list, not text'),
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
