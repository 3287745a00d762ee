"""Records the inputs and cached work that each version was built from, so that gc keeps them."""

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.storage import urls
from tokenmill.store import layout


class VersionRoots(Struct, frozen=True):
    """What one version was built from."""

    paths: list[str]  # These files lie outside the dataset's folder. Paths start at the store.
    places: dict[str, str]  # Each source has a hash of its location, which shows if it has moved.
    patterns: dict[str, str] = {}  # Each also has a hash of how its paths pick files.


def _url(store: str, dataset: str, version: str) -> str:
    return urls.join(store, layout.VERSION_ROOTS.path(dataset=dataset, version=version))


def read(store: str, dataset: str, version: str) -> VersionRoots | None:
    """Returns a version's roots, or None if their file is missing or damaged."""
    data = storage.read_if_present(_url(store, dataset, version))
    if data is None:
        return None
    try:
        return msgspec.json.decode(data, type=VersionRoots)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def write(store: str, dataset: str, version: str, roots: VersionRoots) -> None:
    if read(store, dataset, version) != roots:
        storage.write(_url(store, dataset, version), msgspec.json.encode(roots), durable=False)
