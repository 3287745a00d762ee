"""Splits compare by value, and a loader's numbers are plain whatever type they came in."""

import json
import pickle

import numpy as np
import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import UsageError


def test_splits_and_datasets_of_one_version_are_equal(shared, store, data, small_tokenizer):
    first, second = shared.open(), shared.open(check_hashes=False)
    weights = {first["train"]: 1, first["train"].source("web"): 2, first["validation"]: 3}
    weights = pickle.loads(pickle.dumps(weights))
    assert weights[second["train"]] == 1
    assert weights[second["train"].source("web")] == 2
    assert second["train"].source("books") not in weights
    assert first == second
    assert len({first, second}) == 1
    assert first["train"] in second.values()
    other = build(store, write(data, {"a.jsonl": jsonl(texts(20))}), tokenizer=small_tokenizer)
    assert other.open() != first
    assert other.open()["train"] != first["train"] != "train"


@pytest.fixture(
    params=["uint8", "int64", "array", pytest.param("torch", marks=pytest.mark.interop)]
)
def scalar(request):
    if request.param == "torch":
        return pytest.importorskip("torch").tensor
    return getattr(np, request.param)


@pytest.mark.parametrize("mixed", [False, True])
def test_the_state_is_json_with_any_kind_of_integer(shared, scalar, mixed):
    train = shared.open()["train"]

    def use(number):
        source = tokenmill.mix({train: 1}) if mixed else train
        loader = source.loader(number(16), number(4), seed=number(3), start=number(8))
        loader.start = number(254)
        loader.get_batch(number(200))
        loader.get_batch(number(200))
        batches = [loader.sample(number(255)), next(loader.share(number(1), number(2)))]
        state = loader.state_dict()
        return json.dumps([state["start"], state["draws"], *(b.consumed for b in batches), state])

    assert use(scalar) == use(int)
    assert json.loads(use(scalar))[:4] == [254, 400, 256, 262]


@pytest.mark.parametrize(
    "start", [-1, 1.0, "3", None, True, np.True_, np.array(1.5), np.array([1, 2]), 2**63]
)
def test_a_bad_start_is_refused_when_it_is_set(shared, start):
    loader = shared.open()["train"].loader(16, 4, start=8)
    with pytest.raises(UsageError, match="start must be a whole number"):
        loader.start = start
    assert loader.start == 8


def test_a_refused_state_moves_nothing(shared):
    loader = shared.open()["train"].loader(16, 4)
    with pytest.raises(UsageError, match="saved draws"):
        loader.load_state_dict(loader.state_dict() | {"start": 8, "draws": -1})
    assert loader.start == 0
