"""Finds the long words of a sample, which the trainer of `tokenizers` is too slow for."""

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from tokenmill.documents.texts import Texts, buffers

# Up to this many characters, a word costs `tokenizers` about as much as reading it does.
LONG_WORD = 2048

# These bytes begin only characters that are not white space.
_BEGINS_VISIBLE = np.zeros(256, bool)
_BEGINS_VISIBLE[[*range(0x21, 0x7F), *range(0xC3, 0xE1), *range(0xE4, 0xF5)]] = True


def has_long_stretch(texts: Texts) -> bool:
    """Says quickly whether the gpt2 or the gpt4 pattern could find a long word in these texts.

    Neither has a word with white space and then a visible character anywhere but at its start.
    """
    data, offsets = buffers(texts)
    spaces = np.flatnonzero((data[:-1] == ord(" ")) | (data[:-1] == ord("\n")))
    breaks = np.concatenate([offsets, spaces[_BEGINS_VISIBLE[data[spaces + 1]]]])
    return bool(np.diff(np.sort(breaks, kind="stable")).max(initial=0) >= LONG_WORD)


def long_word_sizes(texts: Texts, untrained: tokenizers.Tokenizer) -> list[int]:
    """Returns the size in bytes of each long word that a tokenizer splits these texts into."""
    short_word = tokenizers.Regex(rf"\A[\s\S]{{1,{LONG_WORD}}}\z")
    finder = tokenizers.Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    finder.normalizer = untrained.normalizer
    finder.pre_tokenizer = pre_tokenizers.Sequence(
        [word_splitter(untrained), pre_tokenizers.Split(short_word, "removed")]
    )
    documents = [text.decode() for text in texts.to_pylist() if len(text) > LONG_WORD]
    return [
        len(document[start:stop].encode())
        for document, found in zip(documents, finder.encode_batch(documents), strict=True)
        for start, stop in found.offsets
    ]


def word_splitter(untrained: tokenizers.Tokenizer) -> pre_tokenizers.PreTokenizer:
    """Returns the part of a pre-tokenizer that splits, which comes before any that spells bytes."""
    whole = untrained.pre_tokenizer
    parts = list(whole) if isinstance(whole, pre_tokenizers.Sequence) else [whole]  # type: ignore[call-overload]
    return pre_tokenizers.Sequence(parts if parts[-1].use_regex else parts[:-1])
