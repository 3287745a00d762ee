"""`top` and quantiles are exact, whatever the blocks, the groups and the rounds."""

import hashlib
import json
import math
import random

import pytest

from support.building import build, recipe_of
from support.corpora import write
from support.scoring import column, pages, query, scored, size, web
from tokenmill.corpus import blocks, ranking, selection


def from_the_best(rows):
    def rank(numbered):
        number, row = numbered
        score = -math.inf if row["score"] is None else row["score"]
        return (
            row["score"] is not None,
            score,
            hashlib.sha256(row["text"].encode()).digest()[8:16],
            number,
        )

    return [row for _, row in sorted(enumerate(rows), key=rank, reverse=True)]


def best(rows, share):
    kept, left = [], share * sum(map(size, rows))
    for row in from_the_best(rows):
        kept += [row["name"]] * (left > 0)
        left -= size(row)
    return sorted(kept)


@pytest.fixture(params=["at once", "in rounds"])
def rounds(request, monkeypatch):
    if request.param == "in rounds":
        monkeypatch.setattr(blocks, "BLOCK_ROWS", 37)
        monkeypatch.setattr(selection, "GROUP_DOCUMENTS", 100)
        monkeypatch.setattr(ranking, "RUNS_IN_A_ROUND", 1)
        monkeypatch.setattr(ranking, "_MIN_RUNS", 2)


@pytest.mark.parametrize("seed", range(3))
def test_it_keeps_what_sorting_would(store, data, small_tokenizer, rounds, seed):
    rng, rows = random.Random(seed), pages(300, seed)
    for row in rows:
        row["score"] = rng.choice([None, -1.5, -0.0, 0, 2, 2, 2, rng.random(), -rng.random()])
        row["text"] = rng.choice([row["text"]] * 8 + ["the same", row["text"] * 30])
    for share in (0.001, 0.1, 0.5, 0.95, 1):
        steps = [{"top": {"by": "score", "share": share}}]
        built = scored(store, data, rows, steps=steps, tokenizer=small_tokenizer, allow_shrink=True)
        assert sorted(column(built.open()["train"])) == best(rows, share)
        assert built.source["dropped"].get("top", 0) == 300 - len(best(rows, share))


def test_quantiles_have_equal_shares_of_the_text(store, data, rounds):
    rows = [row | {"score": round(row["score"], 1)} for row in pages(300)]
    built = scored(store, data, rows, {"buckets": {"score": 7}})
    total, so_far, wanted = sum(map(size, rows)), 0, [[] for _ in range(7)]
    for row in reversed(from_the_best(rows)):
        so_far += size(row)
        wanted[sum(so_far > total * n // 7 for n in range(1, 7))].append(row["name"])
    split = built.open()["train"].source("web")
    assert [sorted(column(split.bucket(score=n))) for n in range(7)] == list(map(sorted, wanted))


def test_each_source_is_cut_apart_and_after_dedup(store, data):
    (data / "b").mkdir()
    low = [row | {"score": row["score"] / 100} for row in pages(100, 1)]
    sources = [web(data, pages(100) + pages(100)[:50]), web(data / "b", low, name="low")]
    steps = [{"top": {"by": "score", "share": "30%"}}]
    split = build(store, sources, dedup=True, steps=steps).open()["train"]
    assert sorted(column(split.source("web"))) == best(pages(100), 0.3)
    assert sorted(column(split.source("low"))) == best(low, 0.3)


def test_in_a_source_it_can_spare_some_and_stand_between_steps(store, data, cli):
    is_law = {"field": "topic", "value": "law"}
    steps = [{"top": {"by": "score", "share": 0.5, "unless": is_law}}]
    steps += [{"where": [{"field": "topic", "op": "!=", "value": "news"}]}]
    built = scored(store, data, source={"steps": steps})
    others = [row for row in pages() if row["topic"] != "law"]
    chosen = [row for row in pages() if row["topic"] == "law" or row["name"] in best(others, 0.5)]
    kept = [row["name"] for row in chosen if row["topic"] != "news"]
    assert column(built.open()["train"]) == kept
    assert [step["documents_after"] for step in built.source["steps"]] == [len(chosen), len(kept)]
    counts = query(built, "SELECT dropped, count(*) FROM documents WHERE tokens IS NULL GROUP BY 1")
    assert dict(counts) == built.source["dropped"]
    write(data.parent, {"r.json": json.dumps(recipe_of(web(data, steps=steps)))})
    (shown,) = cli("preview", data.parent / "r.json", "--json").json["sources"]
    assert [step["documents_after"] for step in shown["steps"]] == [len(chosen), len(kept)]
