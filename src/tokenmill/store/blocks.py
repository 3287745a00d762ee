"""Blocks, in which extracted documents are stored: their text, and a small table about them.

Selecting and sharding read only the table, which has 36 bytes for each document.
"""

import json
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import encode_fields
from tokenmill.documents.hashes import hash_prefixes
from tokenmill.documents.texts import Texts, buffers
from tokenmill.store import frames
from tokenmill.store.frames import FrameTable
from tokenmill.store.store import Blob, Store

BLOCK_BYTES = 16 << 20
BLOCK_DOCUMENTS = 1 << 17
_MOST_INLINE_MEMBERS = 8


class BlockTable(NamedTuple):
    """The hash, the length and the origin of each document in a block."""

    hashes: NDArray[np.uint64]  # These are the first 128 bits of each SHA-256, as two columns.
    lengths: NDArray[np.int32]
    files: NDArray[np.int32]  # These count from the first file of the job that wrote the block.
    members: NDArray[np.int32]  # These index `Block.members`, and are -1 outside an archive.
    records: NDArray[np.int64]


class Block(Struct, frozen=True, omit_defaults=True):
    """About 16 MB of consecutive documents."""

    text: Blob
    rows: Blob
    members: list[str] | Blob  # These are the names inside archives that its documents came from.
    count: int
    size: int
    frames: FrameTable | None = None  # In a block of tokenmill-v1, the text is one frame.
    fields: Blob | None = None  # This has the ids, and the fields that cleaning steps ask for.
    original_hashes: Blob | None = None  # Only if a step has changed a text. See `DocumentBatch`.

    def read_texts(self, store: Store, start: int = 0, stop: int | None = None) -> Texts:
        """Returns the documents from row `start` up to `stop`."""
        if self.frames is None:
            return frames.decompressed(store.get(self.text))[start:stop]
        return frames.read_frames(store, self.text, self.frames, start, stop or self.count)

    def read_table(self, store: Store) -> BlockTable:
        return BlockTable._make(store.get_arrays(self.rows))

    def read_original_hashes(self, store: Store) -> NDArray[np.uint8] | None:
        return store.get_arrays(self.original_hashes)[0] if self.original_hashes else None

    def read_identities(self, store: Store, table: BlockTable) -> NDArray[np.uint64]:
        """Returns the hash of each text as it was read, in the form of `table.hashes`."""
        if (originals := self.read_original_hashes(store)) is None:
            return table.hashes
        is_edited = originals.any(axis=1, keepdims=True)
        return np.where(is_edited, originals.view(">u8")[:, :2].astype(np.uint64), table.hashes)

    def read_fields(self, store: Store) -> dict[str, list[Any]]:
        return dict(json.loads(store.get(self.fields))) if self.fields else {}

    def read_members(self, store: Store, table: BlockTable) -> NDArray[np.object_]:
        """Returns each document's name inside its archive, or None."""
        names = self.members
        if isinstance(names, Blob):
            names = store.get_record(names, list[str])
        return np.array([*names, None], object)[table.members]


class _OpenBlock:
    """The documents of a block that has not been written. Each list has an entry for each batch."""

    def __init__(self, fields: Sequence[str]) -> None:
        self.fields: dict[str, list[Any]] = {name: [] for name in fields}
        self.texts: list[Texts] = []
        self.records: list[NDArray[np.int64]] = []
        self.files: list[NDArray[np.int32]] = []
        self.members: list[NDArray[np.int32]] = []
        self.original_hashes: dict[int, NDArray[np.uint8]] = {}  # By the first row of each.
        self.member_names: dict[str, int] = {}
        self.size = self.count = 0

    def add(self, batch: DocumentBatch, start: int, stop: int) -> None:
        numbers = batch.numbered_origins()[start:stop]
        origins, numbers = batch.origins[numbers[0] : numbers[-1] + 1], numbers - numbers[0]
        members = [self._number_of(origin.member) for origin in origins]
        self.files.append(np.array([origin.file for origin in origins], np.int32)[numbers])
        self.members.append(np.array(members, np.int32)[numbers])
        self.texts.append(batch.texts.slice(start, stop - start))
        self.records.append(batch.records[start:stop])
        if batch.original_hashes is not None and batch.original_hashes[start:stop].any():
            self.original_hashes[self.count] = batch.original_hashes[start:stop]
        for name, values in self.fields.items():
            values += batch.fields[name][start:stop]
        self.size += int(batch.buffers[1][stop] - batch.buffers[1][start])
        self.count += stop - start

    def _number_of(self, member: str | None) -> int:
        names = self.member_names
        return -1 if member is None else names.setdefault(member, len(names))

    def write(self, store: Store) -> Block:
        texts = pa.concat_arrays(self.texts)
        self.texts.clear()
        table = BlockTable(
            hash_prefixes(texts),
            np.diff(buffers(texts)[1]).astype(np.int32),
            np.concatenate(self.files),
            np.concatenate(self.members),
            np.concatenate(self.records),
        )
        names = list(self.member_names)
        members = store.put_record(names) if len(names) > _MOST_INLINE_MEMBERS else names
        text, frame_table = frames.put_frames(store, texts)
        fields = store.put(encode_fields(self.fields)) if self.fields else None
        rows = store.put_arrays(*table)
        originals = self._put_original_hashes(store) if self.original_hashes else None
        return Block(text, rows, members, self.count, self.size, frame_table, fields, originals)

    def _put_original_hashes(self, store: Store) -> Blob:
        hashes = np.zeros((self.count, 32), np.uint8)
        for first, part in self.original_hashes.items():
            hashes[first : first + len(part)] = part
        return store.put_arrays(hashes)


class BlockWriter:
    """Gathers batches into blocks. A block ends with the document that fills it.

    A full block is hashed and written on another thread, while the next one is read.
    """

    def __init__(self, store: Store, fields: Sequence[str] = ()) -> None:
        self._store, self._fields, self._open = store, fields, _OpenBlock(fields)
        self._thread = ThreadPoolExecutor(1)
        self._written: list[Future[Block]] = []

    def add(self, batch: DocumentBatch) -> None:
        offsets, start = batch.buffers[1], 0
        while start < len(batch):
            block, stop = self._open, len(batch)
            if block.size + offsets[-1] - offsets[start] >= BLOCK_BYTES:
                stop = int(offsets.searchsorted(offsets[start] + BLOCK_BYTES - block.size))
            stop = min(stop, start + BLOCK_DOCUMENTS - block.count)
            block.add(batch, start, stop)
            if block.size >= BLOCK_BYTES or block.count == BLOCK_DOCUMENTS:
                self._flush()
            start = stop

    def _flush(self) -> None:
        if self._written:
            self._written[-1].result()  # Only one block waits in memory.
        if self._open.count:
            write = self._open.write
            self._written.append(self._thread.submit(copy_context().run, write, self._store))
            self._open = _OpenBlock(self._fields)

    def finish(self) -> list[Block]:
        """Writes the last block, and returns all of them."""
        self._flush()
        return [written.result() for written in self._written]

    def close(self) -> None:
        self._thread.shutdown()
