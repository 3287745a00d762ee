"""Starts a Prefect server for this process alone, when none is configured.

Prefect would start one itself, but only once the flow is imported, and would leave it running if
this process were killed. This one starts first, and ends when its standard input closes. Its
password is known only to this process and to the build's workers.
"""

import atexit
import functools
import logging
import os
import re
import socket
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import import_module
from typing import IO, NamedTuple

from tokenmill.deployments import NO_TELEMETRY, embedded_server, new_password
from tokenmill.errors import StorageError

_START_SECONDS = 300
_SETTINGS = {
    "PREFECT_UI_ENABLED": "0",
    "PREFECT__SERVER_EPHEMERAL": "1",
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

    def failure(self) -> StorageError:
        """Ends the server, so that the next build starts another, and says why it failed."""
        from prefect.settings import get_current_settings

        _start.cache_clear()
        _end(self.process)
        self.output.seek(0)
        errors = re.findall(
            r"^[ |]*([\w.]+(?:Error|Exception): .*)",
            self.output.read().decode(errors="replace"),
            re.M,
        )
        cause = errors[0].rstrip(".") if errors else "it ended"
        return StorageError(
            f"Prefect's embedded server failed: {cause}. "
            f"Its database is in {get_current_settings().home}, and holds runs but no datasets. "
            "If that is damaged or cannot be written, set PREFECT_HOME to another folder."
        )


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
    from prefect.exceptions import PrefectHTTPStatusError

    server = start_if_needed()
    if server is None:
        _require_configured_server()
        yield
        return
    try:
        wait_until_up(server.url)
    except OSError:
        raise server.failure() from None
    try:
        with using_server(server.url, server.password):
            yield
    except PrefectHTTPStatusError as error:
        if error.response.is_server_error:
            raise server.failure() from None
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


@contextmanager
def without_prefect_log() -> Iterator[None]:
    """Keeps Prefect's log out of the cell. The server still gets it."""
    from prefect.logging.handlers import PrefectConsoleHandler

    import_module("prefect.main")  # Its first import makes the handlers, and sets their levels.
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {h for logger in loggers for h in getattr(logger, "handlers", ())}
    levels = {h: h.level for h in handlers if isinstance(h, PrefectConsoleHandler)}
    for handler in levels:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
