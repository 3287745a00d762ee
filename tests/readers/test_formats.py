"""Each kind of file gives the documents that it holds, or a message that names the cause."""

import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.building import build
from support.corpora import (
    COMPRESSIONS,
    CONTAINERS,
    TWO,
    arrow,
    json_array,
    jsonl,
    parquet,
    write,
)
from tokenmill import InputError
from tokenmill.readers.compression import zstd


@settings(max_examples=200)
@given(
    st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5),
    st.sampled_from(list(CONTAINERS)),
    st.sampled_from(list(COMPRESSIONS)),
    st.sampled_from([1, 7, 1 << 20]),
)
def test_any_text_comes_back_from_any_container(read, monkeypatch, documents, name, suffix, chunk):
    for module in ("stream", "compression", "json_values"):
        monkeypatch.setattr(f"tokenmill.readers.{module}.CHUNK_BYTES", chunk)
    assert (
        read(name + suffix, COMPRESSIONS[suffix](CONTAINERS[name](documents)), keep_crlf=True)
        == documents
    )


@settings(max_examples=30)
@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=20))
def test_any_text_comes_back_from_the_shards(tmp_path_factory, small_tokenizer, documents):
    folder = tmp_path_factory.mktemp("whole")
    built = build(
        folder / "store",
        write(folder / "in", {"a.jsonl": jsonl(documents)}),
        tokenizer=small_tokenizer,
    )
    assert built.texts() == documents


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


@pytest.mark.parametrize("container", [jsonl, parquet])
def test_text_inside_records_is_never_changed(read, container):
    documents = ["\ufeffa\r\nb\r", " e\u0301 \0 "]
    assert read("a", container(documents)) == documents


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


def test_plain_text_that_seems_to_need_a_separator_is_warned_of(store, data):
    built = build(store, write(data, {"tales.txt": "One.\n<|endoftext|>\nTwo."}))
    assert any("may hold many documents" in warning for warning in built.result.warnings)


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
        match=r'no field "text" \(it has "content", "story"\). Set text_field on source "web"',
    ):
        read("a.csv", content)


def test_files_whose_guessed_fields_differ_are_refused(store, data):
    write(data, {"a.jsonl": jsonl(["text"]), "b.jsonl": jsonl([{"licence": "MIT"}])})
    with pytest.raises(InputError, match='different fields: "licence", "text"'):
        build(store, data)


@pytest.mark.parametrize(
    "kind",
    [
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
        pa.binary_view(),
        pa.binary(2),
        pa.dictionary(pa.int8(), pa.string()),
    ],
    ids=str,
)
@pytest.mark.parametrize("container", [parquet, arrow])
def test_every_string_and_binary_type(read, container, kind):
    values = ["é", None, "ab", "é"]
    column = pa.array([v and v.encode() for v in values] if kind == pa.binary(2) else values, kind)
    assert read("a", container(pa.table({"text": column}))) == ["é", "ab", "é"]


def test_null_empty_and_blank_text_is_dropped_and_counted(store, data):
    built = build(store, write(data, {"a.jsonl": jsonl([None, "", " \n\t", "\u3000\xa0", "kept"])}))
    assert (built.texts(), built.source["dropped"]) == (["kept"], {"empty": 4})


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


def test_a_nested_field_that_is_guessed_is_warned_of(store, data):
    write(data, {"a.jsonl": jsonl([{"abstract": "a", "licence": {"text": "CC-BY"}}])})
    assert '"licence.text" is taken for its text' in build(store, data).result.warnings[0]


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
        match=f'{name}, {where}: the text is not valid UTF-8. Set `encoding` on source "web"',
    ):
        read(name, content)
    assert read(name, content, encoding="cp1252") == ["fine\ncafé"]


@pytest.mark.parametrize("encoding", ["cp1252", "shift_jis", "iso2022_jp", "utf-16-le"])
@pytest.mark.parametrize("before", [0, 65535, 200_000])
def test_an_encoding_does_not_garble_the_files_in_utf8(store, data, encoding, before):
    text = "a" * before + ("Café “naïve”" if encoding == "cp1252" else "東京の空")
    saved = {"a.txt": text.encode(encoding)}
    saved["b.txt"] = text.encode("utf-8-sig" if encoding == "utf-16-le" else "utf-8")
    built = build(store, {"path": write(data, saved), "encoding": encoding})
    assert built.texts() == [text, text]
    assert ("1 file in UTF-8" in str(built.result.warnings)) == (encoding != "utf-16-le")


def test_utf16_without_a_mark_is_not_read_as_nuls(read):
    content = "plain words".encode("utf-16-le")
    with pytest.raises(InputError, match="Set `encoding: utf-16-le`"):
        read("a.txt", content)
    assert read("a.txt", content, encoding="utf-16-le") == ["plain words"]


@pytest.mark.parametrize(
    ("join", "documents"),
    [
        ({}, ["= A =\na\n\n= B =\nb"]),
        ({"start": "^= ", "separator": "|"}, ["= A =|a|", "= B =|b"]),
        ({"by": "page"}, ["= A =\na", "\n= B =\nb"]),
        ({"rows": 4}, ["= A =\na\n\n= B =", "b"]),
    ],
)
def test_rows_are_joined_and_accounted_for(store, data, join, documents):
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
