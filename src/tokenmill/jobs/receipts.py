"""Receipts: the cached results of finished jobs, each stored with a checksum."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.format.hashing import sha256
from tokenmill.jobs.job import Job
from tokenmill.store.store import Store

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


def forget(job: Job[Any], store: Store) -> None:
    """Removes a job's receipt, so that the next build runs it again."""
    storage.remove(store.url_of(job.receipt))
