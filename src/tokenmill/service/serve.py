"""Runs the Prefect server, its UI and a worker on one machine, until it is stopped."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from prefect import get_client, settings
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.states import Crashed

from tokenmill.errors import TokenmillError, UsageError
from tokenmill.service import NO_TELEMETRY
from tokenmill.service.deploy import POOL, Target, deploy, prefect_command

_HOST = "127.0.0.1"
_STOP_SECONDS = 20
_ACTIVE = ["PENDING", "RUNNING", "CANCELLING"]
# Kept in memory, a run's lease would be lost in a restart, and its deployment blocked for good.
_LEASES = "prefect.server.concurrency.lease_storage.filesystem"


def _is_taken(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextmanager
def _running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """Ends the process with all below it: a worker's runs are in groups of their own."""
    process = subprocess.Popen(
        prefect_command(*arguments),
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
    )
    top = psutil.Process(process.pid)
    try:
        yield process
    finally:
        family = [top]
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with suppress(psutil.NoSuchProcess):
                family += top.children(recursive=True)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(ending)
            family = psutil.wait_procs(family, _STOP_SECONDS)[1]


def _settle_runs() -> None:
    """A run whose process is gone would stay Running, and block its deployment."""
    active = FlowRunFilter.model_validate({"state": {"type": {"any_": _ACTIVE}}})
    pool = WorkPoolFilter.model_validate({"name": {"any_": [POOL]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=active, work_pool_filter=pool):
            pid = run.infrastructure_pid or ""
            if not (pid.isdigit() and psutil.pid_exists(int(pid))):
                message = "tokenmill serve stopped during this run."
                client.set_flow_run_state(run.id, Crashed(message=message), force=True)


def _exit_on_signals() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)  # a worker that inherits that cannot stop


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
    api = f"{address}/api"
    os.environ.update(NO_TELEMETRY, PREFECT_API_URL=api, TOKENMILL_STORE=store)
    os.environ.setdefault("PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE", _LEASES)
    _exit_on_signals()
    with (
        settings.temporary_settings({settings.PREFECT_API_URL: api}),
        _running("server", "start", "--host", _HOST, "--port", str(port)) as server,
    ):
        while not _is_taken(port):
            if server.poll() is not None:
                raise TokenmillError("The Prefect server did not start. Its log is above.")
            time.sleep(0.2)
        names = deploy(targets, cron)
        _settle_runs()
        with _running("worker", "start", "--pool", POOL) as worker:
            ready(address, names)
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
    raise TokenmillError("The Prefect server or its worker ended. Its log is above.")
