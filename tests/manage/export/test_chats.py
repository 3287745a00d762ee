"""Exports keep chats whole and follow the mixture, or refuse."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.building import build
from support.chats import build_chats, chats
from support.corpora import jsonl, texts, write


@pytest.fixture
def export(cli, tmp_path):
    def run(built, format, *flags, code=0):
        output = tmp_path / f"out-{len(list(tmp_path.iterdir()))}"
        ran = cli("export", built.folder, "--format", format, "--output", output, *flags, code=code)
        return " ".join(ran.err.split()) if code else output

    return run


def test_hf_rows_hold_whole_chats(export, tmp_path):
    built = build_chats(tmp_path, chats(60))
    assert "--long-chats" in export(built, "hf", "--seq-len", 64, code=2)
    folder, found = export(built, "hf", "--seq-len", 1024), []
    for row in pq.read_table(folder / "data").to_pylist():
        assert row["attention_mask"] is None and len(row["input_ids"]) == 1024
        parts = np.split(row["input_ids"], np.flatnonzero(np.array(row["position_ids"]) == 0)[1:])
        found += [part.tolist() for part in parts if part.any()]
    assert sorted(found) == sorted(built.documents())
    config = json.loads((folder / "tokenizer" / "generation_config.json").read_text())
    assert config["eos_token_id"] == built.open().stop_token_ids


def test_olmo_chats_are_found_by_their_eos(export, tmp_path):
    built = build_chats(tmp_path, chats(60))
    folder, eos = export(built, "olmo") / "train", built.manifest["special_token_ids"]["eos"]
    tokens = np.fromfile(folder / "part-00000.npy", np.uint16)
    parts = np.split(tokens, np.flatnonzero(tokens == eos) + 1)[:-1]
    assert [part[:-1].tolist() for part in parts] == built.documents()
    mask = np.fromfile(folder / "labels_mask-00000.npy", bool)
    assert not mask[tokens == eos].any() and mask.sum() == built.source["trained_token_count"]


def test_olmo_refuses_chats_that_it_would_cut_at_each_turn(export, tmp_path):
    tokenizer = {"train": {"vocab_size": 400}, "special_tokens": {"eos": "<|im_end|>"}}
    built = build_chats(tmp_path, chats(20), tokenizer=tokenizer)
    assert "eos inside them" in export(built, "olmo", code=2)


@pytest.mark.parametrize("format", ["flat", "megatron"])
def test_windows_over_chats_without_masks_need_leave(export, tmp_path, format):
    built = build_chats(tmp_path, chats(20), {"train_on": "all"})
    assert "--long-chats split" in export(built, format, code=2)
    assert export(built, format, "--long-chats", "split").is_dir()


def test_a_mixture_is_followed_unless_its_phases_would_be_lost(export, store, data):
    write(data, {"a.jsonl": jsonl(texts(50)), "b.jsonl": jsonl(texts(50, 1))})
    sources = [{"name": name, "path": str(data / f"{name}.jsonl")} for name in "ab"]
    phase = {"tokens": 640, "weights": {"a": 1, "b": 3}}

    def tokens(built, *flags):
        return np.fromfile(export(built, "flat", "--seq-len", 16, *flags) / "train.bin", np.uint16)

    built = build(store, sources, mixture=phase)
    wanted = [batch.inputs.ravel() for batch in built.open().mixture().loader(16, 4)]
    assert np.array_equal(tokens(built), np.concatenate(wanted))
    assert np.array_equal(tokens(built, "--no-mixture"), np.concatenate(built.documents()))
    phased = build(store, sources, mixture=[phase, phase])
    for format in ("flat", "megatron"):
        assert "2 phases" in export(phased, format, code=2)
    assert len(tokens(phased, "--mixture")) == 1280
