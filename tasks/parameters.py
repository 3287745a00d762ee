"""Turns a flow run's parameters into a `Build`, or refuses them before any work is done."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, NamedTuple

from prefect import get_client, runtime

from tokenmill.errors import UsageError
from tokenmill.pipeline.build import Build, BuildOptions
from tokenmill.progress import ProgressDisplay
from tokenmill.recipe import Recipe, load_recipe
from tokenmill.storage import urls
from tokenmill.store.store import open_store
from tokenmill.tasks.pools import choose_executor
from tokenmill.tasks.progress import ProgressMeter
from tokenmill.tasks.runner import PrefectRunner


class LocalCaller(NamedTuple):
    """What a caller in this process hands to the flow, without Prefect storing it."""

    recipe: Recipe  # It may be large, or hold signed URLs.
    display: ProgressDisplay | None


local_caller: ContextVar[LocalCaller | None] = ContextVar("local_caller", default=None)


def name_run(subject: str) -> None:
    with get_client(sync_client=True) as client:
        name = f"{subject} {datetime.now(UTC):%Y-%m-%d %H:%M:%S}"
        client.update_flow_run(runtime.flow_run.id, name=name)


def require_absolute(what: str, location: object) -> str:
    """Refuses a relative path in a deployed run, which starts in a temporary folder."""
    if not isinstance(location, str) or not location:
        raise UsageError(f"The run needs {what}: a URL or an absolute path.")
    if runtime.deployment.id and not (urls.scheme(location) or location.startswith(("/", "~"))):
        raise UsageError(
            f"{location}: in a deployed run, {what} must be a URL or an absolute path."
        )
    return location


def _recipe_from_parameter(given: Any) -> Recipe:
    if isinstance(given, Mapping) and runtime.deployment.id:
        _require_ordered_special_tokens(given.get("tokenizer"))
    if isinstance(given, Mapping | Recipe):
        return load_recipe(given)
    if isinstance(given, str) and ("\n" in given or given.startswith("{")):
        raise UsageError("The recipe came as text. Give its URL, or its keys as a JSON object.")
    location = os.fspath(given) if isinstance(given, os.PathLike) else given
    return load_recipe(require_absolute("a recipe", location))


def _require_ordered_special_tokens(tokenizer: object) -> None:
    """Refuses a mapping of roles whose keys are in the order that PostgreSQL would give them."""
    if not isinstance(tokenizer, Mapping) or tokenizer.get("load"):
        return
    roles = tokenizer.get("special_tokens")
    if not isinstance(roles, Mapping) or len(roles) < 2:
        return
    if list(roles) == sorted(roles, key=lambda role: (len(role), role)):
        raise UsageError(
            "tokenizer.special_tokens sets ids by its order, which Prefect's database does not "
            "keep for a mapping. Give a list, as in [{role: pad, spelling: <pad>}, ...], "
            "or the URL of a recipe file."
        )


@contextmanager
def open_build(
    recipe: Any, store: str | None, executor: str, workers: int | None, options: BuildOptions
) -> Iterator[Build]:
    """Checks the parameters, and gives a build whose jobs run as Prefect tasks."""
    caller = local_caller.get()
    checked = caller.recipe if caller else _recipe_from_parameter(recipe)
    name_run(checked.name)
    for name, value in vars(options).items():
        if not isinstance(value, bool):
            raise UsageError(f"{name} must be true or false. It is {value!r}.")
    if runtime.deployment.id:
        as_written = recipe.get("store") if isinstance(recipe, Mapping) else checked.store
        require_absolute("a store", store or as_written or os.environ.get("TOKENMILL_STORE"))
    pool, meter = (
        choose_executor(executor, workers),
        ProgressMeter(caller.display if caller else None),
    )
    with closing(PrefectRunner(open_store(store, checked.store), pool, meter)) as runner:
        yield Build(checked, runner, options, f"run {runtime.flow_run.id}")
