"""Turns the tokens of many documents back into text."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.steps.fim import USUAL_FIM_TOKENS
from tokenmill.tokenizer.spec import spec_of, token_bytes

Tokens = NDArray[Any]
_TOKENS_AT_ONCE = 2 << 20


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
        is_rearranged = self._fim_ids(source)  # Its last token then stands before the suffix.
        texts = (
            self.texts(source, tokens, bounds) if is_rearranged else self._decode(tokens, bounds)
        )
        matches = pc.match_substring(texts, wanted)
        return list(pc.indices_nonzero(matches).to_pylist())

    def _as_written(
        self, source: str, tokens: Tokens, bounds: NDArray[np.int64]
    ) -> tuple[Tokens, NDArray[np.int64]]:
        if not (markers := self._fim_ids(source)):
            return tokens, bounds
        starts = bounds
        if header := self._settings[source].get("group", {}).get("header"):
            added = (t for t in self._spec.json["added_tokens"] if header.startswith(t["content"]))
            first = max(added, key=lambda token: len(token["content"]))["id"]
            starts = np.union1d(bounds, np.flatnonzero(tokens == first))
        files = [_in_written_order(own, markers) for own in np.split(tokens, starts[1:-1])]
        return np.concatenate(files), np.cumsum([0, *map(len, files)])[starts.searchsorted(bounds)]

    def _fim_ids(self, source: str) -> list[int]:
        vocabulary = self._spec.vocabulary
        for step in self._settings[source].get("steps", ()):
            if "fim" in step:
                choices = [step["fim"]["tokens"]] if "tokens" in step["fim"] else USUAL_FIM_TOKENS
                tokens = next(tokens for tokens in choices if vocabulary.keys() >= set(tokens))
                return [vocabulary[token] for token in tokens]
        return []

    def is_exact(self, source: str) -> bool:
        """Says whether a source's tokens give back its text as it was hashed."""
        spec, settings = self._spec, self._settings[source]
        hides_markers = "parse_special_tokens" in settings and self._fim_ids(source)
        return spec.lossless and not (spec.normalizers or "chat" in settings or hides_markers)

    def texts(self, source: str, tokens: Tokens, bounds: NDArray[np.int64]) -> Texts:
        """Decodes documents without their framing, and in the order in which they were written."""
        before, after = map(len, self._manifest.roles.frame(self._manifest.framing_of(source)))
        framing = [bounds[:-1] + n for n in range(before)] + [
            bounds[1:] - 1 - n for n in range(after)
        ]
        tokens = np.delete(tokens, np.concatenate(framing)) if framing else tokens
        bounds = bounds - np.arange(len(bounds)) * (before + after)
        tokens, bounds = self._as_written(source, tokens, bounds)
        return self._decode(tokens, bounds)


def _in_written_order(tokens: Tokens, markers: list[int]) -> Tokens:
    """Undoes fill-in-the-middle. SPM is PSM with its prefix moved to the start of its middle."""
    places = np.flatnonzero(np.isin(tokens, markers))
    if tokens[places].tolist() != markers:
        return tokens
    first, second, third = places
    return np.concatenate(
        [
            tokens[:first],
            tokens[first + 1 : second],
            tokens[third + 1 :],
            tokens[second + 1 : third],
        ]
    )


def parts_of(stream: TokenStream, number: int) -> Iterator[tuple[int, int]]:
    """Divides a shard's documents into runs that are decoded at once."""
    shard = stream.shards[number]
    firsts = stream.files.offsets(shard).searchsorted(range(0, shard.token_count, _TOKENS_AT_ONCE))
    return itertools.pairwise(sorted({*firsts.tolist(), shard.document_count}))


def tokens_of(
    stream: TokenStream, number: int, rows: tuple[int, int]
) -> tuple[Tokens, NDArray[np.int64]]:
    """Returns a run of a shard's documents, with the offsets that bound each."""
    bounds = stream.files.offsets(stream.shards[number])[rows[0] : rows[1] + 1]
    start = stream.token_starts[number]
    return stream.tokens(start + int(bounds[0]), start + int(bounds[-1])), bounds - bounds[0]
