"""Runs the Prefect server, its UI, a worker and the reports on one machine, until it is stopped."""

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
from tokenmill.service.database import check_database
from tokenmill.service.deploy import POOL, DeployTarget, deploy, prefect_command
from tokenmill.service.reports import serving_reports
from tokenmill.service.server_log import ServerLog

_HOST = "127.0.0.1"
_STOP_SECONDS = 20
_REPORTS_PORT_OFFSET = 1000  # A port that follows from the UI's keeps links alive after a restart.
_ACTIVE_STATES = ["PENDING", "RUNNING", "CANCELLING"]
# Kept in memory, a run's lease would be lost in a restart, and its deployment blocked for good.
_LEASE_STORAGE = "prefect.server.concurrency.lease_storage.filesystem"


def _port_in_use(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


@contextmanager
def _prefect_process(
    *arguments: str, log: ServerLog | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a `prefect` command for the length of the block, and then ends it and its descendants.

    They are ended one by one, because a worker puts each run in a process group of its own.
    """
    process = subprocess.Popen(
        prefect_command(*arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE if log else sys.stderr,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    if log and process.stdout:
        log.follow(process.stdout)
    top = psutil.Process(process.pid)
    try:
        yield process
    finally:
        family = [top]
        for stop_signal in (signal.SIGTERM, signal.SIGKILL):
            with suppress(psutil.NoSuchProcess):
                family += top.children(recursive=True)
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(stop_signal)
            family = psutil.wait_procs(family, _STOP_SECONDS)[1]


def _mark_orphaned_runs_crashed() -> None:
    """Ends the runs whose process is gone, which would otherwise block their deployments."""
    active = FlowRunFilter.model_validate({"state": {"type": {"any_": _ACTIVE_STATES}}})
    pool = WorkPoolFilter.model_validate({"name": {"any_": [POOL]}})
    with get_client(sync_client=True) as client:
        for run in client.read_flow_runs(flow_run_filter=active, work_pool_filter=pool):
            pid = run.infrastructure_pid or ""
            if not (pid.isdigit() and psutil.pid_exists(int(pid))):
                message = "tokenmill serve stopped during this run."
                client.set_flow_run_state(run.id, Crashed(message=message), force=True)


def _exit_on_signals() -> None:
    """Turns SIGTERM and SIGHUP into a normal exit, so that the server and the worker are ended."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it on purpose.
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        # A worker would inherit SIG_IGN, and could then not be stopped. A handler is not inherited.
        signal.signal(signal.SIGINT, lambda *_: None)


def serve(
    targets: list[DeployTarget],
    store: str,
    port: int,
    cron: str | None,
    ready: Callable[[str, list[str]], None],
) -> None:
    """Starts the server, deploys the targets, and runs a worker until a signal arrives.

    Once all is running, `ready` is called with the UI's address and the deployments' names.
    """
    if _port_in_use(port):
        raise UsageError(f"Port {port} is in use. Choose another with --port.")
    address = f"http://{_HOST}:{port}"
    api = f"{address}/api"
    os.environ.update(NO_TELEMETRY, PREFECT_API_URL=api, TOKENMILL_STORE=store)
    os.environ.setdefault("PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE", _LEASE_STORAGE)
    check_database()
    _exit_on_signals()
    log = ServerLog()
    with (
        log.explaining_failure(),
        settings.temporary_settings({settings.PREFECT_API_URL: api}),
        _prefect_process(
            "server", "start", "--host", _HOST, "--port", str(port), log=log
        ) as server,
        serving_reports(port + _REPORTS_PORT_OFFSET) as reports,
    ):
        os.environ.setdefault("TOKENMILL_REPORTS_URL", reports)
        while not _port_in_use(port):
            if server.poll() is not None:
                raise TokenmillError("The Prefect server did not start. Its log is above.")
            time.sleep(0.2)
        names = deploy(targets, cron)
        _mark_orphaned_runs_crashed()
        log.relay()
        with _prefect_process("worker", "start", "--pool", POOL) as worker:
            ready(address, names)
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
                log.relay()
        raise TokenmillError("The Prefect server or its worker ended. Its log is above.")
