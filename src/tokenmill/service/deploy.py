"""Registers the deployments of prefect.yaml, with the scheduled ones copied for each recipe."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.resources import as_file, files
from typing import Any, NamedTuple

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.recipe.loading import parse
from tokenmill.service.embedded import prefect_api
from tokenmill.store import layout

POOL = "tokenmill"
_FILES = files("tokenmill.deployments")


class DeployTarget(NamedTuple):
    """A recipe that gets its own scheduled deployments, with its dataset's name and its store."""

    name: str
    recipe: str
    store: str
    overrides: bool  # If this is true, `store` wins over the recipe's and the worker's.


def prefect_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "prefect", "--no-prompt", *arguments]


def _run_prefect(*arguments: str, folder: str) -> None:
    environment = os.environ | {"PREFECT_API_URL": get_current_settings().api.url or ""}
    command = prefect_command(*arguments)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        last = " ".join((done.stdout + done.stderr).strip().splitlines()[-3:])
        raise TokenmillError(f"`prefect {arguments[0]}` failed: {last}")


def _full_name(deployment: dict[str, Any]) -> str:
    """Returns the name by which Prefect knows a deployment, which is FLOW/DEPLOYMENT."""
    return f"{deployment['entrypoint'].rpartition('.')[2].replace('_', '-')}/{deployment['name']}"


def _with_server_settings(client: SyncPrefectClient, deployment: dict[str, Any]) -> dict[str, Any]:
    """Returns a deployment with the pause, schedules and parameters that it has on the server."""
    try:
        found = client.read_deployment_by_name(_full_name(deployment))
    except ObjectNotFound:
        return deployment
    schedules = [
        item.model_dump(mode="json", include={"slug", "active", "parameters"}, exclude_none=True)
        | item.schedule.model_dump(mode="json", exclude_none=True)
        for item in found.schedules
    ]
    parameters = deployment["parameters"] | found.parameters
    return deployment | {"paused": found.paused, "schedules": schedules, "parameters": parameters}


def _copy_for_target(
    client: SyncPrefectClient, shipped: dict[str, Any], target: DeployTarget, cron: str | None
) -> dict[str, Any]:
    """Returns a scheduled deployment of prefect.yaml, named and pointed at one recipe."""
    copy = _with_server_settings(client, shipped | {"name": f"{shipped['name']}-{target.name}"})
    dataset = f"{target.store}/{layout.DATASET.path(dataset=target.name)}"
    locations = {"recipe": target.recipe, "dataset": dataset, "where": dataset}
    parameters = {name: locations.get(name, value) for name, value in copy["parameters"].items()}
    if "recipe" in parameters:
        parameters["store"] = target.store if target.overrides else None
        if cron:
            (nightly,) = shipped["schedules"]
            others = [item for item in copy["schedules"] if item.get("slug") != nightly["slug"]]
            copy["schedules"] = [nightly | {"cron": cron}, *others]
    return copy | {"parameters": parameters}


def _deployments(
    client: SyncPrefectClient,
    shipped: list[dict[str, Any]],
    targets: list[DeployTarget],
    cron: str | None,
) -> Iterator[dict[str, Any]]:
    for deployment in shipped:
        if "schedules" in deployment:
            yield from (_copy_for_target(client, deployment, target, cron) for target in targets)
        else:
            yield _with_server_settings(client, deployment)


def deploy(targets: list[DeployTarget], cron: str | None) -> list[str]:
    """Registers the work pool and the deployments, and returns the deployments' full names.

    Whatever an operator has changed on the server stays, except the schedule if `cron` is given.
    """
    if not get_current_settings().api.url:
        raise UsageError(
            "There is no server to deploy to. Set PREFECT_API_URL, or use `tokenmill serve`."
        )
    project = parse(_FILES.joinpath("prefect.yaml").read_bytes(), "prefect.yaml")
    with prefect_api(), get_client(sync_client=True) as client:
        project["deployments"] = list(_deployments(client, project["deployments"], targets, cron))
        pool_arguments = _pool_arguments(client)
    with tempfile.TemporaryDirectory() as folder, as_file(_FILES / "work-pool.json") as template:
        path = os.path.join(folder, "prefect.yaml")
        with open(path, "w", encoding="utf-8") as file:
            json.dump(project, file, ensure_ascii=False)
        _run_prefect(*pool_arguments, "--base-job-template", str(template), folder=folder)
        _run_prefect("deploy", "--all", "--prefect-file", path, folder=folder)
    return list(map(_full_name, project["deployments"]))


def _pool_arguments(client: SyncPrefectClient) -> list[str]:
    """Returns the arguments of `prefect` that create the work pool, or update it if it exists."""
    try:
        return ["work-pool", "update", client.read_work_pool(POOL).name]
    except ObjectNotFound:
        return ["work-pool", "create", POOL, "--type", "process"]
