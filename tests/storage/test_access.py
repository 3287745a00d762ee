"""A worker's allow-lists, against the ways round them."""

import json

import pytest

from support.building import build, extracted, recipe_of
from support.corpora import write, zipped
from tokenmill import UsageError
from tokenmill.corpus.store import open_store
from tokenmill.pipeline.executors import choose_executor
from tokenmill.recipe.files import load_recipe

REFUSED = "is not allowed on this worker.*TOKENMILL_ALLOW_"


@pytest.fixture(autouse=True)
def allow_lists(monkeypatch, tmp_path, data, site):
    write(
        tmp_path,
        {
            "data/a.txt": "open",
            "data-private/a.txt": "private",
            "data/z.zip": zipped({"a.txt": b"z"}),
        },
    )
    site.files = {"/open/a.txt": b"open", "/private/a.txt": b"private"}
    monkeypatch.setenv("TOKENMILL_ALLOW_SOURCES", f"{data}, {site.url}/open,s3://tests/open")
    monkeypatch.setenv("TOKENMILL_ALLOW_STORES", str(tmp_path / "store"))


def test_what_is_listed_is_read(store, data, site):
    site.redirects["/open/moved.txt"] = "/open/a.txt"
    assert extracted(store, [data / "*.txt", f"{site.url}/open/moved.txt"]) == ["open", "open"]


@pytest.mark.parametrize(
    "path",
    [
        "{data}-private/a.txt",
        "{data}/../data-private/a.txt",
        "{data}*/a.txt",
        "file://{data}-private",
        "zip://a.txt::file://{data}/z.zip",
        "{site}/open/../private/a.txt",
        "{site}/open/%2e%2e/private/a.txt",
        "{site}/opened/a.txt",
        "s3://tests/open/../private",
        "s3://tests/open*",
    ],
)
def test_other_paths_are_refused_before_any_request(store, data, site, path):
    with pytest.raises(UsageError, match=REFUSED + "SOURCES"):
        build(store, path.format(data=data, site=site.url))
    assert site.requests == []


@pytest.mark.parametrize("target", ["data-private", "data-private/a.txt"])
def test_a_link_does_not_lead_out(store, data, tmp_path, target):
    (data / "link").symlink_to(tmp_path / target)
    with pytest.raises(UsageError, match=REFUSED):
        build(store, data)


def test_a_redirect_does_not_lead_out(store, site):
    site.redirects["/open/moved.txt"] = "/private/a.txt"
    with pytest.raises(UsageError, match="private/a.txt " + REFUSED):
        build(store, f"{site.url}/open/moved.txt")
    assert [path for _, path, _ in site.requests] == ["/open/moved.txt"]


def test_every_other_way_to_name_a_place_is_held_to_the_lists(store, data, site, tmp_path, hub):
    private, allowed = f"{data}-private", str(data / "a.txt")
    write(
        tmp_path,
        {
            "data/urls": f"{site.url}/private/a.txt",
            "data-private/r.json": json.dumps(recipe_of(allowed)),
        },
    )
    for attempt in (
        lambda: build(store, {"url_list": str(data / "urls")}),
        lambda: build(store, {"url_list": f"{private}/a.txt"}),
        lambda: build(store, {"hub": {"dataset": "org/set"}}),
        lambda: build(store, {"path": "s3://tests/open/a", "endpoint": site.url}),
        lambda: build(store, allowed, tokenizer={"load": f"{private}/a.txt"}),
        lambda: build(store, allowed, tokenizer={"load": "org/model"}),
        lambda: build(store, allowed, decontaminate={"sources": [private]}),
        lambda: load_recipe(f"{private}/r.json"),
        lambda: open_store(f"{store}/../elsewhere"),
        lambda: choose_executor("tcp://127.0.0.1:9", None),
        lambda: choose_executor("slurm:jobs=2", None),
    ):
        with pytest.raises(UsageError, match=REFUSED):
            attempt()
    assert site.requests == hub.requests == []
