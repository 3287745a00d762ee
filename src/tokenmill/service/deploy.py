"""Registers the deployments of prefect.yaml, with the scheduled ones copied for each recipe."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import as_file, files
from typing import Any, NamedTuple

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.recipe.loading import parse
from tokenmill.service.embedded import prefect_api

POOL = "tokenmill"
_FILES = files("tokenmill.deployments")


class Target(NamedTuple):
    name: str
    recipe: str
    store: str
    overrides: bool  # the store is to be used whatever the recipe or the worker says


def prefect_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "prefect", "--no-prompt", *arguments]


def _prefect(*arguments: str, folder: str) -> None:
    environment = os.environ | {"PREFECT_API_URL": get_current_settings().api.url or ""}
    command = prefect_command(*arguments)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        last = " ".join((done.stdout + done.stderr).strip().splitlines()[-3:])
        raise TokenmillError(f"`prefect {arguments[0]}` failed: {last}")


def _full_name(deployment: dict[str, Any]) -> str:
    return f"{deployment['entrypoint'].rpartition('.')[2].replace('_', '-')}/{deployment['name']}"


def _as_operated(client: SyncPrefectClient, deployment: dict[str, Any]) -> dict[str, Any]:
    """With the pause, the schedules and the parameters that it has on the server, if any."""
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


def _for_target(
    client: SyncPrefectClient, shipped: dict[str, Any], target: Target, cron: str | None
) -> dict[str, Any]:
    copy = _as_operated(client, shipped | {"name": f"{shipped['name']}-{target.name}"})
    dataset = f"{target.store}/datasets/{target.name}"
    ours = {"recipe": target.recipe, "dataset": dataset, "where": dataset}
    parameters = {name: ours.get(name, value) for name, value in copy["parameters"].items()}
    if "recipe" in parameters:
        parameters["store"] = target.store if target.overrides else None
        if cron:
            (nightly,) = shipped["schedules"]
            others = [item for item in copy["schedules"] if item.get("slug") != nightly["slug"]]
            copy["schedules"] = [nightly | {"cron": cron}, *others]
    return copy | {"parameters": parameters}


def _deployments(
    client: SyncPrefectClient, listed: list[dict[str, Any]], targets: list[Target], cron: str | None
) -> Iterator[dict[str, Any]]:
    for deployment in listed:
        if "schedules" in deployment:
            yield from (_for_target(client, deployment, target, cron) for target in targets)
        else:
            yield _as_operated(client, deployment)


def deploy(targets: list[Target], cron: str | None) -> list[str]:
    """Returns each deployment's full name. What an operator has set on them stays."""
    if not get_current_settings().api.url:
        raise UsageError(
            "There is no server to deploy to. Set PREFECT_API_URL, or use `tokenmill serve`."
        )
    project = parse(_FILES.joinpath("prefect.yaml").read_bytes(), "prefect.yaml")
    with prefect_api(), get_client(sync_client=True) as client:
        project["deployments"] = list(_deployments(client, project["deployments"], targets, cron))
        pool = ["create", POOL, "--type", "process"]
        with suppress(ObjectNotFound):
            pool = ["update", client.read_work_pool(POOL).name]
    with tempfile.TemporaryDirectory() as folder, as_file(_FILES / "work-pool.json") as template:
        with open(path := os.path.join(folder, "prefect.yaml"), "w", encoding="utf-8") as file:
            json.dump(project, file, ensure_ascii=False)
        _prefect("work-pool", *pool, "--base-job-template", str(template), folder=folder)
        _prefect("deploy", "--all", "--prefect-file", path, folder=folder)
    return list(map(_full_name, project["deployments"]))
