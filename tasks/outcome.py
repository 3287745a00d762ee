"""Tells Prefect how a build ended: in the event, the artifacts, a tag and the run's state.

The store decides how a build ended. Once it has, no failure of Prefect fails the run.
"""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

import httpx
from prefect import get_client, get_run_logger, runtime
from prefect.states import Completed

from tokenmill.display import counted, printable, redact
from tokenmill.pipeline.commit import Outcome
from tokenmill.pipeline.result import BuildResult
from tokenmill.tasks.artifacts import announce_build
from tokenmill.tasks.events import send_event

P = ParamSpec("P")
R = TypeVar("R")

_OUTCOME = re.compile(r"(published|unchanged|held) [0-9a-f]{12}(, [\d,]+ warnings?)?")


def clearing_outcome(function: Callable[P, R]) -> Callable[P, R]:
    """Starts a retried run without the tag of its earlier attempt, since this one may fail."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if runtime.flow_run.run_count > 1:
            _set_outcome_tag(None)
        return function(*args, **kwargs)

    return wrapper


def completed(folder: str, result: BuildResult, outcome: Outcome) -> BuildResult:
    """Returns the run's final state, which Prefect unwraps, so that callers get `result`.

    The state keeps the name Completed, because events are named after it and automations wait
    for `prefect.flow-run.Completed`.
    """
    records: dict[str, Callable[[], None]] = {
        "the run's artifacts": lambda: announce_build(result, outcome),
        "the run's tag": lambda: _set_outcome_tag(_headline(result)),
    }
    if result.status == "published":
        event = "the published event, which the dataset's next build will send"
        records = {event: lambda: send_event(folder, outcome.manifest)} | records
    for what, record in records.items():
        try:
            record()
        except Exception as error:
            result.warnings.append(warning := not_recorded(what, error))
            get_run_logger().warning("%s", warning)
            if isinstance(error, httpx.ConnectError):
                break  # Prefect would try each of the others for a minute too.
    return cast(BuildResult, Completed(message=_headline(result), data=result))


def not_recorded(what: str, error: Exception) -> str:
    cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return f"The build is complete, but Prefect did not record {what}: {printable(redact(cause))}."


def _headline(result: BuildResult) -> str:
    warnings = f", {counted(len(result.warnings), 'warning')}" if result.warnings else ""
    return f"{result.status} {result.version[:12]}{warnings}"


def _set_outcome_tag(outcome: str | None) -> None:
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(runtime.flow_run.id)
        others = [tag for tag in run.tags if not _OUTCOME.fullmatch(tag)]
        client.update_flow_run(run.id, tags=[outcome, *others] if outcome else others)
