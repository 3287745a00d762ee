"""Files are fetched once, checked, and resumed after faults."""

from email.utils import formatdate

import pytest

from support.building import build, extracted
from support.corpora import jsonl, texts, write
from tokenmill import InputError, StorageError
from tokenmill.errors import TransientError


def test_small_files_share_a_few_jobs(store, data):
    write(data, {f"{n:04}.txt": text for n, text in enumerate(texts(2500, words=3))})
    built = build(store, {"path": str(data), "documents": "file"})
    assert built.texts() == texts(2500, words=3)
    assert built.ran["fetch"] == 2
    assert built.ran["extract"] < 10


def test_a_given_hash_is_checked_even_against_a_copy(store, data):
    build(store, write(data, {"a.txt": "a"}))
    with pytest.raises(InputError, match="has the SHA-256 ca978112"):
        build(store, {"path": str(data), "sha256": "0" * 64})
    with pytest.raises(InputError, match=r'gives a sha256 for "b.txt"'):
        build(store, {"path": str(data), "sha256": {"b.txt": "0" * 64}})


def test_a_download_is_reused_only_while_something_shows_it_unchanged(store, site):
    site.files["/a.txt"] = b"a"
    for _ in range(2):
        build(store, f"{site.url}/a.txt")
    assert len(site.downloads()) == 1
    build(store, f"{site.url}/a.txt", refresh=True)
    site.etags = False
    for _ in range(2):
        assert build(store, f"{site.url}/a.txt").ran == {"fetch": 1}
    assert len(site.downloads()) == 4


@pytest.mark.parametrize(("etags", "ranges"), [(True, True), (True, False), (False, True)])
def test_a_download_retries_and_resumes(store, site, clock, etags, ranges):
    site.files["/a.jsonl"], site.etags, site.ranges = jsonl(texts(100)), etags, ranges
    site.script = [(503, {}), 5000, (500, {}), 9000]
    assert extracted(store, f"{site.url}/a.jsonl") == texts(100)
    asked = [headers.get("Range") for method, _, headers in site.requests if method == "GET"]
    assert asked[2] == ("bytes=5000-" if etags else None)


@pytest.mark.parametrize("wait", ["90", formatdate(2**32, usegmt=True)], ids=["seconds", "date"])
def test_retry_after_is_honoured(store, site, clock, wait):
    site.files["/a.txt"], site.script = b"a", [(429, {"Retry-After": wait})]
    assert extracted(store, f"{site.url}/a.txt") == ["a"]
    assert 90 <= clock.now <= 92  # The two requests that follow wait for their turns.


def test_what_cannot_succeed_is_not_retried_and_what_may_is_not_retried_for_ever(
    store, site, clock
):
    site.files["/a.txt"], site.script = b"a", [(403, {})] * 99
    with pytest.raises(StorageError, match=r"a.txt.*: access denied"):
        build(store, f"{site.url}/a.txt?signature=expired")
    assert len(site.downloads()) == 1
    with pytest.raises(StorageError, match=r"a.txt: access denied.*403.*limits its rate"):
        build(store, f"{site.url}/a.txt")
    site.script = [(503, {})] * 99
    with pytest.raises(TransientError, match="503 Service Unavailable, after retrying"):
        build(store, f"{site.url}/a.txt")


@pytest.mark.parametrize("etags", [True, False])
def test_a_file_that_changes_during_its_download_is_noticed(store, site, etags):
    def replace_and_cut():
        site.files["/a.txt"] = b"new " * 1000
        return 100

    site.files["/a.txt"], site.script, site.etags = b"old " * 1000, [replace_and_cut], etags
    with pytest.raises(InputError, match=r"a.txt changed while it was read"):
        build(store, f"{site.url}/a.txt")


def test_a_file_that_comes_shorter_than_it_was_listed_is_refused(store, data, monkeypatch):
    write(data, {"a.jsonl": jsonl(["one", "two"])})
    monkeypatch.setattr("tokenmill.storage.stream", lambda file, login: [jsonl(["one"])])
    with pytest.raises(InputError, match="came with another size than it was listed with"):
        extracted(store, data)
