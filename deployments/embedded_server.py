"""The process of the embedded server.

It serves once its parent has written to its standard input, and ends when that closes.
"""

import gc
import os
import socket
import sqlite3
import sys
import threading
import time
from contextlib import closing, suppress
from typing import Any

STOP_SECONDS = 5
# FastAPI prepares each router that a request passes on its way, so a build's own come first.
_USED_ROUTERS = (
    "/admin",
    "/csrf-token",
    "/flows",
    "/flow_runs",
    "/variables",
    "/artifacts",
    "/events",
    "/logs",
)


def _schema_stamp(settings: Any) -> str | None:
    """Names this Prefect and the revision of its usual database, if that can be read."""
    import prefect

    path, url = settings.home / "prefect.db", settings.server.database.connection_url
    if url.get_secret_value().endswith(f"///{path}") and path.exists():
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            return (
                f"{prefect.__version__} {list(database.execute('SELECT * FROM alembic_version'))}"
            )
    return None


def _serve(listener: socket.socket) -> None:
    running: list[Any] = []
    is_needed = threading.Event()

    def follow_parent() -> None:
        while os.read(0, 1):
            is_needed.set()
        for server in running:
            server.should_exit = True
            time.sleep(STOP_SECONDS)
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    # These imports are slow, and the parent may end while they run. They leave little garbage, and
    # looking for it would add a fifth to their time.
    gc.disable()
    import asyncio

    import uvicorn
    from filelock import FileLock
    from prefect import settings as options
    from prefect.server.api import server as api

    from tokenmill.web.guard import guarded

    async def run() -> None:
        ordered: Any = sorted(api.API_ROUTERS, key=lambda own: own.prefix not in _USED_ROUTERS)
        api.API_ROUTERS = ordered
        app = guarded(api.create_app())
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
        settings = options.get_current_settings()
        os.makedirs(settings.home, exist_ok=True)
        with FileLock(settings.home / "tokenmill-start.lock"):  # Only one may migrate the database.
            # To learn that there is nothing to migrate, Prefect would load all its migrations.
            migrated = settings.home / "tokenmill-migrated"
            is_current = migrated.exists() and migrated.read_text() == _schema_stamp(settings)
            skip: Any = {options.PREFECT_SERVER_DATABASE_MIGRATE_ON_START: False}
            with options.temporary_settings(skip if is_current else {}):
                serving = asyncio.create_task(server.serve([listener]))
            while not (server.started or serving.done()):
                await asyncio.sleep(0.02)
            if server.started and not is_current:
                migrated.write_text(_schema_stamp(settings) or "")
        gc.freeze()
        gc.enable()
        running.append(server)
        await serving

    is_needed.wait()
    asyncio.run(run())
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
