"""Blocks: documents in Arrow, and beside them a small table of their hashes and places."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, texts_of
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob

BLOCK_BYTES = 16 << 20
BLOCK_DOCUMENTS = 1 << 17


class Block(Struct, frozen=True):
    text: Blob
    rows: Blob
    members: list[str] | Blob  # the names inside archives that its rows refer to
    count: int
    size: int


class Rows(NamedTuple):
    hashes: NDArray[np.uint64]  # the first 128 bits of each text's SHA-256, as two columns
    lengths: NDArray[np.int32]
    files: NDArray[np.int32]  # counted from the first file of the job that made the block
    members: NDArray[np.int32]  # -1 outside an archive
    records: NDArray[np.int64]


class BlockWriter:
    def __init__(self, store: str) -> None:
        self._store = store
        self.blocks: list[Block] = []
        self._clear()

    def _clear(self) -> None:
        self._texts: list[bytes] = []
        self._records: list[int] = []
        self._leaves: list[tuple[int, int, str | None]] = []  # first row, file and member
        self._size = 0

    def start(self, file: int, member: str | None) -> None:
        """Says where the next documents come from."""
        self._leaves.append((len(self._texts), file, member))

    def add(self, record: int, text: bytes) -> bool:
        """Returns whether a block was written."""
        self._texts.append(text)
        self._records.append(record)
        self._size += len(text)
        if full := self._size >= BLOCK_BYTES or len(self._texts) == BLOCK_DOCUMENTS:
            _, file, member = self._leaves[-1]
            self.flush()
            self.start(file, member)
        return full

    def flush(self) -> None:
        texts = self._texts
        if not texts:
            return
        digests = b"".join([hashlib.sha256(text).digest() for text in texts])
        firsts, files, members = zip(*self._leaves, strict=True)
        counts = np.diff(firsts, append=len(texts))
        names = [member for member in members if member is not None]
        named = np.array([member is not None for member in members])
        rows = Rows(
            np.frombuffer(digests, ">u8").reshape(-1, 4)[:, :2].astype(np.uint64),
            np.fromiter(map(len, texts), np.int32, len(texts)),
            np.repeat(np.array(files, np.int32), counts),
            np.repeat(np.where(named, np.cumsum(named) - 1, -1).astype(np.int32), counts),
            np.array(self._records, np.int64),
        )
        size, array = self._size, texts_of(texts)
        self._clear()
        del texts
        self.blocks.append(
            Block(
                blobs.put_array(self._store, array),
                blobs.put_columns(self._store, *rows),
                blobs.put_record(self._store, names) if len(names) > 8 else names,
                len(array),
                size,
            )
        )


def read_texts(store: str, block: Block) -> Texts:
    return blobs.get_array(store, block.text)


def read_rows(store: str, block: Block) -> Rows:
    columns: Any = blobs.get_columns(store, block.rows)
    return Rows(*columns)


def read_members(store: str, block: Block, rows: Rows) -> NDArray[np.object_]:
    """Each row's name inside its archive, or None."""
    names = block.members
    if isinstance(names, Blob):
        names = blobs.get_record(store, names, list[str])
    return np.array([*names, None], object)[rows.members]
