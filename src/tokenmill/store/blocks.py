"""Blocks, in which extracted documents are stored: their text, and a small table about them.

Selecting and sharding read only the table, which has 36 bytes for each document.
"""

import hashlib
import io
import itertools
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import Texts, buffers
from tokenmill.store.store import Blob, Store

BLOCK_BYTES = 16 << 20
BLOCK_DOCUMENTS = 1 << 17
_MOST_INLINE_MEMBERS = 8

_LZ4 = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class BlockTable(NamedTuple):
    """The hash, the length and the origin of each document in a block."""

    hashes: NDArray[np.uint64]  # These are the first 128 bits of each SHA-256, as two columns.
    lengths: NDArray[np.int32]
    files: NDArray[np.int32]  # These count from the first file of the job that wrote the block.
    members: NDArray[np.int32]  # These index `Block.members`, and are -1 outside an archive.
    records: NDArray[np.int64]


class Block(Struct, frozen=True):
    """About 16 MB of consecutive documents."""

    text: Blob
    rows: Blob
    members: list[str] | Blob  # These are the names inside archives that its documents came from.
    count: int
    size: int

    def read_texts(self, store: Store) -> Texts:
        return pa.ipc.open_stream(store.get(self.text), options=_ONE_THREAD).read_next_batch()[0]

    def read_table(self, store: Store) -> BlockTable:
        return BlockTable._make(store.get_arrays(self.rows))

    def read_members(self, store: Store, table: BlockTable) -> NDArray[np.object_]:
        """Returns each document's name inside its archive, or None."""
        names = self.members
        if isinstance(names, Blob):
            names = store.get_record(names, list[str])
        return np.array([*names, None], object)[table.members]


class BlockWriter:
    """Gathers batches into blocks. A block ends with the document that fills it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.blocks: list[Block] = []
        self._clear()

    def _clear(self) -> None:
        self._texts: list[Texts] = []
        self._records: list[int] = []
        self._files: list[int] = []  # This list and the next have one entry for each of `_texts`.
        self._members: list[int] = []
        self._member_names: dict[str, int] = {}
        self._size = 0

    def add(self, batch: DocumentBatch) -> None:
        offsets, start = batch.buffers[1], 0
        while start < len(batch):
            filled_at = int(offsets.searchsorted(offsets[start] + BLOCK_BYTES - self._size))
            stop = min(len(batch), filled_at, start + BLOCK_DOCUMENTS - len(self._records))
            self._texts.append(batch.texts.slice(start, stop - start))
            self._records += batch.records[start:stop]
            self._files.append(batch.origin.file)
            self._members.append(self._number_of(batch.origin.member))
            self._size += int(offsets[stop] - offsets[start])
            if self._size >= BLOCK_BYTES or len(self._records) == BLOCK_DOCUMENTS:
                self.flush()
            start = stop

    def _number_of(self, member: str | None) -> int:
        if member is None:
            return -1
        return self._member_names.setdefault(member, len(self._member_names))

    def flush(self) -> None:
        """Writes the documents that have been added since the last block, if there are any."""
        if not self._records:
            return
        counts = list(map(len, self._texts))
        texts = pa.concat_arrays(self._texts)
        data, offsets = buffers(texts)
        table = BlockTable(
            _hashes(data.data, offsets),
            np.diff(offsets).astype(np.int32),
            np.repeat(np.array(self._files, np.int32), counts),
            np.repeat(np.array(self._members, np.int32), counts),
            np.array(self._records, np.int64),
        )
        names, store = list(self._member_names), self._store
        self._clear()
        members = store.put_record(names) if len(names) > _MOST_INLINE_MEMBERS else names
        text = store.put(_compressed(texts))
        self.blocks.append(Block(text, store.put_arrays(*table), members, len(texts), len(data)))


def _hashes(data: memoryview, offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    spans = itertools.pairwise(offsets.tolist())
    digests = b"".join([hashlib.sha256(data[start:stop]).digest() for start, stop in spans])
    return np.frombuffer(digests, ">u8").reshape(-1, 4)[:, :2].astype(np.uint64)


def _compressed(texts: Texts) -> bytes:
    batch, sink = pa.record_batch([texts], ["values"]), io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema, options=_LZ4) as writer:
        writer.write_batch(batch)
    return sink.getvalue()
