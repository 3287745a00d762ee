"""Finds a dataset's manifest, and reads the objects that it names, checked against their hashes."""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset import details, layout
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import Manifest, StoredObject, decode_manifest
from tokenmill.display import quoted, redact
from tokenmill.errors import DatasetError, MissingError, StorageError, TransientError, UsageError
from tokenmill.parallel import prefetch_map
from tokenmill.storage import DEFAULT_LOGIN, S3Login, urls

REPAIR = "Run `tokenmill verify` on the dataset, and `tokenmill build --repair` to mend it."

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


# Finds a dataset's other versions, and says when it matters which one a job has opened. A training
# job may be allowed to read objects and not to list them. So the log is read by its entries'
# numbers, and an object that is denied counts as missing, which S3 does not tell apart.

LEAST_PREFIX = 4
_START_OF_A_JOB = timedelta(hours=1)  # All ranks are taken to open a dataset within this time.


class _Entry(Struct, frozen=True):
    version: str
    time: datetime


class DatasetFolder(NamedTuple):
    url: str
    login: S3Login

    def manifest(self, version: object) -> Manifest:
        """Reads the manifest of the version that starts with these characters."""
        if not (isinstance(version, str) and re.fullmatch(r"[0-9a-f]{1,64}", version)):
            raise UsageError(f"{version!r} is not a version. `tokenmill versions` lists them.")
        whole = version if len(version) == 64 else self._completed(version)
        try:
            return read_manifest(version_url(self.url, whole), self.login)
        except TransientError:
            raise
        except StorageError as error:
            raise DatasetError(
                f"{redact(self.url)} does not give the version {whole[:12]}. Either gc has removed "
                "it, or it belongs to another dataset. Open a copy that has it, and next time keep "
                f"a run's version with `tokenmill pin`. ({error})"
            ) from None

    def _completed(self, prefix: str) -> str:
        known = {entry.version for entry in self._entries_from_the_last(all_at_once=True)}
        if not any(version.startswith(prefix) for version in known):  # A copy may have no log.
            known.add(read_manifest(current_manifest_url(self.url), self.login).version)
            with suppress(StorageError, UsageError):
                known.update(list_files(self.url, layout.VERSION_MANIFEST, "version"))
        found = [version for version in known if version.startswith(prefix)]
        if len(prefix) < LEAST_PREFIX or len(found) != 1:
            problem = "is too short to name a version" if found else "is not a version"
            raise UsageError(
                f"{quoted(prefix)} {problem} of {redact(self.url)}. See `tokenmill versions`."
            )
        return found[0]

    def _entry(self, number: int) -> _Entry | None:
        url = urls.join(self.url, layout.LOG_ENTRY.path(number=number))
        try:
            return details.decode(storage.read(url, login=self.login), _Entry, url)
        except TransientError:
            raise
        except StorageError:
            return None

    def _entries_from_the_last(self, all_at_once: bool = False) -> Iterator[_Entry]:
        entry = functools.cache(self._entry)
        last, step = 0, 1
        while entry(last + step):
            last, step = last + step, 2 * step
        while step := step // 2:
            last += step * bool(entry(last + step))
        numbers, threads = range(last, 0, -1), storage.io_concurrency(self.url)
        found = prefetch_map(entry, numbers, threads) if all_at_once else map(entry, numbers)
        return filter(None, found)

    def require_one_version_ever(self, version: str) -> None:
        """Refuses a bare position, unless it can only belong to this version."""
        has_log = False
        for entry in self._entries_from_the_last():
            has_log = True
            if entry.version != version:
                others = f"has had other versions, such as {entry.version[:12]}"
                break
        else:
            if has_log:
                return
            others = "has no log to show that it never had another"
        raise UsageError(
            f"A position means nothing without its version, and {redact(self.url)} {others}. Save "
            "`batch.state`, and resume with `loader.load_state_dict(state)`. Or name the version "
            f"that the position belongs to. For the current one: {self._opening(version)}"
        )

    def require_settled(self, version: str, opened: datetime) -> None:
        """Refuses a version that had just become current, which other ranks may have missed."""
        for entry in self._entries_from_the_last():
            if entry.time <= opened and entry.version != version:
                raise UsageError(
                    f"{redact(self.url)} got a new version within the last hour, so another rank "
                    "may have opened the old one. Give every rank the same version, as in "
                    f"{self._opening(version)}"
                )
            if entry.time < opened - _START_OF_A_JOB:
                return

    def _opening(self, version: str) -> str:
        return f'tokenmill.open_dataset({json.dumps(redact(self.url))}, version="{version[:12]}")'
