"""Arrow arrays of UTF-8 text, which need no Python object for each document."""

import codecs
import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Texts: TypeAlias = pa.LargeBinaryArray

# Matches the UTF-8 of any run of the characters that `str.isspace` accepts.
BLANK = re.compile(
    rb"(?:[\t-\r\x1c- ]|\xc2[\x85\xa0]|\xe1\x9a\x80|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]"
    rb"|\xe2\x81\x9f|\xe3\x80\x80)*+"
)
_MAY_START_A_SPACE = np.isin(np.arange(256), [*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3])
_MAY_BE_IN_A_SPACE = _MAY_START_A_SPACE | np.isin(np.arange(256), range(0x80, 0xB0))
_SAMPLED_BYTES = 4

# With this error handler, bytes that cannot be decoded become a lone surrogate. That is not valid
# UTF-8 either, so the record that holds them is found to be bad, and the rest of its file is read.
MARK_UNDECODABLE = "tokenmill-mark"
codecs.register_error(MARK_UNDECODABLE, lambda error: ("\udcff", error.end))


def texts_of(documents: Sequence[bytes | None]) -> Texts:
    return pa.array(documents, pa.large_binary())


def texts_from(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> Texts:
    """Makes an array of the start of a kernel's output, which it copies."""
    parts = [None, pa.py_buffer(offsets), pa.py_buffer(data[: offsets[-1]].copy())]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, parts)


def buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the bytes of all documents, uncopied, and where each starts and the last ends."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)
    start, stop = int(bounds[0]), int(bounds[-1])
    return np.frombuffer(data or b"", np.uint8, stop - start, start), bounds - start


def batches(texts: Texts, size: int) -> Iterator[Texts]:
    """Yields slices of at most `size` bytes. A larger document is a slice of its own."""
    _, offsets = buffers(texts)
    start = 0
    while start < len(texts):
        stop = max(start + 1, int(np.searchsorted(offsets, offsets[start] + size, "right")) - 1)
        yield texts[start:stop]
        start = stop


def blank_rows(texts: Texts) -> list[int]:
    """Returns the rows that are empty or hold only white space."""
    data, offsets = buffers(texts)
    if not len(data):
        return list(range(len(texts)))
    # Most documents are cleared by their first byte, and most others by a few more.
    starts, sizes = offsets[:-1], np.diff(offsets)
    rows = np.flatnonzero(_MAY_START_A_SPACE[data.take(starts, mode="clip")] | (sizes == 0))
    for step in range(1, _SAMPLED_BYTES + 1 if len(rows) > _SAMPLED_BYTES else 0):
        sampled = starts[rows] + (sizes[rows] - 1) * step // _SAMPLED_BYTES
        rows = rows[_MAY_BE_IN_A_SPACE[data.take(sampled, mode="clip")] | (sizes[rows] == 0)]
    view = data.data
    return [n for n in rows.tolist() if BLANK.fullmatch(view[offsets[n] : offsets[n + 1]])]


def matching_rows(texts: Texts, pattern: str) -> list[int]:
    """Returns the rows in which RE2 finds a pattern. It takes linear time, whatever that is."""
    matches = pc.match_substring_regex(texts.view(pa.large_string()), pattern)
    return list(pc.indices_nonzero(matches).to_pylist())


class Spans(NamedTuple):
    """Pieces of some texts, in order. They count bytes from the start of their own text."""

    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    stops: NDArray[np.int64]


def match_spans(texts: Texts, pattern: str) -> Spans:
    """Returns every match of a pattern for ASCII. RE2 takes linear time, and not the GIL."""
    # Arrow cannot list matches, so it encloses each in a byte that UTF-8 does not have.
    data, offsets = buffers(pc.replace_substring_regex(texts, pattern, b"\xff\\0\xff"))
    marks = np.flatnonzero(data == 0xFF)
    rows = offsets.searchsorted(marks[::2], "right") - 1
    places = (marks - np.arange(len(marks))).reshape(-1, 2).T - buffers(texts)[1][rows]
    return Spans(rows, *places)


def differing_rows(first: Texts, second: Texts) -> list[int]:
    return list(pc.indices_nonzero(pc.not_equal(first, second)).to_pylist())


def is_utf8(texts: Texts) -> bool:
    try:
        texts.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def filter_texts(texts: Texts, wanted: NDArray[np.bool_]) -> Texts:
    """Returns the wanted documents. They are copied only if there are gaps between them."""
    rows = np.flatnonzero(wanted)
    if len(rows) and rows[-1] - rows[0] == len(rows) - 1:
        return texts[rows[0] : rows[-1] + 1]
    return texts.filter(wanted)


def with_replaced(texts: Texts, documents: Mapping[int, bytes]) -> Texts:
    """Puts other documents in the place of some rows."""
    if not documents:
        return texts
    parts, start = [], 0
    for row in sorted(documents):
        parts += [texts[start:row], texts_of([documents[row]])]
        start = row + 1
    return pa.concat_arrays([*parts, texts[start:]])


# hashlib holds the GIL for a text up to this size, and its call costs more than the hashing.
_SHORT_BYTES = 2047
_WORTH_A_KERNEL = 20_000


def hash_prefixes(texts: Texts) -> NDArray[np.uint64]:
    """Returns the first 128 bits of each document's SHA-256, as two columns."""
    return whole_hashes(texts)[:, :2].copy()


def whole_hashes(texts: Texts) -> NDArray[np.uint64]:
    data, offsets = buffers(texts)
    hashes = np.empty((len(texts), 4), np.uint64)
    is_short = np.diff(offsets) <= _SHORT_BYTES
    rows = np.arange(len(texts))
    if np.count_nonzero(is_short) >= _WORTH_A_KERNEL:
        from tokenmill.corpus.sha256 import hash_rows  # Loads Numba.

        hashes[is_short], rows = hash_rows(data, offsets, rows[is_short]), rows[~is_short]
    view, spans = data.data, zip(offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True)
    digests = b"".join([hashlib.sha256(view[start:stop]).digest() for start, stop in spans])
    hashes[rows] = np.frombuffer(digests, ">u8").reshape(-1, 4)
    return hashes


def lengths_of(texts: Texts) -> NDArray[np.int64]:
    return np.diff(buffers(texts)[1])
