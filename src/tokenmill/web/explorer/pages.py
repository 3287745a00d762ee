"""What all pages share: the version that an address names, its query, and the response."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from tokenmill import storage
from tokenmill.errors import MissingError, UsageError
from tokenmill.storage import access, urls
from tokenmill.web.explorer.catalog import Catalog
from tokenmill.web.explorer.table import VersionTable
from tokenmill.web.templating import environment

T = TypeVar("T")


def address_of(name: str, version: str | None = None, page: str = "", /, **query: Any) -> str:
    parts = [
        "",
        "datasets",
        quote(name, safe=""),
        (version or "current")[:12],
        *filter(None, [page]),
    ]
    return with_query("/".join(parts), query)


def with_query(path: str, query: Mapping[str, Any]) -> str:
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"{path}?{urlencode(given)}" if given else path


def render(template: str, status: int = 200, **context: Any) -> HTMLResponse:
    found = environment().get_template(f"{template}.html")
    return HTMLResponse(found.render({"page": None, "address_of": address_of} | context), status)


def stored_file(url: str) -> Response:
    """Gives a report or a manifest. Whoever can write to a store chooses these bytes."""
    access.require("STORES", urls.absolute(url))
    if (data := storage.read_if_present(url)) is None:
        raise MissingError(f"There is nothing at {url}. gc may have removed its version.")
    policy = {"Content-Security-Policy": "sandbox; default-src 'none'; style-src 'unsafe-inline'"}
    return Response(data, 200, policy, "text/html" if url.endswith(".html") else "application/json")


class VersionPage:
    """A request for a page on one version. Templates know it as `page`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.catalog: Catalog = request.app.state.catalog
        self.prefect_ui: str = request.app.state.prefect_ui
        self.dataset = self.catalog.state(request.path_params["name"])
        version = self.dataset.version_starting(request.path_params.get("version", "current"))
        self.manifest = self.catalog.manifest(self.dataset.folder, version)
        self.query = {name: value for name, value in request.query_params.items() if value}
        self.path_params = request.path_params

    @cached_property
    def table(self) -> VersionTable:
        return self.catalog.table(self.dataset.folder, self.manifest.version)

    def asked(self, kind: type[T]) -> T:
        """Reads the fields of a record from the address."""
        try:
            return msgspec.convert(self.query, kind, strict=False)
        except msgspec.ValidationError as error:
            raise UsageError(f"A value in the address does not fit: {error}. Correct it.") from None

    def link(self, page: str = "", /, **query: Any) -> str:
        return address_of(self.dataset.name, self.manifest.version, page, **query)

    def document_link(self, key: int, **query: Any) -> str:
        return self.link(f"documents/{key >> 32}-{key % (1 << 32)}", **query)

    def changed(self, **query: Any) -> str:
        """Returns this page's address with some other values."""
        return with_query(quote(self._request.url.path), self.query | query)

    def render(self, template: str, **context: Any) -> HTMLResponse:
        return render(template, page=self, manifest=self.manifest, dataset=self.dataset, **context)
