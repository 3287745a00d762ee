"""Runs the Prefect server, its UI and a worker on one machine, until it is stopped."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.service import NO_TELEMETRY
from tokenmill.service.deploy import POOL, Target, deploy, prefect_command

_HOST = "127.0.0.1"
_STOP_SECONDS = 20


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextmanager
def _running(
    command: list[str], environment: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """A process in a group of its own, so that its runs end with it."""
    process = subprocess.Popen(command, env=environment, stdout=sys.stderr, start_new_session=True)
    try:
        yield process
    finally:
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(_STOP_SECONDS)


def serve(
    targets: list[Target],
    store: str,
    port: int,
    cron: str | None,
    ready: Callable[[str, list[str]], None],
) -> None:
    """`ready` is told the UI's address and the deployments' names."""
    if _is_taken(port):
        raise UsageError(f"Port {port} is in use. Choose another with --port.")
    address = f"http://{_HOST}:{port}"
    environment = {
        **os.environ,
        **NO_TELEMETRY,
        "PREFECT_API_URL": f"{address}/api",
        "TOKENMILL_STORE": store,
    }
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    start = prefect_command("server", "start", "--host", _HOST, "--port", str(port))
    with _running(start, environment) as server:
        while not _is_taken(port):
            if server.poll() is not None:
                raise TokenmillError("The Prefect server did not start. Its log is above.")
            time.sleep(0.2)
        names = deploy(targets, cron, environment)
        with _running(prefect_command("worker", "start", "--pool", POOL), environment) as worker:
            ready(address, names)
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
    raise TokenmillError("The Prefect server or its worker ended. Its log is above.")
