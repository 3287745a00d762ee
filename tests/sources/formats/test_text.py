"""Plain text is cut into documents as `documents` says."""

import pytest

from support.corpora import (
    jsonl,
)


def test_only_a_newline_ends_a_line(read):
    line = "a\u2028b\u2029c\x85d\fe\vf\x1cg"
    assert read("a.txt", f"{line}\nz\n", documents="line") == [line, "z"]
    assert read("a.jsonl", jsonl([line, "z"])) == [line, "z"]


@pytest.mark.parametrize(
    ("source", "documents"),
    [
        ({}, ["a\nb\n \n\nc<>\nd\n<>\n"]),
        ({"keep_crlf": True}, ["a\r\nb\r\n \r\n\r\nc<>\r\nd\r\n<>\r\n"]),
        ({"documents": "line"}, ["a", "b", "c<>", "d", "<>"]),
        ({"documents": "paragraph"}, ["a\nb", "c<>\nd\n<>"]),
        ({"documents": {"separator": "<>"}}, ["a\nb\n \n\nc", "\nd\n"]),
        ({"documents": {"separator": "<>"}, "strip": True}, ["a\nb\n \n\nc", "d"]),
        ({"documents": {"separator": "\n<>\n"}}, ["a\nb\n \n\nc<>\nd"]),
    ],
)
def test_plain_text(read, source, documents):
    assert read("a.txt", "a\r\nb\r\n \r\n\r\nc<>\r\nd\r\n<>\r\n", **source) == documents
