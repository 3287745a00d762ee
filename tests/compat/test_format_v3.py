"""A dataset of format v3, with attributes, buckets and two curves. Every release must open it.

Never write tests/compat/format-v3 again, and never change the values here.
"""

from pathlib import Path

import pytest

import tokenmill
from support.loading import digest

FOLDER = Path(__file__).parent / "format-v3"
VERSION = "2281b27ccf37831a629f45a0a183135083cab17a98df97fb721f0f0d08161a26"
STATE = {
    "start": 160,
    "draws": 0,
    "seq_len": 32,
    "version": [VERSION],
    "split": ["train/web"],
    "order": "windows",
    "seed": 1,
    "repeat": "ca8a399715823aaa",
    "shares": ["1"],
    "phases": [[6000, [0], ["1"]], [3000, [0], ["1"]]],
}


def test_it_opens_whole(cli):
    dataset = tokenmill.open_dataset(FOLDER)
    assert (dataset.version, cli("verify", FOLDER, "--json").json["damaged"]) == (VERSION, [])
    best = dataset["train"].bucket(score=2).attributes().to_pylist()
    assert best[0] == {"id": "p0-0", "score": 0.8444218515250481}


@pytest.mark.parametrize(
    ("packing", "wanted"), [(False, "5daab0adf492b467"), (True, "6fc504ee067360c7")]
)
def test_its_order_stays(packing, wanted):
    loader = tokenmill.open_dataset(FOLDER).mixture().loader(32, 4, seed=1, packing=packing)
    assert digest(loader, 70) == wanted


def test_a_saved_state_loads():
    loader = tokenmill.open_dataset(FOLDER).mixture().loader(32, 4, seed=1)
    loader.load_state_dict(STATE)
    assert next(iter(loader)).inputs[0, :6].tolist() == [294, 264, 73, 82, 89, 75]
