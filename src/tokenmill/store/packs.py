"""Many small raw files are stored end to end in one, since each stored file costs requests."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct

from tokenmill import storage
from tokenmill.errors import MissingError
from tokenmill.format.hashing import sha256
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store


class PackedAt(Struct, frozen=True, gc=False):
    pack: Blob
    offset: int


class Pack(Struct, frozen=True):
    blob: Blob
    hashes: list[str]
    sizes: list[int]

    def files(self) -> Iterator[tuple[Blob, PackedAt]]:
        """Yields each file as the blob that it would be if it were stored alone, and its place."""
        offsets = itertools.accumulate(self.sizes, initial=0)
        for digest, size, offset in zip(self.hashes, self.sizes, offsets, strict=False):
            yield Blob(layout.RAW_FILE.path(sha256=digest), size), PackedAt(self.blob, offset)


def put_pack(store: Store, contents: Sequence[bytes], hashes: list[str]) -> Pack:
    data = b"".join(contents)
    blob = Blob(layout.RAW_FILE.path(sha256=sha256(data)), len(data))
    storage.write(store.url_of(blob.path), data, durable=False)
    return Pack(blob, hashes, list(map(len, contents)))


def read_packed(store: Store, files: Sequence[tuple[Blob, PackedAt]]) -> Iterator[bytes]:
    """Yields some files of one pack, which it reads with one request."""
    pack, start = files[0][1].pack, min(place.offset for _, place in files)
    stop = max(place.offset + blob.size for blob, place in files)
    try:
        data = storage.read(store.url_of(pack.path), start, stop) if start < stop else b""
    except MissingError:
        raise store.damage_error(pack) from None
    for blob, place in files:
        content = data[place.offset - start : place.offset - start + blob.size]
        if sha256(content) != blob.sha256:
            raise store.damage_error(pack)
        yield content
