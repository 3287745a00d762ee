"""The cache leaves other files alone, and a run goes on when it cannot be written."""

import errno
import os
import warnings

import numpy as np
import pytest

import tokenmill
from support.building import contents
from support.corpora import write
from support.loading import inputs
from tokenmill import storage
from tokenmill.dataset.loader.cache import DiskCache
from tokenmill.dataset.loader.files import WINDOW_PAGES


@pytest.fixture
def read_remotely(shared, site, monkeypatch):
    """Gives a function that reads an epoch over HTTP, and returns the shard bytes downloaded."""
    site.files = {f"/d/{name}": data for name, data in contents(shared.folder).items()}
    wanted, read, sizes = inputs(shared.open()["validation"]), storage.read, []

    def counting_read(url, *span, **options):
        data = read(url, *span, **options)
        sizes.append(len(data) if span else 0)
        return data

    def read_epoch(**options):
        sizes.clear()
        dataset = tokenmill.open_dataset(f"{site.url}/d/manifest.json", **options)
        assert np.array_equal(inputs(dataset["validation"]), wanted)
        return sum(sizes)

    monkeypatch.setattr(storage, "read", counting_read)
    return read_epoch


def fail_with(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_the_cache_touches_only_what_it_wrote(shared, tmp_path, read_remotely):
    index = shared.shards("validation")[0]["index_sha256"]
    names = ["draft", "a" * 64, "b" * 64 + "-4096-0", index, "locks/size", "raw/" + "c" * 64]
    own = dict.fromkeys([*names, "tokenmill-cache-v2/" + "d" * 64], b"mine" * 5000)
    write(tmp_path, own)
    read_remotely(cache_dir=tmp_path, cache_size=30_000)
    found = contents(str(tmp_path))
    assert {name: found.get(name) for name in own} == own
    assert {name.partition("/")[0] for name in found.keys() - own} == {"tokenmill-cache-v2"}


@pytest.mark.parametrize("fault", ["a file", "no locks", "another user's", "fills up"])
def test_a_cache_that_cannot_be_written_warns_once_and_wastes_little(
    tmp_path, read_remotely, site, monkeypatch, fault
):
    site.requests.clear()
    without_cache, requests = read_remotely(cache_size=0), len(site.requests)
    if fault == "a file":
        (tmp_path / "cache").write_text("mine")
    elif fault == "no locks":
        monkeypatch.setattr("fcntl.flock", fail_with(errno.ENOLCK))
    elif fault == "another user's":
        monkeypatch.setattr(os, "replace", fail_with(errno.EACCES))
    else:
        replace, full = os.replace, fail_with(errno.ENOSPC)
        monkeypatch.setattr(os, "replace", lambda a, b: (full if "-4096-" in b else replace)(a, b))
    with pytest.warns(UserWarning, match="Cannot write to the cache in .*Set cache_dir") as warned:
        downloaded = read_remotely(cache_dir=tmp_path / "cache")
    assert len([item for item in warned if item.category is UserWarning]) == 1
    under_way = 9 if fault == "fills up" else 0  # The loader and 8 threads have one request each.
    assert len(site.requests) - requests <= requests + under_way
    assert 0 < downloaded <= without_cache + under_way * WINDOW_PAGES * 4096
    assert not list(tmp_path.rglob("draft*"))


def test_a_read_only_cache_still_gives_what_it_holds(tmp_path, read_remotely, monkeypatch):
    read_remotely(cache_dir=tmp_path)
    for name in ("utime", "replace"):
        monkeypatch.setattr(os, name, fail_with(errno.EROFS))
    with pytest.warns(UserWarning, match="Read-only file system"):
        assert read_remotely(cache_dir=tmp_path) == 0


def test_a_cache_too_small_for_a_page_downloads_no_more_than_none(tmp_path, read_remotely):
    assert read_remotely(cache_dir=tmp_path, cache_size=1000) == read_remotely(cache_size=0)


def test_a_failed_download_does_not_turn_the_cache_off(tmp_path):
    cache = DiskCache(str(tmp_path), 1000)
    with warnings.catch_warnings(action="error"), pytest.raises(ConnectionResetError):
        cache.fill("a" * 64, 1, bool, fail_with(errno.ECONNRESET))
    assert cache.can_store(1)
