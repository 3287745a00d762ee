"""`tokenmill init` writes a recipe that works."""

import gzip
import json

import pytest

from support.building import build_recipe
from support.corpora import delimited, jsonl, parquet, tar, texts, write
from tokenmill.recipe.files import load_recipe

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
    "a wrapper": ({"a.json": json.dumps({"v": "2", "rows": [{"text": t} for t in LINES]})}, LINES),
    "a wrapper with an unusual field": (
        {"a.json": json.dumps({"v": "2", "rows": [{"by": "me", "prose": t} for t in LINES]})},
        LINES,
    ),
    "lists of paragraphs": (
        {"a.jsonl": jsonl([{"by": "me", "paragraphs": LINES[:2]}] * 2)},
        ["\n".join(LINES[:2])] * 2,
    ),
    "no header": ({"a.csv": delimited(LINES).partition(b"\n")[2]}, LINES),
    "stray quotes": ({"a.tsv": 'id\ttext\n1\t"a b\n2\tc"\n'}, ['"a b', 'c"']),
    "backslashes": ({"a.csv": 'id,text\n1,"a \\"b\\" c"\n'}, ['a "b" c']),
    "a table in a text file": (
        {"a.txt": "id\tsentence\n" + "".join(f"{n}\tLine {n}.\n" for n in range(5))},
        [f"Line {n}." for n in range(5)],
    ),
    "pages": ({"a.html": "<p>One page.</p>", "b.html": "<p>Two.</p>"}, ["One page.", "Two."]),
    "words": ({"a.jsonl": jsonl([{"text": ["a", "b", "c", "d"]}])}, ["a b c d"]),
    "a small usual field": (
        {"a.jsonl": jsonl([{"body": "van", "ad": "A red van."}])},
        ["A red van."],
    ),
    "bare quotes": ({"a.csv": 'id,text\n1,a 5" nail\n2,"b, c"\n'}, ['a 5" nail', "b, c"]),
    "WikiExtractor": ({"wiki_00": '<doc id="1" title="A">\na\n</doc>\n'}, ["a"]),
    "Dolma": (
        {"documents/0.jsonl": jsonl(LINES), "attributes/q/0.jsonl": jsonl([{"id": "1", "q": [1]}])},
        LINES,
    ),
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


def test_it_prints_each_guess_and_the_first_documents(cli, data):
    write(
        data, {"a.parquet": parquet({"title": "t", "prose": text} for text in ["a \x1b b", *LINES])}
    )
    out = cli("init", data).out
    assert 'text_field: "prose"  # a guess' in out
    assert 'Document 1: "a \\u001b b"' in out
    piped = cli("init", data, "--output", "-")
    assert "Document 2: " in piped.err
    assert piped.out.startswith('name: "data"')


@pytest.mark.parametrize(
    ("files", "message", "settings", "documents"),
    [
        (
            {"a.txt": "café\nthé".encode("cp1252")},
            "not valid UTF-8. Set `encoding`",
            ["encoding=cp1252"],
            ["café", "thé"],
        ),
        (
            {"a.csv": b"text\n" + b"a\n" * 99 + b"caf\xe9"},
            "does not guess an encoding",
            ["encoding=cp1252"],
            [*"a" * 99, "café"],
        ),
        (
            {"a.jsonl": jsonl([{"question": "a b?", "answer": "c d."}])},
            'it has "question", "answer"',
            ["text_field=answer"],
            ["c d."],
        ),
        (
            {"a.jsonl": jsonl([{"hash": "ab" * 32, "tag": "x"}])},
            "Set text_field",
            ["text_field=tag"],
            ["x"],
        ),
        (
            {"a.csv": "a|b\nc|d\n"},
            "`header: false`",
            ["header=false", "delimiter=|", "text_field=2"],
            ["b", "d"],
        ),
        (
            {"a.tar": tar({"train.jsonl": jsonl(["a"]), "test.jsonl": jsonl(["b"])})},
            "`split: train`",
            ["split=train"],
            ["a", "b"],
        ),
    ],
    ids=["cp1252", "mostly ASCII", "two texts", "only ids", "unclear header", "packed splits"],
)
def test_a_real_doubt_stops_it_until_a_setting_is_given(
    cli, data, store, tmp_path, files, message, settings, documents
):
    write(data, files)
    err = cli("init", data, code=1).err
    assert message in err
    assert "--set KEY=VALUE" in err
    assert not (tmp_path / "recipe.yaml").exists()
    cli("init", data, *(f"--set={setting}" for setting in settings))
    built = build_recipe(store, tmp_path / "recipe.yaml")
    assert sorted(t for split in built.manifest["splits"] for t in built.texts(split)) == documents


@pytest.mark.parametrize("setting", ["encoding", "encodng=cp1252", "encoding=klingon"])
def test_a_wrong_setting_is_refused(cli, data, setting):
    assert "--set" in cli("init", write(data, {"a.txt": "a"}), "--set", setting, code=2).err


def test_each_path_gets_a_source_with_its_own_settings(cli, data, store, tmp_path):
    write(data, {"x/a.txt": "a\nb", "y/a.jsonl": jsonl([{"content": "c"}])})
    cli("init", data / "x/a.txt", data / "y/a.jsonl")
    sources = load_recipe(tmp_path / "recipe.yaml").sources
    assert [(s.name, s.documents, s.text_field) for s in sources] == [
        ("a", "line", None),
        ("a-2", None, "content"),
    ]


def test_the_files_of_a_shell_glob_share_a_source(cli, data, tmp_path):
    write(data, {f"{n}.jsonl": jsonl(["a"]) for n in range(20)})
    cli("init", *data.iterdir())
    assert [len(source.path) for source in load_recipe(tmp_path / "recipe.yaml").sources] == [20]


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        (["train.jsonl"], ["dev.jsonl"], ["test.jsonl"]),
        (["train/0.jsonl", "train/1.jsonl"], ["val.jsonl"], ["Test/0.jsonl"]),
        (
            [f"en/c4-train.0{n}.json" for n in range(3)],
            ["en/c4-validation.00.json"],
            ["x_test.json"],
        ),
        (["split=train/0.jsonl"], ["split=validation/0.jsonl"], ["split=test/0.jsonl"]),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
    ],
)
@pytest.mark.parametrize("one_by_one", [False, True])
def test_files_named_for_a_split_get_a_source_for_it(
    cli, data, store, tmp_path, train, validation, test, one_by_one
):
    names = [*train, *validation, *test]
    write(data, {name: name if name.endswith(".raw") else jsonl([name]) for name in names})
    cli("init", *([data / name for name in names] if one_by_one else [data]))
    assert "into train" not in (tmp_path / "recipe.yaml").read_text()
    built = build_recipe(store, tmp_path / "recipe.yaml")
    assert [built.texts(s) for s in ("train", "validation", "test")] == [train, validation, test]
    assert "into train" not in str(built.result.warnings)
