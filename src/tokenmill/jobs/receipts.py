"""Receipts: the cached results of finished jobs, each stored with a checksum."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.format.hashing import sha256
from tokenmill.jobs.job import Job
from tokenmill.store.store import Store
from tokenmill.threads import prefetch_map

R = TypeVar("R")


class _Receipt(Struct):
    sha256: str
    result: msgspec.Raw


def run_and_cache(job: Job[R], store: Store) -> R:
    """Runs a job and writes its receipt. A worker does both, so the flow's death loses neither."""
    result = job.run(store)
    if job.cached:
        body = msgspec.json.encode(result)
        receipt = msgspec.json.encode(_Receipt(sha256(body), msgspec.Raw(body)))
        storage.write(store.url_of(job.receipt), receipt, durable=False)
    return result


def load_cached(store: Store, receipt: str, result_type: type[R]) -> R | None:
    """Returns a job's cached result, or None if its receipt is missing or damaged."""
    data = storage.read_if_present(store.url_of(receipt)) or b""
    try:
        found = msgspec.json.decode(data, type=_Receipt)
        if sha256(memoryview(found.result)) != found.sha256:
            return None
        return msgspec.json.decode(found.result, type=result_type)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


class ReceiptFolders:
    """Reads whole folders of receipts, and each receipt only once while it stays unchanged.

    Sources that lie side by side share a folder, and each of them asks for all of it.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._results: dict[storage.FileInfo, Any] = {}

    def load(self, folder: str, result_type: type[R]) -> dict[str, R]:
        """Returns the result in each intact receipt of a folder, by its path, oldest first."""
        files = storage.walk(self._store.url_of(folder))
        names = sorted(files, key=lambda name: files[name].modified)

        def read(name: str) -> R | None:
            return load_cached(self._store, f"{folder}/{name}", result_type)

        unread = [name for name in names if self._results.get(files[name]) is None]
        results = prefetch_map(read, unread, self._store.io_concurrency)
        self._results.update(zip(map(files.__getitem__, unread), results, strict=True))
        found = {f"{folder}/{name}": self._results[files[name]] for name in names}
        return {path: result for path, result in found.items() if result is not None}


def forget(job: Job[Any], store: Store) -> None:
    """Removes a job's receipt, so that the next build runs it again."""
    storage.remove(store.url_of(job.receipt))
