"""Retries storage operations after transient faults, and explains permanent ones."""

import errno
import http
import os
import re
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

from tokenmill import progress
from tokenmill.display import printable, redact
from tokenmill.errors import MissingError, StorageError, TokenmillError, TransientError
from tokenmill.storage import urls

_CHECK_KEYS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
_REMEDIES = {
    "NoSuchBucket": "the bucket does not exist. Create it, or correct its name.",
    "InvalidAccessKeyId": f"the server does not know the access key. {_CHECK_KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {_CHECK_KEYS}",
    "ExpiredToken": "the credentials have expired. Renew them.",
    "NoCredentialsError": (
        f"there are no AWS credentials. {_CHECK_KEYS} To read a public bucket, set `anonymous`."
    ),
    "AccessDenied": (
        "access denied. Check the credentials, and that they may read and write here. To read "
        "another's bucket, you may have to set `anonymous` or `requester_pays`."
    ),
    "ProfileNotFound": "the AWS profile is not set up on this machine. Add it to ~/.aws/config.",
    401: "the server wants credentials. Check the keys or the token in the environment.",
    403: "access denied. Check the credentials, and that they may read and write here.",
    507: "the store is full. Free some space, for instance with `tokenmill gc`.",
}
_DISK_FULL = "the disk is full. Free some space, for instance with `tokenmill gc`."
_LOCAL_REMEDIES = {
    errno.ENOSPC: _DISK_FULL,
    errno.EDQUOT: _DISK_FULL,
    errno.EROFS: "the file system is read-only. Choose a folder that can be written.",
    errno.EACCES: "permission denied. Check its owner and mode.",
}
# Errors are matched by name, so that reading local files imports no network library.
_TRANSIENT_S3_CODES = {"RequestTimeout", "SlowDown", "ConditionalRequestConflict", "BadDigest"}
_STALE_CREDENTIALS = {"ExpiredToken", "TokenRefreshRequired", "InvalidToken", "InvalidAccessKeyId"}
_NETWORK_ERRORS = {
    *("ClientConnectionError", "ClientPayloadError", "ConnectionError", "HTTPClientError"),
    *("IncompleteReadError", "ResponseParserError", "TimeoutError", "TransportError", "gaierror"),
    *("HTTPException", "SSLError"),
}
_WRONG_ADDRESS_ERRORS = {"SSLCertVerificationError", "InvalidURL", "UnsupportedProtocol"}
_SECRET_VARIABLES = ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_ACCESS_KEY_ID")
# Matches the parts of a signature, an access key, and the base64 of a secret key or a token.
_SECRET = re.compile(
    r"(?i:credential|signature|token)=[^\s,&]+|\bA[KS]IA[A-Z0-9]{16}\b"
    r"|(?=[a-z0-9+/]*[A-Z])[A-Za-z0-9+/]{40,}=*"
)
_LONGEST_MESSAGE = 600


def is_transient(error: BaseException) -> bool:
    """Says whether the same request may succeed if it is made again."""
    if isinstance(error, TokenmillError) or not isinstance(error, Exception):
        return False
    names = set(_names(error))
    if names & _TRANSIENT_S3_CODES or "RateLimited" in names:
        return True
    if status := http_status(error):
        return status in (408, 429) or (status >= 500 and status not in (501, 507))
    return bool(names & _NETWORK_ERRORS) and not names & _WRONG_ADDRESS_ERRORS


def refusal_by_the_hub(error: BaseException) -> str | None:
    """Says why the Hugging Face Hub keeps a repository from us, and what to do, if it does."""
    names = set(_names(error))
    if "GatedRepo" in names:
        return (
            "the repository is gated. Accept its terms on its page on the Hub, and set HF_TOKEN "
            "to a token of that account that may read gated repositories."
        )
    if "RepoNotFound" in names or ("HfHubHTTPError" in names and http_status(error) == 401):
        # The Hub answers alike for both, so that a private name cannot be guessed.
        return (
            "the repository is private, or it does not exist. Check its name, and set HF_TOKEN "
            "to a valid token that may read it."
        )
    return None


def has_stale_credentials(error: BaseException) -> bool:
    """Says whether S3 refused credentials that may since have been replaced."""
    return not _STALE_CREDENTIALS.isdisjoint(_names(error))


def http_status(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error from botocore, aiohttp or httpx, if it has one."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            status = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(status, int):
            return status
    return None


def retry_after(error: BaseException) -> float:
    """Returns how many seconds the server asked us to wait, or 0 if it did not say."""
    response: Any = getattr(error, "response", error)
    headers = getattr(response, "headers", None) or {}
    # The Hub says that no requests remain, and for how long, as in: "api";r=0;t=55
    if used_up := re.search(r";\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)", headers.get("RateLimit", "")):
        return int(used_up[1])
    value = headers.get("Retry-After", "0")
    if value.isdigit():
        return int(value)
    try:
        return parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0


def explain(context: str, error: Exception) -> StorageError:
    """Turns a permanent fault into an error that gives the remedy."""
    if refusal := refusal_by_the_hub(error):
        return StorageError(f"{context}: {refusal}")
    for clue in (*_names(error), http_status(error)):
        if clue in _REMEDIES:
            answer = f" The server answered {reason}." if (reason := _s3_reason(error)) else ""
            return StorageError(f"{context}: {_REMEDIES[clue]}{answer}")
    if isinstance(error, FileNotFoundError) or http_status(error) in (404, 410):
        return MissingError(f"{context}: it does not exist. Check the path.")
    if isinstance(error, OSError) and error.errno in _LOCAL_REMEDIES:
        return StorageError(f"{context}: {_LOCAL_REMEDIES[error.errno]}")
    return StorageError(f"{context}: {describe(error)}.")


def describe(error: Exception) -> str:
    """Says what went wrong, without the library's own message where that may hold a signed URL."""
    if status := http_status(error):
        phrase = next((known.phrase for known in http.HTTPStatus if known == status), "")
        answer = f"the server answered {status} {phrase}".strip()
        return f"{answer} ({reason})" if (reason := _s3_reason(error)) else answer
    if "InvalidURL" in _names(error):
        return "the URL is malformed"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")


def _s3_reason(error: Exception) -> str:
    """Returns S3's own code and message without secrets, or "" if its answer had no body."""
    for cause in _causes(error):
        if isinstance(response := getattr(cause, "response", None), dict):
            code, message = (response.get("Error", {}).get(name) for name in ("Code", "Message"))
            if code and not code.isdigit():  # botocore gives the status for want of a code.
                reason = _without_secrets(f"{code}: {message}" if message else code)
                return printable(" ".join(reason.split())[:_LONGEST_MESSAGE].rstrip("."))
    return ""


def _without_secrets(text: str) -> str:
    for secret in filter(None, map(os.environ.get, _SECRET_VARIABLES)):
        text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[hidden]", text)
    return _SECRET.sub("[hidden]", redact(text))


def _causes(error: object) -> Iterator[BaseException]:
    """Yields an error and those behind it. httpx keeps a socket's error only as an argument."""
    while isinstance(error, BaseException):
        yield error
        error = error.__cause__ or getattr(error, "reason", None) or next(iter(error.args), None)


def _names(error: BaseException) -> Iterator[str]:
    """Yields the class names and the error codes of S3 and the Hub behind an error."""
    for cause in _causes(error):
        if headers := getattr(getattr(cause, "response", None), "headers", None):
            yield headers.get("X-Error-Code", "")
        yield from (kind.__name__ for kind in type(cause).__mro__)
        if isinstance(response := getattr(cause, "response", None), dict):
            yield response.get("Error", {}).get("Code", "")


R = TypeVar("R")

LONGEST_RETRY_AFTER = 600.0
# A server that has never answered is more likely mistyped than restarting.
_RETRY_SECONDS_FOR_A_NEW_SERVER = 5.0
_servers_that_answered: set[str] = set()
COMMON_CRAWL = "https://data.commoncrawl.org"
_PATIENCE_WITH_COMMON_CRAWL = 15  # It shuts a client out for minutes.


def has_answered(server: str) -> bool:
    return server in _servers_that_answered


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
            if not is_transient(error):
                raise
            result = _retry_after_fault(error, server_of(url), operation)
    except TokenmillError:
        raise
    except Exception as error:
        # The cause is left off, since its own message may hold a signed URL.
        raise _final_error(f"Cannot {action} {url}", error) from None
    _servers_that_answered.add(server_of(url))
    return result


def _retry_after_fault(first_fault: Exception, server: str, operation: Callable[[], R]) -> R:
    started = time.monotonic()
    backoff = tenacity.wait_exponential(0.05, max=2.5) + tenacity.wait_random_exponential(0.05, 2.5)

    def wait(state: tenacity.RetryCallState) -> float:
        return max(backoff(state), min(retry_after(_fault_of(state)), LONGEST_RETRY_AFTER))

    def elapsed(state: tenacity.RetryCallState) -> float:
        """Returns the time since the first fault, in attempts as well as in sleeps."""
        return max(time.monotonic() - started, state.idle_for)

    def is_out_of_time(state: tenacity.RetryCallState) -> bool:
        if server == COMMON_CRAWL and http_status(_fault_of(state)):
            return elapsed(state) >= _PATIENCE_WITH_COMMON_CRAWL * retry_seconds()
        if has_answered(server) or http_status(_fault_of(state)):
            return elapsed(state) >= retry_seconds()
        return elapsed(state) >= min(retry_seconds(), _RETRY_SECONDS_FOR_A_NEW_SERVER)

    def give_up(state: tenacity.RetryCallState) -> R:
        fault, seconds = _fault_of(state), elapsed(state)
        raise _OutOfTime(f"{describe(fault)}, after retrying for {seconds:.0f} s") from fault

    unreported = [first_fault]

    def attempt() -> R:
        if unreported:
            raise unreported.pop()
        return operation()

    retry = tenacity.retry_if_exception(is_transient)
    return tenacity.Retrying(pause, is_out_of_time, wait, retry, retry_error_callback=give_up)(
        attempt
    )


class _OutOfTime(Exception):
    """A transient fault outlasted its retries."""


def _final_error(context: str, error: Exception) -> TokenmillError:
    if isinstance(error, _OutOfTime) and http_status(error) == 403:
        return StorageError(
            f"{context}: access denied: {error}. Check that the file is open to you. If the "
            "server limits its rate, raise TOKENMILL_RETRY_SECONDS."
        )
    if isinstance(error, _OutOfTime):
        return TransientError(
            f"{context}: {error}. Check the address and the server, then run again."
        )
    return explain(context, error)


def _fault_of(state: tenacity.RetryCallState) -> Exception:
    fault = state.outcome.exception() if state.outcome else None
    assert isinstance(fault, Exception)
    return fault


def server_of(url: str) -> str:
    return "" if urls.is_local(url) else "/".join(url.split("/")[:3])


def pause(seconds: float) -> None:
    """Sleeps in short turns, so that a cancelled run stops waiting."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        progress.advance(0)
        time.sleep(min(left, 0.5))
