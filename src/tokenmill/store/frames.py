"""How a block's text is stored: in compressed frames, so that a few documents cost little to read.

The blob starts with a table of its frames. Each frame is an Arrow stream with one batch.
"""

import itertools

import numpy as np
import pyarrow as pa
from msgspec import Struct

from tokenmill.documents.texts import Texts, batches
from tokenmill.store.store import Blob, BlobRange, Store, checksum

FRAME_BYTES = 512 << 10

_FRAME = np.dtype([("end_row", "<i8"), ("end_byte", "<i8"), ("checksum", "S32")])
_LZ4 = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class FrameTable(Struct, frozen=True):
    """The size and the checksum of the table at a blob's start."""

    size: int
    checksum: str


def put_frames(store: Store, texts: Texts) -> tuple[Blob, FrameTable]:
    parts = list(batches(texts, FRAME_BYTES))
    frames, table = list(map(_compressed, parts)), np.empty(len(parts), _FRAME)
    table["end_row"] = np.cumsum(list(map(len, parts)))
    table["end_byte"] = np.cumsum(list(map(len, frames))) + table.nbytes
    table["checksum"] = list(map(checksum, frames))
    head = table.tobytes()
    return store.put(b"".join([head, *frames])), FrameTable(len(head), checksum(head))


def read_frames(store: Store, blob: Blob, head: FrameTable, start: int, stop: int) -> Texts:
    """Returns the documents from row `start` up to `stop`, and reads only their frames."""
    table = np.frombuffer(store.get_range(BlobRange(blob, 0, head.size, head.checksum)), _FRAME)
    first, last = table["end_row"].searchsorted([start, stop - 1], "right").tolist()
    offsets = [head.size, *table["end_byte"].tolist()][first : last + 2]
    checksums = table["checksum"][first : last + 1].astype(str).tolist()
    spans = zip(itertools.pairwise(offsets), checksums, strict=True)
    frames = store.get_ranges([BlobRange(blob, *span, found) for span, found in spans])
    skipped = int(table["end_row"][first - 1]) if first else 0
    return pa.concat_arrays(list(map(decompressed, frames)))[start - skipped : stop - skipped]


def decompressed(frame: bytes | memoryview) -> Texts:
    return pa.ipc.open_stream(pa.py_buffer(frame), options=_ONE_THREAD).read_next_batch()[0]


def _compressed(texts: Texts) -> memoryview:
    batch, sink = pa.record_batch([texts], ["values"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=_LZ4) as writer:
        writer.write_batch(batch)
    return memoryview(sink.getvalue())
