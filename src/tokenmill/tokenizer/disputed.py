"""Finds the characters that gigatoken and `tokenizers` split differently, and cuts around them.

The two know different versions of Unicode, so what is a letter or a digit to one is a symbol to the
other. tests/tokenizer/test_engines.py derives the ranges by comparing them on every code point.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from tokenmill.documents.texts import Texts, buffers

# Each range has its first and its last code point.
DISPUTED_RANGES = (
    (0x088F, 0x088F), (0x0C5C, 0x0C5C), (0x0CDC, 0x0CDC), (0xA7CE, 0xA7CF),
    (0xA7D2, 0xA7D2), (0xA7D4, 0xA7D4), (0xA7F1, 0xA7F1), (0x10940, 0x10959),
    (0x10EC5, 0x10EC7), (0x11DB0, 0x11DDB), (0x11DE0, 0x11DE9), (0x16EA0, 0x16EB8),
    (0x16EBB, 0x16ED3), (0x16FF2, 0x16FF6), (0x187F8, 0x187FF), (0x18D09, 0x18D1E),
    (0x18D80, 0x18DF2), (0x1E6C0, 0x1E6DE), (0x1E6E0, 0x1E6E2), (0x1E6E4, 0x1E6E5),
    (0x1E6E7, 0x1E6ED), (0x1E6F0, 0x1E6F4), (0x1E6FE, 0x1E6FF), (0x2B73A, 0x2B73F),
    (0x2CEA2, 0x2CEAD), (0x323B0, 0x33479),
)  # fmt: skip
DISPUTED = frozenset(
    chr(point) for first, last in DISPUTED_RANGES for point in range(first, last + 1)
)

PIECE_BYTES = 16 << 10
# Every pattern on the fast path ends a word where one of these follows a letter or a digit.
_WORD_END = re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?:[ \n.,]|\xe3\x80\x82|\xef\xbc\x8c)")

# A character's code is its UTF-8 as a number, with zeros at the end to fill four bytes.
_CODES = np.array([int.from_bytes(c.encode().ljust(4, b"\0")) for c in DISPUTED], np.uint32)
_FIRST_BYTES = sorted(set((_CODES >> 24).tolist()))
_HAS_FIRST_TWO_BYTES = np.zeros((256, 256), bool)
_HAS_FIRST_TWO_BYTES[_CODES >> 24, _CODES >> 16 & 0xFF] = True


def disputed_rows(texts: Texts) -> NDArray[np.intp]:
    """Returns the rows of the documents that hold a disputed character."""
    data, offsets = buffers(texts)
    highest = int(data.max(initial=0))
    found = [np.empty(0, np.intp)]
    for first in _FIRST_BYTES:
        if first > highest:
            break
        starts = np.flatnonzero(data == first)
        starts = starts[_HAS_FIRST_TWO_BYTES[first].take(data[1:].take(starts))]
        codes = np.zeros(len(starts), np.uint32)
        for at in range(2 + (first >= 0xE0) + (first >= 0xF0)):
            codes |= data[at:].take(starts).astype(np.uint32) << (24 - 8 * at)
        if len(codes):
            found.append(starts[np.isin(codes, _CODES)])
    return np.unique(offsets.searchsorted(np.concatenate(found), "right") - 1)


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
