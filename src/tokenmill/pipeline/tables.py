"""Writes the table `documents` as Parquet, for `query`, `find` and `diff`.

The store's private side gets a file for each shard, and files for what was dropped. The dataset
gets only the attributes of the documents that it holds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.attributes import ID, attribute_column, concat_attributes
from tokenmill.corpus.batch import ORIGIN, flags
from tokenmill.corpus.blocks import HASH, LENGTH, Rows, hashes_in
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import BlockSlice, CorpusBlock, block_groups
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset.details import decode_index
from tokenmill.dataset.hashing import sha256
from tokenmill.display import counted
from tokenmill.manage.documents import SCHEMA, name_hash
from tokenmill.manage.work_files import DocumentTable
from tokenmill.parallel import prefetch_map
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodedShard, ShardFiles
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.redact import Redact, redacted_column
from tokenmill.steps.running import PAST_MAX_BYTES

_ROWS_IN_A_FILE = 4  # A file of dropped documents covers this much less than other jobs do.
_RISING = ("origin:record", "origin:row", "origin:number")
_REPEATING = ("source", "split", "dropped", "origin:file", "origin:block")

Columns = dict[str, pa.Array]


class WrittenTable(Struct, frozen=True):
    table: DocumentTable
    attributes: Blob | None = None  # It lies in the dataset.


class _TableJob(Job[WrittenTable], frozen=True):
    stage = "publish"
    activity = "Listing documents"

    source: str
    redactions: list[Redact]

    def _columns(self, store: Store, number: int, selected: CorpusBlock, rows: Rows) -> Columns:
        block, names = selected.block, selected.block.attribute_names()
        found = block.read(store, HASH, LENGTH, *ORIGIN.names, *map(attribute_column, names))
        found, lengths = found.take(rows), np.asarray(found[LENGTH])[rows]
        digests = pa.py_buffer(block.read_sha256(store)[rows].astype(">u8"))
        has_text = pa.py_buffer(np.packbits(lengths > 0, bitorder="little"))
        columns = {name: found[attribute_column(name)] for name in names}
        columns["origin:member"] = found["member"]
        if self.redactions:  # `find` must still tell the names apart that now look alike.
            own = (columns[name].to_pylist() for name in (ID, "origin:member") if name in columns)
            hashes = [[name_hash(name) for name in both if name] for both in zip(*own, strict=True)]
            columns["origin:names"] = pa.array(hashes, SCHEMA.field("origin:names").type)
        return {name: redacted_column(own, self.redactions) for name, own in columns.items()} | {
            "sha256": pa.Array.from_buffers(pa.binary(32), len(rows), [has_text, digests]),
            "bytes": pa.array(lengths.astype(np.int64)),
            "origin:file": pc.add(found["file"], pa.scalar(selected.first_file, pa.int32())),
            "origin:record": found["record"],
            "origin:block": pa.array(np.full(len(rows), number, np.int32)),
            "origin:row": pa.array(rows.astype(np.int32)),
            "origin:text": pa.array(hashes_in(found[HASH])[:, 0].astype(np.uint32)),
        }

    def _write(self, store: Store, columns: Columns, blocks: list[CorpusBlock]) -> DocumentTable:
        count = len(columns["bytes"])
        columns = columns | {"source": _constant(self.source, count)}
        given = {name: own for name, own in columns.items() if own.type != pa.null()}
        own = {f.name: given.get(f.name, pa.nulls(count, f.type)) for f in SCHEMA}
        table = pa.table(own | _attributes_among(columns))
        options = {
            "use_dictionary": [*_REPEATING, *_attributes_among(columns, texts_only=True)],
            "column_encoding": dict.fromkeys((*_RISING, "bytes", "tokens"), "DELTA_BINARY_PACKED"),
            "compression": "lz4",
            "write_statistics": False,
        }
        layers = store.put_record([selected.block.layers for selected in blocks])
        return DocumentTable(store.put(_parquet(table, **options)), layers, self.source)


def _constant(text: str, count: int) -> pa.Array:
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


def _parquet(table: pa.Table, **options: object) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=1 << 17, store_schema=False, **options)
    return bytes(sink.getvalue())


def _attributes_among(columns: Columns, texts_only: bool = False) -> Columns:
    return {
        name: column
        for name, column in sorted(columns.items())
        if name not in SCHEMA.names and column.null_count < len(column)
        if not texts_only or column.type == pa.large_string()
    }


def _joined(parts: Sequence[Columns]) -> Columns:
    names = dict.fromkeys(name for part in parts for name in part)
    return {
        name: concat_attributes([part.get(name, pa.nulls(len(part["bytes"]))) for part in parts])
        for name in names
    }


class ShardTableJob(_TableJob, frozen=True):
    """Lists a shard's documents in their order, and after them any that encoding has dropped."""

    kind = "shard table"

    dataset: str
    split: str
    slices: list[BlockSlice]
    files: ShardFiles | None
    drops: list[tuple[int, str]]

    def describe(self) -> str:
        return f"documents of {self.source}/{self.split}"

    def run(self, store: Store) -> WrittenTable:
        def read(number: int) -> Columns:
            part = self.slices[number]
            return self._columns(store, number, part.selected, part.read_rows(store))

        columns = _joined(list(prefetch_map(read, range(len(self.slices)), store.io_concurrency)))
        tokens, count = self._tokens(store), len(columns["bytes"])
        is_dropped = np.arange(count) >= len(tokens)
        if self.drops:
            rows = [row for row, _ in self.drops]
            order = np.append(np.delete(np.arange(count), rows), rows)
            columns = {name: column.take(order) for name, column in columns.items()}
            columns["dropped"] = pa.array([None] * len(tokens) + [why for _, why in self.drops])
        published = _attributes_among({name: own[: len(tokens)] for name, own in columns.items()})
        columns |= {
            "split": _constant(self.split, 1).take(pa.array(np.zeros(count, int), mask=is_dropped)),
            "tokens": pa.array(np.pad(tokens, (0, len(self.drops))), mask=is_dropped),
            "origin:number": pa.array(np.arange(count), mask=is_dropped),
        }
        table = self._write(store, columns, [part.selected for part in self.slices])
        if not published:
            return WrittenTable(table)
        data = _parquet(pa.table(published), compression="zstd")
        return WrittenTable(table, store.put_detail(self.dataset, "attributes.parquet", data))

    def _tokens(self, store: Store) -> np.ndarray:
        if not (files := self.files):
            return np.empty(0, np.int64)
        data = storage.read_if_present(url := store.url_of(files.index.path)) or b""
        if sha256(data) != files.index_sha256:
            raise store.damage_error(files.index)
        return np.diff(decode_index(data, files.tokens.size // files.token_count, url))


class DroppedTableJob(_TableJob, frozen=True):
    kind = "dropped table"

    blocks: list[CorpusBlock]

    def describe(self) -> str:
        return f"dropped documents of {self.source}, in {counted(len(self.blocks), 'block')}"

    def run(self, store: Store) -> WrittenTable:
        def read(number: int) -> Columns:
            reasons = self.blocks[number].read_reasons(store)
            rows = np.flatnonzero(flags(pc.not_equal(reasons, PAST_MAX_BYTES)))
            columns = self._columns(store, number, self.blocks[number], rows)
            return columns | {"dropped": reasons.take(rows)}

        columns = _joined(list(prefetch_map(read, range(len(self.blocks)), store.io_concurrency)))
        return WrittenTable(self._write(store, columns, self.blocks))


class Tables(NamedTuple):
    of_shards: list[WrittenTable]
    of_dropped: list[WrittenTable]


def write_tables(build: Build, selection: Selection, shards: list[EncodedShard]) -> Tables:
    def job_for(shard: EncodedShard) -> _TableJob:
        plan, source = shard.job.plan, selection.sources[shard.job.plan.source]
        return ShardTableJob(
            source=source.name,
            redactions=source.listing.redactions(),
            dataset=build.recipe.name,
            split=selection.splits[plan.split],
            slices=plan.slices,
            files=shard.result.files,
            drops=[(drop.record, drop.reason) for drop in shard.result.drops],
        )

    with build.runner.stage("publish"):
        jobs = [list(map(job_for, shards)), list(_jobs_for_dropped(selection))]
        return Tables(*build.runner.map_groups(jobs))


def _jobs_for_dropped(selection: Selection) -> Iterator[_TableJob]:
    for number, source in enumerate(selection.sources):
        every = selection.all_blocks_of(number)
        blocks = [own for own in every if sum(own.splits.documents.values()) < own.block.rows]
        for group in block_groups(blocks, entries=_ROWS_IN_A_FILE):
            yield DroppedTableJob(source.name, source.listing.redactions(), blocks[group])
