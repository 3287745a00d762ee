"""The store: the folder or S3 prefix that holds raw files, finished work and datasets."""

import io
import itertools
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import DTypeLike, NDArray

from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import sha256
from tokenmill.errors import DamagedBlobError, MissingError
from tokenmill.parallel import prefetch_map
from tokenmill.storage import access, urls

T = TypeVar("T")

DEFAULT_STORE = "tokenmill-store"
HELD_IN_MEMORY = 4 << 20
_SHA256_DIGITS = 64
_CONTAINERS = (list, tuple, dict)


class Blob(Struct, frozen=True, gc=False):
    """A file that a job wrote into the store. Its name starts with its hash.

    That is its SHA-256 if it is a source's file or is published, and else its XXH3-128.
    """

    path: str  # It starts at the store's root.
    size: int

    @property
    def sha256(self) -> str:
        assert len(self.digest) == _SHA256_DIGITS
        return self.digest

    @property
    def digest(self) -> str:
        return self.path.rpartition("/")[2].partition(".")[0]


class BlobRange(Struct, frozen=True):
    """Some bytes of a blob, with a checksum of their own."""

    blob: Blob
    start: int
    stop: int
    checksum: str


def checksum(data: bytes | memoryview) -> str:
    """Returns the XXH3-128 of a blob or a part of one, several times as fast as SHA-256."""
    return xxhash.xxh3_128_hexdigest(data)


def blobs_in(value: Any) -> list[Blob]:
    """Returns every blob that a job or a result names, however deeply.

    A kind of record of which there are very many lists its own, in a method `blobs`.
    """
    found: list[Blob] = []
    _add_blobs((value,), found)
    return found


def _add_blobs(values: Iterable[Any], found: list[Blob]) -> None:
    for value in values:
        kind = type(value)
        if kind is Blob:
            found.append(value)
        elif kind is str or kind is int:  # Most values are, so these are ruled out early.
            continue
        elif hasattr(kind, "blobs") and callable(kind.blobs):
            found += value.blobs()
        elif isinstance(value, Struct):
            _add_blobs(msgspec.structs.astuple(value), found)
        elif isinstance(value, _CONTAINERS):
            _add_blobs(value.values() if isinstance(value, dict) else value, found)


def in_dataset(dataset: str, path: str) -> str:
    """Turns a path inside a dataset's folder into one that starts at the store's root."""
    return f"{layout.DATASET.path(dataset=dataset)}/{path}"


class Store(Struct, frozen=True):
    """Writes blobs under their hashes, and checks each against its hash when it reads it."""

    url: str

    def url_of(self, path: str) -> str:
        return urls.join(self.url, path)

    def dataset_folder(self, dataset: str) -> str:
        return self.url_of(layout.DATASET.path(dataset=dataset))

    @property
    def io_concurrency(self) -> int:
        return storage.io_concurrency(self.url)

    def put(self, data: bytes, hash_of: Callable[[bytes], str] = checksum) -> Blob:
        blob = Blob(layout.BLOB.path(digest=hash_of(data)), len(data))
        storage.write(self.url_of(blob.path), data, durable=False)
        return blob

    def put_detail(self, dataset: str, kind: str, data: bytes) -> Blob:
        """Writes one of a dataset's details. It will be published, so it is written durably."""
        path = layout.DETAIL.path(sha256=sha256(data), detail=kind)
        blob = Blob(in_dataset(dataset, path), len(data))
        storage.write(self.url_of(blob.path), data)
        return blob

    def get(self, blob: Blob) -> bytes:
        data = storage.read_if_present(self.url_of(blob.path))
        hash_of = sha256 if len(blob.digest) == _SHA256_DIGITS else checksum
        if data is None or hash_of(data) != blob.digest:
            raise self.damage_error(blob)
        return data

    def get_range(self, wanted: BlobRange) -> memoryview:
        return self.get_ranges([wanted])[0]

    def get_ranges(self, ranges: Sequence[BlobRange]) -> list[memoryview]:
        """Reads ranges that follow each other in one blob, with one request."""
        blob, first = ranges[0].blob, ranges[0].start
        try:
            data = memoryview(storage.read(self.url_of(blob.path), first, ranges[-1].stop))
        except MissingError:
            raise self.damage_error(blob) from None
        parts = [data[wanted.start - first : wanted.stop - first] for wanted in ranges]
        if list(map(checksum, parts)) != [wanted.checksum for wanted in ranges]:
            raise self.damage_error(blob)
        return parts

    def put_record(self, value: object) -> Blob:
        return self.put(msgspec.json.encode(value))

    def get_record(self, blob: Blob, kind: type[T]) -> T:
        return msgspec.json.decode(self.get(blob), type=kind)

    def put_arrays(self, *arrays: NDArray[Any]) -> Blob:
        sink = io.BytesIO()
        for array in arrays:
            np.save(sink, array, allow_pickle=False)
        return self.put(sink.getvalue())

    def get_arrays(self, blob: Blob) -> list[NDArray[Any]]:
        source, arrays = io.BytesIO(self.get(blob)), []
        while source.tell() < blob.size:
            arrays.append(np.load(source, allow_pickle=False))
        return arrays

    def present(self, blobs: Collection[Blob]) -> set[Blob]:
        """Returns the blobs that are in the store with their right size."""
        sizes = storage.sizes(self.url_of(blob.path) for blob in blobs)
        return {blob for blob in blobs if sizes[self.url_of(blob.path)] == blob.size}

    def damage_error(self, blob: Blob) -> DamagedBlobError:
        message = f"{self.url_of(blob.path)} is missing or damaged."
        return DamagedBlobError(message, blob.path)


def named_store(*choices: urls.Location | None) -> str | None:
    """Returns the first store that is named: by a caller, by a recipe, or in TOKENMILL_STORE."""
    for choice in (*choices, os.environ.get("TOKENMILL_STORE")):
        if choice:
            return urls.absolute(choice)
    return None


def open_store(*choices: urls.Location | None) -> Store:
    """Returns the store that is named, or the default one, if this worker may write to it."""
    url = named_store(*choices) or urls.absolute(DEFAULT_STORE)
    access.require("STORES", url)
    storage.require_writable(url)
    return Store(url)


# Hands records from one round of jobs to the next, sorted into partitions. Each job of the first
# round writes one blob with all of its partitions. Each job of the second reads its own range of
# every such blob.


class Partitions(Struct, frozen=True):
    blob: Blob | None  # None if there are no records.
    offsets: list[int]  # These say at which byte each partition starts, and where the last ends.
    checksums: list[str]

    def range_of(self, number: int) -> BlobRange:
        assert self.blob
        start, stop = self.offsets[number : number + 2]
        return BlobRange(self.blob, start, stop, self.checksums[number])


def put_partitions(
    store: Store, records: NDArray[Any], partition_of: NDArray[np.integer[Any]], count: int
) -> Partitions:
    """Stores records by their partitions. Within one, they keep their order."""
    numbers = partition_of.astype(np.min_scalar_type(count))
    data = records[np.argsort(numbers, kind="stable")].tobytes()
    sizes = np.bincount(numbers, minlength=count) * records.itemsize
    offsets = [0, *np.cumsum(sizes).tolist()]
    view = memoryview(data)
    checksums = [checksum(view[offsets[n] : offsets[n + 1]]) for n in range(count)]
    return Partitions(store.put(data) if data else None, offsets, checksums)


def put_parts(store: Store, parts: Sequence[bytes]) -> list[BlobRange]:
    blob, edges = store.put(b"".join(parts)), itertools.accumulate(map(len, parts), initial=0)
    spans = zip(itertools.pairwise(edges), parts, strict=True)
    return [BlobRange(blob, *span, checksum(memoryview(part))) for span, part in spans]


def ranges_of(written: Iterable[Partitions], number: int) -> list[BlobRange]:
    """Returns where the records of one partition lie."""
    return [
        found.range_of(number)
        for found in written
        if found.offsets[number] < found.offsets[number + 1]
    ]


def read_partition(store: Store, ranges: Sequence[BlobRange], kind: DTypeLike) -> NDArray[Any]:
    parts = prefetch_map(store.get_range, ranges, store.io_concurrency)
    return np.frombuffer(b"".join(parts), kind)
