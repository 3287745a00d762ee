"""Finds the version that a report compares with, in the dataset's log.

The log outlives the versions that gc removes and only grows, so the answer is the same before the
commit and at any time after it.
"""

from msgspec import Struct

from tokenmill import storage
from tokenmill.errors import DatasetError
from tokenmill.format import details
from tokenmill.format.manifest import Hash, Positive
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import list_files
from tokenmill.threads import prefetch_map


class LoggedVersion(Struct, frozen=True):
    """What an entry of the log says of its version."""

    version: Hash
    tokens: Positive
    tokenizer_sha256: Hash


def previous_version(folder: str, version: str) -> LoggedVersion | None:
    """Returns the version that this one first replaced, or would replace if it were committed."""
    if urls.is_web(folder):  # A web server lists no folder.
        return None
    files = list_files(folder, layout.LOG_ENTRY, "number")
    in_order = [files[number] for number in sorted(files, key=int)]
    previous = None
    for logged in filter(None, prefetch_map(_read, in_order, storage.io_concurrency(folder))):
        if logged.version == version:
            break
        previous = logged
    return previous


def _read(file: storage.FileInfo) -> LoggedVersion | None:
    """Returns None for a damaged entry, which is for `verify` to report."""
    try:
        return details.decode(storage.read(file.url), LoggedVersion, file.url)
    except DatasetError:
        return None
