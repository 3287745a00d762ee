"""Keeps others away from a server on loopback: a check of Host and Origin, and a password.

A page that the user visits can send requests to 127.0.0.1, open websockets there, and point its
own name at that address (DNS rebinding). Its browser then names it in Origin or in Host.
"""

import base64
import hmac
import os
import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

from filelock import FileLock
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tokenmill.deployments import new_password
from tokenmill.errors import StorageError

LOOPBACK = "127.0.0.1"
LOCAL_NAMES = (LOOPBACK, "localhost", "::1")


def guarded(app: ASGIApp, public_urls: Iterable[str | None] = ()) -> ASGIApp:
    """Answers only at a loopback name or one of `public_urls`, and only the server's own pages.

    Any port is allowed in Host, since a forwarded port need not have the same number.
    """
    public = [urlsplit(url.lower()) for url in public_urls if url and "://" in url]
    hosts = {*LOCAL_NAMES, *(url.hostname for url in public if url.hostname)}
    # A proxy may rewrite Host, and leave Origin as the browser sent it.
    origins = {f"{url.scheme}://{url.netloc}" for url in public if url.hostname not in LOCAL_NAMES}

    def refusal(headers: Headers) -> str | None:
        host = headers.get("host", "").lower()
        if _host_name(host) not in hosts:
            return f"Open this server at {LOOPBACK}, or set PREFECT_UI_URL to your address for it."
        origin = headers.get("origin")
        if origin is not None and origin not in {f"http://{host}", *origins}:
            return "This server does not answer the pages of other origins."
        return None

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":  # A page could steer clicks into a frame.
                MutableHeaders(scope=message)["X-Frame-Options"] = "DENY"
            await send(message)

        if scope["type"] == "lifespan" or (reason := refusal(Headers(scope=scope))) is None:
            await app(scope, receive, send_unframed)
        elif scope["type"] == "websocket":
            await WebSocketClose()(scope, receive, send)
        else:
            await PlainTextResponse(reason, 403)(scope, receive, send)

    return guard


def _host_name(host: str) -> str:
    name, _, port = host.rpartition(":")
    return (name if port.isdigit() else host).strip("[]")


# The password of `serve`, and the link that logs a browser in with it. The link has the password in
# its fragment, which a browser sends to no server and so to no log.

_FILE = "tokenmill-password"
_PATH = "/tokenmill-login"
_COOKIE_SECONDS = 365 * 24 * 3600
# Both of Prefect's UIs keep their login under this key of localStorage.
_PAGE = """<!doctype html>
<meta charset="utf-8"><title>tokenmill</title><p>Logging in…</p>
<script>
async function logIn() {
  const login = btoa(unescape(location.hash.slice(1)));
  history.replaceState(null, "", location.pathname);
  const headers = {Authorization: `Basic ${login}`};
  if ((await fetch(location.pathname, {method: "POST", headers})).ok) {
    localStorage.setItem("prefect-password", login);
    location.replace("./");
  } else {
    document.querySelector("p").textContent =
      "This link does not have the server's password. Open the one that tokenmill serve printed.";
  }
}
onhashchange = logIn;
logIn();
</script>
"""


def stored_password(home: Path) -> str:
    """Returns the password that is kept in Prefect's folder, so that a restart logs nobody out.

    A new one is made if there is none, or if other users could have read it.
    """
    path = home / _FILE
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            with suppress(FileNotFoundError):
                found = path.stat()
                is_private = found.st_uid == os.geteuid() and not found.st_mode & 0o077
                if is_private and (password := path.read_text(errors="replace").strip()):
                    return password
            with tempfile.NamedTemporaryFile("w", dir=home, delete=False) as draft:  # Mode 600.
                draft.write(password := new_password())
            os.replace(draft.name, path)
            return password
    except OSError as error:
        raise StorageError(
            f"Cannot keep the server's password in {path}: {error.strerror}. Make that folder "
            "writable, or set PREFECT_HOME to another."
        ) from None


def login_link(address: str, password: str) -> str:
    return f"{address}{_PATH}#{quote(password, safe=':')}"


def has_password(request: Request, password: str) -> bool:
    wanted = b"Basic " + base64.b64encode(password.encode())
    return secrets.compare_digest(request.headers.get("authorization", "").encode(), wanted)


def has_reports_cookie(request: Request, password: str) -> bool:
    name, value = _reports_cookie(password)
    return secrets.compare_digest(request.cookies.get(name, "").encode(), value.encode())


def _reports_cookie(password: str) -> tuple[str, str]:
    """Returns the name and the value of the cookie that opens reports.

    A browser sends a cookie to every port of its host. That is how it reaches the server of
    reports, and why it must not hold the password, or share its name with another server's.
    """
    digest = hmac.new(password.encode(), b"reports", "sha256").hexdigest()
    return f"tokenmill-reports-{digest[:8]}", digest[8:]


def login_route(password: str) -> Route:
    def log_in(request: Request) -> Response:
        if request.method != "POST":
            return HTMLResponse(_PAGE, headers={"Cache-Control": "no-store"})
        if not has_password(request, password):
            return Response(status_code=403)
        response = Response(status_code=204)
        name, value = _reports_cookie(password)
        response.set_cookie(name, value, _COOKIE_SECONDS, path="/runs/", httponly=True)
        return response

    return Route(_PATH, log_in, methods=["GET", "POST"])
