"""Reads from a tokenizer.json how many bytes of text each token stands for."""

import re
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

_FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE_MARK = "▁"


def token_byte_counts(file: bytes, vocab_size: int) -> NDArray[np.int64]:
    """Returns the count for each id, which is 0 for a special token.

    A mark for a word's start or end counts as a space. So does the lack of WordPiece's `##`.
    """
    content = msgspec.json.decode(file)
    model, counts = content["model"], np.zeros(vocab_size, np.int64)
    ids = model["vocab"]
    if isinstance(ids, list):  # Unigram lists its tokens with their scores.
        ids = {token: number for number, (token, _) in enumerate(ids)}
    is_byte_level = _has_byte_level(content.get("pre_tokenizer"))
    inside, ending = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def count(token: str) -> int:
        if ending and token.endswith(ending):
            token = token.removesuffix(ending) + " "
        if inside:
            token = token.removeprefix(inside) if token.startswith(inside) else " " + token
        if is_byte_level:
            return len(token)
        if model.get("byte_fallback") and _FALLBACK_BYTE.fullmatch(token):
            return 1
        return len(token.replace(_SPACE_MARK, " ").encode())

    counts[list(ids.values())] = list(map(count, ids))
    for token in content.get("added_tokens", ()):
        text = token["content"] if is_byte_level else token["content"].replace(_SPACE_MARK, " ")
        counts[token["id"]] = 0 if token["special"] else len(text.encode())
    return counts


def _has_byte_level(splitter: dict[str, Any] | None) -> bool:
    if splitter is None:
        return False
    parts = splitter.get("pretokenizers", ())
    return splitter["type"] == "ByteLevel" or any(map(_has_byte_level, parts))
