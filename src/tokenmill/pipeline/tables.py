"""Writes the table `documents` as Parquet, for `query`, `find` and `diff`.

The store's private side gets a file for each shard, and files for what was dropped. The dataset
gets only the attributes of the documents that it holds.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.corpus.attributes import ID, as_published, attribute_column, concat_attributes
from tokenmill.corpus.batch import ORIGIN, flags
from tokenmill.corpus.blocks import (
    COPY_OF,
    HASH,
    LENGTH,
    READ_LAYER,
    READ_ROW,
    SIMILARITY,
    Rows,
    hashes_in,
)
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import BlockSlice, CorpusBlock, block_groups
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset.details import decode_index
from tokenmill.dataset.hashing import sha256
from tokenmill.display import counted
from tokenmill.errors import RestartBuild
from tokenmill.manage.documents import GROUP_ROWS, SCHEMA, name_hash
from tokenmill.manage.work_files import DocumentTable
from tokenmill.parallel import prefetch_map
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.encode import EncodedShard, ShardFiles
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.group import GROUPED
from tokenmill.steps.redact import Redact, redacted_column
from tokenmill.steps.running import PAST_MAX_BYTES

_ROWS_IN_A_FILE = 4  # A file of dropped documents covers this much less than other jobs do.
_SHARDS_IN_A_JOB, _DOCUMENTS_IN_A_JOB = 16, 1 << 16
_RISING = ("origin:record", "origin:row", "origin:number")
_REPEATING = ("source", "split", "dropped", "origin:file", "origin:block", "origin:read_layer")
_RARE = ("problem", COPY_OF, SIMILARITY, READ_LAYER, READ_ROW)

Columns = dict[str, pa.Array]


class WrittenTable(Struct, frozen=True):
    table: DocumentTable
    attributes: Blob | None = None  # It lies in the dataset.


class _TableJob(Job[list[WrittenTable]], frozen=True):
    stage = "publish"
    activity = "Listing documents"

    source: str
    redactions: list[Redact]

    def _columns(self, store: Store, number: int, selected: CorpusBlock, rows: Rows) -> Columns:
        block, names = selected.block, selected.block.attribute_names()
        rare = list(filter(block.holder_of, _RARE))
        found = block.read(store, HASH, LENGTH, *ORIGIN.names, *rare, *map(attribute_column, names))
        found, lengths = found.take(rows), np.asarray(found[LENGTH])[rows]
        identities = block.read_sha256(store)[rows]
        digests = pa.py_buffer(identities.astype(">u8"))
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
            "origin:identity": pa.array(identities[:, 0].astype(np.uint32)),
            **{f"origin:{name}": found[name] for name in rare},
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
    pq.write_table(table, sink, row_group_size=GROUP_ROWS, store_schema=False, **options)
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
        name: as_published(
            concat_attributes([part.get(name, pa.nulls(len(part["bytes"]))) for part in parts])
        )
        for name in names
    }


class ShardDocuments(Struct, frozen=True):
    split: str
    slices: Blob
    files: ShardFiles | None
    drops: list[tuple[int, str]]  # Each has its number in the plan, and its reason.

    def read_tokens(self, store: Store) -> NDArray[np.int64]:
        if not (files := self.files):
            return np.empty(0, np.int64)
        if (data := storage.read_if_present(url := store.url_of(files.index.path))) is None:
            raise RestartBuild(f"{url} went missing during the build.")
        if sha256(data) != files.index_sha256:
            raise store.damage_error(files.index)
        return np.diff(decode_index(data, files.tokens.size // files.token_count, url))


class ShardTablesJob(_TableJob, frozen=True):
    """Lists each shard's documents in their order, and after them any that encoding has dropped."""

    kind = "shard tables"

    dataset: str
    shards: list[ShardDocuments]

    def describe(self) -> str:
        return f"documents of {self.source}, in {counted(len(self.shards), 'shard')}"

    def run(self, store: Store) -> list[WrittenTable]:
        return [self._table_of(store, shard) for shard in self.shards]

    def _table_of(self, store: Store, shard: ShardDocuments) -> WrittenTable:
        slices = store.get_record(shard.slices, list[BlockSlice])

        def read(number: int) -> Columns:
            part = slices[number]
            return self._columns(store, number, part.selected, part.read_rows(store))

        columns = _joined(list(prefetch_map(read, range(len(slices)), store.io_concurrency)))
        tokens, count = shard.read_tokens(store), len(columns["bytes"])
        is_dropped = np.arange(count) >= len(tokens)
        if shard.drops:
            rows = [row for row, _ in shard.drops]
            order = np.append(np.delete(np.arange(count), rows), rows)
            columns = {name: column.take(order) for name, column in columns.items()}
            columns["dropped"] = pa.array([None] * len(tokens) + [why for _, why in shard.drops])
        published = _attributes_among({name: own[: len(tokens)] for name, own in columns.items()})
        columns |= {
            "split": _constant(shard.split, 1).take(
                pa.array(np.zeros(count, int), mask=is_dropped)
            ),
            "tokens": pa.array(np.pad(tokens, (0, len(shard.drops))), mask=is_dropped),
            "origin:number": pa.array(np.arange(count), mask=is_dropped),
        }
        table = self._write(store, columns, [part.selected for part in slices])
        if not published:
            return WrittenTable(table)
        data = _parquet(pa.table(published), compression="zstd")
        return WrittenTable(table, store.put_detail(self.dataset, "attributes.parquet", data))


class DroppedTableJob(_TableJob, frozen=True):
    kind = "dropped table"

    blocks: list[CorpusBlock]

    def describe(self) -> str:
        return f"dropped documents of {self.source}, in {counted(len(self.blocks), 'block')}"

    def run(self, store: Store) -> list[WrittenTable]:
        def read(number: int) -> Columns:
            reasons = self.blocks[number].read_reasons(store)
            is_hidden = pc.is_in(reasons, pa.array([None, PAST_MAX_BYTES, GROUPED], reasons.type))
            rows = np.flatnonzero(~flags(is_hidden))
            columns = self._columns(store, number, self.blocks[number], rows)
            return columns | {"dropped": reasons.take(rows)}

        columns = _joined(list(prefetch_map(read, range(len(self.blocks)), store.io_concurrency)))
        return [WrittenTable(self._write(store, columns, self.blocks))]


class Tables(NamedTuple):
    of_shards: list[WrittenTable]
    of_dropped: list[WrittenTable]


def write_tables(build: Build, selection: Selection, shards: list[EncodedShard]) -> Tables:
    groups, jobs = list(_in_groups(shards)), list[_TableJob]()
    for numbers in groups:
        source = selection.sources[shards[numbers[0]].job.plan.source]
        documents = [
            ShardDocuments(
                selection.splits[job.plan.split],
                job.plan.slices,
                result.files,
                [(drop.record, drop.reason) for drop in result.drops],
            )
            for job, result in map(shards.__getitem__, numbers)
        ]
        jobs.append(
            ShardTablesJob(source.name, source.listing.redactions(), build.recipe.name, documents)
        )
    with build.runner.stage("publish"):
        found = build.runner.map_groups([jobs, list(_jobs_for_dropped(selection))])
    of_shards, of_dropped = (list(itertools.chain.from_iterable(own)) for own in found)
    order = np.argsort([number for numbers in groups for number in numbers])
    return Tables([of_shards[place] for place in order], of_dropped)


def _in_groups(shards: list[EncodedShard]) -> Iterator[list[int]]:
    """Groups each source's shards. Their hashes end the groups, so a change moves few."""
    plans = sorted(enumerate(shard.job.plan for shard in shards), key=lambda pair: pair[1].source)
    for _, own in itertools.groupby(plans, lambda pair: pair[1].source):
        group, documents = list[int](), 0
        for number, plan in own:
            group.append(number)
            documents += plan.document_count
            is_chosen = len(group) > 1 and int(plan.documents_hash, 16) % _SHARDS_IN_A_JOB == 0
            if is_chosen or documents >= _DOCUMENTS_IN_A_JOB:
                yield group
                group, documents = [], 0
        yield from [group] if group else []


def _jobs_for_dropped(selection: Selection) -> Iterator[_TableJob]:
    for number, source in enumerate(selection.sources):
        every = selection.all_blocks_of(number)
        blocks = [own for own in every if sum(own.splits.documents.values()) < own.block.rows]
        for group in block_groups(blocks, entries=_ROWS_IN_A_FILE):
            yield DroppedTableJob(source.name, source.listing.redactions(), blocks[group])
