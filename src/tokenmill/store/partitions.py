"""Hands records from one round of jobs to the next, sorted into partitions.

Each job of the first round writes one blob with all of its partitions. Each job of the second
reads its own range of every such blob.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import DTypeLike, NDArray

from tokenmill.store.store import Blob, BlobRange, Store, checksum
from tokenmill.threads import prefetch_map


class Partitions(Struct, frozen=True):
    blob: Blob
    offsets: list[int]  # These say at which byte each partition starts, and where the last ends.
    checksums: list[str]

    def range_of(self, number: int) -> BlobRange:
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
    return Partitions(store.put(data), offsets, checksums)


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
