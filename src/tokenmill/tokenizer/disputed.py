"""Finds the characters that gigatoken and `tokenizers` split differently, and cuts around them.

The two know different versions of Unicode, so what is a letter or a digit to one is a symbol to the
other. tests/tokenizer/test_engines.py derives the ranges by comparing them on every code point.
"""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers

# Each range has its first and its last code point.
DISPUTED_RANGES = (
    (0x0295, 0x0295), (0x088F, 0x088F), (0x0C5C, 0x0C5C), (0x0CDC, 0x0CDC),
    (0x1ACF, 0x1ADD), (0x1AE0, 0x1AEB), (0x20C1, 0x20C1), (0x2B96, 0x2B96),
    (0xA7CE, 0xA7CF), (0xA7D2, 0xA7D2), (0xA7D4, 0xA7D4), (0xA7F1, 0xA7F1),
    (0xFBC3, 0xFBD2), (0xFD90, 0xFD91), (0xFDC8, 0xFDCE), (0x10940, 0x10959),
    (0x10EC5, 0x10EC7), (0x10ED0, 0x10ED8), (0x10EFA, 0x10EFB), (0x11B60, 0x11B67),
    (0x11DB0, 0x11DDB), (0x11DE0, 0x11DE9), (0x16EA0, 0x16EB8), (0x16EBB, 0x16ED3),
    (0x16FF2, 0x16FF6), (0x187F8, 0x187FF), (0x18D09, 0x18D1E), (0x18D80, 0x18DF2),
    (0x1CCFA, 0x1CCFC), (0x1CEBA, 0x1CED0), (0x1CEE0, 0x1CEF0), (0x1E6C0, 0x1E6DE),
    (0x1E6E0, 0x1E6F5), (0x1E6FE, 0x1E6FF), (0x1F6D8, 0x1F6D8), (0x1F777, 0x1F77A),
    (0x1F8D0, 0x1F8D8), (0x1FA54, 0x1FA57), (0x1FA8A, 0x1FA8A), (0x1FA8E, 0x1FA8E),
    (0x1FAC8, 0x1FAC8), (0x1FACD, 0x1FACD), (0x1FAEA, 0x1FAEA), (0x1FAEF, 0x1FAEF),
    (0x1FBFA, 0x1FBFA), (0x2B73A, 0x2B73F), (0x2CEA2, 0x2CEAD), (0x323B0, 0x33479),
)  # fmt: skip
DISPUTED = frozenset(
    chr(point) for first, last in DISPUTED_RANGES for point in range(first, last + 1)
)

PIECE_BYTES = 16 << 10
# Every pattern on the fast path ends a word where one of these follows a letter or a digit.
_WORD_END = re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?:[ \n.,]|\xe3\x80\x82|\xef\xbc\x8c)")

# A character's code is its UTF-8 as a number, with zeros at the end to fill four bytes.
_CODES = np.array(sorted(int.from_bytes(c.encode().ljust(4, b"\0")) for c in DISPUTED), np.uint32)
_IS_START = np.zeros((256, 256), bool)  # This is indexed by a character's first two bytes.
_IS_START[_CODES >> 24, _CODES >> 16 & 0xFF] = True
_SECOND_BYTES = {a: np.flatnonzero(row).tolist() for a, row in enumerate(_IS_START) if row.any()}
_FIRST_OF_INDIC = 0xE0
_SCAN_BYTES = 128 << 10  # This much stays in the processor's cache over all passes.


def disputed_rows(texts: Texts) -> NDArray[np.intp]:
    """Returns the rows of the documents that hold a disputed character."""
    data, offsets = buffers(texts)
    found = [np.empty(0, np.intp)]
    for at in range(0, len(data), _SCAN_BYTES):
        for first, starts in _candidates(data[at : at + _SCAN_BYTES + 1]):
            codes = np.zeros(len(starts), np.uint32)
            for byte in range(2 + (first >= 0xE0) + (first >= 0xF0)):
                codes |= data[at + starts + byte].astype(np.uint32) << (24 - 8 * byte)
            found.append(at + starts[_CODES.take(_CODES.searchsorted(codes), mode="clip") == codes])
    return np.unique(offsets.searchsorted(np.concatenate(found), "right") - 1)


def _candidates(data: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yields each first byte with the places where it and the next begin a disputed character."""
    highest = data.max()
    for first, seconds in _SECOND_BYTES.items():
        if first <= highest and (matches := data[:-1] == first).any():
            if first == _FIRST_OF_INDIC:  # Such text has too many matches to look up one by one.
                matches &= functools.reduce(np.logical_or, (data[1:] == byte for byte in seconds))
            starts = np.flatnonzero(matches)
            if len(starts := starts[_IS_START[first].take(data[starts + 1])]):
                yield first, starts


def cut_between_words(document: bytes, added_tokens: Sequence[bytes]) -> Iterator[bytes]:
    """Cuts a document into pieces whose ids, joined together, are those of the whole."""
    start = 0
    while start < len(document):
        candidates = (end.start() for end in _WORD_END.finditer(document, start + PIECE_BYTES))
        cuts = (at for at in candidates if _can_cut(document, at, added_tokens))
        stop = next(cuts, len(document))
        yield document[start:stop]
        start = stop


def _can_cut(document: bytes, at: int, added_tokens: Sequence[bytes]) -> bool:
    before = document[max(0, at - 4) : at].decode(errors="ignore")[-1]
    if not before.isalnum() or before in DISPUTED:
        return False
    return not any(
        token in document[max(0, at - len(token) + 1) : at + len(token) - 1]
        for token in added_tokens
    )
