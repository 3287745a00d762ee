"""A crawl must keep most of its pages, and its text is redone when an extractor changes."""

import pytest

from support.building import build
from support.cleaning import article, page, response, wet
from support.corpora import jsonl, tar, write
from tokenmill import InputError
from tokenmill.sources.formats import html

TEXT = article(0, 1)
GOOD = response(page(TEXT).encode())
LOST = {"unreadable_page": response(b"\x1f\x8b damaged"), "page_too_large": response(b"<i>" * 2000)}


@pytest.mark.parametrize("reason", LOST)
def test_a_source_that_loses_most_of_its_pages_stops(store, data, reason):
    write(data, {"a.warc": GOOD + LOST[reason] * 2 + response(b"", status=404) * 9})
    message = rf"loses 2 of 3 pages \(2 {reason}\).*record 2 of a.warc.*max_bad_records to 2"
    with pytest.raises(InputError, match=message):
        build(store, data)
    for allowed in (2, "70%"):
        assert build(store, data, max_bad_records=allowed).texts() == [TEXT]


def test_a_source_with_no_page_at_all_stops(store, data):
    write(data, {"a.warc": response(b"", status=403), "b.txt": "b"})
    with pytest.raises(InputError, match="has no page among its 1 record"):
        build(store, [data / "b.txt", data / "a.warc"])


def test_evaluation_data_may_lose_no_page(store, data):
    write(data, {"exam.warc": GOOD * 3 + LOST["unreadable_page"], "b.txt": "b"})
    with pytest.raises(InputError, match="No evaluation record may be skipped"):
        build(store, data / "b.txt", decontaminate={"sources": [str(data / "exam.warc")]})


@pytest.mark.parametrize(
    ("files", "package", "is_redone"),
    [
        ({"a.warc": GOOD}, "resiliparse", True),
        ({"a.html": page(TEXT)}, "w3lib", True),
        ({"crawl": GOOD}, "resiliparse", True),
        ({"a.tar": tar({"a.html": page(TEXT).encode()})}, "resiliparse", True),
        ({"a.warc": GOOD}, "trafilatura", False),
        ({"a.warc.wet.gz": wet([TEXT])}, "resiliparse", False),
        ({"a.jsonl": jsonl([TEXT])}, "resiliparse", False),
    ],
)
def test_an_upgrade_redoes_only_the_jobs_that_use_the_package(
    store, data, monkeypatch, files, package, is_redone
):
    build(store, write(data, files))
    installed = html.installed_version
    monkeypatch.setattr(html, "installed_version", lambda n: installed(n) if n != package else "9")
    assert ("extract" in build(store, data).ran) == is_redone
    assert "extract" not in build(store, data).ran


def test_a_saved_site_does_not_publish_its_scripts(store, data):
    write(data, {"a.html": page(TEXT), "b.html": page(TEXT), "site.js": "track()"})
    with pytest.raises(InputError, match=r"both web pages and code.*\*\*/\*\.html"):
        build(store, data)
    assert build(store, data / "**/*.html").texts() == [TEXT, TEXT]


def test_a_held_out_member_of_an_archive_stops_the_build(store, data):
    write(data, {"a.tar": tar({"wiki.train.raw": b"a", "wiki.test.raw": b"b"})})
    with pytest.raises(InputError, match=r'puts "wiki\.test\.raw" into train.*`split: train`'):
        build(store, data)
    assert build(store, {"path": str(data), "split": "train"}).texts() == ["a", "b"]
