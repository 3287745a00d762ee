"""Tells Prefect how a build ended: in the event, the artifacts, a tag and the run's state.

The store decides how a build ended. Once it has, no failure of Prefect fails the run.
"""

import functools
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast
from uuid import NAMESPACE_URL, uuid5

import httpx
from prefect import get_client, get_run_logger, runtime
from prefect.context import FlowRunContext
from prefect.events import Event, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.states import Completed
from prefect.utilities.asyncutils import run_coro_as_sync
from prefect.variables import Variable

from tokenmill.dataset import log
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.versions import version_url
from tokenmill.display import counted, printable, redact
from tokenmill.pipeline.build import BuildResult
from tokenmill.pipeline.publish import Outcome
from tokenmill.tasks.artifacts import announce_build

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


def tag_run(subject: str) -> None:
    """Says in the list of runs what this one works on."""
    _change_tags(lambda tags: list(dict.fromkeys([*tags, subject])))


def _set_outcome_tag(outcome: str | None) -> None:
    new = [outcome] if outcome else []
    _change_tags(lambda tags: [*new, *(tag for tag in tags if not _OUTCOME.fullmatch(tag))])


def _change_tags(change: Callable[[list[str]], list[str]]) -> None:
    with get_client(sync_client=True) as client:
        run = client.read_flow_run(runtime.flow_run.id)
        client.update_flow_run(run.id, tags=change(run.tags))


# Sends the event of a new version, even if the run that published it could not. A commit and an
# event cannot be one step. So a Prefect variable names the version from before the commit until the
# server has taken the event, and the dataset's next build sends what is still due. The event's id
# follows from the log, so that the server can tell one that is sent twice.

PUBLISHED = "tokenmill.dataset.published"


def _variable(folder: str) -> str:
    return f"tokenmill-event-due-{sha256(folder.encode(errors='surrogateescape'))[:16]}"


def mark_event_due(folder: str, new: Manifest, current: Manifest | None) -> None:
    """Call this before the commit. The mark means nothing unless `new` becomes current."""
    if FlowRunContext.get() and (current is None or current.version != new.version):
        Variable.set(_variable(folder), new.version, overwrite=True)


def send_missed_event(folder: str, current: Manifest | None) -> None:
    if FlowRunContext.get() and current and Variable.get(_variable(folder)) == current.version:
        send_event(folder, current)


def send_event(folder: str, manifest: Manifest) -> None:
    name, version, head = manifest.name, manifest.version, log.head(folder)
    pinned = version_url(folder, version)
    event = Event(
        id=uuid5(NAMESPACE_URL, ascii([pinned, head and head.time])),
        event=PUBLISHED,
        resource=Resource(
            {"prefect.resource.id": f"tokenmill.dataset.{name}", "prefect.resource.name": name}
        ),
        payload={"dataset": name, "version": version, "manifest": pinned},
    )
    run_coro_as_sync(_post(event))
    if Variable.get(_variable(folder)) == version:
        Variable.unset(_variable(folder))


async def _post(event: Event) -> None:
    """Waits for the server's answer. `emit_event` only queues, and drops what it cannot send."""
    async with get_client() as client:
        event.related += await related_resources_from_run_context(client)
        await client.request("POST", "/events", json=[event.model_dump(mode="json")])
