"""Retries storage operations after transient faults, and fails clearly on permanent ones."""

import importlib.util
import os
import time
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tokenmill import progress
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.storage import faults, urls

if TYPE_CHECKING:
    from tenacity import RetryCallState

R = TypeVar("R")

_LONGEST_RETRY_AFTER = 600.0
# A server that has never answered is more likely mistyped than restarting.
_RETRY_SECONDS_FOR_A_NEW_SERVER = 5.0
_servers_that_answered: set[str] = set()


def retry_seconds() -> float:
    """Returns for how long one operation is retried."""
    return float(os.environ.get("TOKENMILL_RETRY_SECONDS") or 60)


def with_retries(action: str, url: str, operation: Callable[[], R]) -> R:
    """Calls `operation`. Its errors become messages that start "Cannot {action} {url}"."""
    try:
        try:
            # A build makes millions of small operations, and tenacity would double their cost.
            result = operation()
        except Exception as error:
            if not faults.is_transient(error):
                raise
            result = _retry_after_fault(error, _server_of(url), operation)
    except TokenmillError:
        raise
    except Exception as error:
        # The cause is left off, since its own message may hold a signed URL.
        raise _final_error(f"Cannot {action} {url}", error) from None
    _servers_that_answered.add(_server_of(url))
    return result


def warn_if_retries_are_unavailable() -> None:
    """Tells a training job at its start, not at its first fault, that its image lacks tenacity."""
    if importlib.util.find_spec("tenacity") is None:
        warnings.warn(
            "tenacity is not installed, so a failed request cannot be retried and would end this "
            "job. Install tenacity.",
            stacklevel=3,
        )


def _retry_after_fault(first_fault: Exception, server: str, operation: Callable[[], R]) -> R:
    import tenacity

    started = time.monotonic()
    backoff = tenacity.wait_exponential(0.05, max=2.5) + tenacity.wait_random_exponential(0.05, 2.5)

    def wait(state: "RetryCallState") -> float:
        return max(backoff(state), min(faults.retry_after(_fault_of(state)), _LONGEST_RETRY_AFTER))

    def elapsed(state: "RetryCallState") -> float:
        """Returns the time since the first fault, in attempts as well as in sleeps."""
        return max(time.monotonic() - started, state.idle_for)

    def is_out_of_time(state: "RetryCallState") -> bool:
        if server in _servers_that_answered or faults.http_status(_fault_of(state)):
            return elapsed(state) >= retry_seconds()
        return elapsed(state) >= min(retry_seconds(), _RETRY_SECONDS_FOR_A_NEW_SERVER)

    def give_up(state: "RetryCallState") -> R:
        fault = faults.describe(_fault_of(state))
        raise _OutOfTime(f"{fault}, after retrying for {elapsed(state):.0f} s")

    unreported = [first_fault]

    def attempt() -> R:
        if unreported:
            raise unreported.pop()
        return operation()

    retry = tenacity.retry_if_exception(faults.is_transient)
    return tenacity.Retrying(_sleep, is_out_of_time, wait, retry, retry_error_callback=give_up)(
        attempt
    )


class _OutOfTime(Exception):
    """A transient fault outlasted its retries."""


def _final_error(context: str, error: Exception) -> TokenmillError:
    if isinstance(error, _OutOfTime):
        return TransientError(
            f"{context}: {error}. Check the address and the server, then run again."
        )
    return faults.explain(context, error)


def _fault_of(state: "RetryCallState") -> Exception:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Exception)
    return fault


def _server_of(url: str) -> str:
    return "" if urls.is_local(url) else "/".join(url.split("/")[:3])


def _sleep(seconds: float) -> None:
    """Sleeps in short turns, so that a cancelled run stops waiting."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        progress.advance(0)
        time.sleep(min(left, 0.5))
