"""Tells passing faults from lasting ones, retries the first kind and explains both."""

import errno
import http.client
import os
import random
import ssl
import time
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from tokenmill import progress
from tokenmill.errors import MissingError, StorageError, TokenmillError, TransientError
from tokenmill.storage import urls

R = TypeVar("R")

_LONGEST_RETRY_AFTER = 600.0
# A server that has never answered is more likely mistyped than restarting.
_PATIENCE_WITH_STRANGERS = 5.0
_answered: set[str] = set()

_KEYS = "Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL."
_LASTING = {
    "NoSuchBucket": "the bucket does not exist. Create it, or correct its name.",
    "InvalidAccessKeyId": f"the server does not know the access key. {_KEYS}",
    "SignatureDoesNotMatch": f"the secret key is wrong. {_KEYS}",
    "ExpiredToken": "the credentials have expired. Renew them.",
    "NoCredentialsError": f"there are no AWS credentials. {_KEYS}",
    "ProfileNotFound": "the AWS profile is not set up on this machine. Add it to ~/.aws/config.",
    401: "the server wants credentials. Check the keys or the token in the environment.",
    403: "access denied. Check the credentials, and that they may read and write here.",
    507: "the store is full. Free some space, for instance with `tokenmill gc`.",
}
_FULL = "the disk is full. Free some space, for instance with `tokenmill gc`."
_LASTING_LOCALLY = {
    errno.ENOSPC: _FULL,
    errno.EDQUOT: _FULL,
    errno.EROFS: "the file system is read-only. Choose a folder that can be written.",
    errno.EACCES: "permission denied. Check its owner and mode.",
}
# By name, so that a reader of local files need not import botocore or aiohttp.
_NETWORK_FAULTS = {
    *("ClientConnectionError", "ClientPayloadError", "ConnectionError", "HTTPClientError"),
    *("IncompleteReadError", "ResponseParserError", "TimeoutError", "TransportError", "gaierror"),
}


def patience() -> float:
    """For how many seconds one operation is retried."""
    return float(os.environ.get("TOKENMILL_RETRY_SECONDS") or 60)


class Backoff:
    """The retries left to one operation on `url`."""

    def __init__(self, action: str, url: str) -> None:
        self._context = f"Cannot {action} {url}"
        self._server = "/".join(url.split("/")[:3]) if urls.scheme(url) else ""
        self._waited = 0.0
        self._delay = 0.1

    def succeeded(self) -> None:
        _answered.add(self._server)
        self._waited, self._delay = 0.0, 0.1

    def wait(self, error: Exception) -> None:
        """Sleeps if `error` may pass. Otherwise raises it, explained.

        The cause is left off, since its own message may hold a signed URL.
        """
        if isinstance(error, TokenmillError):
            raise error
        if not _may_pass(error):
            raise _explained(self._context, error) from None
        known = self._server in _answered or status(error) is not None
        if self._waited >= min(patience(), patience() if known else _PATIENCE_WITH_STRANGERS):
            raise TransientError(
                f"{self._context}: {_described(error)}, after retrying for {self._waited:.0f} s. "
                "Check the address and the server, then run again."
            ) from None
        delay = max(self._delay * random.uniform(0.5, 1), _retry_after(error))
        self._waited += delay
        self._delay = min(self._delay * 2, 5)
        deadline = time.monotonic() + delay
        while (left := deadline - time.monotonic()) > 0:
            progress.advance(0)  # lets a cancelled run stop waiting
            time.sleep(min(left, 0.5))


def with_retries(action: str, url: str, operation: Callable[[], R]) -> R:
    backoff = Backoff(action, url)
    while True:
        try:
            result = operation()
        except Exception as error:
            backoff.wait(error)
        else:
            backoff.succeeded()
            return result


def status(error: BaseException) -> int | None:
    """The HTTP status behind an error from botocore, urllib or httpx."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            code = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        else:
            code = getattr(response, "status_code", None) or getattr(cause, "status", None)
        if isinstance(code, int):
            return code
    return None


def _causes(error: object) -> Iterator[BaseException]:
    while isinstance(error, BaseException):
        yield error
        error = error.__cause__ or getattr(error, "reason", None)


def _names(error: BaseException) -> Iterator[str]:
    """The class names and S3 error codes behind an error."""
    for cause in _causes(error):
        yield from (kind.__name__ for kind in type(cause).__mro__)
        if isinstance(response := getattr(cause, "response", None), dict):
            yield response.get("Error", {}).get("Code", "")


def _may_pass(error: Exception) -> bool:
    names = set(_names(error))
    if names & {"RequestTimeout", "SlowDown", "ConditionalRequestConflict"}:
        return True
    if code := status(error):
        return code in (408, 429) or (code >= 500 and code not in (501, 507))
    if ssl.SSLCertVerificationError.__name__ in names or "InvalidURL" in names:
        return False
    broken = (http.client.HTTPException, ssl.SSLError)
    return bool(names & _NETWORK_FAULTS) or any(isinstance(c, broken) for c in _causes(error))


def _retry_after(error: Exception) -> float:
    holder: Any = getattr(error, "response", error)
    value = (getattr(holder, "headers", None) or {}).get("Retry-After", "0")
    try:
        asked = int(value) if value.isdigit() else _seconds_until(value)
    except ValueError:
        return 0
    return min(asked, _LONGEST_RETRY_AFTER)


def _seconds_until(date: str) -> float:
    return parsedate_to_datetime(date).timestamp() - time.time()


def _explained(context: str, error: Exception) -> StorageError:
    for clue in (*_names(error), status(error)):
        if clue in _LASTING:
            return StorageError(f"{context}: {_LASTING[clue]}")
    if isinstance(error, FileNotFoundError) or status(error) in (404, 410):
        return MissingError(f"{context}: it does not exist. Check the path.")
    if isinstance(error, OSError) and error.errno in _LASTING_LOCALLY:
        return StorageError(f"{context}: {_LASTING_LOCALLY[error.errno]}")
    return StorageError(f"{context}: {_described(error)}.")


def _described(error: Exception) -> str:
    if code := status(error):
        return f"the server answered {code} {http.client.responses.get(code, '')}".strip()
    if "InvalidURL" in set(_names(error)):  # its message would repeat the query
        return "the URL is malformed"
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
