"""A dataset that format v1 wrote. Every release must open it whole, and load it in this order.

Never write tests/compat/format-v1 again, and never change the values here.
"""

import shutil
from pathlib import Path

import pytest

import tokenmill
from support.loading import digest

FOLDER = Path(__file__).parent / "format-v1"
FIRST = "052e5ae6b97b41e1837a76d332641f035ddfa70cab452d4acc8d8a8d557a8269"
CURRENT = "5ecbc45a205d7e9b2f1cb107a468faf9974666ebaa1a99e030cfa4e8ee8e4fb9"


def test_it_opens_whole(cli, tmp_path):
    dataset, tokenizer = tokenmill.open_dataset(FOLDER), tokenmill.load_tokenizer(FOLDER)
    train = dataset["train"]
    assert dataset.version == CURRENT
    assert cli("verify", FOLDER, "--json").json["damaged"] == []
    assert tokenizer.decode(train.document(0), skip_special_tokens=True) == "Grüße, 東京!"
    assert train.origin(0)[:5] == ("notes", "a.tar", "first.txt", 1, 0)
    cli("report", FOLDER, "--output", "report.html")
    assert "1 bad, 2 duplicate, 1 empty" in (tmp_path / "report.html").read_text()


def test_its_history_still_works(cli, tmp_path):
    copy = shutil.copytree(FOLDER, tmp_path / "copy")
    log = cli("versions", copy, "--json").json["log"]
    assert [entry["version"] for entry in log] == [FIRST, CURRENT]
    cli("rollback", copy)
    assert tokenmill.open_dataset(copy).version == FIRST


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "bba25eefd111a11b"),
        ({"seed": 7, "start": 10**12, "rank": 1, "world_size": 2}, "915f31003f6f6d2b"),
        ({"packing": True}, "93d100e99a4d5216"),
    ],
)
def test_its_loader_order(options, wanted):
    dataset = tokenmill.open_dataset(tokenmill.open_dataset(FOLDER).url)
    assert digest(dataset["train"].loader(48, 16, **options), 200) == wanted


def test_its_mixture_order():
    train = tokenmill.open_dataset(FOLDER)["train"]
    mixture = tokenmill.mix({train.source("notes"): 0.3, train.source("web"): 0.7})
    assert digest(mixture.loader(8, 16), 50) == "1fbc350a842612f9"
