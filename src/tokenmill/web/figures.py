"""Works out the report's numbers, and decodes its samples token by token."""

import codecs
import itertools
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.dataset import details
from tokenmill.dataset.details import Statistics
from tokenmill.dataset.manifest import Manifest, ShardRecord, detail_object
from tokenmill.dataset.versions import read_object
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of, token_bytes

CONTEXTS = (512, 1024, 2048, 4096, 8192, 32768, 131072)
_CURVE_POINTS = 120


class TrainTotals(NamedTuple):
    """The sums of the `Statistics` of all shards in the train split."""

    token_counts: NDArray[np.int64]
    length_counts: NDArray[np.int64]


class SplitPart(NamedTuple):
    """How many tokens one source gives to one split."""

    source: str
    split: str
    tokens: int


class SourceCompression(NamedTuple):
    """A source's bytes of text for each token, and whether that was measured on held-out text."""

    source: str
    bytes_per_token: float
    held_out: bool


def train_totals(folder: str, manifest: Manifest) -> TrainTotals:
    def read(shard: ShardRecord) -> Statistics:
        data = read_object(folder, detail_object(shard.statistics_path))
        return details.decode(data, Statistics, urls.join(folder, shard.statistics_path))

    sums = TrainTotals(np.zeros(manifest.vocab_size, np.int64), np.zeros(32, np.int64))
    for statistics in prefetch_map(
        read, manifest.splits["train"].shards, storage.io_concurrency(folder)
    ):
        sums.token_counts[:] += np.frombuffer(array("q", statistics.token_counts), np.int64)
        sums.length_counts[: len(statistics.length_counts)] += statistics.length_counts
    return sums


def split_parts(manifest: Manifest) -> list[SplitPart]:
    tokens: Counter[tuple[str, str]] = Counter()
    for name, split in manifest.splits.items():
        for shard in split.shards:
            tokens[shard.source, name] += shard.token_count
    return [SplitPart(source, split, count) for (source, split), count in tokens.items()]


def trained_in_train(manifest: Manifest) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for shard in manifest.splits["train"].shards:
        tokens[shard.source] += shard.trained_token_count
    return tokens


def compression(manifest: Manifest) -> list[SourceCompression]:
    """Measures each source's bytes per token, leaving out the framing.

    It uses held-out text where there is some, since a tokenizer does better on its training text.
    """
    held_out = [
        shard
        for name, split in manifest.splits.items()
        if name != "train"
        for shard in split.shards
    ]
    found = []
    for source in manifest.sources:
        unseen = [shard for shard in held_out if shard.source == source.name]
        shards = unseen or [shard for shard in manifest.shards() if shard.source == source.name]
        if shards:
            tokens = sum(shard.token_count - manifest.framing_tokens(shard) for shard in shards)
            text_bytes = sum(shard.text_bytes for shard in shards)
            found.append(SourceCompression(source.name, text_bytes / tokens, bool(unseen)))
    return found


def share_within_contexts(length_counts: NDArray[np.int64]) -> dict[int, float]:
    """Returns the share of documents that fit in each common context length."""
    within = np.cumsum(length_counts) / length_counts.sum()
    return {context: float(within[context.bit_length() - 1]) for context in CONTEXTS}


def frequency_curve(token_counts: NDArray[np.int64]) -> list[tuple[float, float]]:
    """Returns points of log10(rank) and log10(count), with the commonest token first."""
    counts = np.sort(token_counts[token_counts > 0])[::-1]
    ranks = np.unique(np.geomspace(1, len(counts), _CURVE_POINTS).round().astype(np.int64))
    return list(zip(np.log10(ranks).tolist(), np.log10(counts[ranks - 1]).tolist(), strict=True))


_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class DecodedToken(NamedTuple):
    text: str
    special: bool
    trained: bool = True


def decode_masked(
    tokenizer: Tokenizer, ids: Sequence[int], mask: Sequence[bool]
) -> Iterator[DecodedToken]:
    """Does what `decode_tokens` does, and says which tokens are trained on."""
    for trained, run in itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
        tokens = decode_tokens(tokenizer, [token for token, _ in run])
        yield from (token._replace(trained=trained) for token in tokens)


def decode_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[DecodedToken]:
    r"""Yields the text of each token. Tokens that share a character come out as one.

    A character of which `ids` holds only a part is shown as its bytes, as in `\xe6\x9d`.
    """
    spec = spec_of(tokenizer.file)
    special = {number: spelling for spelling, number in spec.special.items()}
    pieces = _token_bytes(spec, ids)
    previous: list[int] = []  # Some decoders give a token its space only after another token.
    for has_bytes, run in itertools.groupby(ids, pieces.__contains__):
        tokens = list(run)
        if has_bytes:
            texts = _whole_characters(pieces[token] for token in tokens)
            yield from (DecodedToken(text, False) for text in texts)
            previous = tokens[-1:]
            continue
        for token in tokens:
            if token in special:
                previous = []
                yield DecodedToken(special[token], True)
            else:
                text = spec.reference.decode([*previous, token])
                yield DecodedToken(text.removeprefix(spec.reference.decode(previous)), False)
                previous = [token]


def token_labels(tokenizer: Tokenizer, ids: Sequence[int]) -> list[str]:
    r"""Spells each token by itself, with `␣` for a space and `\xe6` for part of a character."""
    spec = spec_of(tokenizer.file)
    pieces = _token_bytes(spec, ids)

    def text_of(token: int) -> str:
        if token in pieces:
            return pieces[token].decode(errors="surrogateescape")
        spelling: str = spec.reference.id_to_token(token) or ""
        return spelling if spelling in spec.special else spelling.replace("▁", " ")

    return ["".join(map(_visible, text_of(token))) for token in ids]


def _token_bytes(spec: TokenizerSpec, ids: Iterable[int]) -> dict[int, bytes]:
    """Returns the bytes of those tokens that the vocabulary spells as bytes and not as text."""
    added = {token["id"] for token in spec.json["added_tokens"]}
    found = {}
    for token in set(ids) - added:
        spelling = spec.reference.id_to_token(token) or ""
        if spec.model.get("byte_fallback") and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            found[token] = bytes.fromhex(byte[1])
        elif spec.byte_level and (spelled := token_bytes(spelling)) is not None:
            found[token] = spelled
    return found


def _whole_characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Yields the text of each piece, joined to the next ones while it ends inside a character."""
    decoder, text = codecs.getincrementaldecoder("utf-8")("backslashreplace"), ""
    for piece in pieces:
        text += decoder.decode(piece)
        if not decoder.getstate()[0]:
            yield text
            text = ""
    if text := text + decoder.decode(b"", final=True):
        yield text


def _visible(character: str) -> str:
    code = ord(character)
    if character == " ":
        return "␣"
    if 0xDC80 <= code <= 0xDCFF:  # This is how `surrogateescape` holds a byte.
        return f"\\x{code - 0xDC00:02x}"
    if 0x80 <= code <= 0xFF and not character.isprintable():  # Its repr would look like a byte.
        return f"\\u{code:04x}"
    return repr(character)[1:-1]
