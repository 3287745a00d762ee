"""Finds documents in a dataset by their text or their id, so that they can be taken down."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.manage.work_files import WorkFiles
from tokenmill.parallel import available_cores, prefetch_map
from tokenmill.steps.exclude.takedowns import comparable
from tokenmill.steps.fim import USUAL_FIM_TOKENS
from tokenmill.steps.redact import Redact, redacted
from tokenmill.tokenizer.spec import spec_of, token_bytes

Tokens = NDArray[Any]


class DocumentDecoder:
    def __init__(self, files: VersionFiles) -> None:
        self._manifest = files.manifest
        self._spec = spec_of(files.tokenizer_file())
        self._settings = {source["name"]: source for source in files.manifest.recipe["sources"]}
        self._table = self._bytes_of_each_token() if self._spec.byte_level else None

    def _bytes_of_each_token(self) -> Texts:
        table = [b""] * self._spec.vocab_size
        for token, number in self._spec.vocabulary.items():
            table[number] = token_bytes(token) or b""
        for added in self._spec.json["added_tokens"]:
            table[added["id"]] = added["content"].encode()
        return texts_of(table)

    def _decode(self, tokens: Tokens, bounds: NDArray[np.int64]) -> Texts:
        if self._table is None:
            documents = [part.tolist() for part in np.split(tokens, bounds[1:-1])]
            texts = self._spec.reference.decode_batch(documents, skip_special_tokens=False)
            return texts_of([text.encode() for text in texts])
        indices = pa.Array.from_buffers(
            pa.int32(), len(tokens), [None, pa.py_buffer(tokens.astype(np.int32))]
        )
        data, offsets = buffers(self._table.take(indices))
        parts = [None, pa.py_buffer(offsets[bounds]), pa.py_buffer(data)]
        return pa.Array.from_buffers(pa.large_binary(), len(bounds) - 1, parts)

    def as_decoded(self, text: str) -> bytes:
        """Returns a text as it would come back from the tokenizer, as in lower case for BERT."""
        if any("\ud800" <= letter <= "\udfff" for letter in text):
            raise UsageError(f"{quoted(text)} is not valid text. Check the terminal's encoding.")
        ids = np.array(self._spec.encode([text])[0].ids, np.uint32)
        decoded: bytes = self._decode(ids, np.array([0, len(ids)]))[0].as_py()
        if not (decoded := decoded if text[0].isspace() else decoded.lstrip(b" ")):
            raise UsageError(f"The tokenizer keeps nothing of {quoted(text)}. Look for other text.")
        return decoded

    def rows_with(
        self, wanted: bytes, source: str, tokens: Tokens, bounds: NDArray[np.int64]
    ) -> list[int]:
        """Returns the rows of these documents that hold a text."""
        if markers := self._fim_ids(source):
            documents = [_in_written_order(d, markers) for d in np.split(tokens, bounds[1:-1])]
            tokens, bounds = np.concatenate(documents), np.cumsum([0, *map(len, documents)])
        matches = pc.match_substring(self._decode(tokens, bounds), wanted)
        return list(pc.indices_nonzero(matches).to_pylist())

    def _fim_ids(self, source: str) -> list[int]:
        vocabulary = self._spec.vocabulary
        for step in self._settings[source].get("steps", ()):
            if "fim" in step:
                choices = [step["fim"]["tokens"]] if "tokens" in step["fim"] else USUAL_FIM_TOKENS
                tokens = next(tokens for tokens in choices if vocabulary.keys() >= set(tokens))
                return [vocabulary[token] for token in tokens]
        return []

    def exact_text(self, source: str, tokens: Tokens) -> bytes | None:
        """Returns a document's text as it was hashed, or None if its tokens may not tell."""
        spec = self._spec
        if not spec.lossless or spec.normalizers or "chat" in self._settings[source]:
            return None
        before, after = self._manifest.roles.frame(self._manifest.framing)
        tokens = tokens[len(before) : len(tokens) - len(after)]
        if markers := self._fim_ids(source):
            if "parse_special_tokens" in self._settings[source]:
                return None
            tokens = _in_written_order(tokens, markers)
        return bytes(self._decode(tokens, np.array([0, len(tokens)]))[0].as_py())


def _in_written_order(tokens: Tokens, markers: list[int]) -> Tokens:
    """Undoes fill-in-the-middle. SPM is PSM with its prefix moved to the start of its middle."""
    places = np.flatnonzero(np.isin(tokens, markers))
    if tokens[places].tolist() != markers:
        return tokens
    first, second, third = places
    return np.concatenate(
        [tokens[first + 1 : second], tokens[third + 1 :], tokens[second + 1 : third]]
    )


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
