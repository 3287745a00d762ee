"""Exports, read by their formats' descriptions. tests/interop reads them with the real readers."""

import gzip
import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest

from support.building import build, flip
from support.corpora import jsonl, texts, write
from tokenmill import DatasetError, UsageError
from tokenmill.manage.export import export


@pytest.fixture
def exported(shared, tmp_path, monkeypatch):
    monkeypatch.setattr("tokenmill.manage.export.formats.FILE_TOKENS", 50_000)
    monkeypatch.setattr("tokenmill.manage.export.source.BATCH_TOKENS", 7000)

    def folder(format, **options):
        export(shared.folder, format, target := tmp_path / f"{format}{options}", **options)
        return target

    return folder


def joined(paths, offset=0):
    return np.concatenate(
        [np.fromfile(path, "<u2", offset=offset) for path in sorted(paths)]
    ).tolist()


def flat(shared, split="train"):
    return np.concatenate(shared.documents(split)).tolist()


def test_nanogpt(shared, exported):
    folder = exported("nanogpt")
    assert (joined([folder / "train.bin"]), joined([folder / "val.bin"])) == (
        flat(shared),
        flat(shared, "validation"),
    )
    meta = json.loads((folder / "meta.json").read_text())
    assert (meta["vocab_size"], meta["dtype"], meta["special_token_ids"]["eos"]) == (
        400,
        "uint16",
        3,
    )
    assert meta["token_counts"] == {
        "train": len(flat(shared)),
        "val": len(flat(shared, "validation")),
    }


def test_flat(shared, exported):
    folder = exported("flat")
    facts = json.loads((folder / "train.json").read_text())
    assert joined([folder / "train.bin"]) == flat(shared)
    assert (facts["document_count"], facts["tokenizer_sha256"]) == (
        len(shared.documents()),
        shared.manifest["tokenizer_sha256"],
    )
    assert [file["path"] for file in facts["source_files"]] == ["web.jsonl", "books.parquet"]


def test_llmc(shared, exported):
    paths = list(exported("llmc").glob("test_train_*.bin"))
    assert len(paths) > 2
    assert joined(paths, 1024) == flat(shared)
    for path in paths:
        assert (
            np.fromfile(path, "<i4", 256).tolist()
            == [20240520, 1, (path.stat().st_size - 1024) // 2] + [0] * 253
        )


def test_datatrove_and_olmo_files_hold_whole_documents(shared, exported):
    documents = []
    for path in sorted((exported("datatrove") / "train").glob("*.ds")):
        ends = np.fromfile(f"{path}.index", "<u8")
        documents += [part.tolist() for part in np.split(np.fromfile(path, "<u2"), ends[:-1])]
        first, count, rounded = path.with_suffix(".ds.metadata").read_text().split("\n")
        assert first == f"{path.parent.parent}/tokenizer|2"
        assert (int(count), rounded[-2:]) == (ends[-1], "kT")
    assert documents == shared.documents()
    parts = list((exported("olmo") / "train").glob("*.npy"))
    assert joined(parts) == flat(shared)
    assert [joined([part])[-1] for part in parts] == [3] * len(parts) != [3]
    documents = []
    for part in sorted(parts):
        tokens = joined([part])
        with gzip.open(part.with_suffix(".csv.gz"), "rt") as lines:
            documents += [tokens[slice(*map(int, line.split(",")))] for line in lines]
    assert documents == shared.documents()


def test_a_path_that_would_break_datatroves_metadata_is_refused(shared, tmp_path):
    with pytest.raises(UsageError, match="Choose another --output"):
        export(shared.folder, "datatrove", tmp_path / "a|b")


def test_hf_blocks(shared, exported):
    paths = sorted((exported("hf", seq_len=128) / "data").glob("train-*"))
    blocks = {name: np.array(column) for name, column in pq.read_table(paths).to_pydict().items()}
    assert paths[-1].name == f"train-{len(paths) - 1:05}-of-{len(paths):05}.parquet"
    assert blocks["input_ids"].shape[1] == 128
    assert blocks["input_ids"][blocks["attention_mask"] == 1].tolist() == flat(shared)
    assert np.array_equal(
        blocks["labels"], np.where(blocks["attention_mask"], blocks["input_ids"], -100)
    )


def test_megatron_lists_the_shards_where_they_are(shared, exported):
    wanted = [
        word
        for s in shared.shards()
        for word in (str(s["token_count"]), f"{shared.folder}/{s['path'][:-4]}")
    ]
    folder = exported("megatron")
    assert (folder / "train.txt").read_text().split() == wanted
    assert json.loads((folder / "per_split_data_args.json").read_text()) == {
        "train": wanted,
        "valid": (folder / "validation.txt").read_text().split(),
        "test": None,
    }
    with pytest.raises(UsageError, match="cannot shuffle"):
        exported("megatron", seed=1)


def test_a_seed_shuffles_whole_documents(shared, exported):
    def documents(format, seed):
        tokens = np.fromfile(exported(format, seed=seed) / "train.bin", "<u2")
        return [part.tolist() for part in np.split(tokens, np.flatnonzero(tokens == 3)[:-1] + 1)]

    first = documents("flat", 1)
    assert sorted(first) == sorted(shared.documents())
    assert shared.documents() != first == documents("nanogpt", 1) != documents("flat", 2)


def test_an_export_appears_whole_or_not_at_all(shared, tmp_path):
    folder = shutil.copytree(shared.folder, tmp_path / "dataset")
    flip(f"{folder}/{shared.shards()[-1]['path']}")
    with pytest.raises(DatasetError, match="do not match their hashes"):
        export(folder, "flat", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["dataset"]
    with pytest.raises(UsageError, match="is not an empty folder"):
        export(shared.folder, "flat", folder)


def test_an_export_does_not_replace_the_working_folder(cli, shared):
    ran = cli("export", shared.folder, "--format", "flat", "--output", ".", code=2)
    assert "Name a new one" in ran.err


def test_splits_whose_names_do_not_suit_a_format(store, data, tmp_path):
    holdout = dict.fromkeys(["dev-a", "tokenizer", "val", "validation"], 0.1)
    folder = build(store, write(data, {"a.jsonl": jsonl(texts(100))}), holdout=holdout).folder
    for format in ("nanogpt", "llmc", "datatrove", "olmo"):
        with pytest.raises(UsageError, match=r'called "(val|tokenizer)" in this format'):
            export(folder, format, tmp_path / format)
    assert "data/dev_a-00000-of-00001.parquet" in export(folder, "hf", tmp_path / "hf").files


def test_the_draft_of_a_killed_export_goes_with_the_next(shared, tmp_path):
    script = "import os, sys; from tokenmill.manage import export\n"
    script += "export.FORMATS['flat'] = lambda *_: os._exit(9)\n"
    script += "export.export(sys.argv[1], 'flat', sys.argv[2])"
    subprocess.run([sys.executable, "-c", script, shared.folder, tmp_path / "out"])
    assert [path.name[0] for path in tmp_path.iterdir()] == ["."]
    export(shared.folder, "flat", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
