"""Encodes batches of documents, with gigatoken where it is known to agree with `tokenizers`.

Both engines have the same attributes. `batch_bytes` is how much text to give them at once, and
`document_limit` is the size of the largest document that they take. `may_yield_special` says
whether ordinary text could encode to a special token, so that the ids must be searched for one.
"""

import functools
import itertools
import re
import threading
import time
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, batches, buffers, texts_of, with_replaced
from tokenmill.tokenizer.engines.fast_path import (
    NoFastPath,
    cut_between_words,
    disputed_rows,
    fast_path_for,
)
from tokenmill.tokenizer.preparing import lacking_byte_counts, normalization_changes, normalized
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

_MAX_GROWTH = 256 << 20
_MIN_SECONDS_OF_USE = 2.0  # In less time than this, the cache cannot have grown by that much.
_PROBE = "It's 12345, WE'LL see:\r\n\n\t  naïve 東京 🙂 (x_y)  \n    z   "
_this_thread = threading.local()
_deciding = threading.Lock()


class EncodedBatch(NamedTuple):
    """The ids of some documents. Document k has those from `offsets[k]` up to `offsets[k + 1]`."""

    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]

    def by_document(self) -> list[NDArray[np.uint32]]:
        return [self.ids[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist())]

    def with_inserted(self, documents: Mapping[int, NDArray[np.uint32]]) -> "EncodedBatch":
        """Gives some of its empty documents their ids."""
        if not documents:
            return self
        rows, lengths = sorted(documents), np.diff(self.offsets, prepend=0)
        first, *between = np.split(self.ids, self.offsets[rows])
        parts = [first]
        for row, following in zip(rows, between, strict=True):
            parts += [documents[row], following]
            lengths[row + 1] = len(documents[row])
        return EncodedBatch(np.concatenate(parts), np.cumsum(lengths))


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

    The reference gets the text around a character that the two engines treat differently, and any
    document in which normalizing makes or breaks an added token.
    """

    batch_bytes = 4 << 20
    document_limit = 2**31 - 3  # An index can hold no more, and extract has a lower limit.

    def __init__(self, spec: TokenizerSpec) -> None:
        import gigatoken

        self._spec, self._reference = spec, ReferenceEngine(spec)
        file, self.may_yield_special, self._digit_cuts = fast_path_for(spec)
        self._encoder = gigatoken.Tokenizer.from_json(file)
        self._seconds_used, self._memory_at_start = 0.0, _resident_bytes()

    def is_worn_out(self) -> bool:
        """Says whether a new engine should replace it, since its cache of words has no bound.

        gigatoken does not tell the cache's size, so the growth of the process stands for it.
        """
        is_old_enough = self._seconds_used > _MIN_SECONDS_OF_USE
        return is_old_enough and _resident_bytes() - self._memory_at_start > _MAX_GROWTH

    def encode(self, texts: Texts, parallel: bool) -> EncodedBatch:
        if not self._spec.byte_level:  # Its words end at spaces, on which the engines agree.
            return self.encode_unchecked(texts, parallel)
        changes = normalization_changes(self._spec, texts) if self._spec.normalizers else {}
        redone = {}
        for row, normal in changes.items():
            if self._moves_added_token(text := texts[row].as_py(), normal):
                redone[row] = self._by_reference([text])[0]
        texts = with_replaced(texts, changes)
        if rows := [row for row in self._disputed_rows(texts) if row not in redone]:
            found = self._encode_in_pieces([texts[row].as_py() for row in rows], parallel)
            redone.update(zip(rows, found.by_document(), strict=True))
        return self._encode_others(texts, redone, parallel)

    def _encode_others(
        self, texts: Texts, done: Mapping[int, NDArray[np.uint32]], parallel: bool
    ) -> EncodedBatch:
        others = with_replaced(texts, dict.fromkeys(done, b""))
        return self.encode_unchecked(others, parallel).with_inserted(done)

    def _moves_added_token(self, text: bytes, normal: bytes) -> bool:
        """Says whether the added tokens that are not normalized lie elsewhere in `normal`."""
        if (tokens := _raw_added_tokens(self._spec)) is None:
            return False
        before, after = tokens.split(text), tokens.split(normal)
        if len(before) == len(after) == 1:
            return False
        return list(normalized(self._spec, texts_of(before)).to_pylist()) != after

    def _disputed_rows(self, texts: Texts) -> list[int]:
        lacking = np.flatnonzero(lacking_byte_counts(self._spec, texts))
        return sorted({*disputed_rows(texts).tolist(), *lacking.tolist()})

    def _encode_in_pieces(self, documents: Sequence[bytes], parallel: bool) -> EncodedBatch:
        added = [token["content"].encode() for token in self._spec.plain_added]
        cut = [list(cut_between_words(document, added)) for document in documents]
        pieces = list(itertools.chain.from_iterable(cut))
        rows = self._disputed_rows(texts := texts_of(pieces))
        redone = dict(zip(rows, self._by_reference([pieces[row] for row in rows]), strict=True))
        ids, offsets = self._encode_others(texts, redone, parallel)
        return EncodedBatch(ids, offsets[np.cumsum([0, *map(len, cut)])])

    def _by_reference(self, pieces: Sequence[bytes]) -> list[NDArray[np.uint32]]:
        if max(map(len, pieces)) > self._reference.document_limit:
            raise UncuttableDocument
        parts = batches(texts_of(pieces), self._reference.batch_bytes)
        return [ids for part in parts for ids in self._reference.encode(part, False).by_document()]

    def encode_unchecked(self, texts: Texts, parallel: bool) -> EncodedBatch:
        """Returns gigatoken's own ids for normalized text, whatever characters that has."""
        data, offsets = buffers(texts)
        if not self._digit_cuts:
            return self._encode_between(data, offsets, parallel)
        from tokenmill.kernels import read_only  # This loads Numba, which few tokenizers need.
        from tokenmill.tokenizer.engines.scanning import cut_at_digits
        from tokenmill.tokenizer.training.count import character_classes

        classes = character_classes()
        cuts, firsts = cut_at_digits(read_only(data), offsets, classes, *self._digit_cuts)
        pieces = self._encode_between(data, cuts, parallel)
        return EncodedBatch(pieces.ids, pieces.offsets[firsts])

    def _encode_between(
        self, data: NDArray[np.uint8], offsets: NDArray[np.int64], parallel: bool
    ) -> EncodedBatch:
        import awkward as ak

        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets),
            ak.contents.NumpyArray(data, parameters={"__array__": "byte"}),
            parameters={"__array__": "bytestring"},
        )
        started = time.monotonic()
        layout = self._encoder.encode_batch(ak.Array(strings), parallel=parallel).layout
        self._seconds_used += time.monotonic() - started
        return EncodedBatch(np.asarray(layout.content.data), np.asarray(layout.offsets, np.int64))


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


@functools.lru_cache(maxsize=4)
def _raw_added_tokens(spec: TokenizerSpec) -> re.Pattern[bytes] | None:
    """Returns a pattern for the added tokens that `tokenizers` finds before it normalizes."""
    tokens = [token["content"].encode() for token in spec.plain_added if not token["normalized"]]
    longest_first = map(re.escape, sorted(tokens, key=len, reverse=True))
    return re.compile(b"(%s)" % b"|".join(longest_first)) if tokens else None


def engine(file: bytes) -> GigatokenEngine | ReferenceEngine:
    """Returns this thread's engine for a tokenizer.json. Call it for each batch, to renew it."""
    if fallback_reason(file):
        return ReferenceEngine(spec_of(file))
    return _gigatoken_engine(file)


def _gigatoken_engine(file: bytes) -> GigatokenEngine:
    if getattr(_this_thread, "file", None) != file or _this_thread.engine.is_worn_out():
        _this_thread.file = _this_thread.engine = None  # This frees the old one's memory first.
        _this_thread.engine, _this_thread.file = GigatokenEngine(spec_of(file)), file
    cached: GigatokenEngine = _this_thread.engine
    return cached


@functools.cache
def engine_versions() -> dict[str, str]:
    return {name: version(name) for name in ("gigatoken", "tokenizers")}


def fallback_reason(file: bytes) -> str | None:
    """Returns why gigatoken cannot encode for a tokenizer.json, or None if it can.

    The reason completes a sentence that ends in "because".
    """
    with _deciding:  # Threads that start together would each do the work.
        return _fallback_reason(file)


@functools.lru_cache(maxsize=4)
def _fallback_reason(file: bytes) -> str | None:
    spec = spec_of(file)
    added = [token["content"] for token in spec.plain_added]
    lacking = bytes(spec.lacking_bytes.tolist())
    words = [word.encode() for word in (*_PROBE, *spec.special, *added)]
    probe = texts_of([b"".join(word for word in words if word.translate(None, lacking) == word)])
    try:
        encoded = _gigatoken_engine(file).encode(probe, parallel=False)
    except NoFastPath as reason:
        return str(reason)
    except (RuntimeError, ValueError):
        return "gigatoken does not support it"
    if not np.array_equal(encoded.ids, ReferenceEngine(spec).encode(probe, parallel=False).ids):
        return "gigatoken gives it other ids"
    return None
