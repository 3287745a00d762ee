"""Sends the event of a new version, even if the run that published it could not.

A commit and an event cannot be one step. So a Prefect variable names the version from before the
commit until the server has taken the event, and the dataset's next build sends what is still due.
The event's id follows from the log, so that the server can tell one that is sent twice.
"""

from uuid import NAMESPACE_URL, uuid5

from prefect import get_client
from prefect.context import FlowRunContext
from prefect.events import Event, Resource
from prefect.events.related import related_resources_from_run_context
from prefect.utilities.asyncutils import run_coro_as_sync
from prefect.variables import Variable

from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.store.datasets import version_url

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
