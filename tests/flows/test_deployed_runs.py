"""Runs of a deployment, made as the UI makes them and run in this process as a worker runs them."""

import html
import json
import uuid

import httpx
import pytest
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter
from prefect.client.schemas.sorting import ArtifactSort
from prefect.flow_engine import run_flow
from prefect.states import Scheduled

import tokenmill
from support.building import recipe_of
from support.corpora import jsonl, texts, write
from tokenmill.flows.build import build_dataset


@pytest.fixture
def deployed(api):
    """Runs a deployment that has the parameters `own`, and returns the finished run."""

    def run(own, name=None, **parameters):
        flow = api.create_flow(build_dataset)
        deployment = api.create_deployment(flow, uuid.uuid4().hex, parameters=own)
        made = api.create_flow_run_from_deployment(deployment, parameters=parameters, name=name)
        run_flow(build_dataset, flow_run=made, parameters=made.parameters, return_type="state")
        return api.read_flow_run(made.id)

    return run


@pytest.fixture
def corpus(data):
    return write(data, {"a.jsonl": jsonl(texts(50))})


def artifacts_of(api, run):
    """Returns a run's artifacts in the order in which the UI shows them."""
    wanted = ArtifactFilter(flow_run_id={"any_": [run.id]})
    return api.read_artifacts(artifact_filter=wanted, sort=ArtifactSort.ID_DESC)


def test_null_means_the_deployments_value_and_a_typed_name_stays(deployed, corpus, tmp_path):
    own = {"recipe": recipe_of(corpus, store=str(tmp_path / "a")), "store": str(tmp_path / "b")}
    run = deployed(own, name="second-try", store=None, workers=None, retrain=None)
    assert (run.state.name, run.name) == ("Completed", "second-try")
    assert (tmp_path / "b/datasets/test/manifest.json").exists()
    assert not (tmp_path / "a").exists()


def test_a_deployed_run_runs_only_code_that_the_operator_allowed(
    deployed, corpus, store, tmp_path, monkeypatch
):
    folder = write(tmp_path / "code", {"clean.py": "def tidy(document):\n    return True"})
    source = {"path": corpus, "steps": [{"python": {"call": f"{folder}/clean.py:tidy"}}]}
    own = {"recipe": recipe_of(source), "store": store}
    assert "add its folder or its package to TOKENMILL_ALLOW_CODE" in deployed(own).state.message
    monkeypatch.setenv("TOKENMILL_ALLOW_CODE", folder)
    assert deployed(own).state.name == "Completed"


def test_a_recipe_may_be_pasted_as_text(deployed, corpus, store):
    """Text keeps the order of a mapping's keys, so these roles need not be given as a list."""
    roles = {"train": {"vocab_size": 300}, "special_tokens": {"eos": "<eos>", "pad": "<pad>"}}
    text = json.dumps(recipe_of(corpus, tokenizer=roles, store=store))
    run = deployed({"recipe": ""}, recipe=text)
    assert (run.state.name, run.tags[1:]) == ("Completed", ["test"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nsources: [/a]\nshardsize: 1MB", 'unknown key "shardsize". Did you mean'),
        (' {"name": "a", "sources": ["/a"], "dedupe": true}', 'unknown key "dedupe". Did you mean'),
        ("name: a\nsources: [/a", "The recipe, line 2: not valid YAML"),
        ("name: a sources: [/a]", "The recipe, line 1: not valid YAML"),
        ("name: a\nsources: [/a]\nstore: here", "here: in a deployed run, a store must be"),
        ("recipe.yaml", "recipe.yaml: in a deployed run, a recipe must be"),
    ],
)
def test_a_mistake_in_pasted_text_is_named(api, deployed, text, message):
    run = deployed({}, recipe=text)
    state, (summary,) = run.state, artifacts_of(api, run)
    assert message in html.unescape(summary.data)
    assert (state.name, message in state.message) == ("Failed", True), state.message


def test_each_run_says_how_it_ended_and_what_changed(api, deployed, corpus, store):
    def run():
        ended = deployed({"recipe": recipe_of(corpus, max_bad_records=1), "store": store})
        (summary,) = (a for a in artifacts_of(api, ended) if a.key == "test-summary")
        return ended, summary.data, tokenmill.open_dataset(f"{store}/datasets/test")

    ended, summary, old = run()
    assert ended.tags == [ended.state.message, "test"] == [f"published {old.version[:12]}", "test"]
    assert "no earlier version" in summary
    assert run()[0].tags == [f"unchanged {old.version[:12]}", "test"]

    write(corpus, {"b.jsonl": jsonl(texts(20, 1)), "c.jsonl": '{"text": "a"}\n{"text": 1}\n'})
    ended, summary, new = run()
    assert ended.state.message == f"published {new.version[:12]}, 1 warning"
    assert ended.tags == [ended.state.message, "test"]
    grown = sum(s.token_count for s in new.values()) - sum(s.token_count for s in old.values())
    assert f"Since version {old.version[:12]}" in summary
    assert f"| source-1 | 2 | 0 | 0 | +{grown:,} |" in summary

    write(corpus, {"<img>.jsonl": '{"text": "a"}\n{"text": 1}\n'})
    ended, summary, _ = run()
    assert (ended.state.name, ended.tags, "<img>" in summary) == ("Failed", ["test"], False)
    assert ended.state.message in html.unescape(summary)


def test_a_retried_run_that_fails_loses_its_outcome_and_keeps_other_tags(
    api, deployed, corpus, store
):
    run = deployed({"recipe": recipe_of(corpus), "store": store})
    api.update_flow_run(run.id, tags=[*run.tags, "team-a"])
    write(corpus, {"b.jsonl": '{"text": "a"}\n{"text": 1}\n'})
    api.set_flow_run_state(run.id, Scheduled(name="AwaitingRetry"), force=True)
    again = api.read_flow_run(run.id)
    run_flow(build_dataset, flow_run=again, parameters=again.parameters, return_type="state")
    ended = api.read_flow_run(run.id)
    assert (run.tags[0][:9], ended.state.name, sorted(ended.tags)) == (
        "published",
        "Failed",
        ["team-a", "test"],
    )


def test_a_run_that_has_published_completes_though_its_artifacts_are_refused(
    deployed, corpus, store, monkeypatch
):
    def refuse(*_):
        raise httpx.ConnectError("The server is away")

    monkeypatch.setattr(SyncPrefectClient, "create_artifact", refuse)
    run = deployed({"recipe": recipe_of(corpus), "store": store})
    version = tokenmill.open_dataset(f"{store}/datasets/test").version
    assert (run.state.name, run.tags) == (
        "Completed",
        [f"published {version[:12]}, 1 warning", "test"],
    )
