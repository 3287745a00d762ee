"""Turns a flow run's parameters into a `Build`, or refuses them before any work is done."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NamedTuple

from prefect import get_client, runtime

from tokenmill.errors import UsageError
from tokenmill.recipe import Recipe, load_recipe
from tokenmill.stages.build import Build, store_of
from tokenmill.storage import urls
from tokenmill.tasks.executor import TaskExecutor
from tokenmill.tasks.meter import Display, Meter
from tokenmill.tasks.pools import choose


class Caller(NamedTuple):
    """What a caller in this process hands over beside the parameters, which Prefect stores."""

    recipe: Recipe  # it may be large, or hold signed URLs
    display: Display | None


caller: ContextVar[Caller | None] = ContextVar("caller", default=None)


def name_run(subject: str) -> None:
    with get_client(sync_client=True) as client:
        name = f"{subject} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        client.update_flow_run(runtime.flow_run.id, name=name)


def require_absolute(what: str, location: object) -> str:
    """A deployed run starts in a temporary folder, which is removed when it ends."""
    if not isinstance(location, str) or not location:
        raise UsageError(f"The run needs {what}: a URL or an absolute path.")
    if runtime.deployment.id and not (urls.scheme(location) or location.startswith(("/", "~"))):
        raise UsageError(
            f"{location}: in a deployed run, {what} must be a URL or an absolute path."
        )
    return location


def require_switches(**switches: object) -> None:
    for name, value in switches.items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false. It is {value!r}.")


def _recipe(given: Any) -> Recipe:
    if isinstance(given, Mapping) and runtime.deployment.id:
        tokenizer = given.get("tokenizer")
        roles = tokenizer.get("special_tokens") if isinstance(tokenizer, Mapping) else None
        by_database = isinstance(roles, Mapping) and list(roles) == sorted(
            roles, key=lambda r: (len(r), r)
        )
        if by_database and len(roles or ()) > 1 and not given["tokenizer"].get("load"):
            raise UsageError(
                "tokenizer.special_tokens sets ids by its order, which Prefect's database does not "
                "keep for a mapping. Give a list, as in [{role: pad, spelling: <pad>}, ...], "
                "or the URL of a recipe file."
            )
    if isinstance(given, Mapping | Recipe):
        return load_recipe(given)
    if isinstance(given, str) and ("\n" in given or given.startswith("{")):
        raise UsageError("The recipe came as text. Give its URL, or its keys as a JSON object.")
    return load_recipe(
        require_absolute("a recipe", os.fspath(given) if isinstance(given, os.PathLike) else given)
    )


@contextmanager
def open_build(
    recipe: Any, store: str | None, executor: str, workers: int | None, **switches: Any
) -> Iterator[Build]:
    local = caller.get()
    checked = local.recipe if local else _recipe(recipe)
    name_run(checked.name)
    require_switches(**switches)
    if runtime.deployment.id:
        inline = recipe.get("store") if isinstance(recipe, Mapping) else checked.store
        require_absolute("a store", store or inline or os.environ.get("TOKENMILL_STORE"))
    executor, workers = choose(executor, workers)
    place = store_of(checked, store)
    with TaskExecutor(executor, workers, Meter(local.display if local else None)) as execute:
        yield Build(checked, place, execute, workers or 1, f"run {runtime.flow_run.id}", **switches)
