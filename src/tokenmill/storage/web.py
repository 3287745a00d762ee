"""Read-only storage over HTTP and HTTPS."""

import base64
import http.client
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from urllib.parse import quote, unquote, urljoin, urlsplit

from tokenmill.errors import StorageError
from tokenmill.storage import access, urls
from tokenmill.storage.records import FileInfo

_READ_SIZE = 1 << 20
_TIMEOUT = 60
_MOST_REDIRECTS = 10


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


def _request(
    method: str, url: str, headers: dict[str, str], trusted: bool = False
) -> http.client.HTTPResponse:
    """Follows redirects itself, to hold each against the allow-list unless the host is trusted."""
    opener = urllib.request.build_opener(_NoRedirects)
    headers = {"user-agent": "tokenmill", "accept-encoding": "identity", **headers}
    first = url
    for _ in range(_MOST_REDIRECTS):
        parts = urlsplit(url)
        if parts.username:
            secret = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers["authorization"] = "Basic " + base64.b64encode(secret).decode()
        host = parts.netloc.rpartition("@")[2]
        plain = quote(parts._replace(netloc=host).geturl(), safe="%/:=&?~#+!$,;'@()*[]")
        try:
            request = urllib.request.Request(plain, headers=headers, method=method)
            response: http.client.HTTPResponse = opener.open(request, timeout=_TIMEOUT)
            return response
        except urllib.error.HTTPError as error:
            error.close()
            if error.code not in (301, 302, 303, 307, 308) or not error.headers["Location"]:
                raise
            url = urljoin(plain, error.headers["Location"])
        if not urls.is_web(url):
            raise StorageError(f"{first} redirects to {url}, which is not an HTTP address.")
        if not trusted:
            access.require("SOURCES", url)
        if urlsplit(url)[:2] != (parts.scheme, host):
            headers.pop("authorization", None)
    raise StorageError(f"{first} redirects more than {_MOST_REDIRECTS} times. Check the URL.")


def download(url: str, start: int, headers: dict[str, str], trusted: bool) -> Iterator[bytes]:
    if start:
        headers = {**headers, "range": f"bytes={start}-"}
    with _request("GET", url, headers, trusted) as response:
        skip = 0 if response.status == 206 else start  # the server may ignore the range
        while chunk := response.read(_READ_SIZE):
            if len(chunk) > skip:
                yield chunk[skip:]
            skip = max(0, skip - len(chunk))
        if response.length:
            raise ConnectionError(f"the download ended {response.length:,} bytes early")


class Web:
    def stat(self, url: str) -> FileInfo | None:
        try:
            response = _request("HEAD", url, {})
        except urllib.error.HTTPError as error:
            if error.code in (404, 410):
                return None
            if error.code not in (400, 403, 405, 501):
                raise
            response = _request("GET", url, {})  # a signed URL is good for one method only
        with response:
            length = response.headers.get("Content-Length", "")
            tag = response.headers["ETag"] or response.headers["Last-Modified"]
        return FileInfo(url, int(length) if length.isdigit() else None, tag and f"{length}-{tag}")

    def walk(self, folder: str, enter: Callable[[str], bool]) -> Iterator[tuple[str, FileInfo]]:
        raise StorageError(f"Cannot list {folder}: HTTP has no folders. Name each file instead.")

    def read(self, url: str, start: int, stop: int | None) -> bytes:
        if stop is None:
            return b"".join(download(url, start, {}, trusted=False))
        with _request("GET", url, {"range": f"bytes={start}-{stop - 1}"}) as response:
            return response.read() if response.status == 206 else response.read()[start:stop]

    def stream(self, entry: FileInfo, start: int) -> Iterator[bytes]:
        return download(entry.url, start, {}, trusted=False)
