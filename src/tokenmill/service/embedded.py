"""Starts a Prefect server for this process alone, when none is configured.

Prefect would start one itself, but only once the flow is imported, and would leave it running if
this process were killed. This one starts first, and ends when its standard input closes. Its
password is known only to this process and to the build's workers.
"""

import atexit
import functools
import os
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO, NamedTuple

from tokenmill.errors import StorageError, TokenmillError
from tokenmill.service import NO_TELEMETRY, embedded_server, new_password
from tokenmill.service.database import PrefectDatabaseError, check_database, check_server_log

_START_SECONDS = 300
_SETTINGS = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT__SERVER_EPHEMERAL": "1",
    "PREFECT__SERVER_FINAL": "1",
    # A build uses no blocks. The memo would tell a later server that they are registered.
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "0",
    "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "0",
    # The log explains a failure, even if this process has silenced its own.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "ERROR",
    # Prefect counts a damaged database among these, and would leave it out of the log.
    "PREFECT_SERVER_LOG_RETRYABLE_ERRORS": "1",
}


class _EmbeddedServer(NamedTuple):
    url: str
    password: str
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    def log_size(self) -> int:
        return os.fstat(self.output.fileno()).st_size

    def log(self, start: int = 0) -> str:
        """Returns the server's output from this offset on."""
        data = os.pread(self.output.fileno(), self.log_size() - start, start)
        return data.decode(errors="replace")


_waiting: list[_EmbeddedServer] = []  # This one was started early, and may not be needed.


def start_if_needed() -> _EmbeddedServer | None:
    """Starts the embedded server, or returns None if another server is configured.

    It does not wait for an answer, so that the server's start overlaps this process's imports.
    """
    from prefect.settings import get_current_settings

    if not get_current_settings().api.url:
        return _start()
    while _waiting:
        _end(_waiting.pop().process)
    return None


def start_early() -> None:
    """Lets the server begin its imports before this process has loaded Prefect's settings.

    It touches nothing until it is known to be needed. Only the command line calls this, since a
    script may change those settings in its own code.
    """
    if not os.environ.get("PREFECT_API_URL") and "prefect" not in sys.modules:
        _waiting.append(_spawn({}))


@functools.cache
def _start() -> _EmbeddedServer:
    from prefect.settings import get_current_settings

    check_database()
    settings = get_current_settings().to_environment_variables(exclude_unset=True)
    server = _waiting.pop() if _waiting else _spawn(settings)
    assert server.process.stdin
    with suppress(BrokenPipeError):  # If it has ended, its log will say why.
        os.write(server.process.stdin.fileno(), b"\n")
    return server


def _spawn(settings: dict[str, str]) -> _EmbeddedServer:
    output = tempfile.TemporaryFile()  # noqa: SIM115
    password = new_password()
    login = {"PREFECT_SERVER_API_AUTH_STRING": password}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", embedded_server.__name__, str(listener.fileno())],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            env={**os.environ, **settings, **NO_TELEMETRY, **_SETTINGS, **login},
            start_new_session=True,  # It must outlive a Ctrl-C, to record how the run ended.
        )
        atexit.register(_stop, process)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api"
        return _EmbeddedServer(url, password, process, output)


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Sends Prefect's pending events and logs, and then ends the server by closing its input."""
    for module, name in (
        ("prefect.events.worker", "EventsWorker"),
        ("prefect.logging.handlers", "APILogWorker"),
    ):
        if module in sys.modules:
            with suppress(Exception):
                getattr(sys.modules[module], name).drain_all(timeout=embedded_server.STOP_SECONDS)
    _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    assert process.stdin
    process.stdin.close()
    process.wait()


@contextmanager
def prefect_api() -> Iterator[None]:
    """Points Prefect at a server that answers, which is the configured one or the embedded one."""
    from prefect import settings

    server = start_if_needed()
    if server is None:
        _require_configured_server()
        yield
        return
    try:
        wait_until_up(server.url)
    except OSError:
        _blame_database(server, 0)
        lines = server.log().strip().splitlines()
        last = lines[-1] if lines else ""
        raise StorageError(
            f"Prefect's embedded server did not start: {last} Check that "
            f"{settings.get_current_settings().home} can be written, or set PREFECT_HOME."
        ) from None
    log_start = server.log_size()
    try:
        with using_server(server.url, server.password):
            yield
    except TokenmillError:
        raise
    except Exception:
        _blame_database(server, log_start)
        raise


def wait_until_up(api_url: str) -> None:
    """Waits for a server that was handed its listening socket. Raises OSError if it has ended."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"{api_url}/health", timeout=_START_SECONDS).close()


def using_server(api_url: str, password: str) -> AbstractContextManager[object]:
    from prefect import settings

    return settings.temporary_settings(
        {settings.PREFECT_API_URL: api_url, settings.PREFECT_API_AUTH_STRING: password}
    )


def _blame_database(server: _EmbeddedServer, log_start: int) -> None:
    """Raises PrefectDatabaseError if the database explains a failure, and returns otherwise."""
    try:
        check_server_log(server.log(log_start))
        check_database(thorough=True)
    except PrefectDatabaseError:
        # The next build in this process needs a new server, which opens the mended database.
        _start.cache_clear()
        _end(server.process)
        raise


def _require_configured_server() -> None:
    from prefect import get_client

    with get_client(sync_client=True) as client:
        try:
            client.hello()
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise StorageError(
                f"Cannot use the Prefect server at {client.api_url}: {cause}. Check "
                "PREFECT_API_URL and PREFECT_API_AUTH_STRING, which `tokenmill serve` prints, or "
                "unset them to use an embedded server."
            ) from None
