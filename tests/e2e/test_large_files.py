"""A large file is read in parts, and a large corpus in groups of blocks, to the same result."""

import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.building import build, flip, one_by_one
from support.cleaning import page, response
from support.corpora import jsonl, texts, write
from tokenmill import InputError, storage

DOCUMENTS = [text.replace("\n", " ") for text in texts(600)]


@pytest.fixture
def small_parts(monkeypatch):
    """Makes a file of some kilobytes count as large, once it is called."""

    def shrink():
        monkeypatch.setattr("tokenmill.pipeline.fetch.HELD_IN_MEMORY", 100)
        monkeypatch.setattr("tokenmill.sources.raw.CHUNK_BYTES", 4000)
        monkeypatch.setattr("tokenmill.pipeline.extract.PART_BYTES", 10_000)

    return shrink


def row_groups(documents):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": documents}), sink, row_group_size=37, compression="none")
    return sink.getvalue()


def lines_with(changes):
    lines = [json.dumps({"text": text}) for text in DOCUMENTS]
    return "\n".join(changes.get(number, line) for number, line in enumerate(lines, 1))


RECORDS = [response(page(text).encode(), f"https://a.test/{n}") for n, text in enumerate(DOCUMENTS)]
RECORDS[250] = response(b"", status=404)
FILES = {
    "warc": ("a.warc.gz", b"".join(map(gzip.compress, RECORDS)), {}),
    "json lines": ("a.jsonl", "\ufeff" + lines_with({9: "", 300: "{", 500: '{"text": " "}'}), {}),
    "parquet": ("a.parquet", row_groups([*DOCUMENTS[:400], None, *DOCUMENTS[400:]]), {}),
    "lines": ("a.txt", "\r\n\r\n".join(DOCUMENTS) + "\n ", {"documents": "line"}),
    "paragraphs": ("a.txt", "\nmore\r\n\r\n\n".join(DOCUMENTS), {"documents": "paragraph"}),
}


@pytest.mark.parametrize("kind", FILES)
def test_parts_give_the_version_of_the_whole(store, data, small_parts, small_tokenizer, kind):
    name, content, keys = FILES[kind]
    source = {"path": write(data, {name: content}), **keys}
    settings = {"tokenizer": small_tokenizer, "max_bad_records": 1, "shard_size": "40kB"}
    whole = build(f"{store}-whole", source, **settings)
    small_parts()
    split = build(store, source, **settings)
    assert (whole.ran["extract"], split.ran["extract"] > 5) == (1, True)
    assert (split.version, split.result.warnings) == (whole.version, whole.result.warnings)


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.jsonl.gz", gzip.compress(lines_with({}).encode()), {}),
        ("a.warc.gz", gzip.compress(b"".join(RECORDS)), {}),
        ("a.jsonl", lines_with({}).encode("utf-16"), {}),
        ("a.jsonl", lines_with({}), {"join": {"rows": 7}}),
        ("a.jsonl", lines_with({}), {"max_bytes": "50kB"}),
        ("a.json", json.dumps([{"text": text} for text in DOCUMENTS], indent=1), {}),
    ],
    ids=["gzip", "one member", "utf-16", "join", "max_bytes", "array"],
)
def test_what_cannot_be_cut_is_read_whole(store, data, small_parts, name, content, keys):
    source = {"path": write(data, {name: content}), **keys}
    whole = build(f"{store}-whole", source)
    small_parts()
    assert build(store, source).version == whole.version


def test_the_error_is_the_files_first_whichever_part_runs_first(store, data, small_parts):
    write(data, {"a.jsonl": lines_with({200: "{", 590: '{"text": 1}'})})
    small_parts()

    def last_first(stage, store, jobs):
        return one_by_one(stage, store, jobs[::-1])[::-1]

    with pytest.raises(InputError, match=r"a\.jsonl, line 200: not valid JSON"):
        build(store, data, execute=last_first)


def test_a_damaged_chunk_of_a_raw_file_is_fetched_again(any_store, data, small_parts):
    write(data, {"a.jsonl": jsonl(DOCUMENTS[:100])})
    small_parts()
    build(any_store, data)
    [raw] = storage.walk(f"{any_store}/raw").values()
    flip(raw.url, raw.size // 2)
    built = build(any_store, {"path": str(data), "strip": True})
    assert built.texts() == [text.strip() for text in DOCUMENTS[:100]]
    assert "is missing or damaged. The build started over." in built.result.warnings[0]


@pytest.mark.parametrize("dedup", [False, True])
def test_groups_of_blocks_give_the_version_of_one_group(store, data, monkeypatch, dedup):
    files = {"a.jsonl": DOCUMENTS + DOCUMENTS[::7], "b.jsonl": DOCUMENTS[::-5], "exam.jsonl": []}
    files["exam.jsonl"] = DOCUMENTS[::40]
    write(data, {name: jsonl(documents) for name, documents in files.items()})
    sources = [{"path": f"{data}/a.jsonl", "min_length": 99}, f"{data}/b.jsonl"]
    settings = {"dedup": dedup, "holdout": {"validation": 0.2}, "shard_size": "9kB"}
    settings["decontaminate"] = {"sources": [f"{data}/exam.jsonl"]}
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 30)
    monkeypatch.setattr("tokenmill.corpus.blocks.FRAME_BYTES", 1500)
    whole = build(f"{store}-whole", sources, **settings)
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", 80)
    grouped = build(store, sources, **settings)
    assert grouped.version == whole.version
    assert all(grouped.ran[stage] > 2 * whole.ran[stage] for stage in ("select", "shard"))
    assert build(store, sources, **settings).ran == {}
