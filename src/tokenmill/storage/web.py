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
from tokenmill.storage import access, urls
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


def download(
    url: str, start: int, headers: dict[str, str], trust_redirects: bool = False
) -> Iterator[bytes]:
    """Yields a file's bytes from `start` on, even if the server ignores ranges."""
    if start:
        headers = {**headers, "Range": f"bytes={start}-"}
    with closing(_request("GET", url, headers, trust_redirects)) as response:
        skip = 0 if response.status_code == 206 else start
        for chunk in response.iter_raw():
            if len(chunk) > skip:
                yield chunk[skip:]
            skip = max(0, skip - len(chunk))


class WebBackend:
    def stat(self, url: str) -> FileInfo | None:
        try:
            response = _request("HEAD", url, {})
            response.read()  # There is no body, and this frees the connection for reuse.
        except httpx.HTTPStatusError as error:
            if error.response.status_code in (404, 410):
                return None
            if error.response.status_code not in _REFUSES_HEAD:
                raise
            response = _request("GET", url, {})
            response.close()
        length = response.headers.get("Content-Length", "")
        tag = response.headers.get("ETag") or response.headers.get("Last-Modified")
        return FileInfo(url, int(length) if length.isdigit() else None, tag and f"{length}-{tag}")

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        raise StorageError(f"Cannot list {folder}: HTTP has no folders. Name each file instead.")

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        if stop is None:
            return b"".join(download(url, start, {}))
        with closing(_request("GET", url, {"Range": f"bytes={start}-{stop - 1}"})) as response:
            data = b"".join(response.iter_raw())
        return data if response.status_code == 206 else data[start:stop]

    def stream(self, file: FileInfo, start: int) -> Iterator[bytes]:
        return download(file.url, start, {})
