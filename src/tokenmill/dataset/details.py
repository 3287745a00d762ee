"""A version's small files: indexes, chunk hashes, statistics, origins and examples of drops."""

import struct
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

import msgspec
import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.errors import DatasetError

T = TypeVar("T")

CHUNK_HASH_SIZE = 8
_MIN_CHUNK = 4096
_MAX_CHUNKS = 4096


def chunk_size(file_size: int) -> int:
    """Returns how many bytes each hash covers in a shard of this size.

    It is the smallest power of two that keeps the shard's list of hashes short.
    """
    return max(_MIN_CHUNK, 1 << ((file_size - 1) // _MAX_CHUNKS).bit_length())


def chunk_hashes(data: bytes | memoryview, size: int) -> bytes:
    """Returns the XXH3-64 hashes of chunks of `size` bytes, joined together.

    XXH3 is ten times as fast as SHA-256, so a loader can afford to check every read.
    """
    view = memoryview(data)
    return b"".join(xxhash.xxh3_64_digest(view[at : at + size]) for at in range(0, len(view), size))


class Statistics(Struct, frozen=True):
    """Counts the tokens and the document lengths of one shard."""

    token_counts: list[int]  # Entry k says how often id k occurs.
    # Entry k counts the documents of more than 2**(k-1) and at most 2**k tokens.
    length_counts: list[int]


class Origins(Struct, frozen=True, omit_defaults=True, dict=True):
    """Says where a shard's documents came from. Each entry is a run of consecutive records."""

    file: list[int]  # The source's files are numbered from the shard's `first_file`.
    member: list[str | None]  # The name inside the file, if that is an archive.
    record: list[int]  # The run's first line or row, counted from 1.
    count: list[int]
    ids: list[str | None] = []  # With `id_field`, this has an entry for each document.

    @cached_property
    def _ends(self) -> NDArray[np.int64]:
        return np.cumsum(self.count)

    def columns(self) -> tuple[NDArray[np.int64], NDArray[np.object_], NDArray[np.int64]]:
        """Returns the file, the member and the record of every document."""
        firsts = np.repeat(self.record - self._ends + self.count, self.count)
        members = np.repeat(np.array(self.member, object), self.count)
        return np.repeat(self.file, self.count), members, firsts + np.arange(len(firsts))

    def find(self, document: int) -> tuple[int, str | None, int]:
        """Returns the file, member and record of a document, given its number in the shard."""
        run = int(np.searchsorted(self._ends, document, "right"))
        first_document = int(self._ends[run] - self.count[run])
        return self.file[run], self.member[run], self.record[run] + document - first_document


def origins_of(
    files: NDArray[np.int64],
    members: NDArray[np.object_],
    records: NDArray[np.int64],
    ids: Sequence[str | None] = (),
) -> Origins:
    """Compresses the file, member and record of each document into runs."""
    breaks = (np.diff(files) != 0) | (np.diff(records) != 1) | (members[1:] != members[:-1])
    firsts = np.flatnonzero(np.concatenate([[True], breaks]))
    counts = np.diff(firsts, append=len(files))
    runs = (files[firsts], members[firsts], records[firsts], counts)
    file, member, record, count = (column.tolist() for column in runs)
    return Origins(file, member, record, count, list(ids))


class DropExample(Struct, frozen=True):
    """A record that was dropped, or that overlaps an evaluation file."""

    source: str
    reason: str
    file: str
    member: str | None
    record: int
    # The start of its text, or why it is bad, or the words that it shares. A dataset has "".
    text: str
    evaluation_file: str | None = None


class DropNote(Struct, frozen=True, omit_defaults=True):
    """What the report says of a `DropExample` beyond that. It is not part of a version."""

    length: int | None = None  # Counts the bytes from the excerpt's start to the text's end.
    failed_test: str = ""
    copy_of: str = ""  # This names the source, file and record of the copy that was kept.
    copy_excerpt: str = ""  # The start of that copy, if it is only a near one.
    is_cut: bool | None = None  # The excerpt ends before the text does.


class Examples(Struct, frozen=True):
    """Examples of drops with a note for each, and the warnings that only the build could give."""

    drops: list[DropExample]
    notes: list[DropNote]
    warnings: list[str] = []

    @classmethod
    def without_notes(cls, drops: list[DropExample]) -> "Examples":
        return cls(drops, [DropNote()] * len(drops))


def decode(data: bytes, kind: type[T], where: str) -> T:
    """Parses JSON as the type `kind`, or raises a DatasetError that names the file at `where`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DatasetError(f"{where} is damaged: {error}.") from None


# Reads and writes a shard's .idx file, which has the format of Megatron's index. After the header
# come each document's length in tokens, each document's offset in bytes, and the numbers from 0 to
# the count of documents.

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
# These are Megatron's codes by bytes per token. It has no uint32, but its int32 is the same here.
_TYPE_CODES = {2: 8, 4: 4}
_BYTES_PER_DOCUMENT = 4 + 8 + 8


def index_size(document_count: int) -> int:
    return _HEADER.size + _BYTES_PER_DOCUMENT * document_count + 8


def encode_index(lengths: NDArray[np.int64], token_size: int) -> bytes:
    count = len(lengths)
    return b"".join(
        [
            _HEADER.pack(_MAGIC, 1, _TYPE_CODES[token_size], count, count + 1),
            lengths.astype("<i4").tobytes(),
            ((np.cumsum(lengths) - lengths) * token_size).astype("<i8").tobytes(),
            np.arange(count + 1, dtype="<i8").tobytes(),
        ]
    )


def decode_index(data: bytes, token_size: int, where: str) -> NDArray[np.int64]:
    """Returns the token offset at which each document starts, followed by the token count."""
    count = (len(data) - index_size(0)) // _BYTES_PER_DOCUMENT
    if count > 0:
        lengths = np.frombuffer(data, "<i4", count, _HEADER.size).astype(np.int64)
        # The lengths decide every other byte, so writing the index again checks all of them.
        if lengths.min() > 0 and encode_index(lengths, token_size) == data:
            return np.concatenate([[0], np.cumsum(lengths)])
    raise DatasetError(f"{where} is not a well-formed index of {token_size}-byte tokens.")
