"""Writes the cleaned text of each split as Parquet, with its ids and its attributes."""

import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill import progress
from tokenmill.corpus.texts import Texts
from tokenmill.dataset.loader.attributes import common_schema, shard_attributes, with_schema
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.display import quoted
from tokenmill.errors import DatasetError
from tokenmill.manage.documents import VersionDocuments
from tokenmill.manage.export.formats import exported_names
from tokenmill.manage.export.source import ExportSource
from tokenmill.web.card import card

FILE_BYTES = 500 * 10**6
_FIRST = pa.schema({"text": pa.string(), "id": pa.string(), "source": pa.string()})
_LOADING = """\
from datasets import load_dataset

dataset = load_dataset("path/of/this/folder")"""


def text(source: ExportSource, folder: Path) -> None:
    files, manifest = source.files, source.files.manifest
    documents = VersionDocuments(files.folder, manifest)
    schemas = (shard_attributes(files, shard).schema for shard in manifest.shards())
    schema = common_schema([_FIRST, *schemas])  # Every split needs the same columns.
    (folder / "README.md").write_text(card(manifest, _LOADING), "utf-8")
    (folder / "data").mkdir()
    for split, name in exported_names(source, lambda split: re.sub(r"\W", "_", split)).items():
        stream = TokenStream(files, split)
        groups = _in_files(stream)
        for number, shards in enumerate(groups):
            path = folder / "data" / f"{name}-{number:05}-of-{len(groups):05}.parquet"
            with pq.ParquetWriter(path, schema, compression="zstd") as writer:
                for table in (table for n in shards for table in _tables(documents, stream, n)):
                    writer.write_table(with_schema(table, schema))


def _in_files(stream: TokenStream) -> list[list[int]]:
    groups, size = list[list[int]](), FILE_BYTES
    for number, shard in enumerate(stream.shards):
        if size >= FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(number)
        size += shard.text_bytes
    return groups


def _tables(documents: VersionDocuments, stream: TokenStream, number: int) -> Iterator[pa.Table]:
    shard, start = stream.shards[number], 0
    attributes = shard_attributes(documents.files, shard)
    for texts in _texts(documents, stream, number):
        own = attributes.slice(start, len(texts))
        columns = {"text": texts.view(pa.large_string()), "source": [shard.source] * len(texts)}
        yield pa.table(columns | dict(zip(own.column_names, own.columns, strict=True)))
        start += len(texts)
    progress.advance(shard.token_count * stream.token_size)


def _texts(documents: VersionDocuments, stream: TokenStream, number: int) -> Iterator[Texts]:
    """A chat comes as its template wrote it. Other text is exact, whatever the tokenizer."""
    shard = stream.shards[number]
    if documents.decoder.is_exact(shard.source) or documents.manifest.source(shard.source).framing:
        return documents.decoded(stream, number)
    if table := documents.table_of(stream, number):
        rows = documents.read(table, "origin:block", "origin:row")
        return documents.read_texts(table, rows.slice(0, shard.document_count))
    raise DatasetError(
        f"The tokens of source {quoted(shard.source)} do not give back its exact text, and the "
        "store's work files are not here. Build the dataset again, and export it from that store."
    )
