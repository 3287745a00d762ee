"""The parsers written here give a right result or a clear error, whatever they are fed."""

import contextlib
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import corpora
from tokenmill import DatasetError, UsageError
from tokenmill.format.index import decode_index, encode_index
from tokenmill.format.manifest import decode_manifest
from tokenmill.recipe import Recipe, Source, validated
from tokenmill.recipe.loading import parse
from tokenmill.stages.extract.archives import Unpacker
from tokenmill.stages.extract.documents import documents
from tokenmill.stages.extract.formats import open_records
from tokenmill.stages.extract.records import Reading, Unreadable
from tokenmill.stages.extract.stream import Stream, pieces, without_crlf

VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=8)
    | st.sampled_from(["1%", "2GB", "a/b", "\ud800", "s3://", "\0", "http://["]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=4,
)
RECIPE = {
    "name": "a",
    "store": "s",
    "sources": [
        {
            "path": ["a"],
            "encoding": "utf-8",
            "documents": {"separator": "x"},
            "join": {"start": "a"},
            "where": [{"field": "a", "value": 1}],
        }
    ],
    "tokenizer": {
        "train": {"vocab_size": 300, "split_pattern": "gpt2"},
        "special_tokens": {"eos": "<e>"},
        "extra_special_tokens": ["<x>"],
    },
    "holdout": {"validation": 0.1},
    "shard_size": "1MB",
    "max_bad_records": "1%",
    "decontaminate": {"sources": ["b"], "words": 5},
}


@pytest.fixture(params=[200, pytest.param(10_000, marks=pytest.mark.soak)])
def fuzz(request):
    return lambda test: settings(max_examples=request.param)(given(st.data())(test))()


def damaged(data, original):
    content = bytearray(original)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(content)))
        content[at : at + data.draw(st.sampled_from([0, 1, 1, 1, 4, 10**6]))] = data.draw(
            st.binary(max_size=3)
            | st.sampled_from([b'"', b"\n", b"{", b"[", b": ", b"&a ", b"*a", b"!!", b"\r", b","])
        )
    return bytes(content)


def with_another_value(data, value):
    if not (value and isinstance(value, dict | list)) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(VALUES)
    copy = value.copy()
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy[key] = with_another_value(data, value[key])
    return copy


def test_manifest(fuzz, shared):
    original = shared.read("manifest.json")

    @fuzz
    def _(data):
        for content in (
            damaged(data, original),
            json.dumps(with_another_value(data, shared.manifest)).encode(),
        ):
            with contextlib.suppress(DatasetError):
                assert decode_manifest(content, "") == decode_manifest(original, "")


def test_index(fuzz):
    original = encode_index(np.array([3, 1, 70_000]), 2)

    @fuzz
    def _(data):
        content = damaged(data, original)
        with contextlib.suppress(DatasetError):
            offsets = decode_index(content, 2, "")
            assert (
                offsets[:-1].tolist()
                == (np.frombuffer(content, "<i8", 3, 46) // 2).tolist()
                == [0, 3, 4]
            )


def test_recipe(fuzz):
    text = "\n".join(f"{name}: {json.dumps(value)}" for name, value in RECIPE.items()).encode()

    @fuzz
    def _(data):
        with contextlib.suppress(UsageError):
            assert validated(Recipe, with_another_value(data, RECIPE), "r").settings()["name"]
        with contextlib.suppress(UsageError):
            assert validated(Recipe, parse(damaged(data, text), "r"), "r").settings()["name"]


def test_text_splitting(fuzz):
    @fuzz
    def _(data):
        chunks = [
            chunk.encode()
            for chunk in data.draw(st.lists(st.text("ab\r\n", min_size=1, max_size=6)))
        ]
        separator = data.draw(st.text("ab\n", min_size=1, max_size=4)).encode()
        assert list(pieces(without_crlf(chunks), separator)) == b"".join(chunks).replace(
            b"\r\n", b"\n"
        ).split(separator)


ROWS = ["one", 'two, "é"\n', "three"]
FILES = {
    "a.jsonl": corpora.jsonl(ROWS),
    "a.json": corpora.json_array(ROWS, 1),
    "a.csv": corpora.delimited(ROWS),
    "a.txt": "\n\n".join(ROWS).encode("utf-16"),
    "a.parquet": corpora.parquet(ROWS),
    "a.arrow": corpora.arrow(ROWS),
    "a.tar": corpora.tar({"a.jsonl": corpora.jsonl(ROWS)})[:2048],
    "a.zip": corpora.zipped({"a.jsonl": corpora.jsonl(ROWS)}),
} | {
    f"a.jsonl{suffix}": compress(corpora.jsonl(ROWS))
    for suffix, compress in corpora.COMPRESSIONS.items()
}


def test_damaged_files(fuzz):
    @fuzz
    def _(data):
        name = data.draw(st.sampled_from(list(FILES)))
        content, reading = damaged(data, FILES[name]), Reading(Source(path="-"))
        with contextlib.suppress(Unreadable):
            for member, stream in Unpacker(len(content), False).leaves(
                Stream.of(io.BytesIO(content))
            ):
                _, unit, records = open_records(stream, member or name, reading)
                for number, outcome in documents(records, unit, reading):
                    assert number >= 1
                    assert not isinstance(outcome, bytes) or re.search(r"\S", outcome.decode())
