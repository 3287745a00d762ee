"""A store that commit 8a87622 wrote: steps, chats, near-dedup, a mixture and a takedown.

It built inputs-v2/mill-first.yaml, mill.yaml and loaded.yaml, in this order, into an empty folder,
and saved three loaders' states after five batches each. The inputs are made up.

Never write store-v2 or inputs-v2 again, and never change the values here.
"""

import json
import shutil

import pytest

import tokenmill
from support.building import build_recipe, tokens_of
from support.loading import digest

FIRST_MILL = "37c7516a19f43b4e9935dfcee055318370d92c3c438db59e7a011b909b6f4938"
VERSIONS = {
    "mill": "0df7af977a35d312ade9c24392b7c0f758af85f08c2ef3931cc5fb9b77be12d5",
    "loaded": "d98ffe94f94209c8d1bdad75f0c8a113118331817bea2cb803ab81e8c1807361",
}
TOKENIZERS = {
    "mill": "3189797a9ab9d2c52f44932a6d0f7f44552ebf194956cf4c309897b532260b03",
    "loaded": "d0e1bb281208e7c51896a23b2a9221575cdf5abcdaadb960a706e354e530f060",
}
EVERY_VERSION = [*VERSIONS.items(), ("mill", FIRST_MILL)]


@pytest.fixture
def frozen(copy_of):
    return copy_of("store-v2")


@pytest.fixture
def inputs(copy_of):
    return copy_of("inputs-v2")


def manifest_of(store, name, version):
    return store / "datasets" / name / "versions" / f"{version}.json"


def pages(dataset):
    split = dataset["train"].source("pages")
    return {split.origin(n).id: split.text(n) for n in range(split.document_count)}


@pytest.mark.parametrize(("name", "version"), EVERY_VERSION)
def test_every_version_opens_and_verifies(cli, frozen, name, version):
    dataset = tokenmill.open_dataset(frozen / "datasets" / name, version=version[:12])
    assert (dataset.version, dataset.tokenizer_sha256) == (version, TOKENIZERS[name])
    assert cli("verify", manifest_of(frozen, name, version), "--json").json["damaged"] == []


def test_the_documents_are_those_that_the_steps_left(frozen, inputs):
    records = map(json.loads, (inputs / "pages.jsonl").read_text().splitlines())
    dropped = (5, 7, 20, 21, 30)  # short, German, a near-duplicate, a duplicate, taken down
    expected = {
        page["url"]: page["text"]
        .replace(" ADVERT", "")
        .replace("miller@mill.test", "email@example.com")
        for number, page in enumerate(records)
        if number not in dropped
    }
    dataset = tokenmill.open_dataset(frozen / "datasets" / "mill")
    assert pages(dataset) == expected
    assert dataset["train"].source("chats").document_count == 16


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pages", "0671eb0e32b26d26"),
        ("packed", "448924348ce49d42"),
        ("mixture", "ae66c2cb9f35a340"),
    ],
)
def test_a_saved_state_goes_on_with_the_same_batches(frozen, inputs, name, expected):
    dataset = tokenmill.open_dataset(frozen / "datasets" / "mill")
    loader = {
        "pages": lambda: dataset["train"].source("pages").loader(32, 4, seed=3),
        "packed": lambda: dataset["train"].loader(256, 2, seed=3, packing=True, boundaries=False),
        "mixture": lambda: dataset.mixture().loader(16, 4, seed=3, packing=False),
    }[name]()
    loader.load_state_dict(json.loads((inputs / "loader-states.json").read_text())[name])
    assert digest(loader, 40) == expected


@pytest.mark.parametrize("name", VERSIONS)
@pytest.mark.parametrize("has_work_files", [True, False])
def test_a_rebuild_gives_the_same_tokenizer_and_shards(frozen, inputs, name, has_work_files):
    if not has_work_files:
        shutil.rmtree(frozen / "work")
    built = build_recipe(frozen, inputs / f"{name}.yaml")
    assert tokens_of(built.result.manifest) == tokens_of(manifest_of(frozen, name, VERSIONS[name]))
    assert "train" not in built.ran


def test_the_tokenizer_is_kept_when_the_corpus_grows(frozen, inputs):
    with (inputs / "pages.jsonl").open("a") as file:
        for number in range(9):
            text = f"the zebra number {number} and the quokka jog by the big fuzzy oxen daily"
            print(json.dumps({"url": f"x{number}", "lang": "en", "text": text}), file=file)
    assert build_recipe(frozen, inputs / "mill.yaml").open().tokenizer_sha256 == TOKENIZERS["mill"]
    retrained = build_recipe(frozen, inputs / "mill.yaml", retrain=True)
    assert retrained.open().tokenizer_sha256 != TOKENIZERS["mill"]


def test_a_changed_tokenizer_file_is_loaded_again(frozen, inputs):
    other = tokenmill.train_tokenizer(["a mill, a mill and a river"] * 9, vocab_size=265)
    shutil.rmtree(inputs / "tokenizer")
    other.save(inputs / "tokenizer")
    assert build_recipe(frozen, inputs / "loaded.yaml").open().tokenizer_sha256 == other.sha256


def test_the_takedown_cannot_be_undone_by_accident(frozen, inputs):
    with pytest.raises(tokenmill.InputError, match="--allow-restore"):
        build_recipe(frozen, inputs / "mill-first.yaml")


@pytest.mark.parametrize("keep", [1, 2])
def test_gc_leaves_each_kept_version_intact(cli, frozen, inputs, keep):
    cli("gc", frozen, "--keep", keep, "--grace-days", 0, "--delete")
    assert manifest_of(frozen, "mill", FIRST_MILL).exists() == (keep == 2)
    for name, version in EVERY_VERSION[: keep + 1]:
        assert cli("verify", manifest_of(frozen, name, version), "--json").json["damaged"] == []
    built = build_recipe(frozen, inputs / "mill.yaml")
    assert "https://example.org/30" not in pages(built.open())
    assert built.open().tokenizer_sha256 == TOKENIZERS["mill"]
