"""fastText classifiers: training one, its scores, and deciding by them later."""

import json

import fasttext
import pytest

from support.building import build, recipe_of
from support.cleaning import article
from support.corpora import jsonl, parquet, texts, write
from support.scoring import column, query
from tokenmill import UsageError
from tokenmill.pipeline.classifier import train_classifier
from tokenmill.steps.models import fasttext as scoring
from tokenmill.steps.models.language import _usual_model
from tokenmill.steps.step import StepFile

GOOD, BAD = [article(n, 3) for n in range(100)], texts(100)
MIXED = [article(500, 3), texts(1, 7)[0], f"{article(501, 1)} {texts(1, 8, 14)[0]}"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    write(folder, {"good.jsonl": jsonl(GOOD), "bad.parquet": parquet(BAD)})
    return train_classifier(
        [f"{folder}/good.jsonl"], [f"{folder}/bad.parquet"], f"{folder}/q.bin", 1000
    )


def reference(path, documents):
    """The scores of fastText's own code."""
    model = fasttext.load_model(str(path))
    found = (model.predict(text.replace("\n", " "), k=-1) for text in documents)
    return [{name[9:]: score for name, score in zip(*own, strict=True)} for own in found]


def test_it_holds_some_back_and_the_same_examples_give_the_same_model(trained, cli, tmp_path):
    assert (trained.precision, trained.recall) == (1, 1)
    assert (trained.trained_on["positive"], trained.held_back["negative"]) == (90, 10)
    rows = [{"body": text} for text in reversed(GOOD[50:])]
    recipe = {"name": "a", "sources": [{"path": "b.jsonl", "text_field": "body"}]}
    files = {"a.jsonl": jsonl([*GOOD[:50], "on both sides"]), "b.jsonl": jsonl(rows)}
    write(
        tmp_path, files | {"r.json": json.dumps(recipe), "c.jsonl": jsonl([*BAD, "on both sides"])}
    )
    sides = ("--positive", "a.jsonl", "--positive", "r.json", "--negative", "c.jsonl")
    ran = cli("train-classifier", *sides, "--output", "q.bin", "--json")
    assert (ran.json["sha256"], "1 text stood on both sides" in ran.err) == (trained.sha256, True)


def test_sides_that_are_alike_get_poor_figures_and_too_few_are_refused(cli, tmp_path):
    good, bad = ([f"__label__spam {text}" for text in texts(300, seed)] for seed in (1, 2))
    write(
        tmp_path,
        {"a.jsonl": jsonl(good), "b.jsonl": jsonl(bad), "c.jsonl": jsonl(texts(9))},
    )
    sides = ("train-classifier", "--output", "q.bin", "--positive", "a.jsonl", "--negative")
    found = cli(*sides, "b.jsonl", "--json").json
    assert 0.2 < found["precision"] < 0.8 and "hardly tells" in found["warnings"][-1]
    labels = scoring.labels_of(StepFile.of((tmp_path / "q.bin").read_bytes()))
    assert sorted(labels) == ["negative", "positive"]
    assert "--negative gives 9 examples" in cli(*sides, "c.jsonl", code=1).err


def test_the_scores_are_those_of_fasttext_itself(trained):
    documents = [*MIXED, "Der Garten liegt still.", "川は静かに流れる", " ", "a\0b\r\nc </s> d"]
    for path in (trained.output, _usual_model()):
        with open(path, "rb") as content:
            file = StepFile.of(content.read())
        assert scoring.scores(file, documents) == reference(path, documents)
    assert len(scoring.labels_of(file)) == 176


def test_a_score_is_kept_and_no_new_limit_or_name_runs_the_model(trained, store, data, monkeypatch):
    scores = [own["positive"] for own in reference(trained.output, MIXED)]
    path = str(write(data, {"a.jsonl": jsonl(MIXED)}))

    def classified(**settings):
        step = {"classify": {"model": trained.output, "label": "positive"} | settings}
        return build(store, {"path": path, "steps": [step]}, allow_shrink=True)

    assert column(classified(**{"as": "quality"}).open()["train"], "quality") == scores
    monkeypatch.setattr(scoring, "scores", None)
    assert classified().texts() == [t for t, s in zip(MIXED, scores, strict=True) if s >= 0.5]
    built = classified(max_score=(scores[0] + scores[2]) / 2)
    assert (built.texts(), built.source["dropped"]) == (MIXED[1:], {"classify:high": 1})
    assert query(built, 'SELECT "classify.score" FROM documents WHERE tokens IS NULL') == [
        (scores[0],)
    ]


def test_without_a_label_it_gives_the_likeliest(trained, store, data):
    source = {
        "path": str(write(data, {"a.jsonl": jsonl(MIXED[:2])})),
        "buckets": {"kind": "values"},
    }
    built = build(store, source, steps=[{"classify": {"model": trained.output, "as": "kind"}}])
    good, bad = reference(trained.output, MIXED[:2])
    assert built.open()["train"].attributes().to_pydict() == {
        "kind": ["negative", "positive"],
        "kind_score": [bad["negative"], good["positive"]],
    }


def test_plan_tells_measuring_from_deciding_after_dedup(trained, store, data, cli):
    steps = [{"classify": {"model": trained.output, "label": "positive", "as": "q"}}]
    steps += [{"top": {"by": "q", "share": 0.6}}]
    recipe = recipe_of(write(data, {"a.jsonl": jsonl(MIXED)}), steps=steps, store=store)
    write(data.parent, {"r.json": json.dumps(recipe)})

    def actions(*settings):
        planned = cli("plan", "r.json", *(f"--set={own}" for own in settings), "--json").json
        return [step["action"] for step in planned["steps"]]

    assert actions() == ["measure", "decide"]
    cli("build", "r.json")
    assert actions() == ["reuse", "reuse"]
    assert actions("steps.top.share=0.2") == ["decide", "decide"]
    assert actions("steps.classify.label=negative") == ["measure", "decide"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "give a label to keep, or `as`"),
        ({"min_score": 0.5}, "has the labels .*positive.*Name one as `label`"),
        ({"label": "positive", "min_score": 3}, "between 0 and 1"),
        ({"label": "positive", "min_score": 0.9, "max_score": 0.1}, "greater than max_score"),
        ({"as": "bytes"}, "cannot name an attribute"),
    ],
)
def test_wrong_settings_are_refused_before_any_text_is_read(trained, store, settings, message):
    with pytest.raises(UsageError, match=message):
        build(store, "missing", steps=[{"classify": {"model": trained.output} | settings}])
