"""Sources on the Hub: which files make which split, and at which commit."""

import pytest

from support.building import build, extracted
from support.corpora import jsonl, parquet
from tokenmill import InputError, StorageError
from tokenmill.storage import faults as retry

CARD = {
    "configs": [
        {
            "config_name": "en",
            "default": True,
            "data_files": [
                {"split": s, "path": f"en/{s}-*"} for s in ("train", "validation", "test")
            ],
        },
        {"config_name": "de", "data_dir": "de", "data_files": ["a.parquet", "b.parquet"]},
    ]
}
CARD_FILES = [
    "en/train-0.parquet",
    "en/train-1.parquet",
    "en/validation-0.parquet",
    "en/test-0.parquet",
    "de/a.parquet",
    "de/b.parquet",
]


def commit(hub, paths, card=None, **options):
    files = {path: (parquet if path.endswith(".parquet") else jsonl)([path]) for path in paths}
    return hub.commit("org/set", files, card, **options)


def splits(store, **settings):
    built = build(store, {"hub": {"dataset": "org/set", **settings}}, holdout=None)
    return {split: built.texts(split) for split in built.manifest["splits"]}


def test_a_hub_dataset_follows_its_card_and_keeps_its_splits(store, hub):
    commit(hub, CARD_FILES, CARD)
    assert splits(store) == {
        "train": CARD_FILES[:2],
        "validation": [CARD_FILES[2]],
        "test": [CARD_FILES[3]],
    }
    assert splits(store, config="de") == {"train": CARD_FILES[4:]}
    assert splits(store, split="test") == {"train": [CARD_FILES[3]]}
    assert splits(store, files="*/a.*") == {"train": ["de/a.parquet"]}


@pytest.mark.parametrize(
    "layout",
    [
        {
            "train": ["data/train-00000-of-00002.parquet", "data/train-00001-of-00002.parquet"],
            "extra": ["data/extra-00000-of-00001.parquet"],
        },
        {
            "train": ["training/a.jsonl"],
            "validation": ["dev/a.jsonl"],
            "test": ["eval/train.jsonl"],
        },
        {"train": ["my_train1.jsonl"], "validation": ["my.valid.jsonl"], None: ["contest.jsonl"]},
        {
            "train": ["a.parquet", "latest/b.parquet"],
            None: ["a.jsonl", "load.py", "dataset_infos.json"],
        },
        {"train": ["train.jsonl"], None: ["meta/a.parquet", "meta/b.parquet"]},
        {"train": ["train-00000-of-00001.jsonl"], "test": ["test.parquet"]},
        {"train": ["part-00000-of-00002.jsonl", "part-00001-of-00002.jsonl"]},
    ],
)
def test_without_a_card_the_hubs_naming_rules_apply(store, hub, layout):
    commit(hub, [path for paths in layout.values() for path in paths])
    assert splits(store) == {split: paths for split, paths in layout.items() if split}


def test_the_name_of_a_configs_folder_is_no_split(store, hub):
    files = ["self-training/train.jsonl", "self-training/test.jsonl"]
    wanted = {"train": files[:1], "test": files[1:]}
    commit(hub, files)
    assert splits(store, config="self-training") == splits(store, files="self-*/*") == wanted
    commit(hub, files, {"configs": [{"config_name": "a", "data_dir": "self-training"}]})
    assert splits(store) == wanted


def test_hub_files_reads_all_that_it_matches(store, hub):
    files = ["data/books.jsonl", "data/train-00000-of-00001.jsonl", "data/test.jsonl"]
    commit(hub, files)
    assert splits(store, files="data/*.jsonl") == {"train": files[:2], "test": files[2:]}


def test_a_cards_glob_matches_only_data_files(store, hub):
    card = {"configs": [{"config_name": "default", "data_files": "partial/*"}]}
    commit(hub, ["partial/a.jsonl", "partial/old/a.jsonl", "partial/make.py"], card)
    assert splits(store) == {"train": ["partial/a.jsonl"]}


def test_the_hubs_conversion_keeps_every_split(store, hub):
    wanted = {name: [f"all/{name}/0000.parquet"] for name in ("train", "train_sft", "unsupervised")}
    commit(hub, [path for (path,) in wanted.values()], revision="refs/convert/parquet")
    assert splits(store, revision="refs/convert/parquet") == wanted


def test_the_commit_is_pinned_and_unchanged_files_are_not_fetched_again(store, hub):
    first = commit(hub, ["a.parquet"])
    source = {"hub": {"dataset": "org/set"}}
    assert build(store, source).source["revision"] == first
    second = commit(hub, ["a.parquet", "b.parquet"])
    assert build(store, source).source["revision"] == second
    fetched = [path.partition("/resolve/")[2] for path in hub.downloads() if "/resolve/" in path]
    assert fetched == [f"{first}/a.parquet", f"{second}/b.parquet"]
    assert splits(store, revision=first) == {"train": ["a.parquet"]}


def test_a_hub_file_is_checked_against_its_hash(store, hub):
    commit(hub, ["a.parquet"])
    hub.files = {path: data[::-1] for path, data in hub.files.items()}
    with pytest.raises(InputError, match=r"a.parquet has the SHA-256"):
        splits(store)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"config": "fr"}, 'no config "fr". Set hub.config to one of "en", "de"'),
        ({"split": "dev"}, 'no split "dev". It has "train", "validation", "test"'),
        ({"revision": "refs/convert/parquet"}, "partial, and holds only the first 5 GB"),
        ({"revision": "nope"}, "hf://datasets/org/set@nope: it does not exist"),
        ({"files": "*.csv"}, "no data files that match"),
    ],
)
def test_hub_faults(store, hub, settings, message):
    commit(hub, CARD_FILES, CARD)
    commit(hub, ["default/partial-train/0000.parquet"], revision="refs/convert/parquet")
    with pytest.raises((InputError, StorageError), match=message):
        splits(store, **settings)


def test_a_large_repository_is_read_whole_with_a_call_for_each_page(store, hub):
    wanted = [f"en/{number:03}.jsonl" for number in range(120)]
    commit(hub, [*wanted, *(f"de/{number}.jsonl" for number in range(200))])
    assert extracted(store, {"hub": {"dataset": "org/set", "config": "en"}}) == wanted
    assert len(hub.api_calls()) == 1 + 3 + 1  # the commit, the folder's pages and the root


@pytest.mark.parametrize(
    ("settings", "listed"),
    [
        ({}, {"en?recursive=false", "?recursive=false"}),
        ({"files": "de"}, {"de?recursive=true"}),
        ({"files": "de/*"}, {"de?recursive=true"}),
        ({"files": "de/a.parquet"}, {"de/a.parquet?recursive=true", "de?recursive=false"}),
    ],
)
def test_only_the_folders_that_are_needed_are_listed(store, hub, settings, listed):
    sha = commit(hub, CARD_FILES, CARD)
    splits(store, **settings)
    trees = [call.partition(sha)[2] for call in hub.api_calls() if "/tree/" in call]
    assert {tree.lstrip("/").partition("&")[0].lower() for tree in trees} == listed


@pytest.mark.parametrize("limited", ["/api/", "/tree/", "/resolve/"])
def test_a_rate_limit_is_waited_out(store, hub, monkeypatch, limited):
    waits = []
    monkeypatch.setattr(retry, "pause", waits.append)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", waits.append)
    commit(hub, ["a.parquet"])
    hub.limited = [limited]
    assert extracted(store, {"hub": {"dataset": "org/set"}}) == ["a.parquet"]
    assert 41 <= max(waits) <= 42


@pytest.mark.parametrize(
    "beside", [[], ["urls.txt"], ["data/train_files.txt"], ["dummy/1.0.0/dummy_data.zip"]]
)
def test_a_dataset_that_has_only_a_loading_script_is_refused(store, hub, beside):
    commit(hub, ["set.py", *beside])
    with pytest.raises(InputError, match=r"script set\.py.*hub\.revision to refs/convert/parquet"):
        splits(store)


def test_records_beside_a_loading_script_are_read_once_they_are_named(store, hub):
    commit(hub, ["set.py", "train.jsonl"])
    with pytest.raises(InputError, match=r'"train\.jsonl" may not be its data.*hub\.files'):
        splits(store)
    built = build(store, {"hub": {"dataset": "org/set", "files": "train.jsonl"}})
    assert built.texts() == ["train.jsonl"]


@pytest.mark.parametrize("token", ["", "hf_stranger"])
@pytest.mark.parametrize(
    ("kind", "message"),
    [("gated", "is gated. Accept its terms.*HF_TOKEN"), ("private", "is private, or.*HF_TOKEN")],
)
def test_a_closed_repository_says_what_it_needs(store, hub, monkeypatch, kind, message, token):
    commit(hub, ["a.parquet"])
    getattr(hub, kind).add("org/set")
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(StorageError, match=message):
        splits(store)
    monkeypatch.setenv("HF_TOKEN", hub.TOKEN)
    assert splits(store) == {"train": ["a.parquet"]}


@pytest.mark.parametrize("token", ["", "hf_stranger"])
def test_an_hf_url_in_a_private_repository_says_what_it_needs(store, hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    commit(hub, ["a.parquet"])
    hub.private.add("org/set")
    with pytest.raises(StorageError, match=r"is private, or.*HF_TOKEN"):
        extracted(store, "hf://datasets/org/set/a.parquet")


def test_an_hf_url_reads_from_a_real_repository(store, pretrained):
    pretrained("openai-community/gpt2")
    source = {"path": "hf://openai-community/gpt2/merges.txt", "documents": "line"}
    assert extracted(store, source)[1:3] == ["Ġ t", "Ġ a"]
