"""Compression, archives and code, files that are cut off, and the limits."""

import gzip

import pytest

from support.building import build
from support.corpora import (
    COMPRESSIONS,
    CONTAINERS,
    TWO,
    jsonl,
    tar,
    texts,
    write,
    zipped,
)
from tokenmill import InputError
from tokenmill.sources.formats.archives import zstd


@pytest.mark.parametrize("suffix", list(COMPRESSIONS)[1:])
def test_every_member_of_a_compressed_file_is_read(read, suffix):
    first, second = (COMPRESSIONS[suffix](jsonl([text])) for text in TWO)
    assert read(f"a{suffix}", first + second + b"\0" * 8) == TWO
    with pytest.raises(InputError, match="cut off or damaged"):
        read(f"a{suffix}", first + b"?" + second[1:], max_bad_records=9)


def test_zstd_with_a_long_window(read):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    assert read("a.zst", compressor.compress(jsonl(TWO)) + compressor.flush()) == TWO


@pytest.mark.parametrize(
    "name",
    [
        "a.jsonl.gz",
        "a.jsonl.zst",
        "a.jsonl.bz2",
        "a.jsonl.xz",
        "a.parquet",
        "a.arrow",
        "a.feather",
        "a.tar",
        "a.zip",
        "a.json",
    ],
)
def test_a_cut_file_is_an_error_whatever_is_allowed(read, name):
    plain, dot, suffix = name.partition(".jsonl")
    whole = COMPRESSIONS[suffix](jsonl(texts(40))) if dot else CONTAINERS[plain](texts(40))
    end = len(whole.rstrip(b"\0")) if name == "a.tar" else len(whole)
    for size in {0, 20, 512, 1024, end // 2, end - 8, end - 1} - (
        {0} if name == "a.json" else set()
    ):
        with pytest.raises(InputError, match=f"^{name}"):
            read(name, whole[:size], max_bad_records="100%")


def test_a_tar_file_cut_between_two_members_is_an_error(read):
    with pytest.raises(InputError, match="tar file is cut off"):
        read("a.tar", tar({"a.txt": b"a", "b.txt": b"b"})[:1024])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("<html>Sign in</html>", "not Parquet or Arrow: it starts with"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_stand_in_for_a_file_is_not_read_as_text(read, content, message):
    with pytest.raises(InputError, match=message):
        read("a.parquet", content)


@pytest.mark.parametrize("archive", [tar, zipped])
def test_archives_pass_over_litter_and_name_their_members(read, archive):
    litter = {
        "README.md": b"About",
        "__MACOSX/._a.jsonl": b"\0\5",
        ".hidden": b"x",
        "d/_SUCCESS": b"",
    }
    assert read("a", archive(litter | {"d/a.jsonl": jsonl(TWO)})) == TWO
    assert read("a", archive(litter | {"d/a.txt": b"text"})) == ["text", "About"]
    states = {"state.json": jsonl(["b"]), "town.json": jsonl(["a"])}
    assert read("a", archive(litter | states)) == ["a", "b"]
    assert read("a", archive(states | {"dataset_info.json": b"{}"})) == ["a"]
    with pytest.raises(InputError, match=r"^a, member d/a.jsonl, line 3: not valid JSON"):
        read("a", archive({"d/a.jsonl": jsonl(TWO) + b"{"}))


def test_a_folder_of_code_is_read_file_by_file(store, data):
    code = {
        "README.md": "# Hi",
        "a.py": '{"text": 1}',
        "b.py": "b\r\n",
        "c.c": "c",
        "d.rs": "d",
        "e.go": "e",
        "package.json": '{"name": "p"}',
    }
    built = build(
        store,
        write(
            data, code | {"logo.png": b"\x89PNG\0", "t.gz": gzip.compress(b"x"), ".git/HEAD": "ref"}
        ),
    )
    assert built.texts() == [text.replace("\r", "") for text in code.values()]
    assert built.source["dropped"] == {"binary": 2}


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_binary_files_in_code_are_dropped_whatever_the_encoding(store, data, encoding):
    files = {"a.c": "a", "b.png": b"\x89PNG\r\n\x1a\n\0", "c.pdf": b"%PDF-1.4\n%\xe2\xe3"}
    built = build(store, {"path": write(data, files), "format": "code", "encoding": encoding})
    assert (built.texts(), built.source["dropped"]) == (["a"], {"binary": 2})


def test_an_archive_of_code(read):
    members = {"r/a.py": b"a", "r/package.json": b'{"name": "p"}', "r/logo.png": b"\x89PNG\0"}
    assert read("r.tar.gz", gzip.compress(tar(members)), format="code") == ["a", '{"name": "p"}']


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("a.jsonl", {}),
        ("a.parquet", {}),
        ("a.txt", {"documents": "line"}),
        ("a.txt", {"documents": "paragraph"}),
    ],
)
def test_a_record_past_the_limit_is_refused_or_skipped(read, monkeypatch, name, source):
    for module in ("sources.formats.stream", "sources.formats.text", "sources.reading"):
        monkeypatch.setattr(f"tokenmill.{module}.MAX_RECORD_BYTES", 1000)
    monkeypatch.setattr("tokenmill.sources.formats.stream.CHUNK_BYTES", 64)
    rows = ["before", "x" * 5000, "after"]
    content = CONTAINERS[name](rows) if name in CONTAINERS else "\n\n".join(rows)
    with pytest.raises(InputError, match="the record is larger than 256 MiB, the limit"):
        read(name, content, **source)
    assert read(name, content, max_bad_records=1, **source) == ["before", "after"]


def test_a_file_that_expands_or_nests_past_the_limits_is_refused(read, monkeypatch):
    monkeypatch.setattr("tokenmill.sources.formats.archives.FREE_EXPANSION", 0)
    with pytest.raises(InputError, match="expands to more than 1,000 times"):
        read("a.zst", zstd.compress(b"x" * 10**7))
    content = b"text"
    for _ in range(7):
        content = gzip.compress(content)
    with pytest.raises(InputError, match="packed more than 6 deep"):
        read("a.gz", content)
