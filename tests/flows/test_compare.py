"""compare-tokenizers, against figures worked out with `tokenizers`."""

import json

import pytest
import tokenizers

from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from support.shapes import shaped

pytestmark = pytest.mark.usefixtures("prefect_url")


@pytest.fixture
def sources(data, store, tmp_path):
    write(
        data,
        {
            "a.jsonl": jsonl(f"{text}\x04" for text in texts(200)),
            "b.jsonl": jsonl(texts(60, 1, 200)),
        },
    )
    sources = [{"name": name, "path": str(data / f"{name}.jsonl")} for name in "ab"]
    recipe = recipe_of(sources, holdout={"validation": 0.2}, store=store)
    write(tmp_path, {"recipe.json": json.dumps(recipe)})
    return sources


def test_files_datasets_and_sizes_are_measured_on_held_out_text(cli, store, sources, tmp_path):
    built = build(tmp_path / "other", sources, holdout={"validation": 0.2})
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[UNK]": 0, "Text": 1}, "[UNK]"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(tmp_path / "words.json"))
    write(tmp_path, {"lacking.json": shaped("smollm-2", [])})
    names = ["400", "600", built.folder, "words.json", "lacking.json"]
    found = cli("compare-tokenizers", "recipe.json", *names, "--json").json
    small, large, of_dataset, lossy, lacking = found["tokenizers"]

    held_out = built.open()["validation"]
    for name in "ab":
        split = held_out.source(name)
        size = sum(len(split.text(n).encode()) for n in range(split.document_count))
        wanted = size / (split.token_count - split.document_count)
        assert small["bytes_per_token"][name] == pytest.approx(wanted, abs=1e-3)
        assert large["bytes_per_token"][name] > wanted
    used = {number for ids in built.documents("validation") for number in ids[:-1]}
    assert small["vocabulary_used"] == pytest.approx(len(used) / 400, abs=1e-3)
    assert small["sha256"] == of_dataset["sha256"] == built.manifest["tokenizer_sha256"]
    assert (small["unknown_tokens"], small["lost_bytes"], small["fast_path"]) == (0, 0, True)
    all_words = " ".join(built.texts("validation")).split()
    assert lossy["unknown_tokens"] == sum(word != "Text" for word in all_words)
    assert (
        lacking["lost_bytes"] == sum(text.count("\x04") for text in built.texts("validation")) > 0
    )
    assert not (tmp_path / "store" / "datasets" / "test" / "manifest.json").exists()
    assert "ids used" in cli("compare-tokenizers", "recipe.json", "400").out


def test_a_tokenizer_that_cannot_be_had_is_named(cli, sources):
    assert '"7"' in cli("compare-tokenizers", "recipe.json", "7", code=2).err
    assert "gone.json" in cli("compare-tokenizers", "recipe.json", "./gone.json", code=1).err


def test_a_recipe_that_extends_is_compared_before_and_after(
    cli, store, sources, tmp_path, small_tokenizer
):
    recipe = recipe_of(sources, holdout={"validation": 0.2}, store=store)
    recipe["tokenizer"] = small_tokenizer | {"extend": 200}
    write(tmp_path, {"extended.json": json.dumps(recipe)})
    before, after = cli("compare-tokenizers", "extended.json", "--json").json["tokenizers"]
    assert (before["vocab_size"], after["vocab_size"], after["fast_path"]) == (400, 600, True)
    assert after["bytes_per_token"]["a"] > 1.1 * before["bytes_per_token"]["a"]
