"""The kernel for JSON Lines gives what Python's `json` gives, or leaves the lines to it."""

import json
import random

import numpy as np
import pytest

from support.building import build
from support.corpora import texts, write
from tokenmill.sources.formats.json import texts_on_lines

RECORDS = [
    {"text": 'a "b" \\ / \b\f\n\r\t é 東 🙂 \x00\x7f'},
    {"id": -1.5e-30, "meta": {"text": 1, "list": [[], {}, [0, None, True, False]]}, "text": ""},
    {"text": "x", "texts": "y", "tex": [10, "]}"], "": {"": ""}},
]
PIECES = [*'{}[]",:\\ \t\r0-1.eE+u/', "\\ud83d", "\\ude42", "NaN", "null", '"text"', "\x01", "\x0c"]


def at_once(lines):
    data = lines.encode()
    return texts_on_lines(data, np.flatnonzero(np.frombuffer(data, np.uint8) == 10), "text")


def strictly(line):
    def refuse(constant):
        raise ValueError(constant)

    return json.loads(line, parse_constant=refuse)["text"].encode()


@pytest.mark.parametrize("escaped", [False, True])
def test_usual_lines_are_taken(escaped):
    lines = [json.dumps(record, ensure_ascii=escaped) for record in RECORDS]
    found = at_once(f"{lines[0]}\r\n{lines[1]}\n{lines[2]}\n")
    assert found.to_pylist() == [record["text"].encode() for record in RECORDS]


@pytest.mark.parametrize(
    "lines",
    [
        '{"text": "a"} {"text":\n"b"}\n',
        '{"text": "a"}{"text": "b"}\n\n',
        '{"text": "a"}\n{}\n',
        "\n",
    ],
)
def test_lines_that_are_not_one_record_each_are_left_to_the_parser(lines):
    assert at_once(lines) is None


@pytest.mark.parametrize("count", [5000, pytest.param(500_000, marks=pytest.mark.soak)])
def test_a_changed_line_is_taken_only_if_it_is_strict_json(count):
    rng, taken = random.Random(0), 0
    for _ in range(count):
        line = json.dumps(rng.choice(RECORDS), ensure_ascii=rng.random() < 0.5)
        for _ in range(rng.randrange(1, 3)):
            at = rng.randrange(len(line) + 1)
            line = line[:at] + rng.choice(["", rng.choice(PIECES)]) + line[at + rng.randrange(3) :]
        if found := at_once(f"{line}\n"):
            assert found.to_pylist() == [strictly(line)], line
            taken += 1
    assert count // 10 < taken < count // 2


def test_a_file_gives_the_same_version_at_once_and_line_by_line(store, data, monkeypatch):
    lines = [json.dumps({"text": text}).encode() for text in texts(300)]
    odd = [b'{"text": null}', b'{"text": "\\ud800"}', b'{"a": NaN, "text": "a"}', b'"bare"', b"{"]
    odd += [b'{"a": "\xff", "text": "a"}', b'{"text": "a", "text": "b"}', b"{}", b"\x0c"]
    odd.append(b'{"text": "a", "b": %s%s}' % (b"[" * 5000, b"]" * 5000))
    lines[20::28] = odd
    write(data, {"a.jsonl": b"\n".join(lines)})
    plain = build(f"{store}-plain", data, max_bad_records=9)
    monkeypatch.setattr("tokenmill.sources.formats.json._WORTH_A_BATCH", 1)
    monkeypatch.setattr("tokenmill.sources.formats.stream.CHUNK_BYTES", 300)
    monkeypatch.setattr("tokenmill.sources.formats.detect._HEAD_BYTES", 200)
    assert build(store, data, max_bad_records=9).version == plain.version
    assert plain.source["dropped"] == {"bad": 4, "empty": 1}
