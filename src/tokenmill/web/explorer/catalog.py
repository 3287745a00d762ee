"""Finds the datasets that the explorer may show, and keeps a few of their versions open."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from tokenmill import storage
from tokenmill.dataset import layout, log
from tokenmill.dataset.hashing import key
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.versions import current_manifest_url, locate, read_manifest, version_url
from tokenmill.display import quoted
from tokenmill.errors import MissingError, TokenmillError, UsageError
from tokenmill.manage.leases import private_url
from tokenmill.manage.versions import dataset_names, stored_versions
from tokenmill.manage.work_files import read_examples
from tokenmill.parallel import prefetch_map
from tokenmill.storage import access, urls
from tokenmill.web.explorer.table import VersionTable
from tokenmill.web.warnings import warnings_of

_OPEN_TABLES, _OPEN_MANIFESTS = 2, 16


class DatasetState(NamedTuple):
    """A dataset as its log has it now. A copy may have no log."""

    name: str  # What an address calls it.
    folder: str
    entries: list[log.LogEntry]
    stored: set[str]  # The versions that gc has not removed.
    current: str

    @property
    def last(self) -> log.LogEntry | None:
        return self.entries[-1] if self.entries else None

    def version_starting(self, prefix: str) -> str:
        if prefix == "current":
            return self.current
        known = {self.current, *self.stored, *(entry.version for entry in self.entries)}
        found = [version for version in known if version.startswith(prefix)]
        if len(found) != 1:
            raise MissingError(
                f"{quoted(prefix)} names no single version of {self.name}. Its page lists them."
            )
        return found[0]

    def version_before(self, version: str) -> str | None:
        """Returns the version that this one first replaced."""
        versions = [entry.version for entry in self.entries]
        return versions[at - 1] if version in versions and (at := versions.index(version)) else None


class DatasetSummary(NamedTuple):
    name: str
    manifest: Manifest | None = None
    last: log.LogEntry | None = None
    warnings: Sequence[str] = ()
    error: str = ""


def all_warnings(folder: str, manifest: Manifest) -> list[str]:
    return [*read_examples(folder, manifest).warnings, *warnings_of(manifest)]


def _is_dataset(folder: str) -> bool:
    return bool(storage.stat(current_manifest_url(folder)) or log.entry_files(folder))


class Catalog:
    """Some stores or datasets. An address has a name from this list, and never a location."""

    def __init__(self, places: Sequence[urls.Location]) -> None:
        self.places = list(dict.fromkeys(urls.absolute(place).rstrip("/") for place in places))
        for place in self.places:
            if not (urls.is_local(place) or urls.scheme(place) == "s3"):
                raise UsageError(
                    f"The explorer reads a folder or S3, and {place} is neither. Bring the dataset "
                    "there with `tokenmill copy`."
                )
        self._manifest = functools.lru_cache(_OPEN_MANIFESTS)(lambda url, stamp: read_manifest(url))
        self._table = functools.lru_cache(_OPEN_TABLES)(
            lambda folder, version, stamp: VersionTable(folder, self.manifest(folder, version))
        )

    def _folders(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for place in self.places:
            access.require("STORES", place)
            if _is_dataset(folder := locate(place)[0]):
                folders = [folder]
            else:
                paths = (layout.DATASET.path(dataset=name) for name in dataset_names(place))
                folders = [urls.join(place, path) for path in paths]
            for folder in folders:
                name = urls.split(folder)[1]
                found[f"{name}~{key(folder)[:6]}" if name in found else name] = folder
        return found

    def require_datasets(self) -> None:
        if not self._folders():
            raise MissingError(
                f"{self.places[0]} has no datasets. Give a store, such as tokenmill-store, or a "
                "dataset's folder."
            )

    def folder_of(self, name: str) -> str:
        if (folder := self._folders().get(name)) is None:
            raise MissingError(
                f"There is no dataset {quoted(name)} here. The first page lists all."
            )
        access.require("STORES", folder)  # It may be a link that leads elsewhere.
        return folder

    def name_of(self, folder: str) -> str:
        for name, own in self._folders().items():
            if own == folder:
                return name
        raise MissingError(f"{folder} is not open here. Run `tokenmill explore` on its store.")

    def summaries(self) -> list[DatasetSummary]:
        def summary(named: tuple[str, str]) -> DatasetSummary | None:
            name, folder = named
            try:
                access.require("STORES", folder)
                last = log.head(folder)
                if (manifest := log.current_manifest(folder, last)) is None:
                    return None  # Its first build has not ended.
                return DatasetSummary(name, manifest, last, all_warnings(folder, manifest))
            except TokenmillError as error:
                return DatasetSummary(name, error=str(error))

        threads = storage.io_concurrency(self.places[0])
        return list(filter(None, prefetch_map(summary, self._folders().items(), threads)))

    def state(self, name: str) -> DatasetState:
        folder = self.folder_of(name)
        entries = log.entries(folder)
        current = entries[-1].version if entries else self.manifest(folder, None).version
        return DatasetState(name, folder, entries, stored_versions(folder), current)

    def manifest(self, folder: str, version: str | None) -> Manifest:
        for url in (version_url(folder, version or ""), current_manifest_url(folder)):
            if found := storage.stat(url):
                manifest = self._manifest(url, found.stamp)
                if version in (None, manifest.version):
                    return manifest
        raise MissingError(
            f"{folder} has no such manifest. gc may have removed the version: the dataset's page "
            "shows which are kept."
        )

    def table(self, folder: str, version: str) -> VersionTable:
        """Opens it again if a build or gc has changed its work files."""
        roots = private_url(folder, layout.VERSION_ROOTS, version=version)
        found = storage.stat(roots) if roots else None
        return self._table(folder, version, found and found.stamp)

    def close_tables(self) -> None:
        self._table.cache_clear()
