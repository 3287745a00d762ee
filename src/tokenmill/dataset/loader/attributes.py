"""Reads the attributes of published documents. Of all the loader, only this needs pyarrow."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.manifest import ShardRecord, detail_object


def shard_attributes(files: VersionFiles, shard: ShardRecord) -> pa.Table:
    """Returns a row for each of a shard's documents, with its `id` if the source has them."""
    table = pa.table({"": pa.nulls(shard.document_count)}).select([])
    if shard.attributes_path:
        data = files.read(detail_object(shard.attributes_path))
        table = pq.ParquetFile(pa.BufferReader(data)).read()
    if ids := files.origins(shard).ids:
        return table.add_column(0, "id", pa.array(ids, pa.string()))
    return table


def common_schema(schemas: Sequence[pa.Schema]) -> pa.Schema:
    """Where an attribute's type differs between shards, it is a float if that will do, or text."""
    kinds: dict[str, set[pa.DataType]] = {}
    for column in (column for schema in schemas for column in schema):
        kinds.setdefault(column.name, set()).add(column.type)

    def common(own: set[pa.DataType]) -> pa.DataType:
        if len(own) == 1:
            return next(iter(own))
        return pa.float64() if own == {pa.int64(), pa.float64()} else pa.string()

    return pa.schema({name: common(own) for name, own in kinds.items()})


def with_schema(table: pa.Table, schema: pa.Schema) -> pa.Table:
    columns = [
        table[name].cast(kind, safe=False)
        if name in table.column_names
        else pa.nulls(len(table), kind)
        for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pa.table(columns, schema) if columns else table


def attributes_of(files: VersionFiles, shards: Sequence[ShardRecord]) -> pa.Table:
    tables = [shard_attributes(files, shard) for shard in shards]
    schema = common_schema([table.schema for table in tables])
    batches = [batch for table in tables for batch in with_schema(table, schema).to_batches()]
    return pa.Table.from_batches(batches, schema)
