"""Finds a dataset's manifest, and reads the objects that it names, checked against their hashes."""

import re

from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import Manifest, StoredObject, decode_manifest
from tokenmill.errors import DatasetError, MissingError
from tokenmill.storage import DEFAULT_LOGIN, S3Login, urls

REPAIR = "Run `tokenmill verify` on the dataset, and `tokenmill build --repair` to fix it."

_REMOTE_ATTEMPTS = 3  # A download can be damaged on its way.


def locate(dataset: urls.Location, login: S3Login = DEFAULT_LOGIN) -> tuple[str, str]:
    """Returns a dataset's folder and the URL of a manifest, given either of them."""
    url = urls.absolute(dataset).rstrip("/")
    parent, name = urls.split(url)
    in_versions = urls.split(parent)[1] == layout.VERSION_MANIFEST.folder()
    if in_versions and re.fullmatch(r"[0-9a-f]+\.json", name):
        return urls.split(parent)[0], url
    if name == layout.CURRENT_MANIFEST or (name.endswith(".json") and storage.stat(url, login)):
        return parent, url
    return url, current_manifest_url(url)


def current_manifest_url(folder: str) -> str:
    return urls.join(folder, layout.CURRENT_MANIFEST)


def version_url(folder: str, version: str) -> str:
    return urls.join(folder, layout.VERSION_MANIFEST.path(version=version))


def report_url(folder: str, version: str) -> str:
    return urls.join(folder, layout.REPORT.path(version=version))


def version_named_by(url: str) -> str | None:
    """Returns the version in a URL such as `versions/VERSION.json`, or None for any other URL."""
    parts = layout.VERSION_MANIFEST.parse("/".join(url.split("/")[-2:]))
    return parts["version"] if parts else None


def list_files(
    folder: str, template: layout.PathTemplate, part: str
) -> dict[str, storage.FileInfo]:
    """Lists the files of one kind in a dataset's folder, by one part of their names."""
    found = {}
    for name, file in storage.walk(urls.join(folder, template.folder())).items():
        if parts := template.parse(f"{template.folder()}/{name}"):
            found[parts[part]] = file
    return found


def read_manifest(url: str, login: S3Login = DEFAULT_LOGIN) -> Manifest:
    return read_manifest_file(url, login)[0]


def read_manifest_file(url: str, login: S3Login = DEFAULT_LOGIN) -> tuple[Manifest, bytes]:
    """Returns a manifest and its bytes, which may hold fields that only a later release knows."""
    data = storage.read_if_present(url, login)
    if data is None:
        raise MissingError(
            f"There is no manifest at {url}. "
            "Give a dataset's folder, STORE/datasets/NAME, or one of its manifests."
        )
    manifest = decode_manifest(data, url)
    if version_named_by(url) not in (None, manifest.version):
        raise DatasetError(f"{url} holds another version, {manifest.version}. {REPAIR}")
    return manifest, data


def read_object(folder: str, stored: StoredObject, login: S3Login = DEFAULT_LOGIN) -> bytes:
    """Reads one of a version's objects, and raises DatasetError if it is missing or damaged."""
    url = urls.join(folder, stored.path)
    for _ in range(1 if urls.is_local(url) else _REMOTE_ATTEMPTS):
        data = storage.read_if_present(url, login)
        if data is None:
            raise DatasetError(f"{url} is missing. {REPAIR}")
        if (found := sha256(data)) == stored.sha256:
            return data
    raise DatasetError(
        f"{url} has the SHA-256 {found}, but the manifest says {stored.sha256}. {REPAIR}"
    )
