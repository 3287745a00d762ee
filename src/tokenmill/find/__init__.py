"""Finds documents in a dataset by their text or their id, so that they can be taken down."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from tokenmill.cleaning.redact import Redact, redacted
from tokenmill.errors import UsageError
from tokenmill.find.decoding import DocumentDecoder
from tokenmill.format.hashing import sha256
from tokenmill.format.manifest import Manifest
from tokenmill.loader.files import VersionFiles
from tokenmill.loader.stream import TokenStream
from tokenmill.machine import available_cores
from tokenmill.selectors.exclude_list import comparable
from tokenmill.stages.work_files import WorkFiles
from tokenmill.threads import prefetch_map

_SEARCHED_TOKENS = 2 << 20


class Match(Struct, frozen=True):
    version: str
    split: str
    document: int
    sha256: str | None  # Of the text as it was read, or else as it was published, if either is had.
    source: str
    file: str
    member: str | None
    record: int
    id: str | None


def find(
    folder: str, manifests: Iterable[Manifest], text: str | None, id: str | None
) -> Iterator[Match]:
    """Yields the matches of each version in order. A shard that versions share is read once."""
    if (text is None) == (id is None) or not (text or id):
        raise UsageError("Give either --text or --id, with something to look for.")
    known: dict[tuple[str, ...], list[int]] = {}
    for manifest in manifests:
        files = VersionFiles(folder, manifest, check_hashes=True, cache=None)
        decoder, work = DocumentDecoder(files), WorkFiles(folder, manifest)
        for split in manifest.splits:
            stream = TokenStream(files, split)
            search = _by_text(stream, decoder, text) if text else _by_id(stream, id or "")
            for number, shard in enumerate(stream.shards):
                key = manifest.tokenizer_sha256, shard.source, shard.path, shard.origins_path
                if key not in known:
                    known[key] = search(number)
                for row in known[key]:
                    match, names = _match(stream, number, row, decoder, work)
                    if not id or comparable(id) in names:
                        yield match


def _by_text(
    stream: TokenStream, decoder: DocumentDecoder, text: str
) -> Callable[[int], list[int]]:
    wanted = decoder.as_decoded(text)

    def search(number: int) -> list[int]:
        shard, start = stream.shards[number], stream.token_starts[number]
        offsets = stream.files.offsets(shard)

        def search_part(rows: tuple[int, int]) -> list[int]:
            bounds = offsets[rows[0] : rows[1] + 1]
            tokens = stream.tokens(start + int(bounds[0]), start + int(bounds[-1]))
            found = decoder.rows_with(wanted, shard.source, tokens, bounds - bounds[0])
            return [rows[0] + row for row in found]

        firsts = offsets.searchsorted(range(0, shard.token_count, _SEARCHED_TOKENS))
        cuts = sorted({*firsts.tolist(), shard.document_count})
        parts = prefetch_map(search_part, itertools.pairwise(cuts), available_cores())
        return [row for rows in parts for row in rows]

    return search


def _by_id(stream: TokenStream, id: str) -> Callable[[int], list[int]]:
    """Finds the documents that have this id as it would be published. With `redact`, many may."""

    def search(number: int) -> list[int]:
        shard = stream.shards[number]
        published = redacted(id, _redactions(stream.manifest, shard.source))
        origins, wanted = stream.files.origins(shard), {comparable(id), comparable(published)}
        rows = {row for row, own in enumerate(origins.ids) if own and comparable(own) in wanted}
        first = 0
        for member, count in zip(origins.member, origins.count, strict=True):
            if member and comparable(member) in wanted:  # A page's URL, or a name in an archive.
                rows.update(range(first, first + count))
            first += count
        return sorted(rows)

    return search


def _redactions(manifest: Manifest, source: str) -> list[Redact]:
    (settings,) = (found for found in manifest.recipe["sources"] if found["name"] == source)
    return [Redact(**step["redact"]) for step in settings.get("steps", ()) if "redact" in step]


def _match(
    stream: TokenStream, number: int, row: int, decoder: DocumentDecoder, work: WorkFiles
) -> tuple[Match, set[str]]:
    """Returns a match, and the names that it has as it was published and as it was read."""
    shard, document = stream.shards[number], stream.document_starts[number] + row
    text = decoder.exact_text(shard.source, stream.tokens(*stream.document_span(document)))
    origin, text_hash = stream.origin(document), None if text is None else sha256(text)
    names = {origin.member, origin.id}
    has_steps = any(s.steps for s in stream.manifest.sources if s.name == shard.source)
    if text is None or has_steps:
        first = next(n for n, other in enumerate(stream.shards) if other.source == shard.source)
        own_number = document - stream.document_starts[first]
        if as_read := work.as_read(shard.source, stream.name, own_number):
            text_hash, names = as_read.sha256, {*names, as_read.member, as_read.id}
    match = Match(stream.manifest.version, stream.name, document, text_hash, *origin[:4], origin.id)
    return match, {comparable(name) for name in names if name}
