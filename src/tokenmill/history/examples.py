"""The examples of a version's drops, which lie on the store's private side.

A dataset's folder is made to be handed on, so it says only where each dropped record was. The
excerpts, and the report that shows them, are for whoever runs the store.
"""

from contextlib import suppress

from tokenmill import storage
from tokenmill.errors import DatasetError, StorageError
from tokenmill.format import details
from tokenmill.format.details import DropExample, DropNote, Examples
from tokenmill.format.manifest import Manifest, detail_object
from tokenmill.history.leases import private_url
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import read_object, report_url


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
