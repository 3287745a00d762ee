"""Gives a run's report and manifest over HTTP, since a browser cannot open them in a store.

A request names a run, never a file. The file is the one that the run's artifact records, and is
given only if it is a report or a manifest in an allowed store. Under Compose this runs as
`python -m tokenmill.deployments.reports HOST PORT`.
"""

import os
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import UUID

import httpx
import uvicorn
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter
from prefect.settings import get_current_settings
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.deployments.login import (
    LOCAL_NAMES,
    LOOPBACK,
    guarded,
    has_password,
    has_reports_cookie,
)
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.storage import access, urls

_IN_DATASET = {"report": layout.REPORT, "manifest": layout.VERSION_MANIFEST}
_MEDIA_TYPES = {"report": "text/html", "manifest": "application/json"}
# Whoever can write to a store chooses these bytes, so they may run no script and fetch nothing.
_HEADERS = {
    "Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def create_app() -> Starlette:
    """Returns the application, which uses the current Prefect server and asks for its password."""
    api = get_current_settings().api
    password = api.auth_string.get_secret_value() if api.auth_string else None

    def give(request: Request) -> Response:
        if password:
            _require_login(request, password)
        run, kind = request.path_params["run"], request.path_params["kind"]
        try:
            with SyncPrefectClient(str(api.url), auth_string=password) as client:
                url = _recorded_location(client, run, kind)
        except httpx.HTTPError:
            raise HTTPException(502, "The Prefect server did not answer. See its log.") from None
        return Response(_read(url, kind), media_type=_MEDIA_TYPES[kind], headers=_HEADERS)

    health = Route("/health", lambda request: PlainTextResponse("ok"))
    return Starlette(routes=[health, Route("/runs/{run:uuid}/{kind}", give)])


def _local_app() -> ASGIApp:
    public_urls = [os.environ.get("TOKENMILL_REPORTS_URL"), get_current_settings().ui_url]
    return guarded(create_app(), public_urls)


def _require_login(request: Request, password: str) -> None:
    if not (has_password(request, password) or has_reports_cookie(request, password)):
        raise HTTPException(
            401,
            "Log in with the Prefect UI's user and password, or open the link that "
            "`tokenmill serve` printed.",
            {"WWW-Authenticate": 'Basic realm="tokenmill", charset="UTF-8"'},
        )


def _recorded_location(client: SyncPrefectClient, run: UUID, kind: str) -> str:
    wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run]}})
    artifacts = client.read_artifacts(artifact_filter=wanted) if kind in _IN_DATASET else []
    for artifact in sorted(artifacts, key=lambda found: str(found.created), reverse=True):
        if url := (artifact.metadata_ or {}).get(kind):
            return url
    raise HTTPException(404, f"Run {run} has no such file. Use the links on the run's page.")


def _is_of_kind(url: str, kind: str) -> bool:
    parts = url.split("/")
    if kind == "report" and layout.PRIVATE_REPORT.parse("/".join(parts[-4:])):
        return True
    folder, file = "/".join(parts[-4:-2]), "/".join(parts[-2:])
    return bool(layout.DATASET.parse(folder) and _IN_DATASET[kind].parse(file))


def _read(url: str, kind: str) -> bytes:
    if not (url.startswith(("/", "s3://")) and _is_of_kind(url, kind)):
        raise HTTPException(403, f"The run names a file that is not a dataset's {kind}.")
    try:
        access.require("STORES", urls.absolute(url))
        data = storage.read_if_present(url)
    except TokenmillError as error:
        raise HTTPException(403 if isinstance(error, UsageError) else 502, str(error)) from None
    if data is None:
        raise HTTPException(404, f"There is no {kind} at {url}. gc may have removed its version.")
    return data


@contextmanager
def serving_reports(port: int) -> Iterator[str]:
    """Serves on loopback during the block, and gives the address. A busy port is replaced."""
    try:
        listener = socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError):
        listener = socket.create_server((LOOPBACK, 0))
    config = uvicorn.Config(_local_app(), log_config=None, timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    with listener:
        address = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def main(host: str, port: str) -> None:
    has_login = bool(get_current_settings().api.auth_string)
    if not has_login and host not in LOCAL_NAMES:
        sys.exit(f"Reports need a password to be served on {host}. Set PREFECT_API_AUTH_STRING.")
    app = create_app() if has_login else _local_app()  # A container has many names.
    uvicorn.run(app, host=host, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
