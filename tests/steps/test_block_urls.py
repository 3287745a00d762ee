import json

import pytest

import tokenmill
from support.building import build
from support.cleaning import article, page, response
from support.corpora import jsonl, write
from support.scoring import query
from tokenmill.pipeline.preview import preview
from tokenmill.recipe.files import load_recipe
from tokenmill.sources.formats import warc

LISTS = {
    "domains": ["bad.com", "one.host.org", "bad.co.uk", "co.uk", "bücher.de"],
    "urls": ["https://a.org/this"],
    "words": ["Casino"],
    "soft_words": ["free", "win"],
    "substrings": ["Cheap-Pills"],
}
VERDICTS = {
    "https://bad.com": "domain",
    "http://me:pw@www.bad.com.:8080/a": "domain",
    "www.bad.co.uk/a": "domain",
    "https://www.bücher.de/": "domain",
    "https://one.host.org/": "subdomain",
    "https://two.one.host.org/": None,
    "https://good.co.uk/bad.com": None,
    "https://notbad.com/": None,
    "https://a.org/this": "url",
    "https://a.org/this/": None,
    "https://a.org/my_casino.html": "word",
    "https://a.org/casinos": None,
    "https://free.org/free": None,
    "https://free.org/?win=1": "soft_words",
    "https://a.org/verycheap/PILLS": "substring",
    "": None,
}


def reasons(built):
    found = query(built, "SELECT id, dropped FROM documents")
    return {url: reason and reason.removeprefix("block_urls:") for url, reason in found}


def source(data, lists):
    rows = [{"text": f"Page {n}", "url": url} for n, url in enumerate([*VERDICTS, None])]
    path = write(data, {"a.jsonl": jsonl(rows)}) + "/a.jsonl"
    return {"path": path, "id_field": "url", "steps": [{"block_urls": lists}]}


def test_each_list_blocks_what_it_names_and_is_not_published(store, data):
    built = build(store, source(data, LISTS))
    assert reasons(built) == VERDICTS | {None: None}
    assert "bad.com" not in json.dumps(built.manifest)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_same_however_it_was_saved(store, data, encoding):
    files = {
        name: "\r\n".join([*own, "", "# a comment", " "]).encode(encoding)
        for name, own in LISTS.items()
    }
    write(data, files)
    built = build(store, source(data, {name: str(data / name) for name in LISTS}))
    assert reasons(built) == VERDICTS | {None: None}


def test_a_blocked_page_is_not_extracted_and_a_changed_list_counts(store, data, monkeypatch):
    urls, seen, extract = (
        ["https://a.org/", "https://bad.com/", "https://b.org/"],
        [],
        warc.page_record,
    )
    monkeypatch.setattr(warc, "page_record", lambda n, p, s: seen.append(p.url) or extract(n, p, s))
    crawl = b"".join(response(page(article(n)).encode(), url) for n, url in enumerate(urls))
    write(data, {"a.warc": crawl, "list": "bad.com"})
    steps = ["gopher_quality", {"block_urls": {"domains": str(data / "list")}}]
    crawl = {"path": str(data / "a.warc"), "id_field": "url", "steps": steps}
    built = build(store, crawl)
    assert seen == urls[::2]
    assert [(s["name"], s["documents_after"]) for s in built.source["steps"]] == [
        ("block_urls", 2),
        ("gopher_quality", 2),
    ]
    shown = preview(load_recipe({"name": "a", "sources": [crawl]}), 9)[0].sources[0]
    assert (shown.steps[0].dropped, seen) == ({"block_urls:domain": 1}, urls[::2] * 2)
    write(data, {"list": "a.org"})
    built = build(store, crawl)
    assert [text.split() for text in built.texts()] == [article(n).split() for n in (1, 2)]


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({}, "at least one of"),
        ({"domains": "absent"}, "no file at"),
        ({"words": "packed"}, "not UTF-8 text"),
    ],
)
def test_a_bad_list_is_refused_before_any_work(store, data, lists, message):
    write(data, {"packed": b"\x1f\x8b\x08\0\xff"})
    with pytest.raises(tokenmill.UsageError, match=message):
        build(store, source(data, {key: str(data / name) for key, name in lists.items()}))
