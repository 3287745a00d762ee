"""Checks every token of a stored shard, and every object of a published version."""

import hashlib
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.dataset import details, layout
from tokenmill.dataset.details import Statistics, decode_index
from tokenmill.dataset.hashing import sha256
from tokenmill.dataset.manifest import (
    Manifest,
    ShardRecord,
    StoredObject,
    detail_object,
    mask_size,
    token_type_for,
)
from tokenmill.dataset.roles import Framing
from tokenmill.dataset.versions import read_manifest, version_url
from tokenmill.display import counted, quoted
from tokenmill.errors import DatasetError
from tokenmill.parallel import available_cores, prefetch_map
from tokenmill.storage import urls
from tokenmill.tokenizer.model import Tokenizer, reserved_ids
from tokenmill.tokenizer.spec import spec_of
from tokenmill.tokenizer.validation import misplaced_roles


class Damage(Struct, frozen=True):
    """A file's path in the dataset's folder, and a clause that says what is wrong with it."""

    path: str
    problem: str


class Verification(Struct, frozen=True):
    """The result of checking a version, which `tokenmill verify --json` prints."""

    version: str
    quick: bool
    objects: int
    damaged: list[Damage]

    def require_intact(self, folder: str, named: int = 20) -> None:
        """Raises DatasetError if anything is damaged, and names up to `named` objects in it."""
        if not self.damaged:
            return
        count = counted(len(self.damaged), "damaged object")
        message = f"Version {self.version[:12]} of {folder} has {count}"
        if named:
            message += ": " + "; ".join(f"{d.path} {d.problem}" for d in self.damaged[:named])
        if all(layout.LOG_ENTRY.parse(damage.path) for damage in self.damaged):
            raise DatasetError(f"{message}.")  # A repair cannot make log entries again.
        raise DatasetError(f"{message}. Fix it with `tokenmill build RECIPE --repair`.")


def verify(folder: str, manifest: Manifest, quick: bool = False) -> Verification:
    """Checks every object of a version, and reports the first problem of each.

    A quick check reads only the manifest and the tokenizer, and looks at the sizes of the rest.
    """
    objects = {stored.path: stored for stored in manifest.objects()}
    found = [*_check_sizes(folder, objects), *_check_manifest(folder, manifest)]
    file = storage.read_if_present(urls.join(folder, manifest.tokenizer_path))
    tokenizer_problem = content_problem(file, manifest.tokenizer_sha256)
    scanned: set[str] = set()
    if not (quick or tokenizer_problem):
        tokenizer = Tokenizer(file or b"", manifest.roles)
        tokenizer_problem = _disagreement(tokenizer, manifest)
        if not tokenizer_problem:  # Otherwise a shard's hash is all that can be checked.
            found += _scan_shards(folder, manifest, tokenizer)
            scanned = {path for s in manifest.shards() for path in (s.path, s.index_path)}
    if tokenizer_problem:
        found.append(Damage(manifest.tokenizer_path, tokenizer_problem))
    if not quick:
        unread = objects.keys() - scanned - {damage.path for damage in found}
        found += _check_hashes(folder, [objects[path] for path in sorted(unread)])
    first: dict[str, Damage] = {}
    for damage in found:
        first.setdefault(damage.path, damage)
    return Verification(manifest.version, quick, len(objects), [first[p] for p in sorted(first)])


def _check_sizes(folder: str, objects: dict[str, StoredObject]) -> Iterator[Damage]:
    sizes = storage.sizes(urls.join(folder, path) for path in objects)
    for path, stored in objects.items():
        if problem := size_problem(sizes[urls.join(folder, path)], stored.size):
            yield Damage(path, problem)


def _check_manifest(folder: str, manifest: Manifest) -> Iterator[Damage]:
    """Checks the version's own manifest file, since `manifest` may come from the current copy."""
    path = layout.VERSION_MANIFEST.path(version=manifest.version)
    url = version_url(folder, manifest.version)
    if not storage.stat(url):
        yield Damage(path, "is missing")
        return
    try:
        read_manifest(url)
    except DatasetError:
        yield Damage(path, "is not this version's manifest")


def _disagreement(tokenizer: Tokenizer, manifest: Manifest) -> str | None:
    """Says how the tokenizer's file differs from what the manifest says of it, if it does."""
    if tokenizer.vocab_size != manifest.vocab_size:
        return f"has {tokenizer.vocab_size:,} ids, not {manifest.vocab_size:,}"
    if misplaced := list(misplaced_roles(tokenizer)):
        return f"disagrees with the manifest: {'; '.join(misplaced)}"
    return None


def _check_hashes(folder: str, objects: list[StoredObject]) -> Iterator[Damage]:
    def check(stored: StoredObject) -> tuple[str, str | None]:
        data = storage.read_if_present(urls.join(folder, stored.path))
        return stored.path, content_problem(data, stored.sha256)

    concurrency = max(available_cores(), storage.io_concurrency(folder))
    for path, problem in prefetch_map(check, objects, concurrency):
        if problem:
            yield Damage(path, problem)


def _scan_shards(folder: str, manifest: Manifest, tokenizer: Tokenizer) -> Iterator[Damage]:
    check = partial(_check_shard, folder, manifest, tokenizer)
    for damaged in prefetch_map(check, manifest.shards(), available_cores()):
        yield from damaged


def _check_shard(
    folder: str, manifest: Manifest, tokenizer: Tokenizer, shard: ShardRecord
) -> list[Damage]:
    """Checks a shard and its index, and then that its detail files are the ones that it gives."""
    source = next(source for source in manifest.sources if source.name == shard.source)
    counts = shard.token_count, shard.document_count
    expected = ExpectedShard(shard.sha256, shard.index_sha256, *counts, source.control_token_ids)
    url, index_url = urls.join(folder, shard.path), urls.join(folder, shard.index_path)
    scan = scan_shard(url, index_url, expected, tokenizer, manifest.framing_of(source.name))
    if scan.problems:
        paths = {url: shard.path, index_url: shard.index_path}
        return [Damage(paths[where], problem) for where, problem in scan.problems.items()]
    details = {
        shard.chunks_path: scan.chunks,
        shard.statistics_path: msgspec.json.encode(scan.statistics),
    }
    if mask := shard.mask:
        problem, details[mask.chunks_path] = scan_mask(
            urls.join(folder, mask.path), mask.sha256, shard.token_count, mask.trained_token_count
        )
        if problem:
            return [Damage(mask.path, problem)]
    return [
        Damage(path, "does not describe its shard")
        for path, data in details.items()
        if sha256(data) != detail_object(path).sha256
    ]


# Checks every token of a stored shard, in one pass that also gives its hashes and statistics. A
# problem is a clause that follows a file's name, such as "is missing". Each function that looks for
# one returns None if all is well.

_READ_BYTES = 4 << 20
_TOKENS_WORTH_A_KERNEL = 1 << 20

CHECKS = (
    "Each role has its declared id and spelling",
    "Sizes, hashes and indexes agree",
    "Every id is in the vocabulary",
    "Each document has exactly its framing, and no special id that its source does not allow",
    "Excerpts of every shard have the ids that tokenizers gives them",
    "Records read equal documents published plus records dropped",
)


class ExpectedShard(NamedTuple):
    """The hashes and counts that a shard and its index should have."""

    sha256: str
    index_sha256: str
    token_count: int
    document_count: int
    control_ids: Collection[int] = ()  # Its source allows these inside a document.
    checksum: str | None = None  # A shard that was just written is read back against its XXH3-128.


class ShardScan(NamedTuple):
    """What a pass over a shard found. If it has any problems, the other fields mean nothing."""

    problems: dict[str, str]  # The keys are the URLs of the shard and of its index.
    offsets: NDArray[np.int64]  # These say where each document starts, and where the last ends.
    chunks: bytes  # The chunk hashes with which a loader checks its reads.
    statistics: Statistics


def size_problem(found: int | None, size: int | None) -> str | None:
    """Compares a file's size, which is None if it is missing, with the right size, if known."""
    if found is None:
        return "is missing"
    if size is None:
        return "is empty" if found == 0 else None
    return None if found == size else f"has {found:,} bytes, not {size:,}"


def hash_problem(found: str, wanted: str) -> str | None:
    return None if found == wanted else f"has the SHA-256 {found}, not {wanted}"


def content_problem(data: bytes | None, wanted: str) -> str | None:
    return "is missing" if data is None else hash_problem(sha256(data), wanted)


def scan_shard(
    url: str, index_url: str, expected: ExpectedShard, tokenizer: Tokenizer, framing: Framing
) -> ShardScan:
    """Reads a shard and its index, and checks their sizes, their hashes and every token."""
    token_type = token_type_for(tokenizer.vocab_size)
    size = expected.token_count * token_type.itemsize
    offsets, index_problem = _read_index(index_url, expected, token_type.itemsize)
    checker = _TokenChecker(tokenizer, framing, offsets, expected.control_ids)
    chunks = []
    file = storage.stat(url)
    problem = size_problem(file.size if file else None, size)
    if not problem:
        digest = xxhash.xxh3_128() if expected.checksum else hashlib.sha256()
        for start, data in _read_in_pieces(url, size):
            digest.update(data)
            chunks.append(details.chunk_hashes(data, details.chunk_size(size)))
            if not (problem or index_problem):
                tokens = np.frombuffer(data, token_type, len(data) // token_type.itemsize)
                problem = checker.problem(tokens, start // token_type.itemsize)
            progress.advance(len(data))
        # A wrong hash explains any wrong token, so it is the problem to report.
        if not expected.checksum:
            problem = hash_problem(digest.hexdigest(), expected.sha256) or problem
        elif digest.hexdigest() != expected.checksum:
            problem = "differs from what was written"
    problems = {}
    if problem:
        problems[url] = problem
    if index_problem:
        problems[index_url] = index_problem
    length_counts = np.bincount(np.ceil(np.log2(np.diff(offsets))).astype(np.int64))
    statistics = Statistics(checker.counts.tolist(), length_counts.tolist())
    return ShardScan(problems, offsets, b"".join(chunks), statistics)


def scan_mask(url: str, wanted: str, token_count: int, trained: int) -> tuple[str | None, bytes]:
    """Checks a mask against its hash and its counts, and returns its problem and chunk hashes."""
    data = storage.read_if_present(url)
    problem = size_problem(None if data is None else len(data), mask_size(token_count))
    if problem := problem or content_problem(data, wanted):
        return problem, b""
    assert data
    if data[-1] >> (token_count % 8 or 8):
        return "marks tokens past the shard's end", b""
    if (found := int(np.bitwise_count(np.frombuffer(data, np.uint8)).sum())) != trained:
        return f"marks {found:,} tokens, not {trained:,}", b""
    return None, details.chunk_hashes(data, details.chunk_size(len(data)))


def _read_index(
    url: str, expected: ExpectedShard, token_size: int
) -> tuple[NDArray[np.int64], str | None]:
    """Returns the documents' offsets and the index's problem, if it has one."""
    data, no_offsets = storage.read_if_present(url), np.zeros(1, np.int64)
    if problem := content_problem(data, expected.index_sha256):
        return no_offsets, problem
    try:
        offsets = decode_index(data or b"", token_size, url)
    except DatasetError:
        return no_offsets, "is not a well-formed index"
    if (len(offsets) - 1, offsets[-1]) != (expected.document_count, expected.token_count):
        return no_offsets, (
            f"gives {len(offsets) - 1:,} documents and {offsets[-1]:,} tokens, not "
            f"{expected.document_count:,} and {expected.token_count:,}"
        )
    return offsets, None


def _read_in_pieces(url: str, size: int) -> Iterator[tuple[int, bytes]]:
    """Yields a shard's bytes in pieces of whole chunks, each with its offset."""
    piece_size = max(_READ_BYTES, details.chunk_size(size))
    concurrency = min(3, storage.io_concurrency(url))
    return prefetch_map(
        lambda at: (at, storage.read(url, at, min(at + piece_size, size))),
        range(0, size, piece_size),
        concurrency,
    )


def _count_ids(tokens: NDArray[Any], vocab_size: int) -> NDArray[np.int64]:
    if len(tokens) < _TOKENS_WORTH_A_KERNEL:
        return np.bincount(tokens, minlength=vocab_size)
    from tokenmill.manage.counting import count_ids  # It loads Numba, which takes a while.

    return count_ids(tokens, vocab_size)


class _TokenChecker:
    """Checks the framing and the ids of a shard piece by piece, and counts each id in `counts`."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        framing: Framing,
        offsets: NDArray[np.int64],
        allowed: Collection[int],
    ) -> None:
        self._offsets, self._spellings = offsets, reserved_ids(tokenizer)
        before, after = tokenizer.special_tokens.frame(framing)
        # Each mark says what a document must do, at which positions, and with which id.
        self._frame_marks = [("start with bos", offsets[:-1], token) for token in before]
        self._frame_marks += [("end with eos", offsets[1:] - 1, token) for token in after]
        self._forbidden = spec_of(tokenizer.file).unassigned_ids.copy()
        self._forbidden[list(self._spellings)] = True
        self._forbidden[list(allowed)] = False
        self.counts = np.zeros(tokenizer.vocab_size, np.int64)

    def problem(self, tokens: NDArray[Any], first: int) -> str | None:
        """Checks one piece, whose first token is at the position `first` in the shard."""
        if len(tokens) and tokens.max() >= len(self.counts):
            return self._describe_stray(tokens, first, int(np.argmax(tokens >= len(self.counts))))
        counts = _count_ids(tokens, len(self.counts))
        self.counts += counts
        frames = []
        for what, positions, token in self._frame_marks:
            low, high = np.searchsorted(positions, [first, first + len(tokens)])
            frames.append(positions[low:high] - first)
            if len(wrong := np.flatnonzero(tokens[frames[-1]] != token)):
                return (
                    f"has a document, number {low + wrong[0]:,}, that does not {what} (id {token})"
                )
            counts[token] -= high - low
        # With the framing subtracted, the counts show a stray id without another pass.
        if not counts[self._forbidden].any():
            return None
        strays = self._forbidden[tokens]
        for positions in frames:
            strays[positions] = False
        return self._describe_stray(tokens, first, int(np.argmax(strays)))

    def _describe_stray(self, tokens: NDArray[Any], first: int, at: int) -> str:
        token = int(tokens[at])
        document = np.searchsorted(self._offsets, first + at, "right") - 1
        if token in self._spellings:
            spelling = quoted(self._spellings[token])
            return f"has the special token {spelling} inside document {document:,}"
        return f"has id {token:,}, which is not in the vocabulary, in document {document:,}"
