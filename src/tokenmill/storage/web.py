"""Read-only storage over HTTP and HTTPS."""

import functools
import logging
import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import closing
from contextvars import ContextVar

import httpx

from tokenmill.errors import StorageError
from tokenmill.storage import access, faults, pacing, urls
from tokenmill.storage.urls import FileInfo

_MAX_REDIRECTS = 10
_REFUSES_HEAD = (400, 403, 405, 501)  # A signed URL, for one, is valid for GET alone.

# httpx logs the URL of each request, and ours may be signed.
_is_our_request = ContextVar("is_our_request", default=False)
logging.getLogger("httpx").addFilter(lambda record: not _is_our_request.get())


@functools.cache
def _client(process_id: int) -> httpx.Client:
    """Returns this process's client. A forked child must not share its parent's connections."""
    return httpx.Client(
        headers={"user-agent": "tokenmill", "accept-encoding": "identity"},
        verify=ssl.create_default_context(),
        timeout=60,
        limits=httpx.Limits(max_connections=None),
        follow_redirects=True,
        max_redirects=_MAX_REDIRECTS,
        event_hooks={"response": [_check_redirect]},
    )


def _check_redirect(response: httpx.Response) -> None:
    """Holds each redirect against the allow-list, before httpx follows it."""
    if not response.has_redirect_location:
        return
    target = str(response.url.join(response.headers["Location"]))
    if not urls.is_web(target):
        raise StorageError(f"{response.url} redirects to {target}, which is not an HTTP address.")
    if not response.request.extensions["trust_redirects"]:
        access.require("SOURCES", target)


def _request(
    method: str, url: str, headers: dict[str, str], trust_redirects: bool = False
) -> httpx.Response:
    """Returns a successful response whose body is still unread. The caller closes it."""
    client, extensions = _client(os.getpid()), {"trust_redirects": trust_redirects}
    token = _is_our_request.set(True)
    try:
        request = client.build_request(method, url, headers=headers, extensions=extensions)
        response = client.send(request, stream=True)
    except httpx.TooManyRedirects:
        raise StorageError(
            f"{url} redirects more than {_MAX_REDIRECTS} times. Check the URL."
        ) from None
    finally:
        _is_our_request.reset(token)
    if not response.is_success:
        response.close()
    return response.raise_for_status()


class RateLimited(httpx.HTTPStatusError):
    """The server will answer if it is asked less often."""


def _paced_request(
    method: str, url: str, headers: dict[str, str], was_served: bool
) -> httpx.Response:
    """Common Crawl limits a client's rate with 403, so from an open server that means the same."""
    pacing.wait_for_turn(server := faults.server_of(url))
    try:
        return _request(method, url, headers)
    except httpx.HTTPStatusError as error:
        status, seconds = error.response.status_code, faults.retry_after(error)
        is_known = was_served or faults.has_answered(server)
        is_signed = bool(error.request.url.query or error.request.url.userinfo)
        is_open = server == faults.COMMON_CRAWL or (is_known and method == "GET" and not is_signed)
        if not (status in (429, 503) or (status == 403 and (seconds or is_open))):
            raise
        pacing.note_refusal(server, min(seconds, faults.LONGEST_RETRY_AFTER))
        raise RateLimited("", request=error.request, response=error.response) from None


def download_trusted(url: str, start: int, headers: dict[str, str]) -> Iterator[bytes]:
    """Downloads from a server whose redirects need no allow-list."""
    return _download(
        url, start, lambda method, url, more: _request(method, url, headers | more, True)
    )


def _download(
    url: str, start: int, request: Callable[[str, str, dict[str, str]], httpx.Response] = _request
) -> Iterator[bytes]:
    """Yields a file's bytes from `start` on, even if the server ignores ranges."""
    with closing(request("GET", url, {"Range": f"bytes={start}-"} if start else {})) as response:
        skip = 0 if response.status_code == 206 else start
        for chunk in response.iter_raw():
            if len(chunk) > skip:
                yield chunk[skip:]
            skip = max(0, skip - len(chunk))


class WebBackend:
    def stat(self, url: str) -> FileInfo | None:
        try:
            response = _paced_request("HEAD", url, {}, was_served=False)
            response.read()  # There is no body, and this frees the connection for reuse.
        except httpx.HTTPStatusError as error:
            if error.response.status_code in (404, 410):
                return None
            if isinstance(error, RateLimited) or error.response.status_code not in _REFUSES_HEAD:
                raise
            response = _paced_request("GET", url, {}, was_served=False)
            response.close()
        length = response.headers.get("Content-Length", "")
        tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return FileInfo(url, int(length) if length.isdigit() else None, tag and f"{length}-{tag}")

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        raise StorageError(f"Cannot list {folder}: HTTP has no folders. Name each file instead.")

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        if stop is None:
            return b"".join(_download(url, start))
        with closing(_request("GET", url, {"Range": f"bytes={start}-{stop - 1}"})) as response:
            data = b"".join(response.iter_raw())
        return data if response.status_code == 206 else data[start:stop]

    def stream(self, file: FileInfo, start: int) -> Iterator[bytes]:
        was_served = file.size is not None or bool(file.stamp)  # The flow has asked about it.
        return _download(file.url, start, functools.partial(_paced_request, was_served=was_served))
