"""A variant of a recipe: `extends`, `--set`, the shards that it shares, and `remove`."""

import json
import os

import pytest

from support.building import build, build_recipe, contents, flip, recipe_of
from support.chats import build_chats, chats
from support.corpora import jsonl, texts, write
from support.scoring import web
from tokenmill import UsageError, storage
from tokenmill.manage import leases
from tokenmill.recipe.files import load_recipe

BASE = """
name: base
sources:
  - name: web.v2
    path: data
    attributes: [q]
    buckets: {q: 2}
    steps: [c4, {python: {call: "f.py:f"}}]
  - books
tokenizer: {train: {vocab_size: 500, min_frequency: 3}}
steps: [gopher_quality, {top: {by: gopher_quality.words, share: 0.5}}]
mixture: [{tokens: 1M, weights: {web.v2: 1}}]
"""


def test_mappings_merge_sources_merge_by_name_and_paths_start_at_their_own_file(tmp_path):
    variant = """
extends: middle.json
name: data
sources: [{name: web.v2, buckets: {q: [0.5]}}, {name: source-2, max_bytes: 1kB}, {path: data}]
steps: []
mixture: {repeat: {web.v2: {q: [0, 1]}}}
"""
    middle = '{"extends": "../a/base.yaml", "tokenizer": {"train": {"vocab_size": 600}}}'
    write(tmp_path, {"a/base.yaml": BASE, "b/middle.json": middle, "b/v.yaml": variant})
    recipe = load_recipe(tmp_path / "b/v.yaml")
    first, books, _ = recipe.sources
    assert [s.path for s in recipe.sources] == [
        f"{tmp_path}/{p}" for p in ("a/data", "a/books", "b/data")
    ]
    assert (first.buckets, first.steps[1].python.call) == ({"q": [0.5]}, f"{tmp_path}/a/f.py:f")
    assert (recipe.name, recipe.steps, books.max_bytes) == ("data", [], 1000)
    assert (recipe.tokenizer.train.vocab_size, recipe.tokenizer.train.min_frequency) == (600, 3)
    assert (recipe.mixture[0].tokens, recipe.mixture[0].repeat) == (
        10**6,
        {"web.v2": {"q": [0, 1]}},
    )
    assert load_recipe({"extends": tmp_path / "b/v.yaml"}) == recipe


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.yaml": "extends: b.yaml", "b.yaml": "extends: a.yaml"}, "extends leads back to"),
        ({"a.yaml": "extends: b.yaml"}, r"a.yaml: extends: .*b.yaml"),
        ({"a.yaml": "extends: [b.yaml]"}, "give the path of one recipe file"),
        ({"a.yaml": "extends: b.yaml", "b.yaml": "[1]"}, "not a mapping"),
        ({"a.yaml": "extends: b.yaml", "b.yaml": "x: &x [*x]"}, "at most 1,000,000 values"),
    ],
)
def test_a_wrong_base_is_named(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(f"{write(tmp_path, files)}/a.yaml")


def test_set_reaches_any_key(tmp_path, monkeypatch):
    write(tmp_path, {"a/base.yaml": BASE})
    monkeypatch.chdir(tmp_path)
    settings = [
        *("name=trial", "dedup.near=0.7", "steps.top.share=10%", "sources[1].path=other"),
        *("sources.web.v2.steps.c4.min_sentences=null", "steps.0.gopher_quality.min_words=7"),
        "mixture.repeat.web.v2={q: [1, 2]}",
    ]
    more = ["mixture.weights.web.v2=3", "sources.0.buckets.c4.sentences=2"]
    recipe = load_recipe("a/base.yaml", [*settings, *more])
    assert recipe.mixture[0].repeat == {"web.v2": {"q": [1, 2]}}
    assert recipe.sources[0].buckets == {"c4.sentences": 2, "q": 2}
    assert (recipe.name, recipe.dedup.near, recipe.steps[1].top.share) == ("trial", 0.7, 0.1)
    assert (recipe.sources[1].path, recipe.mixture[0].weights) == (
        f"{tmp_path}/other",
        {"web.v2": 3},
    )
    assert recipe.sources[0].steps[0].c4.min_sentences is None
    assert recipe.steps[0].gopher_quality.min_words == 7
    for wrong, message in (
        ("sources.wbe.split=a", 'which has "web.v2", "source-2"'),
        ("name", "KEY=VALUE"),
        ("nmae=a", 'Did you mean "name"'),
    ):
        with pytest.raises(UsageError, match=message):
            load_recipe("a/base.yaml", [wrong])


def test_a_shard_of_another_dataset_is_linked_and_outlives_it(any_store, data, cli, tmp_path):
    first = build(any_store, write(data, {"a.jsonl": jsonl(texts(200))}), shard_size="10kB")
    recipe = f"{{name: test, sources: [data], holdout: {{}}, shard_size: 10kB, store: '{any_store}'"
    write(tmp_path, {"r.yaml": recipe + ", tokenizer: {train: {vocab_size: 400}}}"})
    assert cli("plan", "r.yaml", "--set", "name=b", "--json").json["encode"]["shards"] == 0
    stages = cli("build", "r.yaml", "--set", "name=b", "--json").json["stages"]
    count = len(first.shards())
    assert (stages["encode"]["ran"], stages["encode"]["reused"]) == (0, count)
    assert stages["validate"]["ran"] == count > 3
    if not any_store.startswith("s3"):
        assert os.stat(f"{first.folder}/{first.shards()[0]['path']}").st_nlink == 2
    cli("remove", first.folder, "--delete")
    cli("gc", any_store, "--grace-days", 0, "--delete")
    cli("verify", f"{any_store}/datasets/b")
    assert "encode" not in build(any_store, data, shard_size="10kB", name="c").ran


def test_masks_are_linked_and_a_damaged_shard_is_not(tmp_path):
    first = build_chats(tmp_path, chats(20))
    second = build_chats(tmp_path, chats(20), name="second")
    assert ("encode" in second.ran, second.shards()) == (False, first.shards())
    for built in (first, second):
        flip(f"{built.folder}/{built.shards()[0]['path']}")
    third = build_chats(tmp_path, chats(20), name="third")
    assert (third.ran["encode"], third.shards()) == (1, first.shards())
    assert "was taken from the dataset second" in third.result.warnings[0]


def test_remove_shows_first_and_leaves_what_is_not_the_datasets(any_store, data, cli):
    write(data, {"a.jsonl": jsonl([*texts(20), ""])})
    built, other = (build(any_store, data, name=name) for name in ("a", "ab"))
    storage.write(f"{built.folder}/notes.txt", b"mine")
    before = contents(any_store)
    shown = cli("remove", built.folder, "--json").json
    assert (shown["removed"], shown["foreign"], contents(any_store)) == (
        False,
        ["notes.txt"],
        before,
    )
    cli("remove", built.folder, "--delete")
    assert before.keys() - contents(any_store).keys() == {file["path"] for file in shown["files"]}
    assert contents(built.folder) == {"notes.txt": b"mine"}
    assert not contents(any_store, "/work/reports/a/")
    cli("verify", other.folder)
    assert build(any_store, data, name="a").result.status == "published"


def test_remove_refuses_what_may_be_in_use(store, data, cli):
    built = build(store, write(data, {"a.jsonl": jsonl(texts(20))}))
    assert "not a dataset" in cli("remove", store, "--delete", code=2).err
    assert "whole dataset" in cli("remove", built.open().url, "--delete", code=2).err
    with leases.lease(store, "test"):
        assert "being written" in cli("remove", built.folder, "--delete", code=1).err
    cli("pin", built.folder, built.version)
    assert "pinned" in cli("remove", built.folder, "--delete", code=1).err
    cli("pin", built.folder, built.version, "--remove")
    cli("rollback", built.folder, built.version, "--hold")
    assert "is held" in cli("remove", built.folder, "--delete", code=1).err
    cli("rollback", built.folder, "--release")
    cli("remove", built.folder, "--delete")
    assert not os.path.exists(built.folder)


@pytest.mark.flows
def test_an_extended_recipe_with_every_kind_of_job_runs_in_processes(
    prefect_url, data, cli, tmp_path
):
    steps = [
        {"python": {"call": "f.py:f", "args": {"word": "law"}}},
        {"where": [{"field": "topic", "op": "in", "value": ["law", "news"]}]},
        {"top": {"by": "score", "share": 0.8, "unless": {"field": "is_law", "value": True}}},
    ]
    source = web(data, buckets={"score": 2, "topic": "values"})
    mixture = {"tokens": 1000, "weights": {"web": 1}, "repeat": {"web": {"topic": {"law": 2}}}}
    base = recipe_of(source, steps=steps, mixture=mixture)
    code = "def f(d, word):\n    d.attributes['is_law'] = d.attributes['topic'] == word"
    write(
        tmp_path,
        {"a/base.json": json.dumps(base), "a/f.py": code, "v.yaml": "extends: a/base.json"},
    )
    built = cli("build", "v.yaml", "--executor", "processes", "--store", "s", "--json").json
    assert built["version"] == build_recipe(tmp_path / "t", tmp_path / "a/base.json").version
