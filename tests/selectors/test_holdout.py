"""The holdout follows the text, and a split that the recipe asks for is never empty."""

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
