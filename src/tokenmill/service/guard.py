"""Keeps web pages away from a server on loopback, where whoever can start a run can run code.

A page that the user visits can send requests to 127.0.0.1, open websockets there, and point its
own name at that address (DNS rebinding). Its browser then names it in Origin or in Host.
"""

from collections.abc import Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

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
