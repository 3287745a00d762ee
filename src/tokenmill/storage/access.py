"""The operator's allow-lists, which limit what a run may read, write and connect to."""

import os
from contextvars import ContextVar
from typing import Literal
from urllib.parse import unquote

from tokenmill.errors import NotAllowedError, UsageError
from tokenmill.storage import urls

AllowList = Literal["SOURCES", "STORES", "EXECUTORS"]
_ALLOW_LISTS: tuple[AllowList, ...] = ("SOURCES", "STORES", "EXECUTORS")

is_deployed_run: ContextVar[bool] = ContextVar("is_deployed_run", default=False)


def require(kind: AllowList, *locations: str) -> None:
    """Refuses a location that is not under a prefix in TOKENMILL_ALLOW_<kind>.

    Once any of the lists is set, one that is not set allows nothing.
    """
    if not _has_allow_lists():
        return
    variable = f"TOKENMILL_ALLOW_{kind}"
    roots = _roots(_entries_of(variable))
    for url in locations:
        if not _is_under(roots, url):
            raise NotAllowedError(
                f"{url} is not allowed on this worker. "
                f"Use a location under {variable}, or ask the operator to add it there."
            )


def require_code(place: str) -> None:
    """Refuses a Python file or module that TOKENMILL_ALLOW_CODE does not cover.

    The list applies to every deployed run, and to any other once some allow-list is set.
    """
    variable = "TOKENMILL_ALLOW_CODE"
    if not (is_deployed_run.get() or variable in os.environ or _has_allow_lists()):
        return
    entries = _entries_of(variable)
    if place.endswith(".py"):
        is_allowed = _is_under(_roots([entry for entry in entries if "/" in entry]), place)
    else:
        is_allowed = any(f"{place}.".startswith(f"{entry}.") for entry in entries)
    if not is_allowed:
        raise UsageError(
            f"this worker may not run the code in {place}. Ask the operator to add its folder or "
            f"its package to {variable}."
        )


def _has_allow_lists() -> bool:
    return any(f"TOKENMILL_ALLOW_{name}" in os.environ for name in _ALLOW_LISTS)


def _entries_of(variable: str) -> list[str]:
    return list(filter(None, map(str.strip, os.environ.get(variable, "").split(","))))


def _roots(prefixes: list[str]) -> tuple[str, ...]:
    return tuple(filter(None, (_resolve(urls.absolute(prefix)) for prefix in prefixes)))


def _is_under(roots: tuple[str, ...], url: str) -> bool:
    return (_resolve(url) or "").startswith(roots)


def _resolve(url: str) -> str | None:
    """Returns where a location leads, with a final slash, or None if that cannot be known here."""
    if urls.is_local(url):
        return os.path.realpath(url).rstrip("/") + "/"
    if "::" in url.partition("]")[2 if "://[" in url else 0]:  # It chains file systems.
        return None
    path = url.partition("?")[0] if urls.is_web(url) else url
    steps = unquote(unquote(path)).replace("\\", "/").split("/")
    if any(step.partition(";")[0] in (".", "..") for step in steps):
        return None
    return path.removesuffix("/") + "/"
