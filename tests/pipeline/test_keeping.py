"""A dataset keeps its ids, and never keeps them for the wrong corpus."""

import json
import multiprocessing

import pytest

import tokenmill
from support.building import build, recipe_of
from support.chats import chats
from support.corpora import jsonl, texts, write
from tokenmill import InputError
from tokenmill.corpus.store import Store
from tokenmill.pipeline.plan import plan
from tokenmill.recipe.files import load_recipe

OWN = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@pytest.fixture
def sources(data):
    write(data, {"web.jsonl": jsonl(texts(100)), "chats.jsonl": jsonl(chats(20))})
    write(data, {"code.jsonl": jsonl(texts(20, 3))})
    return {
        "web": {"name": "web", "path": str(data / "web.jsonl")},
        "chats": {
            "name": "chats",
            "path": str(data / "chats.jsonl"),
            "chat": {"template": "chatml"},
        },
        "code": {"name": "code", "path": str(data / "code.jsonl"), "steps": ["fim"]},
    }


@pytest.fixture
def model(tmp_path):
    """A tokenizer's folder that has a chat template."""
    tokenmill.train_tokenizer(texts(200), vocab_size=400).save(tmp_path / "model")
    return write(tmp_path / "model", {"chat_template.jinja": OWN})


@pytest.mark.parametrize("kind", ["trained", "loaded"])
def test_chats_and_fim_append_their_tokens_and_change_no_id(store, sources, model, kind):
    origin = {"load": model} if kind == "loaded" else {"train": {"vocab_size": 400}}
    tokenizer = origin | {"added_tokens": ["<b>"]}
    first = build(store, sources["web"], tokenizer=tokenizer)
    wanted = list(sources.values())[: 2 if kind == "loaded" else 3]
    planned = plan(load_recipe(recipe_of(wanted, tokenizer=tokenizer)), Store(store)).tokenizer
    assert planned.action == "keep" and "<|im_end|>" in planned.reason

    second = build(store, wanted, tokenizer=tokenizer)
    old, new = first.reference().get_vocab(), second.reference().get_vocab()
    assert old.items() < new.items() and new["<|im_start|>"] == len(old)
    assert second.documents()[:100] == first.documents() and "train" not in second.ran
    assert build(store, wanted, tokenizer=tokenizer).ran == {}
    without = build(store, sources["web"], tokenizer=tokenizer)
    assert without.manifest["tokenizer_sha256"] == second.manifest["tokenizer_sha256"]


def test_another_corpus_stops_the_build_and_each_choice_works(store, data, tmp_path):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(50))}))
    other = write(tmp_path / "other", {"a.jsonl": jsonl(texts(99, 2))})
    with pytest.raises(
        InputError, match=r"another corpus.*another name.*--retrain.*tokenizer.load"
    ):
        build(store, other)
    kept = build(store, other, tokenizer={"load": first.folder})
    assert kept.reference().get_vocab() == first.reference().get_vocab()
    assert build(store, other, retrain=True).ran["train"] == 2


def test_a_corpus_that_moves_or_rolls_on_keeps_its_tokenizer(store, data, tmp_path):
    hashes = {
        build(store, write(folder, {"a.jsonl": jsonl(rows)})).manifest["tokenizer_sha256"]
        for folder, rows in [
            (data, texts(50)),
            (data, texts(50, 1)),
            (tmp_path / "moved", texts(50, 1)[:5] + texts(50, 2)),
        ]
    }
    assert len(hashes) == 1


def test_text_that_suits_a_kept_tokenizer_badly_stops_only_if_all_is_new(store, data):
    build(store, write(data, {"a.jsonl": jsonl(texts(50))}))
    unlike = [f"{n} Совсем другой текст " * 20 for n in range(99)]
    with pytest.raises(InputError, match=r"another corpus.*bytes per token fell"):
        build(store, write(data, {"a.jsonl": jsonl(unlike)}))
    grown = build(store, write(data, {"a.jsonl": jsonl(texts(50) + unlike)}))
    assert "bytes per token fell from" in str(grown.result.warnings)


@pytest.mark.parametrize("kind", ["trained", "loaded"])
def test_an_added_token_leaves_ordinary_words_alone(store, data, model, kind):
    origin = {"load": model} if kind == "loaded" else {"train": {"vocab_size": 400}}
    write(data, {"a.jsonl": jsonl(["the interior", "to rio, a<b>c 在东京都", *texts(50)])})
    built = build(store, data, tokenizer=origin | {"added_tokens": ["rio", "<b>", "东京"]})
    added = {built.reference().token_to_id(token) for token in ("rio", "<b>", "东京")}
    inside, alone = built.documents()[:2]
    assert added.isdisjoint(inside) and added <= set(alone)


def test_a_plain_dataset_publishes_the_models_template(store, sources, model):
    for _ in range(2):
        built = build(store, sources["web"], tokenizer={"load": model})
        assert built.open().tokenizer.chat_templates == {"default": OWN}


def test_one_sources_template_does_not_replace_the_models_in_another(store, sources, model):
    both = [sources["chats"], sources["chats"] | {"name": "own", "chat": True}]
    with pytest.raises(InputError, match=r"same chat.template on every source"):
        build(store, both, tokenizer={"load": model})


def test_a_model_is_not_taken_from_the_working_directory(tmp_path, monkeypatch):
    recipe = recipe_of("data", tokenizer={"load": "gpt2"})
    write(tmp_path, {"recipes/r.json": json.dumps(recipe), "gpt2/tokenizer.json": "{}"})
    monkeypatch.chdir(tmp_path)
    loaded = load_recipe("recipes/r.json")
    for checked in (loaded, load_recipe(loaded.model_dump(exclude_defaults=True))):
        assert checked.tokenizer.hub_model[1] == "gpt2"
        assert checked.settings()["tokenizer"]["load"] == "gpt2"


def test_a_tokenizer_that_cannot_represent_a_source_stops_the_build(store, data, pretrained):
    write(data, {"a.jsonl": jsonl(f"第{n}章 这是一个很长的句子。" for n in range(9))})
    tokenizer = {"load": pretrained("google-t5/t5-small")}
    with pytest.raises(InputError, match=r"tokens are unknown.*tokenizer.max_unknown"):
        build(store, data, tokenizer=tokenizer)
    assert build(store, data, tokenizer=tokenizer | {"max_unknown": 1}).source["counted"]


def test_a_forked_child_encodes_a_long_text_after_its_parent(shared):
    tokenizer, text = shared.open().tokenizer, "some words " * 400_000
    count = len(tokenizer.encode(text))

    def encode():
        assert len(tokenizer.encode(text)) == count

    child = multiprocessing.get_context("fork").Process(target=encode, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
