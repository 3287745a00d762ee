"""Recipes: what is refused, the schema, and the ones that ship."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest

from support.building import build_recipe
from support.corpora import jsonl, parquet, texts, write
from tokenmill import Recipe, UsageError
from tokenmill.recipe.files import load_recipe, parse

RECIPES = Path(__file__).parents[1] / "deployments" / "recipes"
SCHEMA = json.loads(files("tokenmill").joinpath("schema.json").read_text())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shardsize": 1}, 'unknown key "shardsize". Did you mean "shard_size"'),
        (
            {"sources": [{"path": "a", "textfield": "b"}]},
            r'sources\[0\]: unknown key "textfield". Did you mean "text_field"',
        ),
        ({"sources": []}, "sources: List should have at least 1"),
        ({"name": "../up"}, "cannot be a name"),
        ({"name": "\ud800"}, r'"\\ud800" cannot be a name'),
        ({"sources": ["\ud800"]}, "lone surrogate"),
        ({"tokenizer": {"load": "\ud800"}}, "lone surrogate"),
        ({"sources": [{"path": "a", "join": {"separator": "\ud800"}}]}, "lone surrogate"),
        ({"sources": [{"path": "a", "where": [{"field": "b", "value": "\ud800"}]}]}, "surrogate"),
        ({"shard_size": "big"}, '"big" is not a size'),
        ({"shard_size": 0}, "shard_size: it should be greater than 0"),
        ({"max_bad_records": "many"}, "a count such as 10"),
        ({"holdout": {"a": 0.5, "b": 0.5}}, "leave a share of the data for train"),
        (
            {"tokenizer": {"train": {"vocab_size": 260}}},
            "too small for 256 bytes and 5 special tokens. Use at least 261",
        ),
        (
            {"tokenizer": {"train": {"min_frequency": 0}}},
            "min_frequency: it should be greater than 0",
        ),
        (
            {"tokenizer": {"train": {"max_token_length": -1}}},
            "max_token_length: it should be greater",
        ),
        ({"tokenizer": {"train": {"split_pattern": "("}}}, "not a regular expression"),
        ({"tokenizer": {"train": {"split_pattern": "gpt3"}}}, "is not gpt2, gpt4 or"),
        ({"tokenizer": {"special_tokens": {"eos": "<x>", "pad": "<x>"}}}, '"<x>" is given twice'),
        ({"tokenizer": {"special_tokens": {"pad": "<x>"}}}, "needs the role eos"),
        ({"tokenizer": {"train": {}, "load": "gpt2"}}, "train or load, not both"),
        ({"sources": [{"path": "a", "encoding": "klingon"}]}, 'unknown encoding "klingon"'),
        (
            {"sources": [{"path": "a", "where": [{"field": "a", "op": "~", "value": 1}]}]},
            r"where\[0\].op",
        ),
    ],
)
def test_a_wrong_recipe_says_what_is_wrong(settings, message):
    with pytest.raises(UsageError, match=message):
        load_recipe({"name": "a", "sources": ["a"]} | settings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nsources: [\n", "line 3: not valid YAML"),
        ("name: a\nname: b\n", 'line 2.*duplicate key "name"'),
        ("name: a\nsources:\n\t- b\n", "Line 3 has a tab"),
        ("name:\xa0a\nsources: [b]\n", "Line 1 has a no-break space"),
        ("- a", "is not a recipe"),
        (b"name: \xe9", "line 1: not UTF-8"),
    ],
)
def test_a_wrong_file_names_its_line(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(write(tmp_path, {"r.yaml": content}) + "/r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_paths_start_at_the_recipes_folder(any_store, encoding):
    text = "name: a\r\nstore: out\r\nsources: [../data/*.txt, 's3://b/c']\r\nshard_size: 1.5MiB\r\n"
    recipe = load_recipe(
        write(f"{any_store}/recipes", {"r.yaml": text.encode(encoding)}) + "/r.yaml"
    )
    assert [source.path for source in recipe.sources] == [f"{any_store}/data/*.txt", "s3://b/c"]
    assert (recipe.store, recipe.shard_size) == (f"{any_store}/recipes/out", 1572864)


def test_the_schema_is_current_and_describes_every_key():
    assert Recipe.model_json_schema() == SCHEMA, "run make schema"
    for model in (SCHEMA, *SCHEMA["$defs"].values()):
        assert all("description" in field for field in model.get("properties", {}).values())


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_fit_the_schema(path):
    assert (
        list(jsonschema.Draft202012Validator(SCHEMA).iter_errors(parse(path.read_bytes(), "")))
        == []
    )


@pytest.fixture
def shipped(store, tmp_path):
    return lambda name: build_recipe(store, shutil.copy(RECIPES / f"{name}.yaml", tmp_path))


def test_the_stack(shipped, hub):
    rows = [
        {"content": f"# ﬁle {n}\n" + "x = 1\n" * 20_000 + text, "lang": "Python", "size": 1}
        for n, text in enumerate(texts(110))
    ]
    hub.commit(
        "bigcode/the-stack-smol-xs",
        {"data/python/data.json": jsonl(rows), "data/c/data.json": b"{}"},
    )
    built = shipped("the-stack")
    assert built.manifest["special_tokens"] == {
        "pad": "[PAD]",
        "unk": "[UNK]",
        "bos": "[BOS]",
        "eos": "[EOS]",
    }
    assert 12_000_000 - 125_000 < built.source["text_bytes_read"] <= 12_000_000
    validation = built.open()["validation"]
    assert 3 < validation.document_count < 20
    assert validation.tokens(0, validation.token_count).min() > 3
    assert built.reference().decode(validation.document(0).tolist()).startswith("# file")


def test_tiny_lm(shipped, data):
    write(data, {"a.jsonl": jsonl(texts(300))})
    built = shipped("tiny-lm")
    config = json.loads(
        built.read(built.manifest["tokenizer_path"].replace(".json", "_config.json"))
    )
    assert (built.manifest["vocab_size"], config["model_max_length"], config["eos_token"]) == (
        512,
        128,
        "<eos>",
    )
    assert built.manifest["special_token_ids"] == {"pad": 0, "unk": 1, "bos": 2, "eos": 3}
    assert {ids.index(3) - len(ids) for ids in built.documents()} == {-1}


def test_wikitext(shipped, hub):
    rows = {
        s: ["", f" = {s} = \n", "", f" An <unk> {s} . \n"] for s in ("train", "validation", "test")
    }
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in rows]}
        for name in ("wikitext-103-raw-v1", "wikitext-2-v1")
    ]
    stored = {
        f"{c['config_name']}/{s}-00000-of-00001.parquet": parquet(rows[s])
        for c in configs
        for s in rows
    }
    hub.commit("Salesforce/wikitext", stored, {"configs": configs})
    built = shipped("wikitext-103")
    assert built.manifest["special_token_ids"] == {"pad": 0, "bos": 1, "eos": 2, "unk": 3}
    for split in rows:
        assert built.texts(split) == [f"= {split} =", f"An <unk> {split} ."]
        assert {(ids[0], ids[-1]) for ids in built.documents(split)} == {(1, 2)}


def test_diffusion_lm(shipped, data):
    write(
        data,
        {"a.txt": "cafe\u0301 [MASK]\n" + "\n".join(" ".join(text.split()) for text in texts(50))},
    )
    built = shipped("diffusion-lm")
    assert built.manifest["special_token_ids"] == {
        "pad": 0,
        "unk": 1,
        "bos": 2,
        "eos": 3,
        "mask": 4,
    }
    assert built.reference().token_to_id("<|im_start|>") == 5
    assert (built.texts()[0], built.source["records_read"]) == ("café [MASK]", 51)


def test_fineweb_edu(shipped, pretrained, request):
    gpt2 = Path(pretrained("openai-community/gpt2"), "tokenizer.json").read_bytes()
    hub = request.getfixturevalue("hub")
    hub.commit("openai-community/gpt2", {"tokenizer.json": gpt2}, kind="models")
    rows = [
        {"text": text, "id": "<urn>", "url": "u", "score": 3.1}
        for text in ["Hello world", *texts(5000, words=3)]
    ]
    configs = [
        {"config_name": n, "data_files": [{"split": "train", "path": p}]}
        for n, p in (("default", "data/*/*"), ("sample-10BT", "sample/10BT/*"))
    ]
    hub.commit(
        "HuggingFaceFW/fineweb-edu",
        {"sample/10BT/000_00000.parquet": parquet(rows), "data/a/b.parquet": b""},
        {"configs": configs},
    )
    built = shipped("fineweb-edu")
    assert built.documents()[0] == [15496, 995, 50256]
    assert list(built.manifest["splits"]) == ["train", "validation"]


def test_what_looks_like_a_date_stays_as_it_is_written(tmp_path):
    where = "[{field: at, op: in, value: [2024-01-02, 2024-01-02 08:00:00]}]"
    (tmp_path / "r.yaml").write_text(f"name: 2024-01-02\nsources: [{{path: a, where: {where}}}]")
    recipe = load_recipe(tmp_path / "r.yaml")
    assert recipe.name == "2024-01-02"
    assert recipe.sources[0].where[0].value == ["2024-01-02", "2024-01-02 08:00:00"]
