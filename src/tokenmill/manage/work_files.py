"""What the store's private side has on a version: its inputs, tables and examples of drops."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset import details, layout
from tokenmill.dataset.details import DropExample, DropNote, Examples
from tokenmill.dataset.manifest import Manifest, detail_object
from tokenmill.dataset.versions import read_object, report_url
from tokenmill.errors import DamagedBlobError, DatasetError, StorageError
from tokenmill.manage.leases import path_in_store, private_url, store_containing
from tokenmill.storage import urls


class DocumentTable(Struct, frozen=True):
    """One Parquet file of the table `documents`."""

    file: Blob
    layers: Blob  # The text of each block that its rows name.
    source: str
    split: str | None = None  # If it is a shard's, it starts with that one's documents.
    first_document: int = 0
    has_dropped: bool = False


class VersionRoots(Struct, frozen=True):
    """What one version was built from."""

    paths: list[str]  # These files lie outside the dataset's folder. Paths start at the store.
    places: dict[str, str]  # Each source has a hash of its location, which shows if it has moved.
    patterns: dict[str, str] = {}  # Each also has a hash of how its paths pick files.
    tables: list[DocumentTable] = []


def _url(store: str, dataset: str, version: str) -> str:
    return urls.join(store, layout.VERSION_ROOTS.path(dataset=dataset, version=version))


def read_roots(store: str, dataset: str, version: str) -> VersionRoots | None:
    """Returns a version's roots, or None if their file is missing or damaged."""
    data = storage.read_if_present(_url(store, dataset, version))
    if data is None:
        return None
    try:
        return msgspec.json.decode(data, type=VersionRoots)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def write_roots(store: str, dataset: str, version: str, roots: VersionRoots) -> None:
    if read_roots(store, dataset, version) != roots:
        storage.write(_url(store, dataset, version), msgspec.json.encode(roots), durable=False)


class StoredTables(NamedTuple):
    store: Store
    tables: list[DocumentTable]

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except DamagedBlobError as error:
            raise DatasetError(f"{error} Delete that file, and build the dataset again.") from None


def stored_tables(folder: str, manifest: Manifest) -> StoredTables | None:
    """Returns a version's tables, if its store has them all and this reader may see them."""
    path = path_in_store(folder)
    if urls.is_web(path) or (url := store_containing(path)) == path:
        return None
    with suppress(StorageError):
        roots, store = read_roots(url, urls.split(path)[1], manifest.version), Store(url)
        files = {table.file for table in roots.tables} if roots else set()
        if roots and files and store.present(files) == files:
            return StoredTables(store, roots.tables)
    return None


# The examples of a version's drops, which lie on the store's private side. A dataset's folder is
# made to be handed on, so it says only where each dropped record was. The excerpts, and the report
# that shows them, are for whoever runs the store.


def operator_report_url(folder: str, version: str) -> str:
    """Returns the report with excerpts or, if the store has none, the one in the dataset."""
    url = private_url(folder, layout.PRIVATE_REPORT, version=version)
    return url if url and storage.stat(url) else report_url(folder, version)


def published_examples(folder: str, manifest: Manifest) -> list[DropExample]:
    stored = read_object(folder, detail_object(manifest.examples_path))
    return details.decode(stored, list[DropExample], manifest.examples_path)


def read_examples(folder: str, manifest: Manifest) -> Examples:
    """Returns as much as can be had. A reader may have a copy, or keys to the dataset alone."""
    with suppress(DatasetError, StorageError):
        url = private_url(folder, layout.PRIVATE_EXAMPLES, version=manifest.version)
        if url and (data := storage.read_if_present(url)):
            return details.decode(data, Examples, url)
    drops = published_examples(folder, manifest)
    with suppress(DatasetError, StorageError):
        url = urls.join(folder, layout.REPORT_NOTES.path(version=manifest.version))
        notes = details.decode(storage.read_if_present(url) or b"[]", list[DropNote], url)
        if len(notes) == len(drops):
            return Examples(drops, notes)
    return Examples.without_notes(drops)
