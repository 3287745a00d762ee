"""`tokenmill init` writes a recipe that works."""

import gzip

import pytest

from support.building import build_recipe
from support.corpora import delimited, jsonl, parquet, tar, texts, write

LINES = [" ".join(text.split()) for text in texts(30, words=5)]
CASES = {
    "jsonl": ({"a.jsonl.gz": gzip.compress(jsonl({"content": text} for text in LINES))}, LINES),
    "unclear field": (
        {"a.parquet": parquet({"title": "t", "n": 1, "prose": text} for text in LINES)},
        LINES,
    ),
    "csv": ({"a.csv": delimited(LINES, ";").replace(b"id;text", b"id;review", 1)}, LINES),
    "lines": (
        {"a.txt": "\n".join(text.replace("<", "") for text in LINES)},
        [text.replace("<", "") for text in LINES],
    ),
    "paragraphs": ({"a.txt": "a\nb\n\nc\nd\n"}, ["a\nb", "c\nd"]),
    "separator": ({"a.txt": "a\nb<|endoftext|>c"}, ["a\nb", "c"]),
    "files": ({f"{n:02}.txt": f"{n}\nb" for n in range(12)}, [f"{n}\nb" for n in range(12)]),
    "latin-1": ({"a.txt": "café\nthé".encode("latin-1")}, ["café", "thé"]),
    "code": ({"a.tar": tar({"a.py": b"a", "b.py": b"b", "c.png": b"\0"})}, ["a", "b"]),
    "a small repository": (
        {"package.json": '{"name": "p", "main": "a.js"}', "a.js": "a", "README.md": "b"},
        ['{"name": "p", "main": "a.js"}', "a", "b"],
    ),
    "a packed repository": (
        {"a.tar": tar({"settings.json": b'{"a": 1}', "a.js": b"a = 1", "README.md": b"b"})},
        ['{"a": 1}', "a = 1", "b"],
    ),
    "data with its scripts": ({"a.jsonl": jsonl(LINES), "get.sh": "a", "fix.py": "b"}, LINES),
    "packed data with a script": (
        {"a.tar": tar({"a.jsonl": jsonl(LINES), "load.py": b"a"})},
        [*LINES, "a"],
    ),
    "a stray mark": (
        {f"{n:02}.md": "<s>1</s> <s>2</s>" if n == 3 else "a" for n in range(12)},
        ["<s>1</s> <s>2</s>", *"a" * 11],
    ),
    "two encodings": ({"a.txt": "café".encode("cp1252"), "b.txt": "thé"}, ["café", "thé"]),
    "a bad record": ({"a.jsonl": jsonl(LINES) + b"{\n"}, LINES),
    "odd name": ({'a: "b" #\n🙂\x1b\u2028.jsonl': jsonl(LINES)}, LINES),
}


@pytest.mark.parametrize("case", CASES)
def test_the_recipe_builds_the_documents(cli, data, store, tmp_path, case):
    files, documents = CASES[case]
    write(data, files)
    cli("init", data if len(files) > 1 else data / next(iter(files)))
    built = build_recipe(store, tmp_path / "recipe.yaml")
    assert sorted(
        text for split in built.manifest["splits"] for text in built.texts(split)
    ) == sorted(documents)
    assert "# " in (tmp_path / "recipe.yaml").read_text()


def test_a_recipe_beside_the_data_is_not_read_as_data_or_overwritten(cli, store, tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(LINES)})
    assert "would be read as data" in cli("init", ".", "--output", "mine.yaml", code=2).err
    cli("init", ".")
    assert "recipe.yaml exists" in cli("init", ".", code=2).err
    assert build_recipe(store, tmp_path / "recipe.yaml").source["records_read"] == 30


def test_a_file_that_cannot_be_read_is_named(cli, data):
    write(data, {"a.jsonl": jsonl(LINES), "b.jsonl.gz": gzip.compress(jsonl(LINES))[:-9]})
    assert "Error: b.jsonl.gz: this gzip file is cut off" in cli("init", data, code=1).err
