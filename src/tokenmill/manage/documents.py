"""The table `documents` of a version, which has a row for each record, kept or dropped.

A build leaves it on the store's private side. Without that, as in a copy of the dataset, the rows
of the published documents are worked out from the dataset itself.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from tokenmill.corpus.blocks import TextLayer, read_layers
from tokenmill.corpus.texts import Texts, lengths_of, texts_of, whole_hashes
from tokenmill.dataset.loader.attributes import shard_attributes
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.manage.decoding import DocumentDecoder, parts_of, tokens_of
from tokenmill.manage.work_files import DocumentTable, StoredTables, stored_tables
from tokenmill.steps.exclude.takedowns import comparable

GROUP_ROWS = 1 << 17  # In a row group, which is the least that can be read.
# Each file has these columns, and then the attributes.
SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "split": pa.string(),
        "id": pa.large_string(),
        "sha256": pa.binary(32),
        "bytes": pa.int64(),
        "tokens": pa.int64(),
        "dropped": pa.large_string(),
        "origin:number": pa.int64(),  # In its shard.
        "origin:file": pa.int32(),
        "origin:member": pa.large_string(),
        "origin:record": pa.int64(),
        "origin:block": pa.int32(),
        "origin:row": pa.int32(),
        "origin:text": pa.uint32(),  # Some bits of the hash of the text as the steps left it.
        "origin:identity": pa.uint32(),  # The same bits of `sha256`, which are quicker to search.
        "origin:names": pa.list_(pa.uint64()),  # With `redact`, its id and member before that.
        # These are the blocks' columns of the same names.
        "origin:problem": pa.large_string(),
        "origin:copy_of": pa.uint64(),
        "origin:similarity": pa.float32(),
        "origin:read_layer": pa.large_string(),
        "origin:read_row": pa.int64(),
    }
)


def name_hash(name: str) -> int:
    return xxhash.xxh3_64_intdigest(comparable(name).encode(errors="surrogatepass"))


class VersionDocuments:
    def __init__(self, folder: str, manifest: Manifest) -> None:
        self.manifest = manifest
        self.files = VersionFiles(folder, manifest, check_hashes=True, cache=None)
        self.stored: StoredTables | None = stored_tables(folder, manifest)
        tables = self.stored.tables if self.stored else []
        self._of_shards = {(t.split, t.first_document): t for t in tables if t.split}
        self.with_dropped = [table for table in tables if table.has_dropped]

    @cached_property
    def decoder(self) -> DocumentDecoder:
        return DocumentDecoder(self.files)

    def streams(self) -> Iterator[TokenStream]:
        return (TokenStream(self.files, split) for split in self.manifest.splits)

    def table_of(self, stream: TokenStream, number: int) -> DocumentTable | None:
        return self._of_shards.get((stream.split, stream.document_starts[number]))

    def read(self, table: DocumentTable, *columns: str) -> pa.Table:
        assert self.stored
        with self.stored.reading():
            data = self.stored.store.get(table.file)
        return pq.ParquetFile(pa.BufferReader(data)).read(columns or None)

    def read_texts(self, table: DocumentTable, rows: pa.Table) -> Iterator[Texts]:
        """Yields the text of some rows of a table, as the steps left it, one block at a time."""
        assert self.stored
        store, blocks = self.stored.store, rows["origin:block"].to_numpy()
        places = rows["origin:row"].to_numpy()
        breaks = np.flatnonzero((np.diff(blocks) != 0) | (np.diff(places) < 0)) + 1
        with self.stored.reading():
            layers = store.get_record(table.layers, list[list[TextLayer]])
            for own in np.split(np.arange(len(rows)), breaks):
                yield (
                    read_layers(store, layers[blocks[own[0]]], places[own])
                    if len(own)
                    else texts_of([])
                )

    def text_as_read(self, table: DocumentTable, row: Mapping[str, Any]) -> bytes:
        """Returns the text of one row before any step."""
        assert self.stored
        store = self.stored.store
        with self.stored.reading():
            if moved := row["origin:read_layer"]:
                layer, place = msgspec.json.decode(moved, type=TextLayer), row["origin:read_row"]
            else:
                layers = store.get_record(table.layers, list[list[TextLayer]])
                layer, place = layers[row["origin:block"]][0], row["origin:row"]
            return bytes(layer.read(store, np.array([place]))[0].as_py())

    def decoded(self, stream: TokenStream, number: int) -> Iterator[Texts]:
        source = stream.shards[number].source
        for rows in parts_of(stream, number):
            yield self.decoder.texts(source, *tokens_of(stream, number, rows))

    def worked_out(self, stream: TokenStream, number: int, hashed: bool) -> pa.Table:
        """Returns a shard's table from what is published. Its hashes are of the published text."""
        shard, count = stream.shards[number], stream.shards[number].document_count
        files, members, records = self.files.origins(shard).columns()
        attributes = shard_attributes(self.files, shard)
        columns = dict(zip(attributes.column_names, attributes.columns, strict=True)) | {
            "source": [shard.source] * count,
            "split": [stream.split] * count,
            "tokens": np.diff(self.files.offsets(shard)),
            "origin:number": np.arange(count),
            "origin:file": files + shard.first_file,
            "origin:member": members,
            "origin:record": records,
        }
        if hashed and self.decoder.is_exact(shard.source):
            parts = [(whole_hashes(t), lengths_of(t)) for t in self.decoded(stream, number)]
            hashes, columns["bytes"] = map(np.concatenate, zip(*parts, strict=True))
            digests = pa.py_buffer(hashes.astype(">u8"))
            columns["sha256"] = pa.Array.from_buffers(pa.binary(32), count, [None, digests])
            columns["origin:text"] = columns["origin:identity"] = hashes[:, 0].astype(np.uint32)
        table = pa.table({name: pa.nulls(count) for name in SCHEMA.names} | columns)
        return table.cast(pa.schema([*SCHEMA, *list(table.schema)[len(SCHEMA) :]]))
