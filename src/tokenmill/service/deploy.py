"""Registers the deployments of prefect.yaml, with the scheduled ones copied for each recipe."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib.resources import as_file, files
from typing import Any, NamedTuple

from tokenmill.errors import TokenmillError
from tokenmill.recipe.loading import parse

POOL = "tokenmill"
_FILES = files("tokenmill.deployments")


class Target(NamedTuple):
    name: str
    recipe: str
    store: str


def prefect_command(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "prefect", *arguments]


def _prefect(*arguments: str, folder: str, environment: Mapping[str, str] | None) -> None:
    command = prefect_command("--no-prompt", *arguments)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        last = " ".join((done.stdout + done.stderr).strip().splitlines()[-3:])
        raise TokenmillError(f"`prefect {arguments[0]}` failed: {last}")


def _deployments(
    listed: list[dict[str, Any]], targets: list[Target], cron: str | None
) -> Iterator[dict[str, Any]]:
    for deployment in listed:
        if "schedules" not in deployment:
            yield deployment
        for name, recipe, store in targets if "schedules" in deployment else ():
            dataset = f"{store}/datasets/{name}"
            ours = {"recipe": recipe, "dataset": dataset, "where": dataset}
            parameters = {
                key: ours.get(key, value) for key, value in deployment["parameters"].items()
            }
            copy = deployment | {"name": f"{deployment['name']}-{name}", "parameters": parameters}
            if "recipe" in parameters:
                parameters["store"] = store
                copy["schedules"] = [s | {"cron": cron or s["cron"]} for s in copy["schedules"]]
            yield copy


def deploy(
    targets: list[Target], cron: str | None, environment: Mapping[str, str] | None = None
) -> list[str]:
    """Returns each deployment's full name. Running it again only updates them."""
    project = parse(_FILES.joinpath("prefect.yaml").read_bytes(), "prefect.yaml")
    project["deployments"] = list(_deployments(project["deployments"], targets, cron))
    with tempfile.TemporaryDirectory() as folder, as_file(_FILES / "work-pool.json") as template:
        with open(path := os.path.join(folder, "prefect.yaml"), "w", encoding="utf-8") as file:
            json.dump(project, file, ensure_ascii=False)
        pool = (
            "create",
            POOL,
            "--type",
            "process",
            "--base-job-template",
            str(template),
            "--overwrite",
        )
        _prefect("work-pool", *pool, folder=folder, environment=environment)
        _prefect("deploy", "--all", "--prefect-file", path, folder=folder, environment=environment)
    flows = (
        entry["entrypoint"].rpartition(".")[2].replace("_", "-") for entry in project["deployments"]
    )
    return [
        f"{flow}/{entry['name']}" for flow, entry in zip(flows, project["deployments"], strict=True)
    ]
