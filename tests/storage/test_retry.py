"""Passing faults of the storage are ridden out. Lasting ones fail at once, with their cause."""

import errno
import os
import random
import tempfile
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from support.building import build, contents, one_by_one
from support.corpora import jsonl, texts, write
from support.processes import S3Server
from tokenmill import StorageError, storage
from tokenmill.dataset import log
from tokenmill.storage import faults as retry
from tokenmill.storage.local import LocalBackend

needs_seaweedfs = pytest.mark.skipif(
    not S3Server.real, reason="moto keeps nothing and takes any key"
)


def targets(built, **options):
    return np.concatenate(
        [b.targets for b in built.open(**options)["train"].loader(256, 4, epochs=1)]
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in range(1, 10))]
)
def test_builds_and_loaders_finish_right_through_a_faulty_proxy(s3, proxy, store, tmp_path, seed):
    inputs = write(f"{s3}/in", {f"{n}.jsonl": jsonl(texts(60, n)) for n in range(3)})
    clean = build(store, inputs, shard_size="30kB")
    proxy.share, proxy.random = 0.2, random.Random(seed)
    built = build(f"{s3}/store", inputs, shard_size="30kB")
    assert np.array_equal(targets(built, cache_dir=tmp_path / "cache"), targets(clean))
    proxy.share = 0
    assert (built.version, len(log.entries(built.folder))) == (clean.version, 1)
    assert contents(built.folder, "/shards") == contents(clean.folder, "/shards")
    assert set(proxy.FAULTS) <= proxy.faults.keys()


def test_every_write_may_land_and_lose_its_reply(s3, proxy, data):
    seen = set()
    proxy.choose = lambda r: (
        None if r.command != "PUT" or r.path in seen else seen.add(r.path) or "lost reply"
    )
    built = build(s3, write(data, {"a.txt": "a"}))
    assert (built.result.status, len(log.entries(built.folder)), built.texts()) == (
        "published",
        1,
        ["a"],
    )


def test_a_multipart_upload_rides_out_faults_and_leaves_nothing_open(s3, proxy, monkeypatch):
    monkeypatch.setattr("tokenmill.storage.s3._PART_SIZE", 5 << 20)
    faults = {
        "POST": [None, "lost reply"],
        "PUT": ["500", "reset", "lost reply"],
        "GET": ["cut body"],
    }
    proxy.choose = lambda request: (faults.get(request.command) or [None]).pop(0)
    content = random.Random(0).randbytes(11 << 20)
    with storage.draft(s3) as draft:
        draft.write(content)
        draft.commit(f"{s3}/large")
    assert b"".join(storage.stream(storage.stat(f"{s3}/large"))) == content
    assert storage.open_uploads(s3) == []


def test_the_time_that_attempts_take_counts_against_the_retry_time(monkeypatch):
    attempts = []

    def time_out():
        attempts.append(25)
        raise TimeoutError

    monkeypatch.setattr(retry, "time", SimpleNamespace(monotonic=lambda: sum(attempts)))
    monkeypatch.setattr(retry, "pause", lambda seconds: None)
    retry.with_retries("read", "s3://slow/a", lambda: None)
    with pytest.raises(StorageError, match="after retrying for 75 s"):
        retry.with_retries("read", "s3://slow/a", time_out)
    assert len(attempts) == 4


def test_a_failed_write_leaves_the_old_object(any_store):
    storage.write(f"{any_store}/a", b"old")
    with pytest.raises(KeyError), storage.draft(any_store) as draft:
        draft.write(b"half")
        raise KeyError
    assert contents(any_store) == {"a": b"old"}


@needs_seaweedfs
@pytest.mark.flows
def test_a_build_and_a_loader_outlast_a_restart_of_the_server(data, store, monkeypatch, request):
    folder = tempfile.TemporaryDirectory()
    request.addfinalizer(folder.cleanup)
    server = S3Server(folder.name)
    request.addfinalizer(server.stop)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    storage.create_bucket("s3://restarted")

    def restart():
        server.stop()
        starting = threading.Timer(0.5, server.start)
        starting.start()
        request.addfinalizer(starting.join)

    def interrupted(stage, place, jobs):
        if stage == "encode":
            restart()
        return one_by_one(stage, place, jobs)

    clean = build(store, write(data, {"a.jsonl": jsonl(texts(60))}))
    built = build("s3://restarted/store", data, execute=interrupted)
    batches = iter(built.open(cache_size=0)["train"].loader(256, 4, epochs=1))
    first = next(batches)
    restart()
    assert np.array_equal(
        np.concatenate([batch.targets for batch in (first, *batches)]), targets(clean)
    )
    assert built.version == clean.version


@needs_seaweedfs
@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("AWS_ACCESS_KEY_ID", "does not know the access key"),
        ("AWS_SECRET_ACCESS_KEY", "the secret key is wrong"),
    ],
)
def test_wrong_keys(s3, proxy, data, monkeypatch, variable, message):
    monkeypatch.setenv(variable, "wrong")
    with pytest.raises(StorageError, match=message):
        build(s3, write(data, {"a.txt": "a"}))
    assert len(proxy.requests) <= 2


def test_a_missing_bucket(proxy, data):
    with pytest.raises(StorageError, match=r"s3://no-such-bucket/.*the bucket does not exist"):
        build("s3://no-such-bucket/store", write(data, {"a.txt": "a"}))
    assert len(proxy.requests) <= 2


def test_a_read_only_bucket(s3, proxy, data):
    proxy.choose = lambda request: "403" if request.command == "PUT" else None
    with pytest.raises(StorageError, match=r"Cannot write s3://.*access denied"):
        build(s3, write(data, {"a.txt": "a"}))
    assert proxy.faults["403"] == 1


@pytest.mark.parametrize(
    ("code", "message"),
    [(errno.EROFS, "the file system is read-only"), (errno.EACCES, "permission denied")],
)
def test_a_read_only_folder(store, data, monkeypatch, code, message):
    def refuse(self, folder):
        raise OSError(code, os.strerror(code))

    write(data, {"a.txt": "a"})
    monkeypatch.setattr(LocalBackend, "open_draft", refuse)
    with pytest.raises(StorageError, match=f"Cannot write {store}/.*{message}"):
        build(store, data)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_leaves_the_last_version(store, data, monkeypatch):
    first = build(store, write(data, {"a.jsonl": jsonl(texts(60))}))
    before, scratch = contents(first.folder, "/shards"), LocalBackend.open_draft

    def on_a_full_disk(self, folder):
        file = scratch(self, folder)
        if folder.endswith("shards"):
            with open("/dev/full", "wb") as full:
                os.dup2(full.fileno(), file.fileno())
        return file

    monkeypatch.setattr(LocalBackend, "open_draft", on_a_full_disk)
    with pytest.raises(StorageError, match="shards: the disk is full"):
        build(store, write(data, {"b.txt": "b"}))
    assert (contents(first.folder, "/shards"), log.head(first.folder).version) == (
        before,
        first.version,
    )
