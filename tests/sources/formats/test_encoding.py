"""A text file reads the same in any encoding, or the message names the setting."""

import pyarrow as pa
import pytest

from support.building import extracted
from support.corpora import (
    parquet,
    write,
)
from tokenmill import InputError


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: b"\xef\xbb\xbf" + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: (
            text.replace("\n", "\n\n \n").encode()
            if "{" in text
            else text.replace("\n", "\n\n").encode()
        ),
        lambda text: text.rstrip().encode(),
        lambda text: text.encode("utf-16"),
        lambda text: b"\xfe\xff" + text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
    ],
    ids=["bom", "crlf", "cr", "blank lines", "no last newline", "utf-16", "utf-16-be", "utf-32"],
)
@pytest.mark.parametrize(
    ("name", "content", "source"),
    [
        ("a.jsonl", '{"text": "é"}\n{"text": "b"}\n', {}),
        ("a.csv", "id,text\n1,é\n2,b\n", {}),
        ("a.txt", "é\nb\n", {"documents": "line"}),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved, name, content, source):
    assert read(name, saved(content), **source) == ["é", "b"]


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        ("a.txt", b"fine\ncaf\xe9", "line 2"),
        ("a.csv", b'id,text\n1,"fine\ncaf\xe9"', "line 2"),
        ("a.json", b'[{"text": "fine\\ncaf\xe9"}]', "record 1"),
        (
            "a.parquet",
            parquet(pa.table({"text": pa.array([b"fine\ncaf\xe9"]).view(pa.string())})),
            "row 1",
        ),
    ],
    ids=["text", "csv", "json", "parquet"],
)
def test_other_encodings_need_the_setting(read, name, content, where):
    with pytest.raises(
        InputError,
        match=f"{name}, {where}: the text is not valid UTF-8. Set `encoding` on the source",
    ):
        read(name, content)
    assert read(name, content, encoding="cp1252") == ["fine\ncafé"]


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis", "iso2022_jp", "utf-16-le"])
@pytest.mark.parametrize("before", [0, (1 << 20) - 1])
def test_only_a_byte_order_mark_overrides_the_encoding(store, data, encoding, before):
    text = "a" * before + ("Café “naïve” Ã©" if encoding == "cp1252" else "東京の空")
    saved = {"a.txt": text.encode(encoding), "b.txt": text.encode("utf-8-sig")}
    assert extracted(store, {"path": write(data, saved), "encoding": encoding}) == [text, text]


def test_bytes_that_are_valid_utf8_too_are_read_as_stated(read):
    assert read("a.txt", "模型".encode("gbk"), encoding="gbk") == ["模型"]


def test_utf16_without_a_mark_is_not_read_as_nuls(read):
    content = "plain words".encode("utf-16-le")
    with pytest.raises(InputError, match="Set `encoding: utf-16-le`"):
        read("a.txt", content)
    with pytest.raises(InputError, match="Set `encoding` to utf-16-le or utf-16-be"):
        read("a.txt", content, encoding="utf-16")
    assert read("a.txt", content, encoding="utf-16-le") == ["plain words"]
