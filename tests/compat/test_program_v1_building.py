"""A program that builds datasets with release 0.1.0. It must keep working as it is.

The recipe keys that are not used here are in the recipes of inputs/, which test_store_v1.py builds.
"""

import hashlib
import json
from pathlib import Path

import pytest
import s3fs

import tokenmill

CURRENT = "1cb5fbdcc5005524dfa571bfb8b51136ca271dd7067b5d45803e2410ddc80095"
STAGES = ("fetch", "extract", "select", "train", "shard", "encode", "validate", "publish")
FIGURES = {"seconds": object, "ran": int, "reused": int}
TRAINING_FLAGS = ["--vocab-size", 280, "--min-frequency", 3, "--max-token-length", 4]


def texts(result, split="train"):
    part = tokenmill.open_dataset(result.manifest)[split]
    tokenizer = tokenmill.load_tokenizer(result.manifest)
    documents = map(part.document, range(part.document_count))
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in documents]


def jsonl(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def recipe_of(*sources, **settings):
    small = {"name": "small", "tokenizer": {"train": {"vocab_size": 261}}, "holdout": {}}
    return small | {"sources": list(sources)} | settings


def test_init_writes_a_recipe_that_can_be_planned(cli, inputs, tmp_path):
    cli("init", inputs / "stories")
    cli("init", inputs / "stories" / "first.jsonl", inputs / "stories/m*", "--output", "two.yaml")
    for recipe, files in [
        ("recipe.yaml", ["draft.jsonl", "first.jsonl", "more.jsonl"]),
        ("two.yaml", ["first.jsonl", "more.jsonl"]),
    ]:
        assert [item["file"] for item in cli("plan", recipe, "--json").json["fetch"]] == files
    assert "sources:" in cli("init", inputs / "stories", "--output", "-").out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["recipe.yaml", "two.yaml"]


def test_plan_says_what_a_build_would_do(cli, frozen, inputs, assert_holds):
    plan = ["plan", inputs / "stories.yaml", "--store", frozen, "--json"]
    first = {"source": "web", "file": "first.jsonl", "size": 2782, "reason": str}
    released = {
        "dataset": str(frozen / "datasets" / "stories"),
        "version": CURRENT,
        "held": False,
        "fetch": [first, dict, dict, dict],
        "tokenizer": {"action": "keep", "reason": str},
        "encode": {"shards": int, "of": 3, "exact": False, "reason": str},
    }
    assert_holds(cli(*plan, "--refresh").json, released)
    for flags, action in [
        (["--retrain"], "train"),
        (TRAINING_FLAGS, "train"),
        (["--tokenizer", inputs / "tokenizer.json"], "load"),
    ]:
        assert cli(*plan, *flags).json["tokenizer"]["action"] == action
    assert cli(*plan, "--name", "other").json["version"] is None


def test_the_store_comes_from_the_flag_the_recipe_the_variable_or_the_default(
    cli, inputs, tmp_path, monkeypatch
):
    def store_of(*flags, **settings):
        (inputs / "recipe.json").write_text(json.dumps(recipe_of("notes.txt", **settings)))
        return Path(cli("plan", inputs / "recipe.json", *flags, "--json").json["dataset"]).parents[
            1
        ]

    assert store_of() == tmp_path / "tokenmill-store"
    monkeypatch.setenv("TOKENMILL_STORE", str(tmp_path / "variable"))
    assert store_of() == tmp_path / "variable"
    assert store_of(store="recipe") == inputs / "recipe"
    assert store_of("--store", "flag", store="recipe") == tmp_path / "flag"


def test_build_takes_paths_and_flags_and_diff_shows_what_they_changed(
    cli, inputs, tmp_path, assert_holds
):
    folder = tmp_path / "store" / "datasets" / "tales"
    tales = inputs / "tales.txt"
    tales.write_text(tales.read_text().replace("<|endoftext|>", ""))  # It would need `documents`.
    build = ["build", inputs / "tales.txt", "--name", "tales", "--store", "store", "--json"]
    first = cli(*build, *TRAINING_FLAGS, "--executor", "threads", "--workers", 2, "-v").json
    dataset = tokenmill.open_dataset(folder)
    released = {
        "manifest": str(folder / "manifest.json"),
        "version": dataset.version,
        "status": "published",
        "report": str(folder / "reports" / f"{dataset.version}.html"),
        "warnings": list,
        "stages": dict.fromkeys(STAGES, FIGURES | {"reused": 0}),
    }
    assert_holds(first, released)
    assert all(stage["ran"] >= 1 for stage in first["stages"].values())
    assert Path(first["report"]).is_file()
    training = {"vocab_size": 280, "min_frequency": 3, "max_token_length": 4}
    assert_holds(dataset.manifest["recipe"]["tokenizer"]["train"], training)

    (inputs / "tales.txt").write_text("Shorter.")
    flags = ["--tokenizer", inputs / "tokenizer.json", "--retrain", "--refresh", "--repair"]
    assert cli(*build, *flags, "--allow-shrink", "--verbose").json["status"] == "published"
    loaded = hashlib.sha256((inputs / "tokenizer.json").read_bytes()).hexdigest()
    changes = {
        "tokenizer": {"old": dataset.tokenizer_sha256, "new": loaded},
        "settings": {"tokenizer.train.vocab_size": {"old": 280, "new": None}},
        "sources": {"source-1": {"changed": ["tales.txt"]}},
    }
    assert_holds(cli("diff", folder, "--json").json, changes)


@pytest.mark.flows
def test_train_tokenizer_saves_one_and_publishes_nothing(cli, inputs, tmp_path, assert_holds):
    command = ["train-tokenizer", inputs / "stories" / "m*.jsonl", "--store", "store", "--json"]
    flags = ["--name", "n", "--executor", "auto", "--workers", 1, "--retrain", "--refresh", "-v"]
    found = cli(*command, "--output", "out", *flags, *TRAINING_FLAGS).json
    released = {
        "output": str(tmp_path / "out"),
        "sha256": tokenmill.load_tokenizer(tmp_path / "out").sha256,
        "vocab_size": 280,
        "special_token_ids": {"pad": 0, "unk": 1, "bos": 2, "eos": 3, "mask": 4},
        "stages": dict.fromkeys(STAGES[:4], FIGURES),
        "warnings": [],
    }
    assert_holds(found, released)
    assert not (tmp_path / "store" / "datasets").exists()
    loaded = cli(*command, "--output", "loaded", "--tokenizer", "out").json
    assert loaded["sha256"] == found["sha256"]


def test_build_in_python_refreshes_repairs_guards_against_shrinking_and_holds(cli, data, store):
    (data / "a.txt").write_text("A document of some length.")
    recipe = tokenmill.Recipe(**recipe_of(str(data)))
    first = tokenmill.build(recipe, store=store, executor="threads", workers=1)
    assert isinstance(first, tokenmill.BuildResult)
    assert (first.status, first.warnings) == ("published", [])
    assert Path(first.report).name == f"{first.version}.html"

    (shard,) = Path(store).glob("datasets/small/shards/*.bin")
    shard.write_bytes(b"\x09\x00" + shard.read_bytes()[2:])
    fixed = tokenmill.build(recipe, store=store, retrain=True, refresh=True, repair=True)
    assert (fixed.version, fixed.stages["fetch"]["ran"]) == (first.version, 1)
    assert texts(fixed) == ["A document of some length."]

    (data / "a.txt").write_text("Less.")
    with pytest.raises(tokenmill.InputError):
        tokenmill.build(recipe, store=store)
    cli("rollback", first.manifest, first.version, "--hold")
    held = tokenmill.build(recipe, store=store, allow_shrink=True)
    assert (held.status, held.version) == ("held", first.version)


def test_the_keys_for_reading_filtering_and_sharding_give_these_documents(data, store):
    tests = [("==", 5), ("!=", 1), ("<", 9), ("<=", 8), (">", 2), (">=", 4)]
    tests += [("in", [1, 2, 3, 4, 5, 8, 9]), ("not in", [4, 8])]
    scores = jsonl(*({"text": f"Score {n}.", "meta": {"score": n}} for n in range(10)))
    (data / "scores.jsonl").write_bytes(scores + b"broken\n")
    (data / "rows.csv").write_text('id|text\n1|"one\n2|two"\n3|three\n')
    (data / "lines.txt").write_bytes(b'{"text": "Not parsed."}\r\n')
    (data / "exam.txt").write_text("not parsed")
    where = [{"field": "meta.score", "op": op, "value": value} for op, value in tests]
    recipe = recipe_of(
        {"path": data / "scores.jsonl", "format": "json", "where": where, "max_length": "1KiB"},
        {"path": data / "rows.csv", "format": "csv", "delimiter": "|", "quoting": False}
        | {"join": {"rows": 2}},
        {"path": data / "lines.txt", "format": "text", "keep_crlf": True},
        store=store,
        framing="bos",
        shard_size="1MB",
        max_bad_records="10%",
        decontaminate={"sources": [data / "exam.txt"], "words": 2, "action": "count"},
    )
    result = tokenmill.build(recipe)
    assert texts(result) == ["Score 5.", '"one\ntwo"', "three", '{"text": "Not parsed."}\r\n']
    dataset = tokenmill.open_dataset(result.manifest)
    sources = {source["name"]: source for source in dataset.manifest["sources"]}
    assert sources["source-1"]["dropped"] == {"bad": 1, "filtered": 9}
    assert sources["source-3"]["counted"] == {"contaminated": 1}
    assert dataset["train"].document(0)[0] == dataset.special_tokens.id("bos")
    assert dataset.manifest["recipe"]["shard_size"] == 10**6
    reject = json.loads(
        (Path(result.manifest).parent / dataset.manifest["rejects_path"]).read_text()
    )
    assert {"source": "source-1", "file": "scores.jsonl", "line": 11}.items() <= reject.items()


def test_sources_come_from_urls_and_the_hub(site, hub, data, store):
    site.files = {"/a.txt": b"From a list.", "/b.txt": b"From a URL."}
    digests = {name: hashlib.sha256(text).hexdigest() for name, text in site.files.items()}
    (data / "urls").write_text(f"# One file\n{site.url}/a.txt {digests['/a.txt']}\n")
    names = ["en/train.jsonl", "en/test.jsonl", "extra/a.jsonl"]
    splits = [{"split": split, "path": f"en/{split}.jsonl"} for split in ("train", "test")]
    card = {"configs": [{"config_name": "en", "data_files": splits}]}
    commit = hub.commit("org/set", {n: jsonl({"text": n}) for n in names}, card, revision="v1")
    recipe = recipe_of(
        {"url_list": data / "urls"},
        {"path": f"{site.url}/b.txt", "sha256": digests["/b.txt"]},
        {"hub": {"dataset": "org/set", "config": "en", "split": "test", "revision": "v1"}},
        {"hub": {"dataset": "org/set", "files": "extra/*.jsonl"}},
    )
    result = tokenmill.build(recipe, store=store)
    assert texts(result) == ["From a list.", "From a URL.", "en/test.jsonl", "extra/a.jsonl"]
    assert tokenmill.open_dataset(result.manifest).manifest["sources"][2]["revision"] == commit


def test_a_source_has_its_own_endpoint_and_profile(s3, s3_server, store, tmp_path, monkeypatch):
    bucket = s3fs.S3FileSystem(endpoint_url=s3_server.url, skip_instance_cache=True)
    bucket.pipe(f"{s3}/a.txt", b"From S3.")
    keys = tmp_path / "keys"
    keys.write_text("[other]\naws_access_key_id=dummy\naws_secret_access_key=dummy-secret\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    recipe = recipe_of({"path": s3, "endpoint": s3_server.url, "profile": "other"})
    assert texts(tokenmill.build(recipe, store=store)) == ["From S3."]


def test_a_single_writer_may_use_s3_without_conditional_writes(s3, proxy, data, monkeypatch):
    proxy.choose = lambda request: (
        "501" if request.headers["If-Match"] or request.headers["If-None-Match"] else None
    )
    (data / "a.txt").write_text("To S3.")
    with pytest.raises(tokenmill.StorageError):
        tokenmill.build(recipe_of(data), store=s3)
    monkeypatch.setenv("TOKENMILL_SINGLE_WRITER", "1")
    assert texts(tokenmill.build(recipe_of(data), store=s3)) == ["To S3."]


@pytest.mark.flows
def test_a_failing_server_is_given_up_after_the_retry_time(site, store, monkeypatch):
    site.files["/a.txt"], site.script = b"a", [(503, {})] * 8
    monkeypatch.setenv("TOKENMILL_RETRY_SECONDS", "0.01")
    with pytest.raises(tokenmill.StorageError):
        tokenmill.build(recipe_of(f"{site.url}/a.txt"), store=store)


def test_bad_data_exits_with_1_and_a_wrong_recipe_with_2(cli, data, tmp_path):
    (data / "a.jsonl").write_bytes(jsonl({"text": "Good."}) + b"broken\n")
    assert "a.jsonl" in cli("build", data, code=1).err
    (tmp_path / "recipe.yaml").write_text("name: a\nsources: [data]\nunknown_key: 1\n")
    assert "unknown_key" in cli("build", "recipe.yaml", code=2).err
    with pytest.raises(tokenmill.UsageError):
        tokenmill.build("recipe.yaml")


def test_a_file_with_another_hash_is_an_input_error(data, store):
    (data / "a.txt").write_text("a")
    with pytest.raises(tokenmill.InputError):
        tokenmill.build(recipe_of({"path": data, "sha256": {"a.txt": "0" * 64}}), store=store)


@pytest.mark.flows
def test_allow_lists_refuse_what_they_do_not_name(cli, inputs, data, store, site, monkeypatch):
    monkeypatch.setenv("TOKENMILL_ALLOW_SOURCES", f"s3://tests/open,{inputs}")
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", store)
    monkeypatch.setenv("TOKENMILL_ALLOW_EXECUTORS", "tcp://127.0.0.1:9")
    recipe, scheduler = inputs / "stories.yaml", site.url.replace("http", "tcp")
    assert cli("plan", recipe, "--store", store, "--json").json["fetch"]
    assert "TOKENMILL_ALLOW_SOURCES" in cli("plan", data, "--store", store, code=2).err
    assert "TOKENMILL_ALLOW_STORES" in cli("plan", recipe, "--store", data, code=2).err
    refused = cli("build", recipe, "--store", store, "--executor", scheduler, code=2)
    assert "TOKENMILL_ALLOW_EXECUTORS" in refused.err
