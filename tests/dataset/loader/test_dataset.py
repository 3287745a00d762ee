"""Opening a dataset, and finding documents, tokens and their origins."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.building import build, contents, flip
from support.corpora import jsonl, parquet, tar, texts, write
from tokenmill import DatasetError, Origin, StorageError, UsageError, storage


@pytest.fixture
def copy(shared, any_store):
    return write(f"{any_store}/copy", contents(shared.folder))


def test_documents_and_token_ranges(shared, copy):
    train = pickle.loads(
        pickle.dumps(
            tokenmill.open_dataset(
                copy, tokenizer_sha256=shared.manifest["tokenizer_sha256"], vocab_size=400
            )["train"]
        )
    )
    documents = shared.documents()
    flat = np.concatenate(documents)
    assert (train.document_count, train.token_count) == (len(documents), len(flat))
    assert all(train.document(n).tolist() == documents[n] for n in range(0, len(documents), 37))
    end = shared.shards()[0]["token_count"]
    for start, stop in [(0, 0), (0, len(flat)), (end - 5, end + 5), (len(flat) - 1, len(flat))]:
        assert train.tokens(start, stop).tolist() == flat[start:stop].tolist()
    assert [
        train.document_at(token)
        for token in (len(documents[0]) - 1, len(documents[0]), len(flat) - 1)
    ] == [0, 1, len(documents) - 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d["test"], 'no split "test". It has "train", "validation"'),
        (
            lambda d: d["train"].document(10**6),
            "document's number must be a whole number, from 0 to",
        ),
        (lambda d: d["train"].tokens(5, 4), "stop must be"),
        (lambda d: d["train"].source("news"), 'no source "news". It has "web", "books"'),
        (lambda d: d["train"].loader(10**6, 1), "needs at least 1,000,001"),
        (lambda d: d["train"].loader(8, 6, world_size=4), "6 is not a multiple of world_size 4"),
        (lambda d: d["train"].loader(8, 4, rank=2, world_size=2), "rank must be"),
        (lambda d: d["train"].loader(8.0, 4), "seq_len must be a whole number"),
    ],
)
def test_wrong_calls(shared, call, message):
    with pytest.raises(UsageError, match=message):
        call(shared.open())


def test_a_dataset_that_does_not_fit_the_model_is_refused(shared):
    with pytest.raises(
        DatasetError, match=f"tokenizer {shared.manifest['tokenizer_sha256']}, not abc"
    ):
        shared.open(tokenizer_sha256="abc")
    with pytest.raises(DatasetError, match="ids up to 399, but the model's vocabulary has 399"):
        shared.open(vocab_size=399)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "tokenmill-v4"}, "newer than this tokenmill.*Upgrade"),
        ({"format": "other"}, "not a tokenmill manifest"),
        ({"name": "edited"}, "was changed after it was published"),
        *(
            ({"tokenizer_path": path}, "not a path inside the dataset")
            for path in ("../x", "/etc/hostname", "a/../../x", "s3://b/x", "a\\..\\x")
        ),
    ],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(shared, tmp_path, change, message):
    with pytest.raises(DatasetError, match=message):
        tokenmill.open_dataset(
            write(tmp_path, {"manifest.json": json.dumps(shared.manifest | change)})
        )


def test_no_dataset(tmp_path):
    with pytest.raises(StorageError, match="There is no manifest at"):
        tokenmill.open_dataset(tmp_path)


def test_another_tokenizer_file_is_refused(shared, copy):
    flip(f"{copy}/{shared.manifest['tokenizer_path']}")
    with pytest.raises(DatasetError, match=r"tokenizer.json has the SHA-256"):
        tokenmill.open_dataset(copy)


@pytest.mark.parametrize(
    "harm",
    [flip, storage.remove, lambda url: storage.write(url, storage.read(url)[:50])],
    ids=["flipped", "missing", "short"],
)
@pytest.mark.parametrize("key", ["path", "index_path", "chunks_path"])
def test_damage_is_an_error_and_never_skipped(shared, copy, tmp_path, key, harm):
    harm(f"{copy}/{shared.shards()[1][key]}")
    train = tokenmill.open_dataset(copy, cache_dir=tmp_path / "cache")["train"]
    with pytest.raises(DatasetError, match=f"{shared.shards()[1][key]} .*--repair"):
        list(train.loader(1024, 8, epochs=1, boundaries=True))


def test_hash_checks_can_be_turned_off(shared, tmp_path):
    flip(f"{shutil.copytree(shared.folder, tmp_path / 'copy')}/{shared.shards()[0]['path']}", 0)
    assert (
        tokenmill.open_dataset(tmp_path / "copy", check_hashes=False)["train"].tokens(0, 1)[0]
        == shared.documents()[0][0] ^ 1
    )


def test_a_dataset_reads_over_http(shared, site):
    site.files = {f"/d/{name}": data for name, data in contents(shared.folder).items()}
    assert (
        tokenmill.open_dataset(f"{site.url}/d/manifest.json")["train"].document(7).tolist()
        == shared.documents()[7]
    )


def test_every_document_leads_back_to_its_record(store, data):
    lines, rows = texts(80), texts(50, 1)
    files = {"a.jsonl": b"\n" + jsonl(["", *lines]), "b/c.parquet": parquet(rows), "d.txt": "whole"}
    files["e.tar"] = tar({f"m{n}.txt": f"member {n}".encode() for n in range(12)})
    built = build(
        store,
        {"name": "s", "path": write(data, files)},
        holdout={"validation": 0.3},
        shard_size="5kB",
    )
    wanted = {text: ("a.jsonl", None, line) for line, text in enumerate(lines, 3)}
    wanted |= {text: ("b/c.parquet", None, row) for row, text in enumerate(rows, 1)}
    wanted |= {"whole": ("d.txt", None, 1)} | {
        f"member {n}": ("e.tar", f"m{n}.txt", 1) for n in range(12)
    }
    for name, split in built.open().items():
        for number, text in enumerate(built.texts(name)):
            assert split.origin(number) == Origin("s", *wanted.pop(text), number)
    assert wanted == {}


def test_the_reader_imports_nothing_heavy(shared):
    script = (
        "import sys, tokenmill;"
        "next(iter(tokenmill.open_dataset(sys.argv[1])['train'].loader(8, 2)));"
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", script, shared.folder], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "numpy" in loaded
    assert {
        "prefect",
        "tokenizers",
        "gigatoken",
        "pyarrow",
        "numba",
        "torch",
        "pydantic",
    }.isdisjoint(loaded)


def test_the_documented_way_to_read_with_json_and_numpy(shared, monkeypatch):
    page = (Path(__file__).parents[3] / "docs" / "format.md").read_text()
    monkeypatch.chdir(shared.folder)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    assert names["document"].tolist() == shared.documents()[7]


def test_a_dataset_is_read_without_what_windows_lacks(shared):
    script = """if True:
        import ctypes, mmap, os, sys, filelock, numpy
        sys.modules["fcntl"] = None
        del os.pread, os.pwrite, os.register_at_fork, os.geteuid, mmap.PROT_READ, ctypes.CDLL
        import tokenmill
        loader = tokenmill.open_dataset(sys.argv[1])["train"].loader(16, 2)
        print(next(iter(loader)).inputs.tolist())
    """
    printed = subprocess.check_output([sys.executable, "-c", script, shared.folder], text=True)
    assert json.loads(printed) == next(iter(shared.open()["train"].loader(16, 2))).inputs.tolist()
