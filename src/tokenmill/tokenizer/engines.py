"""Encodes batches of documents, with gigatoken where it is known to agree with `tokenizers`.

Both engines have the same attributes. `batch_bytes` is how much text to give them at once, and
`document_limit` is the size of the largest document that they take. `may_yield_special` says
whether ordinary text could encode to a special token, so that the ids must be searched for one.
"""

import functools
import itertools
import threading
import time
import unicodedata
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, batches, buffers, texts_of
from tokenmill.tokenizer.bytelevel import GPT4_PATTERN, LETTERS, QWEN_PATTERN
from tokenmill.tokenizer.disputed import cut_between_words, disputed_rows
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

# gigatoken's word cache has no bound. It grows by at most 130 MB for each second of work.
_RENEW_AFTER_SECONDS = 2.0
PROVEN_PATTERNS = (GPT4_PATTERN, QWEN_PATTERN)
_PROBE = "It's 12345, WE'LL see:\r\n\n\t  naïve 東京 🙂 (x_y)  \n    z   "
_this_thread = threading.local()


class EncodedBatch(NamedTuple):
    """The ids of some documents. Document k has those from `offsets[k]` up to `offsets[k + 1]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]

    def by_document(self) -> list[NDArray[np.uint32]]:
        return [self.ids[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]


class UncuttableDocument(Exception):
    """A document needs the reference, and cannot be cut into pieces that are small enough."""


class ReferenceEngine:
    """Encodes with `tokenizers`, which needs over 100 bytes of memory for each byte of a batch."""

    batch_bytes = 1 << 20
    document_limit = 32 * 10**6
    may_yield_special = True

    def __init__(self, spec: TokenizerSpec) -> None:
        self._spec = spec

    def encode(self, texts: Texts, parallel: bool) -> EncodedBatch:
        strings = [text.decode() for text in texts.to_pylist()]
        encoded = self._spec.encode(strings)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encoded)
        return EncodedBatch(np.fromiter(ids, np.uint32, offsets[-1]), offsets)


class GigatokenEngine:
    """Encodes with gigatoken, which reads Arrow's buffers in place.

    The text around a character that the two engines split differently goes to the reference.
    """

    batch_bytes = 4 << 20
    document_limit = 2**31 - 3  # An index can hold no more, and extract has a lower limit.

    def __init__(self, spec: TokenizerSpec) -> None:
        import gigatoken

        self._spec = spec
        file, self.may_yield_special = _for_gigatoken(spec)
        self._encoder = gigatoken.Tokenizer.from_json(file)
        self.seconds_used = 0.0

    def encode(self, texts: Texts, parallel: bool) -> EncodedBatch:
        if self._spec.normalizers:
            texts = normalized(self._spec, texts)
        if not len(rows := disputed_rows(texts)):
            return self.encode_unchecked(texts, parallel)
        added = [token["content"].encode() for token in self._spec.plain_added]
        documents = [[text] for text in texts.to_pylist()]
        for row in rows:
            documents[row] = list(cut_between_words(documents[row][0], added))
        ids = self._encode_pieces(list(itertools.chain.from_iterable(documents)), parallel)
        offsets = np.cumsum([0, *map(len, ids)], dtype=np.int64)
        return EncodedBatch(np.concatenate(ids), offsets[np.cumsum([0, *map(len, documents)])])

    def _encode_pieces(self, pieces: Sequence[bytes], parallel: bool) -> list[NDArray[np.uint32]]:
        """Returns each piece's ids, from the reference if it has a disputed character."""
        reference, texts = ReferenceEngine(self._spec), texts_of(pieces)
        rows = disputed_rows(texts).tolist()
        if max(len(pieces[row]) for row in rows) > reference.document_limit:
            raise UncuttableDocument
        ids = self.encode_unchecked(texts, parallel).by_document()
        parts = batches(texts_of([pieces[row] for row in rows]), reference.batch_bytes)
        right = (
            found for part in parts for found in reference.encode(part, parallel).by_document()
        )
        for row, found in zip(rows, right, strict=True):
            ids[row] = found
        return ids

    def encode_unchecked(self, texts: Texts, parallel: bool) -> EncodedBatch:
        """Returns gigatoken's own ids for normalized text, whatever characters that has."""
        import awkward as ak

        data, offsets = buffers(texts)
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets),
            ak.contents.NumpyArray(data, parameters={"__array__": "byte"}),
            parameters={"__array__": "bytestring"},
        )
        started = time.monotonic()
        layout = self._encoder.encode_batch(ak.Array(strings), parallel=parallel).layout
        self.seconds_used += time.monotonic() - started
        return EncodedBatch(np.asarray(layout.content.data), np.asarray(layout.offsets, np.int64))


def engine(file: bytes) -> GigatokenEngine | ReferenceEngine:
    """Returns this thread's engine for a tokenizer.json. Call it for each batch, to renew it."""
    if fallback_reason(file):
        return ReferenceEngine(spec_of(file))
    is_cached = getattr(_this_thread, "file", None) == file
    if not is_cached or _this_thread.engine.seconds_used > _RENEW_AFTER_SECONDS:
        _this_thread.file = _this_thread.engine = None  # This frees the old one's memory first.
        _this_thread.engine, _this_thread.file = GigatokenEngine(spec_of(file)), file
    cached: GigatokenEngine = _this_thread.engine
    return cached


@functools.cache
def engine_versions() -> dict[str, str]:
    return {name: version(name) for name in ("gigatoken", "tokenizers")}


@functools.lru_cache(maxsize=4)
def fallback_reason(file: bytes) -> str | None:
    """Returns why gigatoken cannot encode for a tokenizer.json, or None if it can.

    The reason completes a sentence that ends in "because". gigatoken accepts more tokenizers than
    it gets right, so only the kinds that are known to agree are let through.
    """
    spec = spec_of(file)
    if spec.model["type"] != "BPE":
        return f"it is a {spec.model['type']} model"
    if len(spec.lacking_bytes):
        return "its vocabulary lacks some bytes"
    if not (spec.lossless and _is_proven_split(spec.splitters)):
        return "of its normalizer or pre-tokenizer"
    if any(_may_overlap_special(token, spec) for token in spec.plain_added):
        return "of its added tokens"
    added = [token["content"] for token in spec.plain_added]
    probe = texts_of([" ".join([_PROBE, *spec.special, *added]).encode()])
    try:
        encoded = GigatokenEngine(spec).encode(probe, parallel=False)
    except (RuntimeError, ValueError):
        return "gigatoken does not support it"
    if not np.array_equal(encoded.ids, ReferenceEngine(spec).encode(probe, parallel=False).ids):
        return "gigatoken gives it other ids"
    return None


def _is_proven_split(splitters: list[dict[str, Any]]) -> bool:
    """Says whether a pre-tokenizer is that of GPT-2, GPT-4 or Qwen, on which the engines agree."""
    match splitters:
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False},
        ]:
            return regex in PROVEN_PATTERNS
    return False


def _may_overlap_special(token: dict[str, Any], spec: TokenizerSpec) -> bool:
    """Says whether an added token could match differently once the special ones are taken out."""
    text = token["content"]
    tails = (special[at:] for special in spec.special for at in range(len(special)))
    return token["single_word"] or any(t.startswith(text) or text.startswith(t) for t in tails)


@functools.lru_cache(maxsize=4)
def _for_gigatoken(spec: TokenizerSpec) -> tuple[str, bool]:
    """Returns the tokenizer.json to give gigatoken, and whether it can yield a special id.

    The special tokens are left out, so that their spellings are ordinary text. The normalizer is
    left out because gigatoken's NFC differs from that of `tokenizers`.
    """
    changes = {"added_tokens": spec.plain_added, "normalizer": None, "post_processor": None}
    return msgspec.json.encode(spec.json | changes).decode(), _can_spell_special(spec)


def _can_spell_special(spec: TokenizerSpec) -> bool:
    """Says whether the BPE model can reach a special token from ordinary text."""
    if spec.model["ignore_merges"]:
        return not spec.special.keys().isdisjoint(spec.model["vocab"])
    spelled = itertools.chain(LETTERS.values(), map("".join, spec.model["merges"]))
    return not spec.special.keys().isdisjoint(spelled)


def normalized(spec: TokenizerSpec, texts: Texts) -> Texts:
    """Applies NFC or NFKC with `tokenizers`. That is slow, so lines that are normal are skipped."""
    form: Any = spec.normalizers[0]

    def normalize_document(document: bytes) -> bytes:
        if document.isascii():
            return document
        lines = document.decode().split("\n")
        return "\n".join(
            line if unicodedata.is_normalized(form, line) else spec.normalize(line)
            for line in lines
        ).encode()

    return texts_of([normalize_document(document) for document in texts.to_pylist()])


def lost_bytes(spec: TokenizerSpec, texts: Texts) -> int:
    """Returns how many bytes of these texts the model leaves out, having no token for them."""
    if not spec.drops_text:
        return 0
    if spec.byte_level and not spec.normalizers:
        return int(np.bincount(buffers(texts)[0], minlength=256)[spec.lacking_bytes].sum())
    lost = 0
    splitter = spec.reference.pre_tokenizer
    for document in texts.to_pylist():
        text = spec.normalize(document.decode())
        if splitter:
            text = "".join(piece for piece, _ in splitter.pre_tokenize_str(text))
        unknown = "".join(letter for letter in text if letter not in spec.vocabulary)
        lost += len(unknown if spec.byte_level else unknown.encode())
    return lost
