"""The table `documents` of a version, which has a row for each record, kept or dropped.

A build leaves it on the store's private side. Without that, as in a copy of the dataset, the rows
of the published documents are worked out from the dataset itself.
"""

from collections.abc import Iterator
from functools import cached_property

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
        "origin:names": pa.list_(pa.uint64()),  # With `redact`, its id and member before that.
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
        with self.stored.reading():
            layers = store.get_record(table.layers, list[list[TextLayer]])
            for own in np.split(np.arange(len(rows)), np.flatnonzero(np.diff(blocks)) + 1):
                yield (
                    read_layers(store, layers[blocks[own[0]]], places[own])
                    if len(own)
                    else texts_of([])
                )

    def decoded(self, stream: TokenStream, number: int) -> Iterator[Texts]:
        source = stream.shards[number].source
        for rows in parts_of(stream, number):
            yield self.decoder.texts(source, *tokens_of(stream, number, rows))

    def worked_out(self, stream: TokenStream, number: int) -> pa.Table:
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
        if self.decoder.is_exact(shard.source):
            parts = [(whole_hashes(t), lengths_of(t)) for t in self.decoded(stream, number)]
            hashes, columns["bytes"] = map(np.concatenate, zip(*parts, strict=True))
            digests = pa.py_buffer(hashes.astype(">u8"))
            columns["sha256"] = pa.Array.from_buffers(pa.binary(32), count, [None, digests])
            columns["origin:text"] = hashes[:, 0].astype(np.uint32)
        table = pa.table({name: pa.nulls(count) for name in SCHEMA.names} | columns)
        return table.cast(pa.schema([*SCHEMA, *list(table.schema)[len(SCHEMA) :]]))
