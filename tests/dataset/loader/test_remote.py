"""Loading from S3: the cache, what is downloaded, and faults on the way."""

import multiprocessing

import numpy as np
import pytest

import tokenmill
from support.building import build, contents, flip
from support.corpora import jsonl, texts, write
from support.loading import inputs, rank_inputs
from tokenmill.dataset.loader.order import StripeLayout, key_of
from tokenmill.dataset.loader.windows import windows_at


@pytest.fixture
def remote(shared, s3):
    return write(s3, contents(shared.folder))


def cached_files(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.parent.name != "locks"]


def cached_bytes(folder):
    return sum(path.stat().st_size for path in cached_files(folder))


@pytest.mark.parametrize("packing", [False, True])
def test_s3_gives_the_batches_of_a_folder_and_a_second_epoch_downloads_nothing(
    shared, remote, proxy, tmp_path, packing
):
    train = tokenmill.open_dataset(remote, cache_dir=tmp_path)["train"]
    wanted = inputs(shared.open()["train"], packing=packing)
    assert np.array_equal(inputs(train, packing=packing), wanted)
    proxy.downloaded = 0
    assert np.array_equal(inputs(train, packing=packing), wanted)
    assert proxy.downloaded == 0


def test_a_damaged_download_or_cache_file_is_fetched_again(shared, remote, proxy, tmp_path):
    seen = set()

    def spoil_the_first_try(request):
        asked = request.path, request.headers["Range"]
        return None if asked in seen or ".json" in request.path else seen.add(asked) or "flip"

    proxy.choose = spoil_the_first_try
    train, wanted = (
        tokenmill.open_dataset(remote, cache_dir=tmp_path)["train"],
        inputs(shared.open()["train"]),
    )
    assert np.array_equal(inputs(train), wanted)
    assert cached_files(tmp_path)
    for path in cached_files(tmp_path):
        flip(str(path), 0)
    assert np.array_equal(
        inputs(tokenmill.open_dataset(remote, cache_dir=tmp_path)["train"]), wanted
    )
    assert proxy.faults["flip"] == len(seen) > len(shared.shards())


def test_processes_share_a_small_cache_safely(shared, remote, tmp_path):
    (tmp_path / "not ours").write_text("kept")
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        found = pool.starmap(rank_inputs, [(remote, tmp_path, rank) for rank in range(2)])
    for rank in range(2):
        assert np.array_equal(
            found[rank], inputs(shared.open()["train"], 12, rank=rank, world_size=2)
        )
    assert 50_000 < cached_bytes(tmp_path) <= 100_004
    assert (tmp_path / "not ours").read_text() == "kept"


def test_a_cache_of_a_fifth_downloads_little_more_than_the_dataset(
    s3, proxy, data, tmp_path, small_tokenizer, monkeypatch
):
    monkeypatch.setattr(
        "tokenmill.dataset.loader.order._MIN_STRIPES", 2
    )  # as in a dataset of 13 MB or more
    write(data, {"a.jsonl": jsonl(texts(6000))})
    built = build(s3, data, tokenizer=small_tokenizer, shard_size="500kB")
    size = 2 * built.manifest["splits"]["train"]["token_count"]
    train = built.open(cache_dir=tmp_path / "cache", cache_size=size // 5)["train"]
    proxy.downloaded = 0
    inputs(train)
    assert size <= proxy.downloaded <= 1.2 * size
    assert cached_bytes(tmp_path / "cache") <= size // 5


@pytest.mark.parametrize(("gigabytes", "page"), [(1, 128 << 10), (1000, 512 << 10)])
def test_a_batch_mixes_many_places(gigabytes, page):
    layout = StripeLayout.for_items(gigabytes * 10**9 // 4096, 4096, page)
    batches = windows_at(np.arange(64 * 100), layout, key_of(0)).reshape(100, 64)
    assert min(len(set(batch * 1000 // layout.total)) for batch in batches) >= 24
