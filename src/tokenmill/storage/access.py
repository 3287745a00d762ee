"""The operator's allow-lists, which limit what a run may read, write and connect to."""

import os
from typing import Literal
from urllib.parse import unquote

from tokenmill.errors import UsageError
from tokenmill.storage import urls

AllowList = Literal["SOURCES", "STORES", "EXECUTORS"]
_ALLOW_LISTS: tuple[AllowList, ...] = ("SOURCES", "STORES", "EXECUTORS")


def require(kind: AllowList, *locations: str) -> None:
    """Refuses a location that is not under a prefix in TOKENMILL_ALLOW_<kind>.

    Once any of the lists is set, one that is not set allows nothing.
    """
    if not any(f"TOKENMILL_ALLOW_{name}" in os.environ for name in _ALLOW_LISTS):
        return
    variable = f"TOKENMILL_ALLOW_{kind}"
    prefixes = [prefix.strip() for prefix in os.environ.get(variable, "").split(",")]
    roots = [_resolve(urls.absolute(prefix)) for prefix in prefixes if prefix]
    for url in locations:
        place = _resolve(url)
        if not (place and any(root and place.startswith(root) for root in roots)):
            raise UsageError(
                f"{url} is not allowed on this worker. "
                f"Use a location under {variable}, or ask the operator to add it there."
            )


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
