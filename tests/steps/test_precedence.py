"""dedup.within, dedup.keep, the attribute `copies`, and references."""

import random
from collections import defaultdict

import pytest

import tokenmill
from support.building import build
from support.cleaning import article
from support.corpora import jsonl, write
from support.scoring import column, query
from tokenmill.corpus import blocks, selection
from tokenmill.recipe.files import load_recipe
from tokenmill.steps.dedup import near


def variant(family, number):
    return f"{article(family, 25)} Edition {number}."


@pytest.mark.parametrize("keep", [None, "highest", "lowest"])
@pytest.mark.parametrize("within", [None, "source", "site"])
def test_it_agrees_with_a_plain_model(store, data, monkeypatch, within, keep):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 9000)
    monkeypatch.setattr(selection, "GROUP_DOCUMENTS", 256)
    monkeypatch.setattr(near, "_PAIRS_IN_A_CHUNK", 3)
    monkeypatch.setattr(near, "_CHUNKS_AT_ONCE", 2)
    rng, families = random.Random(1), defaultdict(list)
    rows = [
        {"n": n, "family": (family := rng.randrange(12)), "text": variant(family, rng.randrange(4))}
        | {"source": "ab"[n >= 45], "site": rng.choice(["x", "y", None])}
        | {"stars": rng.choice([None, rng.randint(-5, 5), rng.randint(-5, 5)])}
        for n in range(90)
    ]
    write(data, {f"{name}.jsonl": jsonl(r for r in rows if r["source"] == name) for name in "ab"})
    sources = [
        {"path": str(data / f"{s}.jsonl"), "attributes": ["n", "site", "stars"]} for s in "ab"
    ]
    dedup = {"near": 0.8, "within": within, "keep": keep and {keep: "stars"}}
    for row in rows:
        families[row["family"], within and row[within]].append(row)

    def precedence(row):
        sign = {"highest": -1, "lowest": 1, None: 0}[keep]
        return bool(keep) and row["stars"] is None, sign * (row["stars"] or 0), row["n"]

    wanted = sorted((min(own, key=precedence)["n"], len(own)) for own in families.values())
    train = build(store, sources, dedup=dedup).open()["train"]
    assert list(zip(column(train, "n"), column(train, "copies"), strict=True)) == wanted


def as_csv(rows):
    return "text,date\n" + "".join("{text},{date}\n".format(**row) for row in rows)


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", jsonl), ("a.csv", as_csv)])
def test_dates_in_text_are_compared_as_times(store, data, name, form):
    dates = ["2024-01-31", "2024-02-01T01:00:00+02:00", "2024-01-31T23:30:00Z", ""]
    write(data, {name: form([{"text": article(0, 1), "date": date} for date in dates])})
    source = {"path": str(data), "attributes": ["date"]}
    built = build(store, source, dedup={"keep": {"highest": "date"}})
    assert column(built.open()["train"], "date") == [dates[2]]


def test_other_text_cannot_decide(store, data):
    source = {"path": str(write(data, {"a.jsonl": jsonl([{"text": "a", "date": "today"}])}))}
    with pytest.raises(tokenmill.InputError, match="only numbers or dates"):
        build(store, source | {"attributes": ["date"]}, dedup={"keep": {"lowest": "date"}})


def test_copies_make_buckets_and_a_curve(store, data):
    documents = [article(n) for n, copies in enumerate([1, 1, 2, 4, 7]) for _ in range(copies)]
    source = {"name": "web", "path": str(write(data, {"a.jsonl": jsonl(documents)}))}
    mixture = {"tokens": 1000, "weights": {"web": 1}, "repeat": {"web": {"copies": [1, 2, 3, 5]}}}
    built = build(store, source | {"buckets": {"copies": [2, 3, 5]}}, dedup=True, mixture=mixture)
    web = built.open()["train"].source("web")
    assert [column(web.bucket(copies=n), "copies") for n in range(4)] == [[1, 1], [2], [4], [7]]


@pytest.mark.parametrize("near", [None, 0.8])
def test_no_scope_and_no_attribute_lets_held_out_text_into_train(store, data, near):
    train = [{"text": variant(0, bool(near) * 1), "stars": 9}, {"text": article(5), "stars": 0}]
    write(data, {"a.jsonl": jsonl(train), "b.jsonl": jsonl([{"text": variant(0, 0), "stars": 1}])})
    sources = [{"path": str(data / f"{n}.jsonl"), "attributes": ["stars"]} for n in "ab"]
    sources[1]["split"] = "test"
    dedup = {"near": near, "within": "source", "keep": {"highest": "stars"}}
    assert build(store, sources, dedup=dedup).texts() == [article(5)]


@pytest.mark.parametrize("dedup", [None, False, True, {"near": 0.8, "within": "source"}])
def test_a_reference_removes_its_copies_and_is_not_published(store, data, dedup):
    new, old = [variant(n, 0) for n in range(30)], [variant(n, n % 2) for n in range(10, 40)]
    write(data, {"new.jsonl": jsonl(new), "old.jsonl": jsonl(old * 2)})
    sources = [
        data / "new.jsonl",
        {"name": "old", "path": str(data / "old.jsonl"), "reference": True},
    ]
    built = build(store, sources, dedup=dedup, holdout={"validation": 0.4}, steps=["fix_mojibake"])
    wanted = new[:10] + ([] if isinstance(dedup, dict) else new[11::2])
    assert sorted(built.texts() + built.texts("validation")) == sorted(wanted)
    assert built.manifest["sources"][1]["dropped"] == {"reference": 60}
    assert not [warning for warning in built.result.warnings if "old" in warning.split('"')]
    assert query(built, "SELECT count(*) FROM documents WHERE dropped = 'reference'") == [(60,)]


@pytest.mark.parametrize(
    ("source", "more", "message"),
    [
        ({"reference": True, "split": "test"}, {}, "not published"),
        ({"reference": True}, {"mixture": {"tokens": 9, "weights": {"b": 1}}}, "is a reference"),
        ({"attributes": ["copies"]}, {"dedup": True}, "its_copies"),
        (
            {"steps": [{"language": {"keep": None}}]},
            {"dedup": {"keep": {"highest": "language"}}},
            "is text",
        ),
    ],
)
def test_what_cannot_work_is_refused(source, more, message):
    with pytest.raises(tokenmill.UsageError, match=message):
        load_recipe({"name": "a", "sources": ["a", {"name": "b", "path": "b"} | source]} | more)
