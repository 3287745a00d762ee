"""The process of `serve`'s Prefect server: the API and the UI, guarded, with the login page."""

import socket
import sys

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

from tokenmill.deployments.login import login_route
from tokenmill.web.guard import guarded


def _serve(listener: socket.socket) -> None:
    settings = get_current_settings()
    assert settings.server.api.auth_string
    app = create_app(final=True)
    app.router.routes.insert(0, login_route(settings.server.api.auth_string.get_secret_value()))
    config = uvicorn.Config(
        guarded(app, [settings.ui_url, settings.server.ui.api_url]),
        lifespan="on",
        log_level=settings.server.logging_level.lower(),
        timeout_keep_alive=settings.server.api.keepalive_timeout,
    )
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
