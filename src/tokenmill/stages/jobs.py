"""Jobs, and the receipts by which a finished one is never run again."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.format.hashing import key, sha256
from tokenmill.stages.blobs import Blob
from tokenmill.storage import urls
from tokenmill.threads import prefetch_map

R = TypeVar("R")

# Raise a stage's number whenever the same input would give it another result.
_VERSIONS = {
    "fetch": 1,
    "extract": 1,
    "select": 1,
    "train": 1,
    "shard": 1,
    "encode": 1,
    "validate": 1,
    "publish": 1,
}
STAGES = tuple(_VERSIONS)
_LEAST_WEIGHT = 8 << 10  # what opening a file costs, as bytes


class Job(Struct, Generic[R], frozen=True):
    """One task's work. It holds URLs and small records, so it can be sent to any worker."""

    label: str
    work: Callable[[], R]
    kind: type[R]
    receipt: str | None  # None for work that is always done
    size: int = 0  # in bytes, for progress
    needs: Sequence[str] = ()  # the receipts of the jobs whose results it reads


def receipt_path(stage: str, *inputs: object, folder: str = "") -> str:
    return f"work/{stage}/{folder}{key(stage, _VERSIONS[stage], inputs)}.json"


def by_content(items: Iterable[R], blob: Callable[[R], Blob], size: int) -> Iterator[list[R]]:
    """Groups of about `size` bytes. Hashes say where one ends, so a new item moves few ends."""
    group: list[R] = []
    total = 0
    for item in items:
        weight = max(blob(item).size, _LEAST_WEIGHT)
        alone = 2 * weight > size
        if group and alone:
            yield group
            group, total = [], 0
        group.append(item)
        total += weight
        if alone or total > 3 * size or int(blob(item).sha256[:12], 16) % size < weight:
            yield group
            group, total = [], 0
    if group:
        yield group


def perform(store: str, job: Job[R]) -> R:
    result = job.work()
    if job.receipt:
        body = msgspec.json.encode(result)
        sealed = b'{"sha256":"%s","result":%s}' % (sha256(body).encode(), body)
        storage.write(urls.join(store, job.receipt), sealed, durable=False)
    return result


class _Receipt(Struct):
    sha256: str
    result: msgspec.Raw


def read_receipt(store: str, path: str, kind: type[R]) -> R | None:
    """None if it is missing or damaged."""
    try:
        data = storage.read_if_present(urls.join(store, path)) or b""
        receipt = msgspec.json.decode(data, type=_Receipt)
        if sha256(memoryview(receipt.result)) == receipt.sha256:
            return msgspec.json.decode(receipt.result, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        pass
    return None


def recall(store: str, jobs: Sequence[Job[R]]) -> list[R | None]:
    """The result of each job that has a receipt, and all the objects that this names."""

    def read(job: Job[R]) -> R | None:
        return read_receipt(store, job.receipt, job.kind) if job.receipt else None

    results = list(prefetch_map(read, jobs, storage.io_concurrency(store)))
    whole = intact(store, list(blobs_in(results)))
    return [result if whole.issuperset(blobs_in(result)) else None for result in results]


def intact(store: str, blobs: Sequence[Blob]) -> set[Blob]:
    sizes = storage.sizes(urls.join(store, blob.path) for blob in blobs)
    return {blob for blob in blobs if sizes[urls.join(store, blob.path)] == blob.size}


def blobs_in(value: Any) -> Iterator[Blob]:
    if isinstance(value, Blob):
        yield value
    elif isinstance(value, Struct):
        yield from blobs_in(msgspec.structs.astuple(value))
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from blobs_in(item)
