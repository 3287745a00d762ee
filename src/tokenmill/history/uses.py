"""What each version was built from: the files in raw/ and work/ that gc should keep for it."""

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.storage import urls


class Uses(Struct, frozen=True):
    paths: list[str]
    places: dict[str, str]  # for each source, a hash of where it lay


def path(dataset: str, version: str) -> str:
    return f"work/uses/{dataset}/{version}.json"


def read(store: str, dataset: str, version: str) -> Uses | None:
    data = storage.read_if_present(urls.join(store, path(dataset, version)))
    try:
        return msgspec.json.decode(data or b"", type=Uses)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def write(store: str, dataset: str, version: str, uses: Uses) -> None:
    if read(store, dataset, version) != uses:
        url = urls.join(store, path(dataset, version))
        storage.write(url, msgspec.json.encode(uses), durable=False)
