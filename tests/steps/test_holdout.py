"""The holdout follows the text, and a split that the recipe asks for is never empty."""

import hashlib

import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError


def test_the_holdout_follows_the_text_so_copies_stay_on_one_side(store, data):
    documents = texts(1000, words=3)
    write(data, {"a.jsonl": jsonl(documents)})
    first = build(store, data, holdout={"validation": 0.1})
    write(data, {"0.jsonl": jsonl(documents[::-1])})
    second = build(store, data, holdout={"test": "5%", "validation": 0.1})
    assert 70 < len(first.texts("validation")) < 130
    assert second.texts("validation") == first.texts("validation")[::-1] + first.texts("validation")
    assert set(second.texts("test")).isdisjoint(second.texts())
    assert second.source["counted"] == {"copies": 1000}


def test_an_empty_split_is_an_error_unless_it_is_the_default_holdout(store, data):
    write(data, {"a.txt": "a"})
    assert "no validation split" in build(store, data, holdout=None).result.warnings[0]
    with pytest.raises(InputError, match='Split "test" would be empty: 1 record read, 1 in train'):
        build(store, data, holdout={"test": 0.01})
    with pytest.raises(InputError, match='Split "train" would be empty'):
        build(store, {"path": str(data), "split": "test"})


SQUEEZE = {"replace": {"pattern": " +", "with": " "}}


@pytest.mark.parametrize("max_bytes", [None, "1GB"])
def test_a_document_keeps_its_split_whatever_steps_do_to_it(
    store, data, small_tokenizer, max_bytes
):
    documents = [f"Page  {number}" for number in range(300)]
    write(data, {"a.jsonl": jsonl(documents)})
    shout = {"replace": {"pattern": "Page", "with": "PAGE"}}

    def held_out(*steps):
        source = {"path": str(data), "steps": list(steps), "max_bytes": max_bytes}
        built = build(store, source, holdout={"validation": 0.2}, tokenizer=small_tokenizer)
        return [int(text.split()[1]) for text in built.texts("validation")]

    draws = [int(hashlib.sha256(text.encode()).hexdigest(), 16) / 2**256 for text in documents]
    expected = [number for number, draw in enumerate(draws) if draw < 0.2]
    assert held_out() == held_out(SQUEEZE) == held_out(SQUEEZE, shout) == expected


@pytest.mark.parametrize("dedup", [None, False, True])
def test_documents_that_steps_make_equal_take_the_split_of_the_first(
    store, data, small_tokenizer, monkeypatch, dedup
):
    monkeypatch.setattr("tokenmill.corpus.selection.GROUP_DOCUMENTS", 64)
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 50)
    settings = {"holdout": {"validation": 0.2, "test": 0.1}, "tokenizer": small_tokenizer}
    write(data, {"a.jsonl": jsonl(f"Page {number}" for number in range(100))})
    first = build(store, data, **settings)
    write(data, {"b.jsonl": jsonl(f"Page{' ' * k}{n}" for k in range(2, 6) for n in range(100))})
    second = build(store, {"path": str(data), "steps": [SQUEEZE]}, dedup=dedup, **settings)
    for split in ("train", "validation", "test"):
        assert second.texts(split) == first.texts(split) * (1 if dedup else 5)
