"""A bucket has shards of its own, and every reader gives it the epochs of its curve."""

import itertools
import json
import pickle
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import tokenmill
from support.building import build, recipe_of
from support.corpora import jsonl, texts, write
from support.scoring import TOPICS, column, pages, scored, web
from tokenmill import InputError, UsageError
from tokenmill.recipe.files import load_recipe
from tokenmill.steps import buckets

FIFTHS = {"buckets": {"score": 5}}
CURVE = [0, 1, 1, 2, 7]


def phase(curve, tokens=160_000, **weights):
    return {"tokens": tokens, "weights": weights or {"web": 1}, "repeat": {"web": curve}}


@pytest.fixture(scope="module")
def curved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curved")
    write(folder, {"books.jsonl": jsonl(texts(100, 5))})
    sources = [
        web(folder, pages(600), **FIFTHS),
        {"name": "books", "path": f"{folder}/books.jsonl"},
    ]
    mixture = [phase({"score": CURVE}, web=3, books=1), phase({"score": [0, 0, 0, 1, 1]}, 32_000)]
    return build(folder / "store", sources, mixture=mixture, shard_size="10kB")


def buckets_of(built):
    """The bucket of each page, by its id."""
    split = built.open()["train"].source("web")
    return {name: number for number in range(5) for name in column(split.bucket(score=number))}


def shares(built, curve):
    tokens = [built.open()["train"].source("web").bucket(score=n).token_count for n in range(5)]
    return np.multiply(curve, tokens) / np.dot(curve, tokens)


def test_edges_values_and_two_attributes(any_store, data, monkeypatch):
    monkeypatch.setattr("tokenmill.corpus.blocks.BLOCK_ROWS", 30)
    monkeypatch.setattr(buckets, "SORTED_BYTES", 20_000)
    rows = [*pages(), *(pages(1, 9)[0] | {"score": 0.2, "topic": None},)]
    source = {"buckets": {"topic": "values", "score": [0.2, 0.5, 0.9]}}
    built = scored(any_store, data, rows, source, holdout={"validation": 0.2})
    found = {}
    for name, split in built.open().items():
        for number in dict.fromkeys(shard["bucket"] for shard in built.shards(name)):
            key = built.source["buckets"][number]["key"]
            part = split.source("web").bucket(**key)
            for document, id_ in enumerate(column(part)):
                found[id_] = key, part.text(document), part.origin(document).record
    assert found == {
        row["name"]: (
            {"topic": row["topic"], "score": sum(row["score"] >= edge for edge in (0.2, 0.5, 0.9))},
            row["text"],
            line,
        )
        for line, row in enumerate(rows, 1)
    }
    law = built.open()["train"].bucket(topic="law")
    assert set(column(law, "topic")) == {"law"}
    assert law.bucket(score=1) == built.open()["train"].source("web").bucket(score=1, topic="law")
    scores = [row["score"] for row in rows if row["topic"] == "law" and row["score"] < 0.2]
    assert built.source["buckets"][0]["ranges"] == {"score": [min(scores), max(scores)]}
    with pytest.raises(UsageError, match=r'has no bucket "topic=art"\. It has "score=0,topic=law"'):
        built.open()["train"].bucket(topic="art")


def test_a_new_curve_encodes_nothing_and_needs_a_reader_that_knows_curves(store, data):
    first = build(store, source := web(data, **FIFTHS))
    built = build(store, source, mixture=phase({"score": CURVE}, 10_000))
    assert (built.ran, built.shards()) == ({"publish": 1}, first.shards())
    assert (first.manifest["format"], built.manifest["format"]) == ("tokenmill-v1", "tokenmill-v3")


@pytest.mark.parametrize("packing", [False, True])
def test_each_phase_gives_each_bucket_its_share(curved, packing):
    loader, bucket = curved.open().mixture().loader(64, 10, packing=packing), buckets_of(curved)
    drawn = [bucket.get(loader.origins(number)[0].id) for number in range(3000)]
    for some, curve, share in ((drawn[:2500], CURVE, 0.75), (drawn[2500:], [0, 0, 0, 1, 1], 1)):
        counts = np.array([some.count(number) for number in range(5)])
        assert counts[0] == 0
        assert abs(counts - shares(curved, curve) * share * len(some)).max() <= 2


def test_no_window_comes_again_before_its_buckets_epoch_ends(curved):
    web_split = curved.open()["train"].source("web")
    loader = curved.open().mixture().loader(64, 100)
    rows = [row.tobytes() for batch in loader for row in batch.inputs]
    for number in (1, 3, 4):
        part = web_split.bucket(score=number)
        tokens = part.tokens(0, part.token_count).astype(np.int64)
        windows = {tokens[at : at + 64].tobytes() for at in range(0, len(tokens) - 64, 64)}
        own = [row for row in rows if row in windows]
        epochs = [own[at : at + len(windows)] for at in range(0, len(own), len(windows))]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)
    assert len(epochs) > 2


@pytest.mark.parametrize("packing", [False, True])
def test_resuming_is_exact_on_any_ranks(curved, packing):
    mixture = curved.open().mixture()
    whole = list(mixture.loader(64, 12, seed=3, packing=packing))
    state = json.loads(json.dumps(whole[99].state))
    ranks = [mixture.loader(64, 6, seed=3, packing=packing, rank=n, world_size=2) for n in (0, 1)]
    for loader in ranks:
        loader.load_state_dict(state)
    ranks[1] = pickle.loads(pickle.dumps(ranks[1]))
    rest = [batch.targets for pair in zip(*ranks, strict=True) for batch in pair]
    assert np.array_equal(np.concatenate(rest), np.concatenate([b.targets for b in whole[100:]]))
    train = curved.open()["train"]
    weights = {train.source("web"): 3, train.source("books"): 1}
    phases = [(160_000, weights), (32_000, {train.source("web"): 1})]
    flat = tokenmill.mix([{"tokens": tokens, "weights": own} for tokens, own in phases])
    with pytest.raises(UsageError, match="saved with repeat"):
        flat.loader(64, 12, seed=3, packing=packing).load_state_dict(state)


def test_a_buckets_own_loader_resumes(curved):
    part = curved.open()["train"].source("web").bucket(score=4)
    first, second = itertools.islice(part.loader(32, 4), 2)
    loader = part.loader(32, 4)
    loader.load_state_dict(first.state)
    assert np.array_equal(next(iter(loader)).inputs, second.inputs)


def test_curves_multiply_and_nest_and_a_tiny_bucket_is_read(store, data):
    rows = [*pages(), {"text": "Tiny.", "name": "tiny", "score": 0.9, "topic": 7}]
    source = {"buckets": {"topic": "values", "score": [0.5]}}
    curve = {"score": [1, 2], "topic": {"law": {"score": [0, 3]}, "news": 0, 7: 500}}
    built = scored(store, data, rows, source, mixture=phase(curve, 64_000))
    loader, train = built.open().mixture().loader(32, 1), built.open()["train"]
    keys = {row["name"]: (str(row["topic"]), int(row["score"] >= 0.5)) for row in rows}
    counts = Counter(keys[loader.origins(number)[0].id] for number in range(2000))
    repeats = {("law", 1): 6, ("science", 0): 1, ("science", 1): 2, ("7", 1): 1000}
    weights = {k: n * train.bucket(topic=k[0], score=k[1]).token_count for k, n in repeats.items()}
    assert counts.keys() == repeats.keys()
    assert all(abs(counts[k] - 2000 * w / sum(weights.values())) <= 2 for k, w in weights.items())


def test_the_build_plan_report_and_inspect_follow_the_curve(curved, cli, store, data):
    step = ("--step", 7, "--seq-len", 64, "--global-batch-size", 10, "--json")
    batch = next(itertools.islice(curved.open().mixture().loader(64, 10), 7, None))
    shown = cli("inspect", curved.folder, *step).json["shown"]
    assert [view["ids"] for view in shown] == batch.inputs.tolist()
    recipe = recipe_of(web(data, **FIFTHS), mixture=phase({"score": CURVE}, 100_000))
    write(data.parent, {"r.json": json.dumps(recipe)})
    ran = cli("build", data.parent / "r.json", "--store", store)
    top = tokenmill.open_dataset(f"{store}/datasets/test")["train"].bucket(score=4)
    tokens = [
        s["token_count"]
        for s in tokenmill.open_dataset(f"{store}/datasets/test").manifest["splits"]["train"][
            "shards"
        ]
    ]
    scores, epochs = column(top, "score"), 7 * 100_000 / np.dot(CURVE, tokens)
    cells = [
        "score=4",
        f"{min(scores):.6g} to {max(scores):.6g}",
        f"{tokens[4]:,}",
        f"{epochs:.2f}",
    ]
    assert " ".join(cells) in " ".join(ran.out.split())
    assert f'"score=4" for {epochs:.2f}' in ran.err
    (report,) = Path(store).glob("datasets/test/reports/*.html")
    assert all(cell in report.read_text() for cell in cells[2:])
    flat = ("--set", "mixture.repeat.web.score=[1,1,1,1,1]", "--store", store, "--json")
    planned = cli("plan", data.parent / "r.json", *flat).json
    assert planned["encode"]["shards"] == 0
    assert planned["buckets"][4]["epochs"] == [pytest.approx(100_000 / sum(tokens))]


def test_exports_follow_the_curve(curved, cli, tmp_path):
    cli("export", curved.folder, "--format", "megatron", "--mixture", "--output", tmp_path / "m")
    shards = {Path(shard["path"]).stem: shard for shard in curved.shards()}
    for name, curve, tokens in (("1", CURVE, 120_000), ("2", [0, 0, 0, 1, 1], 32_000)):
        weights = np.zeros(6)
        for line in (tmp_path / f"m/train+phase-{name}.txt").read_text().splitlines():
            weight, path = line.split()
            weights[shards[Path(path).name].get("bucket", 5)] += float(weight)
        assert weights[:5] == pytest.approx(shares(curved, curve) * tokens)
    mixed = ("--mixture", "--seq-len", 64, "--output", tmp_path / "f")
    cli("export", curved.folder, "--format", "flat", *mixed)
    rows = np.concatenate([batch.inputs for batch in curved.open().mixture().loader(64, 100)])
    assert np.array_equal(np.fromfile(tmp_path / "f/train.bin", "<u2"), rows.ravel())


@pytest.mark.parametrize(
    ("divisions", "curve", "message"),
    [
        ({"score": 5}, {"score": [1, 2]}, "a list of 5 numbers"),
        ({"score": [0.5]}, {"score": {"0": 1}}, "a list of 2 numbers"),
        ({"topic": "values"}, {"topic": [1, 2, 3]}, "a mapping from its values"),
        ({"score": 2}, {"topic": {"law": 2}}, 'its buckets are by "score"'),
        ({}, {"score": [1, 2]}, "its buckets are none"),
        ({"score": 2}, {"score": [1, -1]}, "at least 0"),
    ],
)
def test_a_curve_that_does_not_fit_is_refused_at_once(data, divisions, curve, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(recipe_of(web(data, buckets=divisions), mixture=phase(curve)))


@pytest.mark.parametrize(
    ("curve", "message"),
    [
        ({"topic": {"lwa": 2}}, 'names the topic "lwa", which no document has'),
        ({"topic": dict.fromkeys(TOPICS, 0)}, "gives 0 to every bucket"),
    ],
)
def test_a_curve_that_does_not_fit_the_data_is_refused(store, data, curve, message):
    with pytest.raises(InputError, match=message):
        scored(store, data, source={"buckets": {"topic": "values"}}, mixture=phase(curve))


def test_a_document_without_a_number_and_too_many_values_are_refused(store, data, monkeypatch):
    with pytest.raises(InputError, match='no number for "score"'):
        scored(store, data, [*pages(9), {"text": "a", "name": "a"}], FIFTHS)
    monkeypatch.setattr(buckets, "MAX_BUCKETS", 100)
    with pytest.raises(InputError, match="over 100 buckets"):
        scored(store, data, source={"buckets": {"url": "values"}})


def test_with_edges_new_data_leaves_other_buckets_alone(store, data):
    source = {"buckets": {"score": [0.3, 0.6]}}
    scored(store, data, source=source)
    rows = [*pages(), pages(1, 9)[0] | {"score": 0.99}]
    assert scored(store, data, rows, source).ran["encode"] == 1


def test_a_takedown_by_id_outlasts_its_record_in_a_bucket(store, data, tmp_path):
    rows = pages(40)
    scored(store, data, rows, FIFTHS)
    renamed = [row | {"name": f"new-{number}"} for number, row in enumerate(rows)]
    write(tmp_path, {"gone.txt": rows[7]["name"]})
    built = scored(store, data, renamed, FIFTHS, exclude=str(tmp_path / "gone.txt"))
    assert sorted(built.texts()) == sorted(row["text"] for row in rows[:7] + rows[8:])
