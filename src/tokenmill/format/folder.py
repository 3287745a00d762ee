"""Finds a dataset's manifest, and reads its objects against their hashes."""

import re

from tokenmill import storage
from tokenmill.errors import DatasetError, MissingError
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest, Stored, decode_manifest
from tokenmill.storage import urls

REPAIR = "Run `tokenmill verify` on the dataset, and `tokenmill build --repair` to mend it."


def locate(dataset: urls.Location) -> tuple[str, str]:
    """The folder and the manifest's URL, given either."""
    url = urls.absolute(dataset).rstrip("/")
    parent, name = urls.split(url)
    if urls.split(parent)[1] == "versions" and re.fullmatch(r"[0-9a-f]+\.json", name):
        return urls.split(parent)[0], url
    if name == "manifest.json" or (name.endswith(".json") and storage.stat(url)):
        return parent, url
    return url, urls.join(url, "manifest.json")


def version_url(folder: str, version: str) -> str:
    return urls.join(folder, "versions", f"{version}.json")


def report_url(folder: str, version: str) -> str:
    return urls.join(folder, "reports", f"{version}.html")


def read_manifest(url: str) -> Manifest:
    return read_manifest_file(url)[0]


def read_manifest_file(url: str) -> tuple[Manifest, bytes]:
    """A copy must be made of the bytes, which may hold fields from a later release."""
    data = storage.read_if_present(url)
    if data is None:
        raise MissingError(
            f"There is no manifest at {url}. "
            "Give a dataset's folder, STORE/datasets/NAME, or one of its manifests."
        )
    manifest = decode_manifest(data, url)
    named = re.search(r"/versions/([0-9a-f]{64})\.json$", url)
    if named and named[1] != manifest.version:
        raise DatasetError(f"{url} holds another version, {manifest.version}. {REPAIR}")
    return manifest, data


def read_object(folder: str, stored: Stored) -> bytes:
    url = urls.join(folder, stored.path)
    for _ in range(1 if urls.is_local(url) else 3):  # a download can be damaged on its way
        data = storage.read_if_present(url)
        if data is None:
            raise DatasetError(f"{url} is missing. {REPAIR}")
        if (found := sha256(data)) == stored.sha256:
            return data
    raise DatasetError(
        f"{url} has the SHA-256 {found}, but the manifest says {stored.sha256}. {REPAIR}"
    )
