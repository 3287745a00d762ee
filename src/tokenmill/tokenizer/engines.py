"""Encodes batches of documents: with gigatoken where it is known to agree, else `tokenizers`."""

import functools
import itertools
import threading
import time
import unicodedata
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers, texts_of
from tokenmill.tokenizer.bytelevel import GPT4_PATTERN, LETTERS
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

# gigatoken's word cache has no bound. It grows by at most 130 MB for each second of work.
_RENEW_AFTER_SECONDS = 2.0
_PROVEN_PATTERNS = (GPT4_PATTERN, GPT4_PATTERN.replace(r"\p{N}{1,3}", r"\p{N}"))  # and Qwen's
_PROBE = "It's 12345, WE'LL see:\r\n\n\t  naïve 東京 🙂 (x_y)  \n    z   "
_local = threading.local()


class Tokens(NamedTuple):
    ids: NDArray[np.uint32]
    offsets: NDArray[np.int64]  # where each document starts, and the last ends


class Reference:
    """`tokenizers` itself, which needs over 100 bytes of memory for each byte of a batch."""

    batch_bytes = 1 << 20
    document_limit = 32 * 10**6
    may_yield_special = True

    def __init__(self, of: TokenizerSpec) -> None:
        self._traits = of

    def encode(self, texts: Texts, parallel: bool) -> Tokens:
        strings = [text.decode() for text in texts.to_pylist()]
        encoded = self._traits.encode(strings)
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        ids = itertools.chain.from_iterable(encoding.ids for encoding in encoded)
        return Tokens(np.fromiter(ids, np.uint32, offsets[-1]), offsets)


class Fast:
    """gigatoken, reading Arrow's buffers in place."""

    batch_bytes = 4 << 20
    document_limit = 2**31 - 3  # what an index can hold; extract has the lower limit

    def __init__(self, of: TokenizerSpec) -> None:
        import gigatoken

        self._traits = of
        file, self.may_yield_special = _for_gigatoken(of)
        self._encoder = gigatoken.Tokenizer.from_json(file)
        self.seconds_used = 0.0

    def encode(self, texts: Texts, parallel: bool) -> Tokens:
        import awkward as ak

        if self._traits.normalizers:
            texts = normalized(self._traits, texts)
        data, offsets = buffers(texts)
        strings = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets),
            ak.contents.NumpyArray(data, parameters={"__array__": "byte"}),
            parameters={"__array__": "bytestring"},
        )
        started = time.monotonic()
        layout = self._encoder.encode_batch(ak.Array(strings), parallel=parallel).layout
        self.seconds_used += time.monotonic() - started
        return Tokens(np.asarray(layout.content.data), np.asarray(layout.offsets, np.int64))


def engine(file: bytes) -> Fast | Reference:
    """This thread's engine for a tokenizer.json."""
    if fallback_reason(file):
        return Reference(spec_of(file))
    if getattr(_local, "file", None) != file or _local.fast.seconds_used > _RENEW_AFTER_SECONDS:
        _local.file = _local.fast = None  # frees the old one first
        _local.fast, _local.file = Fast(spec_of(file)), file
    fast: Fast = _local.fast
    return fast


@functools.cache
def engine_versions() -> dict[str, str]:
    return {name: version(name) for name in ("gigatoken", "tokenizers")}


@functools.lru_cache(maxsize=4)
def fallback_reason(file: bytes) -> str | None:
    """Why gigatoken cannot be used. It accepts more than it gets right, hence the list."""
    of = spec_of(file)
    if of.model["type"] != "BPE":
        return f"it is a {of.model['type']} model"
    if len(of.lacking_bytes):
        return "its vocabulary lacks some bytes"
    if not (of.lossless and _proven_split(of.splitters)):
        return "of its normalizer or pre-tokenizer"
    if any(_entangled(token, of) for token in of.plain_added):
        return "of its added tokens"
    probe = texts_of(
        [" ".join([_PROBE, *of.special, *(t["content"] for t in of.plain_added)]).encode()]
    )
    try:
        fast = Fast(of).encode(probe, parallel=False)
    except (RuntimeError, ValueError):
        return "gigatoken does not support it"
    if not np.array_equal(fast.ids, Reference(of).encode(probe, parallel=False).ids):
        return "gigatoken gives it other ids"
    return None


def _proven_split(splitters: list[dict[str, Any]]) -> bool:
    match splitters:
        case [{"type": "ByteLevel", "use_regex": True}]:
            return True
        case [
            {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "use_regex": False},
        ]:
            return regex in _PROVEN_PATTERNS
    return False


def _entangled(token: dict[str, Any], of: TokenizerSpec) -> bool:
    """Whether an added token could match differently once the special ones are taken out."""
    text = token["content"]
    tails = (special[at:] for special in of.special for at in range(len(special)))
    return token["single_word"] or any(t.startswith(text) or text.startswith(t) for t in tails)


@functools.lru_cache(maxsize=4)
def _for_gigatoken(of: TokenizerSpec) -> tuple[str, bool]:
    """Its NFC differs from the reference's, so it gets no normalizer, and text that is normal."""
    spec = of.spec | {"added_tokens": of.plain_added, "normalizer": None, "post_processor": None}
    return msgspec.json.encode(spec).decode(), _can_spell_special(of)


def _can_spell_special(of: TokenizerSpec) -> bool:
    if of.model["ignore_merges"]:
        return not of.special.keys().isdisjoint(of.model["vocab"])
    spelled = itertools.chain(LETTERS.values(), map("".join, of.model["merges"]))
    return not of.special.keys().isdisjoint(spelled)


def normalized(of: TokenizerSpec, texts: Texts) -> Texts:
    """Applies NFC or NFKC as `tokenizers` does, which is slow, only to the lines that need it."""
    form: Any = of.normalizers[0]

    def normal(document: bytes) -> bytes:
        if document.isascii():
            return document
        lines = document.decode().split("\n")
        return "\n".join(
            line if unicodedata.is_normalized(form, line) else of.normalize(line) for line in lines
        ).encode()

    return texts_of([normal(document) for document in texts.to_pylist()])


def lost_bytes(of: TokenizerSpec, texts: Texts) -> int:
    """How much of the text the model leaves out."""
    if not of.drops_text:
        return 0
    if of.byte_level and not of.normalizers:
        return int(np.bincount(buffers(texts)[0], minlength=256)[of.lacking_bytes].sum())
    lost = 0
    splitter = of.reference.pre_tokenizer
    for document in texts.to_pylist():
        text = of.normalize(document.decode())
        if splitter:
            text = "".join(piece for piece, _ in splitter.pre_tokenize_str(text))
        unknown = "".join(letter for letter in text if letter not in of.vocabulary)
        lost += len(unknown if of.byte_level else unknown.encode())
    return lost
