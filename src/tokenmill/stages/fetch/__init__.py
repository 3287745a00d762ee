"""fetch: lists the sources, and copies each file into the store under its hash."""

from tokenmill.stages.fetch.copying import Raw, fetch, fetched_before
from tokenmill.stages.fetch.listing import Listed, Listing, list_sources, require_unchanged

__all__ = [
    "Listed",
    "Listing",
    "Raw",
    "fetch",
    "fetched_before",
    "list_sources",
    "require_unchanged",
]
