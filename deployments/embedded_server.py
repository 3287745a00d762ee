"""The process of the embedded server.

It serves once its parent has written to its standard input, and ends when that closes.
"""

import gc
import os
import socket
import sys
import threading
import time
from typing import Any

STOP_SECONDS = 5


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
    from prefect.server.api.server import create_app
    from prefect.settings import get_current_settings

    from tokenmill.web.guard import guarded

    async def run() -> None:
        app = guarded(create_app())
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
        home = get_current_settings().home
        os.makedirs(home, exist_ok=True)
        with FileLock(home / "tokenmill-start.lock"):  # Only one may migrate the database.
            serving = asyncio.create_task(server.serve([listener]))
            while not (server.started or serving.done()):
                await asyncio.sleep(0.02)
        gc.freeze()
        gc.enable()
        running.append(server)
        await serving

    is_needed.wait()
    asyncio.run(run())
    os._exit(0)


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
