"""A file's format is found by its content, and its text field by its name."""

import pytest

from support.building import build
from support.corpora import (
    TWO,
    arrow,
    json_array,
    jsonl,
    parquet,
    write,
)
from tokenmill import InputError
from tokenmill.sources.formats.archives import zstd


@pytest.mark.parametrize("name", ["a.json", "a.txt", "a.parquet", "a.jsonl.gz", "a.zip", "a"])
@pytest.mark.parametrize(
    "container", [jsonl, json_array, parquet, arrow, lambda rows: zstd.compress(jsonl(rows))]
)
def test_content_decides_where_the_name_misleads(read, name, container):
    assert read(name, container(TWO)) == TWO


@pytest.mark.parametrize(
    "text",
    ["[Chapter 1]\nOnce", "{{Infobox}}", "PAR1 is a word", "BZh9 too", "text, and more\nlines"],
)
def test_prose_is_not_taken_for_another_format(read, text):
    assert read("a.txt", text) == [text]


@pytest.mark.parametrize(
    ("record", "source"),
    [
        ({"id": "1", "Text": "it"}, {}),
        ({"content": "no", "text": "it"}, {}),
        ({"url": "u", "title": "t", "raw_content": "it"}, {}),
        ({"id": "1", "score": 2, "article": "it"}, {}),
        ({"id": "1", "meta": {"body": "it"}}, {}),
        ({"text": "no", "meta": {"body": "it"}}, {"text_field": "meta.body"}),
        ({"text": "no", "a.b": "it"}, {"text_field": "a.b"}),
    ],
)
@pytest.mark.parametrize("container", [jsonl, parquet])
def test_the_text_field_is_found(read, container, record, source):
    assert read("a", container([record]), **source) == ["it"]


@pytest.mark.parametrize(
    "content",
    [
        jsonl([{"content": "a", "story": "b"}]),
        parquet([{"content": "a", "story": "b"}]),
        b"content,story\na,b\n",
    ],
)
def test_an_unclear_text_field_lists_the_fields(read, content):
    with pytest.raises(
        InputError,
        match=r'no field "text" \(it has "content", "story"\). Set text_field. .* in source "web"',
    ):
        read("a.csv", content)


def test_files_whose_guessed_fields_differ_are_refused(store, data):
    write(data, {"a.jsonl": jsonl(["text"]), "b.jsonl": jsonl([{"licence": "MIT"}])})
    with pytest.raises(InputError, match='different fields: "licence", "text"'):
        build(store, data)


def test_a_nested_field_that_is_guessed_is_warned_of(store, data):
    write(data, {"a.jsonl": jsonl([{"abstract": "a", "licence": {"text": "CC-BY"}}])})
    assert '"licence.text" is taken for its text' in build(store, data).result.warnings[0]
