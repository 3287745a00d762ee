"""A dataset that format v1 wrote. Every release must open it whole, and load it in this order.

Never write tests/data/format-v1 again, and never change the values here.
"""

import hashlib
import itertools
import shutil
from pathlib import Path

import pytest

import tokenmill

FOLDER = Path(__file__).parent / "data" / "format-v1"


def digest(loader, steps):
    arrays = (array for b in itertools.islice(loader, steps) for array in (b.inputs, b.targets))
    return hashlib.sha256(b"".join(array.astype("<i8").tobytes() for array in arrays)).hexdigest()[
        :16
    ]


def test_it_opens_whole(cli, tmp_path):
    dataset = tokenmill.open_dataset(FOLDER)
    assert dataset.version == "V1_VERSION"
    assert cli("verify", FOLDER, "--json").json["damaged"] == []
    assert (
        tokenmill.load_tokenizer(FOLDER).decode(
            dataset["train"].document(0), skip_special_tokens=True
        )
        == "Grüße, 東京!"
    )
    assert dataset["train"].origin(0) == ("notes", "a.tar", "first.txt", 1, 0)
    assert (
        "Records and drops"
        in cli("report", FOLDER, "--output", "r.html").out + (tmp_path / "r.html").read_text()
    )


def test_its_history_still_works(cli, tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "copy")
    assert [entry["action"] for entry in cli("versions", copy, "--json").json["log"]] == [
        "publish",
        "publish",
    ]
    assert cli("rollback", copy, "--json").json["version"] == "V1_FIRST"


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "V1_A"),
        ({"seed": 7, "start": 10**12, "rank": 1, "world_size": 2}, "V1_B"),
        ({"packing": True}, "V1_C"),
    ],
)
def test_its_loader_order(options, wanted):
    assert digest(tokenmill.open_dataset(FOLDER)["train"].loader(48, 16, **options), 200) == wanted


def test_its_mixture_order():
    train = tokenmill.open_dataset(FOLDER)["train"]
    assert (
        digest(
            tokenmill.mix({train.source("notes"): 0.3, train.source("web"): 0.7}).loader(8, 16), 50
        )
        == "V1_D"
    )
