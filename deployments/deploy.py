"""Registers the deployments of prefect.yaml, with the scheduled ones copied for each recipe.

A deployment that exists is updated only in what tokenmill decides: its flow, its locations and its
`cron`. Its version records the locations and the `cron` that it was last given. If one is given
again, the value on the server stays, since an operator may have changed it there.
"""

import json
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode

from prefect.client.orchestration import SyncPrefectClient, get_client
from prefect.client.schemas.actions import (
    DeploymentScheduleCreate,
    DeploymentUpdate,
    WorkPoolCreate,
    WorkPoolUpdate,
)
from prefect.client.schemas.objects import ConcurrencyOptions
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError
from prefect.settings import get_current_settings
from prefect.utilities.importtools import import_object

from tokenmill.dataset import layout
from tokenmill.dataset.hashing import sha256
from tokenmill.deployments.embedded import prefect_api
from tokenmill.display import quoted
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.recipe.files import parse

POOL = "tokenmill"
_FILES = files("tokenmill.deployments")

# Parameters by name. None takes back the location that was given last time.
Locations = Mapping[str, str | None]


class DeployTarget(NamedTuple):
    """A recipe that gets its own scheduled deployments, with its dataset's name and its store."""

    name: str
    recipe: str
    store: str
    overrides: bool  # If this is true, `store` wins over the recipe's and the worker's.


class _Registered(NamedTuple):
    name: str  # FLOW/DEPLOYMENT
    parameters: dict[str, Any]


def deploy(
    targets: list[DeployTarget], cron: str | None, adhoc: Locations | None = None
) -> list[str]:
    """Registers the work pool and the deployments, and returns the deployments' full names.

    `adhoc` has locations for the deployments that run on request.
    """
    if not get_current_settings().api.url:
        raise UsageError(
            "There is no server to deploy to. Set PREFECT_API_URL, or use `tokenmill serve`."
        )
    if cron:
        check_cron(cron)
    shipped = parse(_FILES.joinpath("prefect.yaml").read_bytes(), "prefect.yaml")["deployments"]
    scheduled = [item for item in shipped if "schedules" in item]
    on_request = [item for item in shipped if "schedules" not in item]
    with prefect_api(), get_client(sync_client=True) as client:
        try:
            _register_pool(client)
            registered = [_register(client, item, item["name"], adhoc or {}) for item in on_request]
            for target in targets:
                registered += _register_scheduled(client, scheduled, target, cron)
        except PrefectHTTPStatusError as error:
            cause = " ".join(str(error).splitlines()[:2])
            raise TokenmillError(f"The Prefect server refused a deployment: {cause}") from None
    return [item.name for item in registered]


def check_cron(cron: str) -> None:
    try:
        CronSchedule(cron=cron)
    except ValueError:
        raise UsageError(
            f'--cron {quoted(cron)} is not a schedule. Write one like "30 1 * * *".'
        ) from None


def _register_pool(client: SyncPrefectClient) -> None:
    template = json.loads(_FILES.joinpath("work-pool.json").read_bytes())
    try:
        client.update_work_pool(POOL, WorkPoolUpdate(base_job_template=template))
    except ObjectNotFound:
        client.create_work_pool(
            WorkPoolCreate(name=POOL, type="process", base_job_template=template)
        )


def _register_scheduled(
    client: SyncPrefectClient, shipped: list[dict[str, Any]], target: DeployTarget, cron: str | None
) -> list[_Registered]:
    """Registers a recipe's nightly build, and the upkeep of the dataset that it publishes."""
    (build,) = [item for item in shipped if "recipe" in item["parameters"]]
    locations = {"recipe": target.recipe, "store": target.store if target.overrides else None}
    nightly = _register(client, build, f"{build['name']}-{target.name}", locations, cron)
    store = str(nightly.parameters["store"] or target.store).rstrip("/")
    dataset = f"{store}/{layout.DATASET.path(dataset=target.name)}"
    upkeep = [
        _register(client, item, f"{item['name']}-{target.name}", {key: dataset})
        for item in shipped
        for key in item["parameters"].keys() & {"dataset", "where"}
    ]
    return [nightly, *upkeep]


def _register(
    client: SyncPrefectClient,
    shipped: dict[str, Any],
    name: str,
    locations: Locations,
    cron: str | None = None,
) -> _Registered:
    """Creates or updates a deployment of prefect.yaml under this name."""
    flow = import_object(shipped["entrypoint"])
    full_name = f"{flow.name}/{name}"
    try:
        found = client.read_deployment_by_name(full_name)
    except ObjectNotFound:
        found = None
    locations = {key: own for key, own in locations.items() if key in flow.parameters.properties}
    earlier = dict(parse_qsl(found.version or "")) if found else {}
    given = {**locations, "cron": cron} if cron else locations
    digests = earlier | {key: _digest(value) for key, value in given.items()}
    changed = {key for key, value in given.items() if value and digests[key] != earlier.get(key)}

    parameters = shipped["parameters"] | (found.parameters if found else {})
    for key, location in locations.items():
        was_edited = bool(parameters.get(key)) and _digest(parameters[key]) != earlier.get(key)
        if key in changed or not was_edited:
            parameters[key] = location
    ours = {
        "entrypoint": shipped["entrypoint"],
        "parameter_openapi_schema": flow.parameters.model_dump_for_openapi(),
        "parameters": parameters,
        "version": urlencode(digests) or None,
    }
    if found:
        if "cron" in changed:  # First, so that the version records only what was done.
            _reschedule(client, found, *_schedules(shipped, cron))
        client.update_deployment(found.id, DeploymentUpdate(**ours))
    else:
        client.create_deployment(client.create_flow(flow), name, **ours, **_defaults(shipped, cron))
    return _Registered(full_name, parameters)


def _digest(value: object) -> str:
    return sha256(json.dumps(value).encode())[:8]


def _defaults(shipped: dict[str, Any], cron: str | None) -> dict[str, Any]:
    """Returns what a new deployment starts with, and is the operator's to change from then on."""
    concurrency = shipped.get("concurrency_limit", {})
    strategy = concurrency.get("collision_strategy")
    return {
        "description": shipped["description"],
        "work_pool_name": shipped["work_pool"]["name"],
        "pull_steps": [],
        "enforce_parameter_schema": shipped.get("enforce_parameter_schema", True),
        "paused": shipped.get("paused", False),
        "schedules": _schedules(shipped, cron),
        "concurrency_limit": concurrency.get("limit"),
        "concurrency_options": strategy and ConcurrencyOptions(collision_strategy=strategy),
    }


def _schedules(shipped: dict[str, Any], cron: str | None) -> list[DeploymentScheduleCreate]:
    return [
        DeploymentScheduleCreate(
            schedule=CronSchedule(cron=cron or item["cron"], timezone=item["timezone"]),
            slug=item["slug"],
            active=item.get("active", True),
        )
        for item in shipped.get("schedules", ())
    ]


def _reschedule(
    client: SyncPrefectClient, deployment: DeploymentResponse, wanted: DeploymentScheduleCreate
) -> None:
    """Changes the time of tokenmill's own schedule, but not its pause or its parameters."""
    for found in deployment.schedules:
        if found.slug == wanted.slug:
            client.update_deployment_schedule(deployment.id, found.id, schedule=wanted.schedule)
            return
    client.request(
        "POST",
        "/deployments/{id}/schedules",
        path_params={"id": deployment.id},
        json=[wanted.model_dump(mode="json", exclude_unset=True)],
    )
