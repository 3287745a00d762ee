"""Publishers that race, and stores that cannot tell them apart."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tokenmill
from support.building import build, one_by_one
from support.corpora import jsonl, texts, write
from tokenmill import StorageError, storage
from tokenmill.dataset import log
from tokenmill.manage import versions
from tokenmill.manage.verify import verify


@pytest.mark.parametrize("rounds", [1, pytest.param(8, marks=pytest.mark.soak)])
def test_eight_publishers(any_store, tmp_path, small_tokenizer, rounds):
    folder, gate, seen = f"{any_store}/datasets/test", threading.Barrier(8), []

    def publish(number):
        data = write(tmp_path / str(number), {"a.jsonl": jsonl(texts(10, number))})
        gate.wait()
        built = build(any_store, data, tokenizer=small_tokenizer, allow_shrink=True)
        assert built.texts() == texts(10, number)
        return built.version

    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(publish, number) for number in range(8 * rounds)]
        while not all(future.done() for future in futures):
            if storage.stat(f"{folder}/manifest.json"):
                seen.append(tokenmill.open_dataset(folder).version)
            threading.Event().wait(0.02)
    history = [entry.version for entry in log.entries(folder)]
    assert sorted(history) == sorted(future.result() for future in futures)
    assert list(log.entry_files(folder)) == list(range(1, 8 * rounds + 1))
    assert all(
        not verify(folder, versions.manifest_of(folder, version)).damaged for version in history
    )
    assert seen == sorted(seen, key=history.index)
    assert tokenmill.open_dataset(folder).version == history[-1]


def test_a_slower_build_of_older_input_lists_again_and_says_so(any_store, data):
    newer = []

    def overtaken(stage, store, jobs):
        if stage == "publish" and not newer:
            newer.append(build(any_store, write(data, {"b.txt": "newer"})))
        return one_by_one(stage, store, jobs)

    slower = build(any_store, write(data, {"a.txt": "older"}), execute=overtaken)
    assert (slower.result.status, slower.version, slower.texts()) == (
        "unchanged",
        newer[0].version,
        ["older", "newer"],
    )
    assert f"made version {newer[0].version[:12]} current" in slower.result.warnings[0]


def test_a_hold_that_is_released_during_a_build_does_not_stop_it(store, data):
    first = build(store, write(data, {"a.txt": "first"}))
    build(store, write(data, {"b.txt": "second"}))
    versions.rollback(first.folder, first.version, hold=True)

    def releasing(stage, place, jobs):
        if stage == "encode":
            versions.set_hold(first.folder, False)
        return one_by_one(stage, place, jobs)

    built = build(store, write(data, {"c.txt": "third"}), execute=releasing)
    assert (built.result.status, built.texts()) == ("published", ["first", "second", "third"])


def test_manifest_json_never_moves_back_even_when_a_version_returns(any_store, data, monkeypatch):
    first = build(any_store, write(data, {"a.txt": "first"}))
    swap = storage.compare_and_swap

    def slow_follower(url, content, stamp):
        if url.endswith("manifest.json"):
            monkeypatch.setattr(storage, "compare_and_swap", swap)
            versions.rollback(first.folder, first.version)
            assert not swap(url, content, stamp)
            return False
        return swap(url, content, stamp)

    monkeypatch.setattr(storage, "compare_and_swap", slow_follower)
    build(any_store, write(data, {"a.txt": "second"}))
    assert [entry.action for entry in log.entries(first.folder)] == [
        "publish",
        "publish",
        "rollback",
    ]
    assert tokenmill.open_dataset(first.folder).version == first.version


@pytest.mark.parametrize("answer", ["200", "501"])
def test_a_store_without_conditional_writes(s3, proxy, data, monkeypatch, answer):
    proxy.choose = lambda request: (
        answer if request.headers["If-Match"] or request.headers["If-None-Match"] else None
    )
    with pytest.raises(
        StorageError, match=r"does not honour conditional writes.*TOKENMILL_SINGLE_WRITER=1"
    ):
        build(s3, write(data, {"a.txt": "a"}))
    assert storage.walk(s3) == {}
    monkeypatch.setenv("TOKENMILL_SINGLE_WRITER", "1")
    build(s3, data)
    second = build(s3, write(data, {"b.txt": "b"}))
    assert tokenmill.open_dataset(second.folder).version == second.version
