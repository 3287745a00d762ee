"""Serves the explorer, with its links to Prefect's runs and forms, and those from runs to it.

Under Compose this runs as `python -m tokenmill.deployments.explorer HOST PORT`.
"""

import json
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode
from uuid import UUID

import httpx
import uvicorn
from prefect.settings import get_current_settings
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from tokenmill.corpus.store import DEFAULT_STORE, named_store
from tokenmill.dataset import layout
from tokenmill.dataset.versions import version_named_by
from tokenmill.errors import UsageError
from tokenmill.storage import urls
from tokenmill.web.explorer.app import create_app
from tokenmill.web.explorer.catalog import Catalog
from tokenmill.web.explorer.pages import address_of, stored_file
from tokenmill.web.guard import LOCAL_NAMES, LOOPBACK, Login, guarded

if TYPE_CHECKING:
    from prefect.client.orchestration import SyncPrefectClient

_USUAL_PORT = 5200
_MANAGE = "manage-dataset/adhoc"
_IN_DATASET = {"report": layout.REPORT, "manifest": layout.VERSION_MANIFEST}


class _Prefect:
    """The current Prefect server. A request names a run, never a file."""

    def __init__(self, catalog: Catalog, ui: str | None) -> None:
        settings = get_current_settings()
        self._catalog, self._api = catalog, settings.api
        self.ui = (ui or settings.ui_url or "").rstrip("/") if self._api.url else ""
        secret = self._api.auth_string
        self.password = secret.get_secret_value() if secret else None

    def routes(self) -> list[Route]:
        return [Route("/runs/{run:uuid}/{kind}", self._of_run), Route("/manage", self._form)]

    @contextmanager
    def _client(self) -> Iterator["SyncPrefectClient"]:
        from prefect.client.orchestration import SyncPrefectClient  # It takes a second to load.

        if not self._api.url:
            raise HTTPException(404, "This explorer knows no Prefect server. Set PREFECT_API_URL.")
        key = self._api.key.get_secret_value() if self._api.key else None
        try:
            with SyncPrefectClient(self._api.url, auth_string=self.password, api_key=key) as client:
                yield client
        except httpx.HTTPError:
            raise HTTPException(502, "The Prefect server did not answer. See its log.") from None

    def _of_run(self, request: Request) -> Response:
        """Gives a run's report or manifest, or leads to its version's page."""
        run, wanted = request.path_params["run"], request.path_params["kind"]
        kind = "manifest" if wanted == "explore" else wanted
        url = self._recorded_location(run, kind)
        if not (url.startswith(("/", "s3://")) and _is_of_kind(url, kind)):
            raise HTTPException(403, f"The run names a file that is not a dataset's {kind}.")
        if wanted != "explore":
            return stored_file(url)
        folder = urls.split(urls.split(url)[0])[0]
        return RedirectResponse(address_of(self._catalog.name_of(folder), version_named_by(url)))

    def _recorded_location(self, run: UUID, kind: str) -> str:
        from prefect.client.schemas.filters import ArtifactFilter

        wanted = ArtifactFilter.model_validate({"flow_run_id": {"any_": [run]}})
        with self._client() as client:
            artifacts = client.read_artifacts(artifact_filter=wanted) if kind in _IN_DATASET else []
        for artifact in sorted(artifacts, key=lambda found: str(found.created), reverse=True):
            if url := (artifact.metadata_ or {}).get(kind):
                return url
        raise HTTPException(404, f"Run {run} has no such file. Use the links on the run's page.")

    def _form(self, request: Request) -> Response:
        """Leads to the form that starts a run, which is for the user to submit."""
        from prefect.exceptions import ObjectNotFound

        asked = request.query_params
        parameters: dict[str, Any] = {"dataset": self._catalog.folder_of(asked.get("dataset", ""))}
        parameters |= {name: asked[name] for name in ("action", "version") if name in asked}
        with self._client() as client:
            try:
                deployment = client.read_deployment_by_name(_MANAGE).id
            except ObjectNotFound:
                missing = f"The Prefect server has no deployment {_MANAGE}. Run `tokenmill deploy`."
                raise HTTPException(404, missing) from None
        query = urlencode({"parameters": json.dumps(parameters)})
        return RedirectResponse(f"{self.ui}/deployments/deployment/{deployment}/run?{query}")


def _is_of_kind(url: str, kind: str) -> bool:
    parts = url.split("/")
    if kind == "report" and layout.PRIVATE_REPORT.parse("/".join(parts[-4:])):
        return True
    folder, file = "/".join(parts[-4:-2]), "/".join(parts[-2:])
    return bool(layout.DATASET.parse(folder) and _IN_DATASET[kind].parse(file))


def _app(catalog: Catalog, token: str | None = None, ui: str | None = None) -> ASGIApp:
    prefect = _Prefect(catalog, ui)
    return create_app(catalog, Login(prefect.password, token), prefect.ui, prefect.routes())


def _on_loopback(app: ASGIApp) -> uvicorn.Server:
    public_urls = [os.environ.get("TOKENMILL_REPORTS_URL"), get_current_settings().ui_url]
    config = uvicorn.Config(guarded(app, public_urls), log_config=None, timeout_graceful_shutdown=1)
    return uvicorn.Server(config)


def _listen(port: int) -> socket.socket:
    """A busy port is replaced."""
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError):
        return socket.create_server((LOOPBACK, 0))


def _address(listener: socket.socket) -> str:
    return f"http://{LOOPBACK}:{listener.getsockname()[1]}"


@contextmanager
def serving_explorer(
    stores: Sequence[str], port: int, token: str | None = None, ui: str | None = None
) -> Iterator[str]:
    """Serves on loopback during the block, and gives the address."""
    server = _on_loopback(_app(Catalog(stores), token, ui))
    with _listen(port) as listener:
        address = _address(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join()


def explore(place: str, port: int | None, ready: Callable[[str], None]) -> None:
    """Serves until a signal arrives. `ready` gets the address that logs a browser in."""
    catalog, token = Catalog([place]), secrets.token_urlsafe(24)
    catalog.require_datasets()
    server = _on_loopback(_app(catalog, token))
    try:
        listener = _listen(_USUAL_PORT) if port is None else socket.create_server((LOOPBACK, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"Port {port}: {cause}. Choose another with --port.") from None
    with listener, suppress(KeyboardInterrupt):
        ready(f"{_address(listener)}/?token={token}")
        server.run([listener])


def main(host: str, port: str) -> None:
    store = named_store() or DEFAULT_STORE
    if get_current_settings().api.auth_string:  # A container has many names, so none is refused.
        uvicorn.run(_app(Catalog([store])), host=host, port=int(port), log_level="warning")
    elif host in LOCAL_NAMES:
        explore(store, int(port), print)
    else:
        sys.exit(f"The explorer needs a password on {host}. Set PREFECT_API_AUTH_STRING.")


if __name__ == "__main__":
    main(*sys.argv[1:])
