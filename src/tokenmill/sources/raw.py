"""A source's files once they have been copied into the store."""

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

from msgspec import Struct

from tokenmill.detect import filenames
from tokenmill.store.packs import PackedAt, read_packed
from tokenmill.store.store import Blob, Store
from tokenmill.threads import prefetch_map


class RawFile(Struct, frozen=True, gc=False):
    """A source's file, and its copy in the store."""

    name: str
    url: str  # Errors give this. It has no password or signature.
    blob: Blob
    chunks: Blob | None = None  # A large file has a `ChunkTable`.
    packed: PackedAt | None = None  # One of many small files lies here, and not at the blob's path.

    def fingerprint(self) -> object:
        """Identifies it by its content and by what its name suggests, so renaming costs nothing."""
        return self.blob.sha256, filenames.what_it_suggests(self.name)


def open_raw_files(store: Store, files: list[RawFile]) -> Iterator[BinaryIO]:
    for pack, group in itertools.groupby(files, lambda file: file.packed and file.packed.pack):
        run = list(group)
        if pack:
            places = [(file.blob, file.packed) for file in run if file.packed]
            yield from map(io.BytesIO, read_packed(store, places))
        else:
            concurrency = min(len(run), store.io_concurrency)
            yield from prefetch_map(lambda f: store.open(f.blob, f.chunks), run, concurrency)
