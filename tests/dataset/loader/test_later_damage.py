"""A local shard that is damaged after it was first read never gives wrong tokens."""

import itertools
import os
import shutil

import numpy as np
import pytest
import xxhash

import tokenmill
from tokenmill import DatasetError
from tokenmill.dataset.loader import files


@pytest.fixture
def folder(shared, tmp_path):
    return shutil.copytree(shared.folder, tmp_path / "copy")


@pytest.fixture
def shard(shared, folder):
    path = folder / next(item["path"] for item in shared.shards() if item["source"] == "web")
    path.chmod(0o644)
    return path


@pytest.fixture
def train(folder):
    return tokenmill.open_dataset(folder)["train"]


def overwrite(path):
    with open(path, "r+b") as file:
        file.write(b"\xff" * 2048)


@pytest.fixture(params=["rotted", "truncated"])
def damage(request, shard, monkeypatch):
    """Gives a function that damages a shard, which only a new pass can then notice."""
    monkeypatch.setattr(files, "_STAT_SECONDS", float("inf"))
    if request.param == "truncated":
        return lambda: os.truncate(shard, 100)
    monkeypatch.setattr(files, "_stamp", lambda _: ())  # A failing disk changes no file's times.
    return lambda: overwrite(shard)


def assert_refused(arrays):
    with pytest.raises(DatasetError, match="--repair"):
        for array in arrays:
            assert array.max() < 400


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
def test_the_second_epoch_checks_again(train, damage, packing, mixed):
    web = train.source("web")
    source = tokenmill.mix({train.source("books"): 1, web: 1}) if mixed else web
    samples = web.loader(64, 1, packing=packing).samples_per_epoch * (2 if mixed else 1)
    batches, steps = iter(source.loader(64, 14, packing=packing)), -(-samples // 14)
    list(itertools.islice(batches, steps))
    damage()
    assert_refused(batch.inputs for batch in itertools.islice(batches, 2 * steps))


@pytest.mark.parametrize(
    "way", ["evaluation", "share", "get_batch", "sample", "document", "tokens"]
)
def test_every_other_way_to_read_checks_again(train, damage, way):
    web = train.source("web")
    loader, evaluation = web.loader(512, 8, epochs=1), web.evaluation(512, 8)
    read = {
        "evaluation": lambda: (batch.inputs for batch in evaluation),
        "share": lambda: (batch.inputs for batch in loader.share(0, 1)),
        "get_batch": lambda: (loader.get_batch(200)[0] for _ in range(10)),
        "sample": lambda: (evaluation.sample(number).inputs for number in [0]),
        "document": lambda: map(web.document, [0]),
        "tokens": lambda: map(web.tokens, [0], [100]),
    }[way]
    list(read())
    damage()
    assert_refused(read())


@pytest.mark.interop
@pytest.mark.parametrize("kind", ["Windows", "Batches"])
def test_the_pytorch_datasets_check_again(train, damage, kind):
    from tokenmill.pytorch import Batches, Windows

    dataset = Windows(train, 512) if kind == "Windows" else Batches(train.loader(512, 8, epochs=1))
    list(dataset)
    damage()
    assert_refused(item["inputs"] for item in dataset)


@pytest.mark.parametrize("harm", [overwrite, lambda path: os.truncate(path, 100)])
def test_a_change_within_an_epoch_is_noticed(train, shard, monkeypatch, harm):
    monkeypatch.setattr(files, "_STAT_SECONDS", 0)
    os.utime(shard, (0, 0))
    batches = iter(train.source("web").evaluation(16, 1))
    next(batches)
    harm(shard)
    assert_refused(batch.inputs for batch in batches)


def test_a_repaired_or_removed_shard_is_still_read(train, shard, tmp_path):
    web = train.source("web")
    wanted, intact = web.document(0), shutil.copy(shard, tmp_path / "intact")
    overwrite(shard)
    assert_refused(map(web.document, [0]))
    os.replace(intact, shard)
    assert np.array_equal(web.document(0), wanted)
    shard.unlink()
    assert np.array_equal(web.document(0), wanted)


def test_an_epoch_hashes_each_byte_once(train, monkeypatch):
    digest, sizes = xxhash.xxh3_64_digest, []
    monkeypatch.setattr(xxhash, "xxh3_64_digest", lambda d: sizes.append(len(d)) or digest(d))
    list(train.loader(64, 1, epochs=2))
    assert 3.9 * train.token_count < sum(sizes) <= 4 * train.token_count
