"""Blocks: how the table of documents is stored.

A block is about 16 MB of consecutive records. Its rows are fixed as they are read. From then on a
step only adds to it: columns, drops, or a layer of edited text. Nothing is written twice, and a
pass over the corpus reads only the columns that it needs.
"""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, structs
from numpy.typing import NDArray

from tokenmill.corpus.attributes import ID, attribute_column, attributes_among, concat_attributes
from tokenmill.corpus.batch import (
    ORIGIN,
    OUTCOME,
    TEXT,
    DocumentBatch,
    column_of,
    concat_batches,
    fields_among,
    is_kept,
    ledger_of,
    with_columns,
)
from tokenmill.corpus.ledger import Ledger
from tokenmill.corpus.store import Blob, BlobRange, Store, checksum
from tokenmill.corpus.texts import (
    Texts,
    batches,
    buffers,
    filter_texts,
    lengths_of,
    texts_of,
    whole_hashes,
)

BLOCK_BYTES = 16 << 20
BLOCK_ROWS = 1 << 17
FRAME_BYTES = 512 << 10
HASH, LENGTH = "hash", "length"  # Of the text as it is now. A hash is 128 bits of its SHA-256.
IDENTITY = "identity"  # The hash of the text as it was read, once a step has changed any.
_REST_OF_HASH = "rest_of_hash"  # With the identity, it makes the SHA-256 of the text as read.
# A document that `group` has made has its files' identities, and the kind and length of each part.
MEMBERS, PARTS = "members", "parts"
# A near-duplicate has the start of the identity of the copy that was kept, and their similarity.
COPY_OF, SIMILARITY = "copy_of", "similarity"
# An edited document that has moved to another block has the place of its text as it was read.
READ_LAYER, READ_ROW = "read_layer", "read_row"
_FRAME = np.dtype([("end_row", "<i8"), ("end_byte", "<i8"), ("checksum", "S32")])
_LZ4 = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)
_names: dict[tuple[str, ...], tuple[str, ...]] = {}

Hashes = NDArray[np.uint64]
Rows = NDArray[np.intp]


def serialized(batch: DocumentBatch, options: pa.ipc.IpcWriteOptions | None = _LZ4) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialized(data: bytes | memoryview) -> DocumentBatch:
    return pa.ipc.open_stream(pa.py_buffer(data), options=_ONE_THREAD).read_next_batch()


def _unnamed(columns: Sequence[pa.Array]) -> DocumentBatch:
    return pa.record_batch(list(columns), [str(number) for number in range(len(columns))])


def hash_column(hashes: Hashes) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(hashes.ravel()), 2)


def hashes_in(column: pa.Array) -> Hashes:
    return np.asarray(column.flatten()).reshape(-1, 2)


class Columns(Struct, frozen=True, gc=False):
    """Some columns that were made together, as one Arrow stream."""

    names: tuple[str, ...]
    blob: Blob

    def __post_init__(self) -> None:
        """The flow holds millions of these, which so share their few names."""
        structs.force_setattr(self, "names", _names.setdefault(self.names, self.names))

    @classmethod
    def put(cls, store: Store, columns: Mapping[str, pa.Array], compress: bool = True) -> Self:
        data = serialized(_unnamed(list(columns.values())), _LZ4 if compress else None)
        return cls(tuple(columns), store.put(data.to_pybytes()))

    def read(self, store: Store) -> dict[str, pa.Array]:
        return dict(zip(self.names, deserialized(store.get(self.blob)).columns, strict=True))


class TextLayer(Struct, frozen=True, gc=False):
    """A column of text in compressed frames, so that a few documents cost little to read.

    The blob starts with a table of its frames. In a layer of edits, a null is an unchanged text.
    """

    blob: Blob
    table_size: int
    table_checksum: str

    @classmethod
    def put(cls, store: Store, texts: Texts) -> Self:
        parts = list(batches(texts, FRAME_BYTES))
        frames = [memoryview(serialized(_unnamed([part]))) for part in parts]
        table = np.empty(len(parts), _FRAME)
        table["end_row"] = np.cumsum(list(map(len, parts)))
        table["end_byte"] = np.cumsum(list(map(len, frames))) + table.nbytes
        table["checksum"] = list(map(checksum, frames))
        head = table.tobytes()
        return cls(store.put(b"".join([head, *frames])), len(head), checksum(head))

    def read(self, store: Store, rows: Rows) -> Texts:
        """Returns some rows, which are in order, and reads only the frames that they span."""
        head = BlobRange(self.blob, 0, self.table_size, self.table_checksum)
        table = np.frombuffer(store.get_range(head), _FRAME)
        first, last = table["end_row"].searchsorted(rows[[0, -1]], "right").tolist()
        offsets = [self.table_size, *table["end_byte"].tolist()][first : last + 2]
        checksums = table["checksum"][first : last + 1].astype(str).tolist()
        spans = zip(itertools.pairwise(offsets), checksums, strict=True)
        frames = store.get_ranges([BlobRange(self.blob, *span, found) for span, found in spans])
        starts = [0, *table["end_row"].tolist()][first : last + 2]
        is_wanted = np.zeros(starts[-1], bool)
        is_wanted[rows] = True
        return pa.concat_arrays(
            [
                filter_texts(deserialized(frame)[0], is_wanted[start:stop])
                for frame, (start, stop) in zip(frames, itertools.pairwise(starts), strict=True)
                if is_wanted[start:stop].any()
            ]
        )


def read_layers(store: Store, layers: Sequence[TextLayer], rows: Rows) -> Texts:
    if not len(rows):
        return texts_of([])
    texts = layers[-1].read(store, rows)
    for layer in reversed(layers[:-1]):
        if texts.null_count:
            texts = pc.coalesce(texts, layer.read(store, rows))
    return texts


class BlockHashes(NamedTuple):
    hashes: Hashes
    lengths: NDArray[np.int32]


class BlockOrigins(NamedTuple):
    files: NDArray[np.int32]
    members: NDArray[np.object_]
    records: NDArray[np.int64]


class Block(Struct, frozen=True, gc=False):
    rows: int
    documents: int  # The rows that reading and the source's own steps have kept.
    size: int  # The bytes of their text.
    layers: tuple[TextLayer, ...]  # The text as it was read, and then each step's edits.
    columns: tuple[Columns, ...]  # A later column hides an earlier one of its name.

    def without_wording(self) -> "Block":
        """Leaves out the wording of errors, which must enter no key."""
        return structs.replace(self, columns=tuple(c for c in self.columns if c.names != ("why",)))

    def fingerprint(self) -> object:
        return checksum(msgspec.msgpack.encode(self.without_wording()))

    def blobs(self) -> list[Blob]:
        return [part.blob for part in self.layers] + [part.blob for part in self.columns]

    def holder_of(self, name: str) -> Columns | None:
        return next((part for part in reversed(self.columns) if name in part.names), None)

    def read(self, store: Store, *names: str) -> DocumentBatch:
        """Reads some columns. One that the block lacks has nulls."""
        holders = {name: self.holder_of(name) for name in names}
        read = {part: part.read(store) for part in set(holders.values()) if part}
        types = dict(zip(OUTCOME.names, OUTCOME.types, strict=True))
        return pa.record_batch(
            {
                name: read[part][name] if part else pa.nulls(self.rows, types.get(name))
                for name, part in holders.items()
            }
        )

    def read_texts(self, store: Store, rows: Rows | None = None) -> Texts:
        """Returns the texts of some rows, which are in order, or of all that are kept."""
        rows = np.flatnonzero(self.read_kept(store)) if rows is None else rows
        return read_layers(store, self.layers, rows)

    def read_text(self, store: Store, row: int) -> pa.Buffer:
        return self.read_texts(store, np.array([row]))[0].as_buffer()

    def read_kept(self, store: Store) -> NDArray[np.bool_]:
        if self.documents == self.rows:
            return np.ones(self.rows, bool)
        return is_kept(self.read(store, "dropped"))

    def read_hashes(self, store: Store) -> BlockHashes:
        found = self.read(store, HASH, LENGTH)
        return BlockHashes(hashes_in(found[HASH]), np.asarray(found[LENGTH]))

    def read_origins(self, store: Store) -> BlockOrigins:
        found = self.read(store, *ORIGIN.names)
        members = found["member"].dictionary_encode()
        names = np.array([*members.dictionary.to_pylist(), None], object)
        return BlockOrigins(
            files=np.asarray(found["file"]),
            members=names[np.asarray(members.indices.fill_null(-1))],
            records=np.asarray(found["record"]),
        )

    def read_ids(self, store: Store) -> list[str | None]:
        """Returns an empty list if the source has no `id_field`."""
        name = attribute_column(ID)
        return list(self.read(store, name)[name].to_pylist()) if self.holder_of(name) else []

    def attribute_names(self) -> list[str]:
        return sorted({name for part in self.columns for name in attributes_among(part.names)})

    def read_attribute(self, store: Store, name: str) -> pa.Array:
        return self.read(store, attribute_column(name)).column(0)

    def read_sha256(self, store: Store) -> Hashes:
        """Returns the whole hash of each text as it was read, as four columns."""
        first = IDENTITY if self.holder_of(IDENTITY) else HASH
        return np.hstack(list(map(hashes_in, self.read(store, first, _REST_OF_HASH).columns)))

    def text_only(self) -> "Block":
        """Leaves out what says nothing of the kept text, for a job that should outlast it."""
        needed = filter(None, (self.holder_of(HASH), self.holder_of("dropped")))
        return structs.replace(self, columns=tuple(needed))

    def with_columns(self, *added: Columns) -> "Block":
        names = {name for part in added for name in part.names}
        shown = (part for part in self.columns if not names.issuperset(part.names))
        return structs.replace(self, columns=(*shown, *added))

    def with_edits(self, store: Store, layers: Sequence[TextLayer], now: BlockHashes) -> "Block":
        """Lays edits over the text. A document's identity stays the hash that it had first."""
        first, added = self.holder_of(HASH), [put_hashes(store, now)]
        if first and not self.holder_of(IDENTITY):
            added.append(Columns((IDENTITY, "length_as_read"), first.blob))
        return structs.replace(self.with_columns(*added), layers=(*self.layers, *layers))


def put_hashes(store: Store, found: BlockHashes) -> Columns:
    columns = {HASH: hash_column(found.hashes), LENGTH: pa.array(found.lengths, pa.int32())}
    return Columns.put(store, columns, compress=False)


def put_outcomes(store: Store, batch: DocumentBatch) -> list[Columns]:
    """Stores the drops and the notices, if there are any. Their wording gets a blob of its own."""
    groups = [name for name in OUTCOME.names if name != "why"], ["why"]
    return [
        Columns.put(store, {name: batch[name] for name in names})
        for names in groups
        if any(batch[name].null_count < len(batch) for name in names)
    ]


def put_fields(store: Store, batch: DocumentBatch) -> list[Columns]:
    names = map(column_of, fields_among(batch.column_names))
    return [Columns.put(store, {name: batch[name]}) for name in names]


class AccountedBlock(Struct, frozen=True):
    block: Block
    ledger: Ledger


def put_block(store: Store, parts: list[DocumentBatch]) -> AccountedBlock:
    """Writes a block, and empties `parts` to free their memory."""
    batch = concat_batches(parts)
    parts.clear()
    texts, kept = batch[TEXT], is_kept(batch)
    lengths, hashes = lengths_of(texts).astype(np.int32), whole_hashes(texts)
    block = Block(
        rows=len(batch),
        documents=int(kept.sum()),
        size=int(lengths[kept].sum()),
        layers=(TextLayer.put(store, texts),),
        columns=(
            put_hashes(store, BlockHashes(hashes[:, :2], lengths)),
            Columns.put(store, {_REST_OF_HASH: hash_column(hashes[:, 2:])}, compress=False),
            Columns.put(store, {name: batch[name] for name in ORIGIN.names}),
            *put_outcomes(store, batch),
            *put_fields(store, batch),
        ),
    )
    return AccountedBlock(block, ledger_of(batch))


def read_kept_columns(store: Store, block: Block) -> DocumentBatch:
    """Reads all that the later stages need of a document, apart from its text."""
    first = IDENTITY if block.holder_of(IDENTITY) else HASH
    attributes = map(attribute_column, block.attribute_names())
    others = *ORIGIN.names, *attributes, *filter(block.holder_of, (MEMBERS, PARTS))
    found = block.read(store, HASH, LENGTH, first, _REST_OF_HASH, *others)
    return with_columns(found, {IDENTITY: found[first]})


def places_as_read(block: Block, found: DocumentBatch, rows: Rows) -> dict[str, pa.Array]:
    """Returns READ_LAYER and READ_ROW for some rows, given those of `read_kept_columns`."""
    is_same = hashes_in(found[HASH])[:, 0] == hashes_in(found[IDENTITY])[:, 0]
    if is_same.all():
        return {}
    layer = pa.array([msgspec.json.encode(block.layers[0])], pa.large_string())
    return {
        READ_LAYER: layer.take(pa.array(np.zeros(len(rows), int), mask=is_same)),
        READ_ROW: pa.array(rows, pa.int64(), mask=is_same),
    }


def with_text(batch: DocumentBatch, texts: Texts) -> DocumentBatch:
    """Makes new documents of some rows of `read_kept_columns`, each with its own identity."""
    hashes, lengths = whole_hashes(texts), pa.array(lengths_of(texts), pa.int32())
    first, rest = hash_column(hashes[:, :2]), hash_column(hashes[:, 2:])
    columns = {TEXT: texts, HASH: first, IDENTITY: first, _REST_OF_HASH: rest, LENGTH: lengths}
    return with_columns(batch, columns)


def concat_kept(parts: list[DocumentBatch]) -> pa.Table:
    """Joins blocks' documents without copying their text. Their attributes may differ."""
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.column_names):
        own = [part[name] if name in part.column_names else pa.nulls(len(part)) for part in parts]
        is_uniform = all(column.type == own[0].type for column in own)
        columns[name] = pa.chunked_array(
            own
            if name == TEXT
            else [pa.concat_arrays(own) if is_uniform else concat_attributes(own)]
        )
    return pa.table(columns)


def take_kept(table: pa.Table, rows: NDArray[np.intp]) -> DocumentBatch:
    """Takes rows. Arrow would first join all chunks of the text."""
    others = {name: table[name].chunk(0).take(rows) for name in table.column_names if name != TEXT}
    if TEXT not in table.column_names:
        return pa.record_batch(others)
    rising, texts, start = np.sort(rows), [], 0
    for chunk in table[TEXT].chunks:
        low, high = rising.searchsorted([start, start + len(chunk)])
        texts.append(chunk.take(rising[low:high] - start))
        start += len(chunk)
    return pa.record_batch(others | {TEXT: pa.concat_arrays(texts).take(rising.searchsorted(rows))})


def put_kept_columns(store: Store, batch: DocumentBatch) -> Block:
    """Writes a block of some documents, given their text and `read_kept_columns`."""
    rare = [MEMBERS], [PARTS], [READ_LAYER, READ_ROW]
    given = [names for names in rare if names[0] in batch.column_names]
    groups = [HASH, LENGTH], [IDENTITY, _REST_OF_HASH], ORIGIN.names, *given
    attributes = list(map(attribute_column, attributes_among(batch.column_names)))
    return Block(
        rows=len(batch),
        documents=len(batch),
        size=int(lengths_of(batch[TEXT]).sum()),
        layers=(TextLayer.put(store, batch[TEXT]),),
        columns=tuple(
            Columns.put(store, {name: batch[name] for name in names})
            for names in (*groups, attributes)
            if names
        ),
    )


class BlockWriter:
    """Gathers batches into blocks. A block ends with the record that fills it.

    A full block is hashed and written on another thread, while the next one is read.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._thread = store, ThreadPoolExecutor(1)
        self._written: list[Future[AccountedBlock]] = []
        self._parts: list[DocumentBatch] = []
        self._size = self._rows = 0

    def add(self, batch: DocumentBatch) -> None:
        offsets, start = buffers(batch[TEXT])[1], 0
        while start < len(batch):
            filling = int(offsets.searchsorted(offsets[start] + BLOCK_BYTES - self._size))
            stop = min(len(batch), filling, start + BLOCK_ROWS - self._rows)
            self._parts.append(batch[start:stop])
            self._size += int(offsets[stop] - offsets[start])
            self._rows += stop - start
            if self._size >= BLOCK_BYTES or self._rows == BLOCK_ROWS:
                self._flush()
            start = stop

    def _flush(self) -> None:
        if self._written:
            self._written[-1].result()  # Only one block waits in memory.
        if self._parts:
            write = partial(put_block, self._store, self._parts)
            self._written.append(self._thread.submit(copy_context().run, write))
            self._parts, self._size, self._rows = [], 0, 0

    def finish(self) -> list[AccountedBlock]:
        """Writes the last block, and returns all of them."""
        self._flush()
        return [written.result() for written in self._written]

    def close(self) -> None:
        self._thread.shutdown()
