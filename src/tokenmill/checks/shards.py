"""Checks every token of a stored shard, in one pass that also gives its details."""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.display import quoted
from tokenmill.errors import DatasetError
from tokenmill.format import details
from tokenmill.format.details import Statistics
from tokenmill.format.hashing import sha256
from tokenmill.format.index import decode_index
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.threads import prefetch_map
from tokenmill.tokenizer.model import Tokenizer, reserved
from tokenmill.tokenizer.spec import spec_of

_READ_BYTES = 4 << 20
_COUNT_TOKENS = 1 << 18  # np.bincount widens its input; this much stays in the cache

CHECKS = (
    "Each role has its declared id and spelling",
    "Sizes, hashes and indexes agree",
    "Every id is in the vocabulary",
    "Each document has exactly its framing, and no other special id",
    "Excerpts of every shard have the ids that tokenizers gives them",
    "Records read equal documents published plus records dropped",
)


class Expected(NamedTuple):
    sha256: str
    index_sha256: str
    token_count: int
    document_count: int


class Scan(NamedTuple):
    problems: dict[str, str]  # by URL. With any, the rest means nothing.
    offsets: NDArray[np.int64]
    chunks: bytes
    statistics: Statistics


def size_problem(found: int | None, size: int | None) -> str | None:
    if found is None:
        return "is missing"
    if not found and size is None:
        return "is empty"
    return None if size in (None, found) else f"has {found:,} bytes, not {size:,}"


def hash_problem(found: str, wanted: str) -> str | None:
    return None if found == wanted else f"has the SHA-256 {found}, not {wanted}"


def content_problem(data: bytes | None, wanted: str) -> str | None:
    return "is missing" if data is None else hash_problem(sha256(data), wanted)


def scan_shard(
    url: str, index_url: str, expected: Expected, tokenizer: Tokenizer, framing: Framing
) -> Scan:
    token_type = token_type_for(tokenizer.vocab_size)
    size = expected.token_count * token_type.itemsize
    offsets, index_problem = _read_index(index_url, expected, token_type.itemsize)
    contents = _Contents(tokenizer, framing, offsets)
    chunks = []
    entry = storage.stat(url)
    problem = size_problem(entry.size if entry else None, size)
    if not problem:
        digest = hashlib.sha256()
        for start, data in _pieces(url, size):
            digest.update(data)
            chunks.append(details.chunk_hashes(data, details.chunk_size(size)))
            if not (problem or index_problem):
                tokens = np.frombuffer(data, token_type, len(data) // token_type.itemsize)
                problem = contents.problem(tokens, start // token_type.itemsize)
            progress.advance(len(data))
        problem = hash_problem(digest.hexdigest(), expected.sha256) or problem
    lengths = np.bincount(np.ceil(np.log2(np.diff(offsets))).astype(np.int64))
    problems = {
        where: found for where, found in ((url, problem), (index_url, index_problem)) if found
    }
    statistics = Statistics(contents.counts.tolist(), lengths.tolist())
    return Scan(problems, offsets, b"".join(chunks), statistics)


def _read_index(
    url: str, expected: Expected, token_size: int
) -> tuple[NDArray[np.int64], str | None]:
    data, nothing = storage.read_if_present(url), np.zeros(1, np.int64)
    if problem := content_problem(data, expected.index_sha256):
        return nothing, problem
    try:
        offsets = decode_index(data or b"", token_size, url)
    except DatasetError:
        return nothing, "is not a well-formed index"
    if (len(offsets) - 1, offsets[-1]) != (expected.document_count, expected.token_count):
        return nothing, (
            f"gives {len(offsets) - 1:,} documents and {offsets[-1]:,} tokens, not "
            f"{expected.document_count:,} and {expected.token_count:,}"
        )
    return offsets, None


def _pieces(url: str, size: int) -> Iterator[tuple[int, bytes]]:
    step = max(_READ_BYTES, details.chunk_size(size))
    width = min(3, storage.io_concurrency(url))
    return prefetch_map(
        lambda at: (at, storage.read(url, at, min(at + step, size))), range(0, size, step), width
    )


class _Contents:
    def __init__(self, tokenizer: Tokenizer, framing: Framing, offsets: NDArray[np.int64]) -> None:
        self._offsets, self._spellings = offsets, reserved(tokenizer)
        before, after = tokenizer.special_tokens.frame(framing)
        self._marks = [("start with bos", offsets[:-1], token) for token in before]
        self._marks += [("end with eos", offsets[1:] - 1, token) for token in after]
        self._forbidden = spec_of(tokenizer.file).gaps.copy()
        self._forbidden[list(self._spellings)] = True
        self.counts = np.zeros(tokenizer.vocab_size, np.int64)

    def problem(self, tokens: NDArray[Any], first: int) -> str | None:
        """Looks at the tokens from number `first` on."""
        if len(tokens) and tokens.max() >= len(self.counts):
            return self._stray(tokens, first, int(np.argmax(tokens >= len(self.counts))))
        counts = np.zeros_like(self.counts)
        for at in range(0, len(tokens), _COUNT_TOKENS):
            counts += np.bincount(tokens[at : at + _COUNT_TOKENS], minlength=len(counts))
        self.counts += counts
        frames = []
        for what, places, token in self._marks:
            low, high = np.searchsorted(places, [first, first + len(tokens)])
            frames.append(places[low:high] - first)
            if len(wrong := np.flatnonzero(tokens[frames[-1]] != token)):
                return (
                    f"has a document, number {low + wrong[0]:,}, that does not {what} (id {token})"
                )
            counts[token] -= high - low
        if not counts[self._forbidden].any():
            return None
        strays = self._forbidden[tokens]
        for places in frames:
            strays[places] = False
        return self._stray(tokens, first, int(np.argmax(strays)))

    def _stray(self, tokens: NDArray[Any], first: int, at: int) -> str:
        token = int(tokens[at])
        document = np.searchsorted(self._offsets, first + at, "right") - 1
        if token in self._spellings:
            spelling = quoted(self._spellings[token])
            return f"has the special token {spelling} inside document {document:,}"
        return f"has id {token:,}, which is not in the vocabulary, in document {document:,}"
