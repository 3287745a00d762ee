"""Keeps others away from a server on loopback: a check of Host and Origin, and a login.

A page that the user visits can send requests to 127.0.0.1, open websockets there, and point its
own name at that address (DNS rebinding). Its browser then names it in Origin or in Host.
"""

import base64
import hmac
import secrets
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

LOOPBACK = "127.0.0.1"
LOCAL_NAMES = (LOOPBACK, "localhost", "::1")
_COOKIE_SECONDS = 365 * 24 * 3600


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


def _is_equal(given: str, wanted: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), wanted.encode())


def has_password(request: Request, password: str) -> bool:
    wanted = f"Basic {base64.b64encode(password.encode()).decode()}"
    return _is_equal(request.headers.get("authorization", ""), wanted)


def _cookie(secret: str) -> tuple[str, str]:
    """Returns the name and the value of the cookie that opens the explorer.

    A browser sends a cookie to every port of its host. That is how it gets from the Prefect UI to
    the explorer, and why it must not hold the secret, or share its name with another server's.
    """
    digest = hmac.new(secret.encode(), b"explorer", "sha256").hexdigest()
    return f"tokenmill-{digest[:8]}", digest[8:]


def set_cookie(response: Response, secret: str, seconds: int | None = _COOKIE_SECONDS) -> None:
    response.set_cookie(*_cookie(secret), seconds, httponly=True)


class Login(NamedTuple):
    """Who may open the explorer. With neither secret, nobody may."""

    password: str | None  # The Prefect UI's.
    token: str | None  # The address that `explore` prints has it.

    def admits(self, request: Request) -> bool:
        cookies = (_cookie(secret) for secret in self if secret)
        if any(_is_equal(request.cookies.get(name, ""), value) for name, value in cookies):
            return True
        return bool(self.password and has_password(request, self.password))

    def redeem(self, request: Request) -> Response | None:
        """Turns a token in the address into a cookie, and leads to the address without it."""
        if not (self.token and _is_equal(request.query_params.get("token", ""), self.token)):
            return None
        rest = request.url.remove_query_params("token")
        path = "/" + rest.path.lstrip("/\\")  # After two slashes would come a host.
        response = RedirectResponse(f"{path}?{rest.query}".removesuffix("?"), 303)
        set_cookie(response, self.token, seconds=None)
        return response
