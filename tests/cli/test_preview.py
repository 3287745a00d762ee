"""`tokenmill preview`."""

import gzip
import json

import pytest

from support.building import build, recipe_of
from support.cleaning import article
from support.corpora import jsonl, parquet, texts, write

STEPS = ["gopher_quality", {"redact": ["email"]}]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_it_shows_what_a_build_would_keep_drop_and_change(cli, data, tmp_path):
    documents = [article(0), "Short \x1b[31m.", article(1) + " Ask me@home.test now."]
    write(data, {f"{n}.jsonl": jsonl([text]) for n, text in enumerate(documents)})
    source = {"name": "web", "path": str(data), "steps": STEPS}
    write(tmp_path, {"r.json": json.dumps(recipe_of(source))})
    out = cli("preview", "r.json", "--output", "out").out
    assert "web: 3 documents from 3 of 3 files" in out
    assert "gopher_quality:too_few_words dropped 1, such as 1.jsonl, record 1" in out
    assert "Ask email@example.com now." in out
    assert "\x1b" not in out
    assert not (tmp_path / "tokenmill-store").exists()
    built = build(tmp_path / "store", source)
    assert [record["text"] for record in records(tmp_path / "out/kept.jsonl")] == built.texts()
    (dropped,) = records(tmp_path / "out/dropped.jsonl")
    assert (dropped["reason"], dropped["file"]) == ("gopher_quality:too_few_words", "1.jsonl")
    shown = cli("preview", "r.json", "--json").json["sources"][0]["steps"]
    for step, published in zip(shown, built.source["steps"], strict=True):
        assert all(step[key] == published[key] for key in published.keys() - {"sha256"})


@pytest.mark.parametrize(
    "pack",
    [jsonl, parquet, lambda rows: gzip.compress(jsonl(rows), 1)],
    ids=["jsonl", "parquet", "gz"],
)
def test_the_estimate_is_near_the_tokens_of_a_build(cli, data, tmp_path, small_tokenizer, pack):
    write(data, {f"{n}": pack(texts(9000, n)) for n in range(2)})
    source = {"path": str(data), "steps": [{"drop_matching": {"pattern": r"^Text \d-\d*[0-4]:"}}]}
    write(tmp_path, {"r.json": json.dumps(recipe_of(source, tokenizer=small_tokenizer))})
    found = cli("preview", "r.json", "--json", "--documents", 700).json
    built = build(tmp_path / "store", source, tokenizer=small_tokenizer)
    assert found["sources"][0]["documents"] == 700
    assert 0.8 < found["estimated_tokens"] / built.manifest["splits"]["train"]["token_count"] < 1.2
