"""Finds documents by their text or their id: to take them down, or to learn why they are gone."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct

from tokenmill.corpus.batch import flags
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.errors import UsageError
from tokenmill.manage.decoding import parts_of, tokens_of
from tokenmill.manage.documents import SCHEMA, VersionDocuments, name_hash
from tokenmill.manage.recorded import recorded_redactions
from tokenmill.parallel import available_cores, prefetch_map
from tokenmill.steps.exclude.takedowns import comparable
from tokenmill.steps.redact import redacted


class Match(Struct, frozen=True):
    dataset: str
    version: str
    split: str
    document: int
    sha256: str | None  # Of the text as it was read, or else as it was published, if either is had.
    source: str
    file: str
    member: str | None
    record: int
    id: str | None


class DroppedMatch(Struct, frozen=True):
    dataset: str
    version: str
    dropped: str
    sha256: str | None
    source: str
    file: str
    member: str | None
    record: int
    id: str | None
    attributes: dict[str, Any]


def find(
    versions: Iterable[tuple[str, Manifest]], text: str | None, id: str | None
) -> Iterator[Match | DroppedMatch]:
    """Yields the matches of each version in order. A shard that versions share is read once."""
    if (text is None) == (id is None) or not (text or id):
        raise UsageError("Give either --text or --id, with something to look for.")
    known: dict[tuple[str, ...], list[int]] = {}
    for folder, manifest in versions:
        documents = VersionDocuments(folder, manifest)
        for stream in documents.streams():
            search = _by_text(documents, stream, text) if text else _by_id(stream, id or "")
            for number, shard in enumerate(stream.shards):
                names = (id and _as_published(id, manifest, shard.source)) or ()
                key = (
                    manifest.tokenizer_sha256,
                    shard.source,
                    shard.path,
                    shard.origins_path,
                    *names,
                )
                if key not in known:
                    known[key] = search(number)
                yield from _matches(documents, stream, number, known[key], id)
        yield from _dropped_matches(documents, text, id)


def _by_text(
    documents: VersionDocuments, stream: TokenStream, text: str
) -> Callable[[int], list[int]]:
    wanted = documents.decoder.as_decoded(text)

    def search(number: int) -> list[int]:
        def search_part(rows: tuple[int, int]) -> list[int]:
            source = stream.shards[number].source
            found = documents.decoder.rows_with(wanted, source, *tokens_of(stream, number, rows))
            return [rows[0] + row for row in found]

        parts = prefetch_map(search_part, parts_of(stream, number), available_cores())
        return [row for rows in parts for row in rows]

    return search


def _by_id(stream: TokenStream, id: str) -> Callable[[int], list[int]]:
    """Finds the documents that have this id as it would be published. With `redact`, many may."""

    def search(number: int) -> list[int]:
        shard = stream.shards[number]
        origins = stream.files.origins(shard)
        wanted = _as_published(id, stream.manifest, shard.source)
        rows = {row for row, own in enumerate(origins.ids) if own and comparable(own) in wanted}
        first = 0
        for member, count in zip(origins.member, origins.count, strict=True):
            if member and comparable(member) in wanted:  # A page's URL, or a name in an archive.
                rows.update(range(first, first + count))
            first += count
        return sorted(rows)

    return search


def _as_published(id: str, manifest: Manifest, source: str) -> list[str]:
    return [comparable(id), comparable(redacted(id, recorded_redactions(manifest, source)))]


def _has_name(id: str, published: Iterable[str | None], before_redact: list[int] | None) -> bool:
    is_published = comparable(id) in (comparable(name) for name in published if name)
    return is_published or name_hash(id) in (before_redact or ())


def _matches(
    documents: VersionDocuments, stream: TokenStream, number: int, rows: list[int], id: str | None
) -> Iterator[Match]:
    manifest, source = documents.manifest, stream.shards[number].source
    table = documents.table_of(stream, number) if rows else None
    stored = documents.read(table, "sha256", "origin:names").take(rows).to_pylist() if table else []
    for place, row in enumerate(rows):
        document = stream.document_starts[number] + row
        origin, text_hash, names = stream.origin(document), None, None
        if stored:
            text_hash, names = stored[place]["sha256"].hex(), stored[place]["origin:names"]
        elif documents.decoder.is_exact(source):
            text = documents.decoder.texts(source, *tokens_of(stream, number, (row, row + 1)))
            text_hash = sha256(text[0].as_py())
        if not id or _has_name(id, (origin.member, origin.id), names):
            where = manifest.name, manifest.version, stream.name, document
            yield Match(*where, text_hash, *origin[:4], origin.id)


def _dropped_matches(
    documents: VersionDocuments, text: str | None, id: str | None
) -> Iterator[DroppedMatch]:
    manifest = documents.manifest
    for table in documents.with_dropped:
        rows = documents.read(table)
        rows = rows.filter(rows["dropped"].is_valid())
        if text:
            texts = documents.read_texts(table, rows)
            found = np.concatenate([flags(pc.match_substring(own, text.encode())) for own in texts])
        else:
            wanted = _as_published(id or "", manifest, table.source)
            found = _is_among(rows["id"], wanted) | _is_among(rows["origin:member"], wanted)
        files = manifest.source(table.source).files
        for row in rows.filter(found).to_pylist():
            if not id or _has_name(id, (row["origin:member"], row["id"]), row["origin:names"]):
                yield DroppedMatch(
                    dataset=manifest.name,
                    version=manifest.version,
                    dropped=row["dropped"],
                    sha256=row["sha256"] and row["sha256"].hex(),
                    source=table.source,
                    file=files[row["origin:file"]].path,
                    member=row["origin:member"],
                    record=row["origin:record"],
                    id=row["id"],
                    attributes={
                        n: v for n, v in row.items() if n not in SCHEMA.names and v is not None
                    },
                )


def _is_among(names: pa.ChunkedArray, wanted: list[str]) -> np.ndarray:
    return np.array([bool(name) and comparable(name) in wanted for name in names.to_pylist()], bool)
