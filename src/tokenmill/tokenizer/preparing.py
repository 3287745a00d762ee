"""What a tokenizer does to text before its model sees it: normalizing, and losing bytes."""

import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, with_replaced
from tokenmill.tokenizer.spec import TokenizerSpec

# Text whose bytes are all below this one is in that form already.
_FIRST_UNSTABLE_BYTE = {"NFC": 0xCC, "NFKC": 0x80}


def normalized(spec: TokenizerSpec, texts: Texts) -> Texts:
    return with_replaced(texts, normalization_changes(spec, texts))


def normalization_changes(spec: TokenizerSpec, texts: Texts) -> dict[int, bytes]:
    """Returns, by row, the documents that NFC or NFKC changes.

    `tokenizers` normalizes slowly, so it gets only the lines that are not normal.
    """
    (data, offsets), changes = buffers(texts), {}
    form: Any = spec.normalizers[0]
    rows = np.flatnonzero(np.diff(offsets))
    for row in rows[np.maximum.reduceat(data, offsets[rows]) >= _FIRST_UNSTABLE_BYTE[form]]:
        text = str(data.data[offsets[row] : offsets[row + 1]], "utf-8")
        if not unicodedata.is_normalized(form, text):
            changes[int(row)] = "\n".join(
                line if unicodedata.is_normalized(form, line) else spec.normalize(line)
                for line in text.split("\n")
            ).encode()
    return changes


def lacking_byte_counts(spec: TokenizerSpec, texts: Texts) -> NDArray[np.int64]:
    """Counts, for each document, the bytes that a byte-level vocabulary has no token for."""
    if not len(spec.lacking_bytes):
        return np.zeros(len(texts), np.int64)
    from tokenmill.kernels import read_only  # This loads Numba, which few tokenizers need.
    from tokenmill.tokenizer.engines.scanning import count_marked_bytes

    is_lacking = np.isin(np.arange(256), spec.lacking_bytes).astype(np.uint8)
    data, offsets = buffers(texts)
    return count_marked_bytes(read_only(data), offsets, is_lacking)


def lost_bytes(spec: TokenizerSpec, texts: Texts) -> int:
    """Returns how many bytes of these texts the model leaves out, having no token for them."""
    if not spec.drops_text:
        return 0
    if spec.byte_level and not spec.normalizers:
        return int(lacking_byte_counts(spec, texts).sum())
    lost = 0
    splitter = spec.reference.pre_tokenizer
    for document in texts.to_pylist():
        text = spec.normalize(document.decode())
        if splitter:
            text = "".join(piece for piece, _ in splitter.pre_tokenize_str(text))
        unknown = "".join(letter for letter in text if letter not in spec.vocabulary)
        lost += len(unknown if spec.byte_level else unknown.encode())
    return lost
