"""Turns a flow run's parameters into a `Build`, or refuses them before any work is done."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from prefect import get_client, get_run_logger, runtime
from prefect.context import FlowRunContext
from prefect.states import Failed

from tokenmill.corpus.store import open_store
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.pipeline.build import Build, BuildOptions, BuildResult
from tokenmill.pipeline.executors import choose_executor
from tokenmill.progress import ProgressDisplay
from tokenmill.recipe import Recipe
from tokenmill.recipe.files import checked_recipe, load_recipe, parse
from tokenmill.storage import access, urls
from tokenmill.tasks.artifacts import summarizing_failure
from tokenmill.tasks.outcome import tag_run
from tokenmill.tasks.progress import ProgressMeter
from tokenmill.tasks.runner import PrefectRunner

P = ParamSpec("P")
R = TypeVar("R")


class LocalCaller(NamedTuple):
    """What a caller in this process hands to the flow, without Prefect storing it."""

    recipe: Recipe  # It may be large, or hold signed URLs.
    display: ProgressDisplay | None
    locations: Sequence[str]  # These may be signed too.
    finished: list[BuildResult]  # The flow puts its result here, in case Prefect then fails.


local_caller: ContextVar[LocalCaller | None] = ContextVar("local_caller", default=None)


def failing_clearly(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a flow or a task fail with the error's own message, and without a traceback."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except TokenmillError as error:
            get_run_logger().error("%s", error)
            return Failed(message=str(error), data=error)

    return wrapper


def filling_nulls(function: Callable[P, R]) -> Callable[P, R]:
    """Gives a deployed run its deployment's value for each null parameter, or else the default.

    The UI's forms send null for a field left empty, and Prefect lets that replace the value.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        call = signature.bind(*args, **kwargs)
        # `runtime.deployment` would also give the deployment of a user's flow that calls this one.
        context = FlowRunContext.get()
        if context and context.flow_run and (deployment := context.flow_run.deployment_id):
            with get_client(sync_client=True) as client:
                own = client.read_deployment(deployment).parameters
            for name in [name for name, value in call.arguments.items() if value is None]:
                default = signature.parameters[name].default
                if own.get(name) is not None:
                    call.arguments[name] = own[name]
                elif default is not inspect.Parameter.empty:
                    call.arguments[name] = default
        return function(*call.args, **call.kwargs)

    return wrapper


def require_absolute(what: str, location: object) -> str:
    """Refuses a relative path in a deployed run, which starts in a temporary folder."""
    if not isinstance(location, str) or not location:
        raise UsageError(f"The run needs {what}: a URL or an absolute path.")
    if runtime.deployment.id and not (urls.scheme(location) or location.startswith(("/", "~"))):
        raise UsageError(
            f"{location}: in a deployed run, {what} must be a URL or an absolute path."
        )
    return location


def _is_recipe_text(given: str) -> bool:
    """Tells a pasted recipe from a location, even if a one-line field has joined its lines."""
    return "\n" in given.strip() or bool(re.match(r"\s*(\{|\w+:\s)", given))


def _recipe_from_parameter(given: Any) -> tuple[Recipe, Any]:
    """Returns the checked recipe, and its store before a relative path was made absolute."""
    if isinstance(given, Mapping) and runtime.deployment.id:
        _require_ordered_special_tokens(given.get("tokenizer"))
    if isinstance(given, str) and _is_recipe_text(given):
        given = parse(given.encode(errors="surrogatepass"), "The recipe")
    elif not isinstance(given, Mapping):
        if not isinstance(given, Recipe):
            location = os.fspath(given) if isinstance(given, os.PathLike) else given
            given = require_absolute("a recipe", location)
        recipe = load_recipe(given)
        return recipe, recipe.store
    if isinstance(given, Mapping) and given.get("extends"):
        require_absolute("a recipe to extend", str(given["extends"]))
    recipe = checked_recipe(given, "The recipe")
    return recipe, given.get("store", recipe.store)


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
    with summarizing_failure(""):
        checked, as_written = (
            (caller.recipe, caller.recipe.store) if caller else _recipe_from_parameter(recipe)
        )
    with summarizing_failure(checked.name):
        if not caller:  # A caller has named the run.
            tag_run(checked.name)
        for name, value in vars(options).items():
            if not isinstance(value, bool):
                raise UsageError(f"{name} must be true or false. It is {value!r}.")
        if runtime.deployment.id:
            require_absolute("a store", store or as_written or os.environ.get("TOKENMILL_STORE"))
        pool, meter = (
            choose_executor(executor, workers),
            ProgressMeter(caller.display if caller else None),
        )
        runner = PrefectRunner(open_store(store, checked.store), pool, meter)
        token = access.is_deployed_run.set(bool(runtime.deployment.id))
        try:
            yield Build(checked, runner, options, f"run {runtime.flow_run.id}")
        finally:
            access.is_deployed_run.reset(token)
            with suppress(Exception):  # It must neither hide an error nor undo a success.
                runner.close()
            meter.close()
