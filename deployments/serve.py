"""Runs the Prefect server, its UI, a worker and the explorer on one machine, until stopped."""

import errno
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil
from prefect import get_client
from prefect.client.schemas.filters import FlowRunFilter, WorkPoolFilter
from prefect.settings import get_current_settings
from prefect.states import Crashed

from tokenmill.corpus.store import DEFAULT_STORE, named_store
from tokenmill.deployments import NO_TELEMETRY
from tokenmill.deployments.deploy import POOL, DeployTarget, check_cron, deploy
from tokenmill.deployments.embedded import using_server, wait_until_up
from tokenmill.deployments.explorer import serving_explorer
from tokenmill.deployments.login import stored_password
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.web.guard import LOOPBACK

_STOP_SECONDS = 20
_EXPLORER_OFFSET = 1000  # A port that follows from the UI's keeps links alive after a restart.
_ACTIVE_STATES = ["PENDING", "RUNNING", "CANCELLING"]
# Kept in memory, a run's lease would be lost in a restart, and its deployment blocked for good.
_LEASE_STORAGE = "prefect.server.concurrency.lease_storage.filesystem"


class Service(NamedTuple):
    """A running `serve`, as its user is told of it."""

    address: str
    explorer: str
    password: str | None  # None if the user chose it, and it is not ours to print.
    deployments: list[str]


def _listen(port: int) -> socket.socket:
    """Takes the port before the server starts, so that no other program is sent its password."""
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        problem = "is in use" if error.errno == errno.EADDRINUSE else "cannot be opened"
        raise UsageError(f"Port {port} {problem}. Choose another with --port.") from None


@contextmanager
def _running(command: list[str], pass_fds: Sequence[int] = ()) -> Iterator[subprocess.Popen[bytes]]:
    """Runs a command for the length of the block, and then ends it and its descendants.

    They are ended one by one, because a worker puts each run in a process group of its own.
    """
    process = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        stderr=subprocess.STDOUT,
        pass_fds=pass_fds,
        start_new_session=True,
    )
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


def _configure(api: str, password: str, store: str | None) -> None:
    """Sets the environment that the server, the worker and its runs inherit."""
    os.environ.update(
        NO_TELEMETRY,
        PREFECT_API_URL=api,
        PREFECT_API_AUTH_STRING=password,
        PREFECT_SERVER_API_AUTH_STRING=password,
        TOKENMILL_STORE=named_store(store) or os.path.abspath(DEFAULT_STORE),
    )
    os.environ.setdefault("PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE", _LEASE_STORAGE)
    os.environ.setdefault("PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT", "false")  # It hides forms.
    if "PREFECT_UI_API_URL" not in os.environ:
        # The UI then calls the origin that it came from, whichever name and port that has.
        os.environ.setdefault("PREFECT_SERVER_UI_API_URL", "/api")


def serve(
    targets: list[DeployTarget],
    store: str | None,
    port: int,
    cron: str | None,
    ready: Callable[[Service], None],
) -> None:
    """Starts the server, deploys the targets, and runs a worker until a signal arrives.

    `store` is that of every run that names none itself. `ready` is called once all is running.
    """
    if cron:
        check_cron(cron)
    listener = _listen(port)
    settings = get_current_settings()
    secret = settings.server.api.auth_string
    chosen = secret.get_secret_value() if secret else None
    password = chosen or stored_password(settings.home)
    address = f"http://{LOOPBACK}:{port}"
    api = f"{address}/api"
    _configure(api, password, store)
    stores = [os.environ["TOKENMILL_STORE"], *(target.store for target in targets)]
    ui = os.environ.get("PREFECT_UI_URL", address)
    _exit_on_signals()
    command = [
        sys.executable,
        "-P",
        "-m",
        "tokenmill.deployments.ui_server",
        str(listener.fileno()),
    ]
    with (
        using_server(api, password),
        _running(command, [listener.fileno()]) as server,
        serving_explorer(stores, port + _EXPLORER_OFFSET, ui=ui) as explorer,
    ):
        listener.close()
        os.environ.setdefault("TOKENMILL_REPORTS_URL", explorer)
        try:
            wait_until_up(api)
        except OSError:
            raise TokenmillError(
                "The Prefect server did not start. Its log is above. If its database in "
                f"{settings.home} is at fault, set PREFECT_HOME to another folder."
            ) from None
        names = deploy(targets, cron, {"store": named_store(store) if store else None})
        _mark_orphaned_runs_crashed()
        worker_command = [sys.executable, "-P", "-m", "prefect", "--no-prompt", "worker", "start"]
        with _running([*worker_command, "--pool", POOL]) as worker:
            ready(Service(address, explorer, None if chosen else password, names))
            while server.poll() is None and worker.poll() is None:
                time.sleep(0.5)
        raise TokenmillError("The Prefect server or its worker ended. Its log is above.")
