"""What happens when a run, or its Prefect server, fails around the commit."""

import json
import os
import subprocess
import sys
import uuid

import pytest
from prefect.client.schemas.filters import FlowRunFilter

import tokenmill
from support.building import recipe_of
from support.corpora import jsonl, texts, write
from support.processes import wait_for
from tokenmill.dataset import log

SERVER_DIES_AT_THE_COMMIT = """
from tokenmill.cli import main
from tokenmill.dataset import log
from tokenmill.deployments import embedded

commit = log.commit

def commit_and_lose_the_server(*arguments):
    server = embedded._start().process
    server.kill()
    server.wait()
    return commit(*arguments)

log.commit = commit_and_lose_the_server
main()
"""


def test_a_build_that_has_published_succeeds_though_its_server_has_died(tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(texts(20))})
    done = subprocess.run(
        [sys.executable, "-c", SERVER_DIES_AT_THE_COMMIT, "build", "a.jsonl", "--json"],
        cwd=tmp_path,
        env=os.environ | {"PREFECT_CLIENT_MAX_RETRIES": "0"},  # The default waits for minutes.
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr
    result = json.loads(done.stdout)
    assert tokenmill.open_dataset(result["manifest"]).version == result["version"]
    assert "did not record the end of the run" in result["warnings"][-1]


def test_the_embedded_server_records_tasks_though_the_environment_has_another_login(api, tmp_path):
    write(tmp_path, {"a.jsonl": jsonl(texts(20))})
    environment = os.environ | {"PREFECT_API_AUTH_STRING": "for:another-server"}
    environment["PREFECT_SERVER_EPHEMERAL_ENABLED"] = "false"  # No second server may stand in.
    name = uuid.uuid4().hex
    options = ["--executor", "processes", "--workers", "1", "--name", name]
    command = [sys.executable, "-m", "tokenmill", "build", "a.jsonl", *options]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    of_run = FlowRunFilter(name={"like_": name})  # Both servers use one database.
    assert api.read_task_runs(flow_run_filter=of_run)


@pytest.mark.parametrize("committed", [True, False])
def test_each_version_has_one_event_though_its_run_died(api, data, store, monkeypatch, committed):
    name, commit = uuid.uuid4().hex, log.commit
    recipe = recipe_of(write(data, {"a.jsonl": jsonl(texts(20))}), name=name)

    def die(*arguments):
        if committed:
            commit(*arguments)
        raise tokenmill.StorageError("The connection broke.")

    def announced():
        resource = {"id": [f"tokenmill.dataset.{name}"]}
        query = {"filter": {"resource": resource, "order": "ASC"}}
        return api.request("POST", "/events/filter", json=query).json()["events"]

    with monkeypatch.context() as patch, pytest.raises(tokenmill.StorageError):
        patch.setattr(log, "commit", die)
        tokenmill.build(recipe, store=store)
    first = tokenmill.build(recipe, store=store)
    assert first.status == ("unchanged" if committed else "published")
    write(data, {"b.jsonl": jsonl(texts(20, 1))})
    second = tokenmill.build(recipe, store=store)
    wait_for(lambda: second.version in repr(announced()), "the last event")
    events = announced()
    assert [event["payload"]["version"] for event in events] == [first.version, second.version]
    assert "flow-run" in [item["prefect.resource.role"] for item in events[0]["related"]]
    assert second.version not in [variable.value for variable in api.read_variables()]
