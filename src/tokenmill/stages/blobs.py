"""The store's raw/ and work/ files. Each is named by its SHA-256, and checked when it is read."""

import hashlib
import io
import tempfile
from typing import BinaryIO, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.errors import MissingError, RestartBuild
from tokenmill.format.hashing import sha256
from tokenmill.storage import urls
from tokenmill.storage.retry import with_retries

T = TypeVar("T")

SMALL = 4 << 20
_LZ4 = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_ONE_THREAD = pa.ipc.IpcReadOptions(use_threads=False)


class Blob(Struct, frozen=True):
    """An object that a job made. A receipt counts only while all of its blobs have their size."""

    path: str  # from the store's root
    size: int

    @property
    def sha256(self) -> str:
        return self.path.rpartition("/")[2].partition(".")[0]


def put(store: str, data: bytes) -> Blob:
    blob = Blob(f"work/blobs/{sha256(data)}", len(data))
    storage.write(urls.join(store, blob.path), data, durable=False)
    return blob


def put_detail(store: str, dataset_path: str, kind: str, data: bytes) -> Blob:
    """Writes one of a dataset's details/, which are named in the same way."""
    blob = Blob(f"{dataset_path}/details/{sha256(data)}.{kind}", len(data))
    storage.write(urls.join(store, blob.path), data)
    return blob


def get(store: str, blob: Blob) -> bytes:
    data = storage.read_if_present(urls.join(store, blob.path))
    if data is None or sha256(data) != blob.sha256:
        raise _damaged(store, blob)
    return data


def open_file(store: str, blob: Blob) -> BinaryIO:
    """A blob of any size, as a file that can seek."""
    if blob.size <= SMALL:
        return io.BytesIO(get(store, blob))
    url = urls.join(store, blob.path)
    local = urls.is_local(url)
    digest = hashlib.sha256()
    try:
        file = with_retries(
            "read", url, lambda: open(url, "rb") if local else tempfile.TemporaryFile()  # noqa: SIM115
        )
        for chunk in storage.stream(storage.FileInfo(url, blob.size, blob.sha256)):
            progress.advance(0)
            digest.update(chunk)
            if not local:
                with_retries("write to", tempfile.gettempdir(), lambda: file.write(chunk))  # noqa: B023
    except MissingError:
        raise _damaged(store, blob) from None
    if digest.hexdigest() != blob.sha256:
        raise _damaged(store, blob)
    file.seek(0)
    return file


def _damaged(store: str, blob: Blob) -> RestartBuild:
    url = urls.join(store, blob.path)
    storage.remove(url)
    return RestartBuild(f"{url} was missing or damaged, and is made again.")


def put_record(store: str, value: object) -> Blob:
    return put(store, msgspec.json.encode(value))


def get_record(store: str, blob: Blob, kind: type[T]) -> T:
    return msgspec.json.decode(get(store, blob), type=kind)


def put_array(store: str, array: pa.Array) -> Blob:
    batch = pa.record_batch([array], ["values"])
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema, options=_LZ4) as writer:
        writer.write_batch(batch)
    return put(store, sink.getvalue())


def get_array(store: str, blob: Blob) -> pa.Array:
    return pa.ipc.open_stream(get(store, blob), options=_ONE_THREAD).read_next_batch()[0]


def put_columns(store: str, *columns: NDArray[np.generic]) -> Blob:
    sink = io.BytesIO()
    for column in columns:
        np.save(sink, column, allow_pickle=False)
    return put(store, sink.getvalue())


def get_columns(store: str, blob: Blob) -> list[NDArray[np.generic]]:
    source = io.BytesIO(get(store, blob))
    columns = []
    while source.tell() < blob.size:
        columns.append(np.load(source, allow_pickle=False))
    return columns
