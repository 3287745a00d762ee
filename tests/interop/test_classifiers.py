"""Classifiers of `transformers` give its scores, and `datasets` loads the cleaned text."""

import json
import shutil

import pytest

from support.building import build, recipe_of
from support.cleaning import article
from support.corpora import jsonl, write
from support.scoring import column, pages, scored
from tokenmill import UsageError

pytestmark = pytest.mark.interop
HUB_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [article(n, 1 + n * n) for n in range(9)]
TEXTS += ["川" * 9000, " " * 9000 + "a late start", "x" * 150 + " y [SEP] " * 2000, "Hi"]


def logits(where, max_length):
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(where)
    model = AutoModelForSequenceClassification.from_pretrained(where).eval()
    inputs = (
        tokenizer(t, truncation=True, max_length=max_length, return_tensors="pt") for t in TEXTS
    )
    with torch.no_grad():
        return torch.cat([model(**own).logits for own in inputs])


def classified(store, data, **settings):
    source = write(data, {"a.jsonl": jsonl(TEXTS)})
    return build(store, source, steps=[{"classify": {"as": "s"} | settings}])


def test_a_regression_head_from_the_hub(store, data):
    from huggingface_hub import model_info

    built = classified(store, data, model=HUB_MODEL)
    wanted = logits(HUB_MODEL, 512)[:, 0].tolist()
    assert column(built.open()["train"], "s") == pytest.approx(wanted, abs=1e-4)
    assert built.source["steps"][0]["revision"] == model_info(HUB_MODEL).sha
    assert built.manifest["recipe"]["steps"] == [{"classify": {"model": HUB_MODEL, "as": "s"}}]
    limit = sum(sorted(wanted)[3:5]) / 2
    again = classified(store, data, model=HUB_MODEL, min_score=limit)
    assert again.source["dropped"] == {"classify": 4}
    assert again.ran["fetch"] == 1  # The text's file, which was written again.


@pytest.fixture
def saved(tmp_path, pretrained):
    """Saves a tiny model with random weights."""

    def folder(kind="bert", tokenizer="google-bert/bert-base-uncased", head=True, **settings):
        import torch
        import transformers

        torch.manual_seed(0)
        loaded = transformers.AutoTokenizer.from_pretrained(pretrained(tokenizer))
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        sizes |= {
            "max_position_embeddings": 66,
            "vocab_size": len(loaded),
            "initializer_range": 1.0,
        }
        labels = {"id2label": dict(enumerate(["law", "news", "science"]))}
        config = transformers.AutoConfig.for_model(kind, **sizes | labels | settings)
        maker = transformers.AutoModelForSequenceClassification if head else transformers.AutoModel
        maker.from_config(config).save_pretrained(tmp_path / "model")
        loaded.save_pretrained(tmp_path / "model")
        return tmp_path / "model"

    return folder


@pytest.mark.parametrize(
    ("kind", "tokenizer", "context"),
    [
        ("bert", "google-bert/bert-base-uncased", 66),
        ("roberta", "FacebookAI/roberta-base", 64),
        ("gpt2", "openai-community/gpt2", 66),
    ],
)
def test_labels_and_their_scores(store, data, saved, kind, tokenizer, context):
    folder = saved(kind, tokenizer)
    wanted = logits(folder, context).softmax(1)
    split = classified(store, data, model=str(folder), label="news").open()["train"]
    assert column(split, "s") == pytest.approx(wanted[:, 1].tolist(), abs=1e-4)
    split = classified(store, data, model=str(folder)).open()["train"]
    assert column(split, "s") == [["law", "news", "science"][n] for n in wanted.argmax(1)]
    assert column(split, "s_score") == pytest.approx(wanted.amax(1).tolist(), abs=1e-4)


def test_several_labels_at_once_and_new_weights(store, data, saved):
    for spread in (1.0, 0.5):
        folder = saved(problem_type="multi_label_classification", initializer_range=spread)
        split = classified(store, data, model=str(folder), label="law").open()["train"]
        assert column(split, "s") == pytest.approx(
            logits(folder, 66).sigmoid()[:, 0].tolist(), abs=1e-4
        )


def test_no_code_of_a_model_runs_and_none_scores_at_random(store, data, saved, tmp_path):
    def with_config(folder, **changes):
        config = json.loads((folder / "config.json").read_text()) | changes
        write(folder, {"config.json": json.dumps(config)})

    folder = saved()
    write(folder, {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    with_config(folder, auto_map={"AutoModelForSequenceClassification": "own.Model"})
    with pytest.raises(UsageError, match="needs code from its own repository"):
        classified(store, data, model=str(folder))
    assert not (tmp_path / "ran").exists()
    shutil.rmtree(folder)
    with pytest.raises(UsageError, match="BertModel, which does not classify"):
        classified(store, data, model=str(saved(head=False)))
    with_config(folder, architectures=None)
    with pytest.raises(UsageError, match=r"lacks classifier\.bias"):
        classified(store, data, model=str(folder))


def test_preview_scores_with_it(data, saved, cli):
    steps = [{"classify": {"model": str(saved()), "label": "news", "as": "s"}}]
    recipe = recipe_of(write(data, {"a.jsonl": jsonl(TEXTS)}), steps=steps)
    write(data.parent, {"r.json": json.dumps(recipe)})
    cli("preview", "r.json", "--output", "sample")
    lines = (data.parent / "sample/kept.jsonl").read_text().splitlines()
    wanted = logits(data.parent / "model", 66).softmax(1)[:, 1].tolist()
    assert [json.loads(line)["attributes"]["s"] for line in lines] == pytest.approx(
        wanted, abs=1e-4
    )


def test_datasets_loads_the_cleaned_text(store, data, cli, tmp_path):
    import datasets

    built = scored(store, data, holdout={"validation": 0.2})
    cli("export", built.folder, "--format", "text", "--output", tmp_path / "out")
    loaded = datasets.load_dataset(str(tmp_path / "out"), cache_dir=str(tmp_path / "cache"))
    assert {name: list(split["text"]) for name, split in loaded.items()} == {
        name: built.texts(name) for name in ("train", "validation")
    }
    scores = {row["name"]: row["score"] for row in pages()}
    assert all(row["score"] == scores[row["id"]] for row in loaded["train"])
