"""The text is never taken from a small string while a list or a wrapper holds more."""

import json

import pytest

from support.corpora import arrow, jsonl, parquet
from tokenmill import InputError

LONG = "A sentence of some length."
TURNS = [{"role": "user", "content": LONG}]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"model": "m-1", "messages": TURNS}, "(holds chats|which is a chat).*et `chat: "),
        (
            {"name": "n", "talk": {"turns": [{"from": "me", "value": LONG}]}},
            '"talk.turns", which is',
        ),
        ({"name": "n", "sentences": [LONG]}, 'the list "sentences". To join its strings'),
        ({"name": "n", "sections": [{"text": LONG}]}, 'lists: "sections"'),
    ],
)
@pytest.mark.parametrize("container", [jsonl, parquet, arrow])
def test_a_list_that_holds_the_text_is_named(read, container, record, message):
    with pytest.raises(InputError, match=message):
        read("a", container([record, record]), max_bad_records=9)


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_the_only_string_is_taken_with_a_warning_beside_a_small_list(warned, container):
    texts, warnings = warned({"a": container([{"article": LONG, "tags": ["a", "b"]}])})
    assert (texts, '"article" is taken for its text' in warnings) == ([LONG], True)


@pytest.mark.parametrize("indent", [None, 2])
def test_a_wrappers_one_list_of_records_is_read_with_a_warning(warned, indent):
    wrapper = {"version": "1.1", "result": {"data": [{"text": "a b"}, {"text": "c d"}]}}
    texts, warnings = warned({"a.json": json.dumps(wrapper, indent=indent)})
    assert texts == ["a b", "c d"]
    assert 'a.json: the records are taken from the list "result.data"' in warnings


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        ({"train": [{"text": LONG}], "test": [{"text": "a"}]}, 'lists: "train", "test"'),
        ({"v": "1", "data": [{"title": "t", "paragraphs": [{"c": LONG}]}]}, '`records: "data"`'),
        ({"v": "1", "data": [LONG, LONG]}, "many documents or the parts of one"),
        ({"text": [LONG, LONG], "label": [0, 1]}, "many documents or the parts of one"),
    ],
)
def test_a_wrapper_that_can_be_meant_in_two_ways_is_refused(read, wrapper, message):
    with pytest.raises(InputError, match=message):
        read("a.json", json.dumps(wrapper), max_bad_records=9)


@pytest.mark.parametrize("container", [jsonl, parquet, arrow])
def test_a_list_of_strings_is_one_text(warned, container):
    files = {"a": container([["a", None, "é"], [], None, ["c"]])}
    texts, warnings = warned(files)
    assert (texts, "joined with newlines" in warnings) == (["a\né", "c"], True)
    assert warned(files, list_separator=" ") == (["a é", "c"], "")


@pytest.mark.parametrize(
    "content",
    [
        jsonl([{"body": "sedan", "review": LONG}] * 2),
        parquet([{"content": "video", "review": LONG}]),
        f"story,review\n12,{LONG}\n",
        json.dumps({"text": "Export", "review": [{"text": LONG}]}),
    ],
    ids=["json", "parquet", "csv", "wrapper"],
)
def test_a_usual_name_on_a_small_field_is_refused(read, content):
    with pytest.raises(InputError, match=r'but "review" holds far more. Set text_field'):
        read("a.csv", content)
