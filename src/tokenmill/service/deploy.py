"""Registers the deployments of prefect.yaml, with the scheduled ones copied for each recipe."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from importlib.resources import as_file, files
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.format.hashing import sha256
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


def _read_deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def _with_server_settings(
    deployment: dict[str, Any], found: DeploymentResponse | None
) -> dict[str, Any]:
    """Returns a deployment with the pause, schedules and parameters that it has on the server."""
    if found is None:
        return deployment
    schedules = [
        item.model_dump(mode="json", include={"slug", "active", "parameters"}, exclude_none=True)
        | item.schedule.model_dump(mode="json", exclude_none=True)
        for item in found.schedules
    ]
    parameters = deployment["parameters"] | found.parameters
    return deployment | {"paused": found.paused, "schedules": schedules, "parameters": parameters}


def _copy_for_dataset(
    client: SyncPrefectClient, shipped: dict[str, Any], name: str, locations: dict[str, str | None]
) -> dict[str, Any]:
    """Returns a scheduled deployment of prefect.yaml, named for a dataset and given its locations.

    The deployment's version records the locations that it was given. If one is given again, the
    value on the server stays, since an operator may have changed it there.
    """
    copy = shipped | {"name": f"{shipped['name']}-{name}"}
    found = _read_deployment(client, _full_name(copy))
    copy = _with_server_settings(copy, found)
    parameters = dict(copy["parameters"])
    earlier = dict(parse_qsl(found.version or "")) if found else {}
    for key, location in locations.items():
        current = parameters.get(key)
        was_edited = bool(current) and _digest(current) != earlier.get(key)
        is_new = location is not None and _digest(location) != earlier.get(key)
        if is_new or not was_edited:
            parameters[key] = location
    version = urlencode({key: _digest(location) for key, location in locations.items()})
    return copy | {"parameters": parameters, "version": version}


def _digest(location: object) -> str:
    return sha256(json.dumps(location).encode())[:8]


def _scheduled_deployments(
    client: SyncPrefectClient, shipped: list[dict[str, Any]], target: DeployTarget, cron: str | None
) -> Iterator[dict[str, Any]]:
    """Yields a recipe's nightly build, and the upkeep of the dataset that the build publishes."""
    (build,) = [item for item in shipped if "recipe" in item["parameters"]]
    locations = {"recipe": target.recipe, "store": target.store if target.overrides else None}
    nightly = _copy_for_dataset(client, build, target.name, locations)
    if cron:
        (schedule,) = build["schedules"]
        others = [item for item in nightly["schedules"] if item.get("slug") != schedule["slug"]]
        nightly["schedules"] = [schedule | {"cron": cron}, *others]
    yield nightly
    store = str(nightly["parameters"]["store"] or target.store).rstrip("/")
    dataset = f"{store}/{layout.DATASET.path(dataset=target.name)}"
    for upkeep in shipped:
        for key in upkeep["parameters"].keys() & {"dataset", "where"}:
            yield _copy_for_dataset(client, upkeep, target.name, {key: dataset})


def _deployments(
    client: SyncPrefectClient,
    shipped: list[dict[str, Any]],
    targets: list[DeployTarget],
    cron: str | None,
) -> Iterator[dict[str, Any]]:
    scheduled = [item for item in shipped if "schedules" in item]
    copies = [
        copy
        for target in targets
        for copy in _scheduled_deployments(client, scheduled, target, cron)
    ]
    for item in shipped:
        if "schedules" in item:
            yield from (copy for copy in copies if copy["entrypoint"] == item["entrypoint"])
        else:
            yield _with_server_settings(item, _read_deployment(client, _full_name(item)))


def deploy(targets: list[DeployTarget], cron: str | None) -> list[str]:
    """Registers the work pool and the deployments, and returns the deployments' full names.

    Whatever an operator has changed on the server stays, except the schedule if `cron` is given,
    and a location that differs from the one that was deployed last time.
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
