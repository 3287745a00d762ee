"""The deployments of release 0.1.0. Servers hold their names, entrypoints and parameters."""

import importlib
import os
import time
from pathlib import Path

import httpx
import pytest
from prefect import settings
from ruamel.yaml import YAML

import tokenmill

FIRST = "54b005acce2f89546541d2c2601599429d3118381ccf2262da3f778216bff19a"
CURRENT = "1cb5fbdcc5005524dfa571bfb8b51136ca271dd7067b5d45803e2410ddc80095"
TOKENIZER = "46fdf03c67d624918eba8ba7b99e4c5a18d1b70c879ed8363c47a8c4b40ba605"
ENTRYPOINTS = {
    "build-dataset": "tokenmill.flows.build.build_dataset",
    "train-tokenizer": "tokenmill.flows.build.train_tokenizer",
    "verify-dataset": "tokenmill.flows.upkeep.verify_dataset",
    "collect-garbage": "tokenmill.flows.upkeep.collect_garbage",
}


def flow(name):
    module, _, function = ENTRYPOINTS[name].rpartition(".")
    return getattr(importlib.import_module(module), function)


@pytest.fixture
def server(prefect_url):
    login = os.environ["PREFECT_API_AUTH_STRING"]
    values = {settings.PREFECT_API_URL: prefect_url, settings.PREFECT_API_AUTH_STRING: login}
    with settings.temporary_settings(values):
        yield prefect_url


def published_events(server, name):
    """Waits for the first, since the server records events a moment after they are sent."""
    query = {
        "event": {"name": ["tokenmill.dataset.published"]},
        "resource": {"id": [f"tokenmill.dataset.{name}"]},
    }
    login = tuple(os.environ["PREFECT_API_AUTH_STRING"].split(":"))
    for _ in range(600):
        answer = httpx.post(
            f"{server}/events/filter", json={"filter": query}, auth=login, timeout=60
        )
        if events := answer.json()["events"]:
            return events
        time.sleep(0.1)
    return []


@pytest.mark.parametrize(
    ("flow_name", "name", "parameters", "crons", "paused"),
    [
        ("build-dataset", "adhoc", {"recipe"}, [], False),
        ("build-dataset", "nightly", {"recipe"}, ["0 2 * * *"], False),
        ("train-tokenizer", "adhoc", {"recipe", "output"}, [], False),
        ("verify-dataset", "weekly", {"dataset"}, ["0 5 * * 0"], False),
        ("collect-garbage", "weekly", {"where", "delete"}, ["0 12 * * 0"], True),
    ],
)
def test_each_deployment_keeps_its_name_entrypoint_and_schedule(
    flow_name, name, parameters, crons, paused
):
    project = YAML(typ="safe").load(Path(__file__).parents[2] / "deployments" / "prefect.yaml")
    deployments = {(item["entrypoint"], item["name"]): item for item in project["deployments"]}
    deployment = deployments[ENTRYPOINTS[flow_name], name]
    assert flow(flow_name).name == flow_name
    assert deployment["work_pool"]["name"] == "tokenmill"
    assert parameters <= deployment["parameters"].keys()
    assert [schedule["cron"] for schedule in deployment.get("schedules", [])] == crons
    assert deployment.get("paused", False) == paused


def test_the_build_flow_publishes_a_typed_recipe_and_emits_the_event(server, inputs, store):
    result = flow("build-dataset")(
        recipe={"name": "announced", "sources": [str(inputs / "notes.txt")], "holdout": {}},
        store=store,
        executor="threads",
        workers=1,
        retrain=True,
        refresh=True,
        allow_shrink=True,
        repair=True,
    )
    dataset = tokenmill.open_dataset(f"{store}/datasets/announced")
    assert (result.status, result.version) == ("published", dataset.version)
    (event,) = published_events(server, "announced")
    payload = {"dataset": "announced", "version": dataset.version, "manifest": dataset.url}
    assert payload.items() <= event["payload"].items()


def test_the_tokenizer_flow_retrains_and_saves_a_tokenizer(server, frozen, inputs, tmp_path):
    result = flow("train-tokenizer")(
        recipe=str(inputs / "stories.yaml"),
        output=str(tmp_path / "out"),
        store=str(frozen),
        executor="auto",
        workers=2,
        retrain=True,
        refresh=False,
    )
    assert result.sha256 == tokenmill.load_tokenizer(tmp_path / "out").sha256 != TOKENIZER


def test_the_verify_flow_fails_on_damage_that_a_quick_one_passes(server, stories):
    path = tokenmill.open_dataset(stories).manifest["splits"]["train"]["shards"][0]["path"]
    (stories / path).write_bytes(b"\x09\x00" + (stories / path).read_bytes()[2:])
    assert flow("verify-dataset")(dataset=str(stories), quick=True).version == CURRENT
    with pytest.raises(tokenmill.DatasetError):
        flow("verify-dataset")(dataset=str(stories))


def test_the_gc_flow_removes_the_old_version_only_with_delete(server, stories):
    old = stories / "versions" / f"{FIRST}.json"
    flow("collect-garbage")(where=str(stories), keep=1, grace_days=0)
    assert old.exists()
    flow("collect-garbage")(where=str(stories), keep=1, grace_days=0, delete=True)
    assert not old.exists()
    assert tokenmill.open_dataset(stories).version == CURRENT


@pytest.mark.parametrize(("command", "flags"), [("serve", ["--port", 4300]), ("deploy", [])])
def test_serve_and_deploy_take_their_flags(cli, command, flags):
    """An unknown flag is refused even beside --help, so the help shows that the others parse."""
    call = [command, "a.yaml", "b.yaml", "--store", "store", "--cron", "30 1 * * *", *flags]
    assert "--cron" in cli(*call, "--help").out
    cli(*call, "--no-such-flag", "--help", code=2)


def test_deploy_without_a_server_is_a_wrong_call(cli, inputs, store):
    ran = cli("deploy", inputs / "stories.yaml", "--store", store, "--cron", "30 1 * * *", code=2)
    assert "PREFECT_API_URL" in ran.err
