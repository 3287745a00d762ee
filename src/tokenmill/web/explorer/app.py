"""The explorer's addresses, its login, and what it says when a page fails."""

from collections.abc import Awaitable, Callable, Sequence

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from tokenmill.errors import MissingError, NotAllowedError, TokenmillError, UsageError
from tokenmill.web.explorer import document_pages, store_pages
from tokenmill.web.explorer.catalog import Catalog
from tokenmill.web.explorer.pages import render
from tokenmill.web.guard import Login

# Documents are hostile. A page runs only the explorer's own script, and fetches nothing elsewhere.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-store",
}
_VERSION = "/datasets/{name}/{version}"
_ROUTES = [
    Route("/", store_pages.store),
    Route("/datasets/{name}", store_pages.version),
    Route(_VERSION, store_pages.version),
    Route(_VERSION + "/report", store_pages.report),
    Route(_VERSION + "/changes", store_pages.changes),
    Route(_VERSION + "/funnel", store_pages.funnel),
    Route(_VERSION + "/thresholds", document_pages.threshold),
    Route(_VERSION + "/documents", document_pages.documents),
    Route(_VERSION + "/documents/{file:int}-{place:int}", document_pages.document),
    Route(_VERSION + "/copies", document_pages.copies),
    Route(_VERSION + "/training", document_pages.training),
    Route("/health", lambda request: PlainTextResponse("ok")),
    Mount("/static", StaticFiles(packages=[("tokenmill.web", "static")])),
]
_STATUS = {NotAllowedError: 403, MissingError: 404, UsageError: 400, TokenmillError: 502}


def _failure(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
        if message == "Not Found":
            message = "The explorer has no such page. Check the address."
    elif isinstance(error, TokenmillError):
        status, message = (
            next(n for kind, n in _STATUS.items() if isinstance(error, kind)),
            str(error),
        )
    else:
        status, message = 500, "This page failed. The explorer's log has the cause."
    if status >= 500:  # The store may have changed under an open table.
        request.app.state.catalog.close_tables()
    response = render("error", status, status_code=status, message=message)
    response.headers.update(_HEADERS)
    return response


def _refusal(login: Login) -> Response:
    message = "Open the address that `tokenmill explore` printed, which logs this browser in."
    if login.password and not login.token:
        message = "Log in as in the Prefect UI, or open the link that `tokenmill serve` printed."
    response = render("error", 401, status_code=401, message=message)
    if login.password:
        response.headers["WWW-Authenticate"] = 'Basic realm="tokenmill", charset="UTF-8"'
    return response


def create_app(
    catalog: Catalog, login: Login, prefect_ui: str = "", routes: Sequence[BaseRoute] = ()
) -> Starlette:
    """With `prefect_ui`, pages link to runs there, and to `/manage`, which `routes` must have."""

    async def guard(request: Request, page: Callable[[Request], Awaitable[Response]]) -> Response:
        path = request.scope["path"]
        if (response := login.redeem(request)) is None:
            is_open = path == "/health" or path.startswith("/static/") or login.admits(request)
            response = await page(request) if is_open else _refusal(login)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
        return response

    app = Starlette(
        routes=[*_ROUTES, *routes],
        middleware=[Middleware(BaseHTTPMiddleware, dispatch=guard)],
        exception_handlers=dict.fromkeys([HTTPException, TokenmillError, Exception], _failure),
    )
    app.state.catalog, app.state.prefect_ui = catalog, prefect_ui
    return app
