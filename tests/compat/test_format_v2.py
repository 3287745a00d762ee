"""A dataset of format v2, with masks, control tokens and a mixture. Every release must open it.

Never write tests/compat/format-v2 again, and never change the values here.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import tokenmill
from support.chats import trained_texts
from support.loading import digest
from support.scoring import pages, scored

FOLDER = Path(__file__).parent / "format-v2"
VERSION = "7120573edb5943771d4f5de9de13c4391ce4a70353537fdd30f53647f8a3bfbf"
RELEASE_OF_V2 = "8a8762294687f8e60a5a3e5458ea293c8da483dc"
RELEASE_OF_V1 = "7a36ee42927751efb47d7126b5d71658c9158dcc"


def test_it_opens_whole(cli):
    dataset = tokenmill.open_dataset(FOLDER)
    assert dataset.version == VERSION
    assert cli("verify", FOLDER, "--json").json["damaged"] == []
    assert trained_texts(dataset) == ["Grüße, 東京!<|im_end|>", "Nothing.<|im_end|>"]
    assert dataset["train"].source("code").text(0) == (
        "<|fim_prefix|>def f0(x):\n    return x + 0<|file_sep|># "
        "<|fim_suffix|>l@example.com\n<|fim_middle|>mail emai"
    )


def test_its_loader_order_and_masks():
    dataset = tokenmill.open_dataset(FOLDER)
    assert digest(dataset["train"].loader(48, 16, packing=False), 50) == "dc13721523705858"
    packed = dataset["train"].loader(256, 4, packing=True, long_chats="split", boundaries=False)
    assert digest(packed, 50) == "20aa9b8bb94fbdd8"
    assert (
        digest(dataset.mixture().loader(16, 8, seed=1, packing=False), 1000) == "6a9a61e690248a0f"
    )


def read_with(release, dataset, folder):
    archive = subprocess.run(
        ["git", "archive", release, "src"], cwd=FOLDER.parents[2], capture_output=True
    )
    if archive.returncode:
        pytest.skip("this clone lacks the released commit")
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    script = "import sys, tokenmill; train = tokenmill.open_dataset(sys.argv[1])['train']\n"
    script += "print(train.document(310).tolist())"
    environment = os.environ | {"PYTHONPATH": str(folder / "src")}
    command = [sys.executable, "-c", script, dataset]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_reader_of_v1_refuses_the_chats_that_are_built_now(mixed, tmp_path):
    refusal = read_with(RELEASE_OF_V1, mixed.folder, tmp_path).stderr
    assert "tokenmill-v2, which is newer than this tokenmill's tokenmill-v1" in refusal


def test_the_reader_of_v2_opens_them(mixed, tmp_path):
    assert read_with(RELEASE_OF_V2, mixed.folder, tmp_path).stdout == f"{mixed.documents()[310]}\n"


def test_the_reader_of_v2_opens_attributes_and_buckets_and_refuses_a_curve(store, data, tmp_path):
    source = {"buckets": {"score": 2}}
    built = scored(store, data, pages(400), source)
    assert read_with(RELEASE_OF_V2, built.folder, tmp_path).stdout == f"{built.documents()[310]}\n"
    mixture = {"tokens": 1000, "weights": {"web": 1}, "repeat": {"web": {"score": [1, 2]}}}
    scored(store, data, pages(400), source, mixture=mixture)
    assert "tokenmill-v3, which is newer" in read_with(RELEASE_OF_V2, built.folder, tmp_path).stderr
