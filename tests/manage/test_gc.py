"""gc removes only what nobody needs, whatever runs beside it."""

import itertools
import os
import shutil
import threading
import time

import numpy as np
import pytest

from support.building import build, contents, one_by_one
from support.corpora import jsonl, texts, write
from support.processes import wait_for
from tokenmill import DatasetError, UsageError, storage
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage import leases, versions
from tokenmill.manage.gc import collect
from tokenmill.manage.verify import verify
from tokenmill.storage.s3 import S3Backend


@pytest.fixture
def publish(any_store, data, small_tokenizer):
    def version(number, **settings):
        return build(
            any_store,
            write(data, {"a.jsonl": jsonl(texts(30, number))}),
            tokenizer=small_tokenizer,
            **settings,
        )

    return version


def is_whole(built):
    url = f"{built.folder}/versions/{built.version}.json"
    return bool(storage.stat(url)) and not verify(built.folder, read_manifest(url)).damaged


def age(folder, days):
    for file in storage.walk(folder).values():
        os.utime(file.url, (file.modified - days * 86400,) * 2)


def test_gc_shows_first_then_keeps_the_last_and_the_pinned(cli, any_store, publish):
    built = [publish(number) for number in range(5)]
    cli("pin", built[0].folder, built[1].version[:8])
    before = contents(any_store)
    shown = cli("gc", built[0].folder, "--keep", 2, "--grace-days", 0, "--json").json
    assert contents(any_store) == before
    assert cli(
        "gc", built[0].folder, "--keep", 2, "--grace-days", 0, "--delete", "--json"
    ).json == shown | {"removed": True}
    assert before.keys() - contents(any_store).keys() == {item["path"] for item in shown["garbage"]}
    assert list(map(is_whole, built)) == [False, True, False, True, True]
    assert (
        len(storage.walk(f"{any_store}/raw"))
        == len(storage.walk(f"{built[0].folder}/shards")) // 2
        == 3
    )
    assert publish(4).ran.keys() <= {"fetch"}
    assert cli("versions", built[0].folder, "--json").json["removed"] == sorted(
        [built[0].version, built[2].version]
    )
    assert "has been removed" in cli("rollback", built[0].folder, built[0].version, code=1).err
    cli("pin", built[0].folder, built[1].version, "--remove")
    assert "Keeps test" in cli("gc", any_store, "--keep", 1, "--grace-days", 0, "--delete").out
    assert list(map(is_whole, built)) == [False] * 4 + [True]


def test_the_grace_period_runs_from_when_a_version_was_replaced(store, data):
    first = build(store, write(data, {"a.txt": "first"}))
    age(store, 30)
    build(store, write(data, {"a.txt": "second"}))
    age(store, 6)
    assert (
        collect(store, keep=1, act=True).kept["test"][first.version]
        == "replaced within the grace period"
    )
    assert is_whole(first)
    age(store, 2)
    collect(store, keep=1, act=True)
    assert not is_whole(first)


def test_a_version_from_before_the_log_has_its_grace_too(store, data):
    first = build(store, write(data, {"a.txt": "first"}))
    shutil.rmtree(f"{first.folder}/log")
    age(store, 30)
    build(store, write(data, {"a.txt": "second"}))
    collect(store, act=True)
    assert is_whole(first)
    age(store, 8)
    collect(store, act=True)
    assert not is_whole(first)


def test_the_folder_around_a_copied_dataset_is_not_swept(shared, tmp_path):
    copy = shutil.copytree(shared.folder, tmp_path / "datasets" / "test")
    write(tmp_path, {f"raw/{'0' * 64}": "mine"})
    assert collect(copy, 1, 0, act=True).garbage == []


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize("where", ["current", "store/datasets/latest", "store"])
def test_gc_sees_a_build_through_links(store, data, tmp_path, where, moved):
    old = build(store, write(data, {"a.txt": "old"}))
    build(store, write(data, {"a.txt": "new"}))
    if moved:
        os.symlink(shutil.move(old.folder, tmp_path / "disk" / "datasets" / "test"), old.folder)
    (tmp_path / "store/datasets/latest").symlink_to("test")
    (tmp_path / "current").symlink_to("store/datasets/latest")
    with leases.lease(store, "test"):
        sweep = collect(tmp_path / where, 1, 0, act=True)
    assert (sweep.busy, sweep.garbage) == (["test"], [])
    collect(tmp_path / where, 1, 0, act=True)
    assert not is_whole(old)


def test_gc_spares_other_peoples_files_and_other_datasets(any_store, publish):
    publish(0, name="other")
    publish(1)
    folder = publish(2).folder
    foreign = [
        "notes.txt",
        "raw/mine.jsonl",
        "work/blobs/a",
        "leases/mine",
        "datasets/test/shards/a.bin",
        f"datasets/test/{'0' * 64}.bin",
    ]
    write(any_store, dict.fromkeys(foreign, "mine"))
    assert collect(folder, 1, 0, act=True).garbage
    assert set(foreign) <= contents(any_store).keys()
    assert publish(0, name="other").ran.keys() <= {"fetch"}
    with pytest.raises(UsageError, match="neither a tokenmill store nor a dataset"):
        collect(f"{any_store}/raw", act=True)


def test_a_kept_manifest_that_cannot_be_read_stops_gc(any_store, publish):
    first, _ = publish(0), publish(1)
    storage.write(f"{first.folder}/versions/{first.version}.json", b"{")
    with pytest.raises(DatasetError, match="is damaged"):
        collect(any_store, 2, 0, act=True)


def test_abandoned_uploads_and_drafts_go(s3, store, data):
    write(data, {"a.txt": "a"})
    build(s3, data)
    for path in (f"raw/{'0' * 64}", f"datasets/test/shards/{'0' * 64}.bin", "raw/theirs"):
        S3Backend(storage.S3Login())._call("create_multipart_upload", f"{s3}/{path}")
    assert len(collect(s3, act=True).uploads) == 2
    assert [url for url, _ in storage.open_uploads(s3)] == [f"{s3}/raw/theirs"]
    build(store, data)
    write(store, {(draft := f"raw/.tokenmill-{'0' * 32}.tmp"): "half"})
    assert [item.path for item in collect(store, act=True).garbage] == [draft]


def test_gc_beside_a_build_that_reuses_an_old_shard(any_store, publish):
    old, _ = publish(0), publish(1)
    sweeps = []

    def with_gc(stage, store, jobs):
        sweeps.append(collect(any_store, 1, 0, act=True))
        return one_by_one(stage, store, jobs)

    again = publish(0, execute=with_gc, max_bad_records=1)
    assert (again.shards(), again.ran.keys()) == (old.shards(), {"fetch", "publish"})
    assert [(sweep.busy, sweep.garbage) for sweep in sweeps] == [(["test"], [])] * 2
    assert is_whole(again)


def test_a_build_waits_for_gc(any_store, publish):
    done = []
    with leases.lease(any_store, None):
        thread = threading.Thread(target=lambda: done.append(publish(0)))
        thread.start()
        wait_for(lambda: len(leases.leases_in(any_store)) == 2, "the build's lease")
        time.sleep(0.3)
        assert not storage.walk(f"{any_store}/raw")
    thread.join()
    assert is_whole(done[0])


def test_a_build_whose_lease_lapsed_checks_everything_again(store, data, monkeypatch):
    old = build(store, write(data, {"a.txt": "old"}))
    build(store, write(data, {"a.txt": "new"}))
    check = leases.Lease.check

    def after_a_long_pause(lease):
        monkeypatch.setattr(leases.Lease, "check", check)
        os.utime(lease.url, (0, 0))
        lease._renewed = 0
        assert old.shards()[0]["path"] in str(collect(store, 1, 0, act=True).garbage)
        check(lease)

    monkeypatch.setattr(leases.Lease, "check", after_a_long_pause)
    again = build(store, write(data, {"a.txt": "old"}))
    assert (again.version, again.ran["encode"]) == (old.version, 1)
    assert is_whole(again)


def test_a_loader_goes_on_while_versions_are_published_and_collected(any_store, publish, tmp_path):
    first = publish(0, shard_size="2kB")
    wanted = np.concatenate(first.documents())
    versions.pin(first.folder, first.version)
    batches = iter(first.open(cache_size=0)["train"].evaluation(64, 4))
    seen = []
    for number in range(1, 4):
        seen += itertools.islice(batches, 3)
        publish(number)
        collect(any_store, 1, 0, act=True)
    targets = np.concatenate([batch.targets for batch in [*seen, *batches]])
    assert np.array_equal(targets[targets >= 0], wanted[1:])
