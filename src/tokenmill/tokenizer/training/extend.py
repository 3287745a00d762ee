"""Learns more merges on top of a byte-level BPE, with new ids after all of its own.

The new merges rank below the old ones, and only ever give new ids. So a text is first encoded as
before, and is then merged further. Each is learned from two tokens that stood side by side, so its
own bytes encode to it.
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import tokenizers
from tokenizers import pre_tokenizers

from tokenmill.errors import InputError
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.settings import Training
from tokenmill.tokenizer.spec import LETTERS, TokenizerSpec, spec_of, token_bytes

if TYPE_CHECKING:
    from tokenmill.tokenizer.training.count import WordCounts

_WORDS_IN_A_TEXT, _TEXTS_AT_ONCE = 2048, 64


def require_extensible(tokenizer: Tokenizer) -> None:
    spec = spec_of(tokenizer.file)
    marks = spec.model.get("continuing_subword_prefix") or spec.model.get("end_of_word_suffix")
    if spec.model["type"] != "BPE" or marks or not spec.byte_level:
        kind = "a BPE of another kind" if spec.model["type"] == "BPE" else spec.model["type"]
        raise InputError(
            f"tokenizer.extend needs a byte-level BPE, such as GPT-2's or Llama 3's, and this is "
            f"{kind}. Remove extend. To add whole words, list them in tokenizer.added_tokens."
        )


def splitter_of(tokenizer: Tokenizer) -> bytes:
    """Returns a tokenizer.json with only what decides the words, so that counts can be reused."""
    spec = spec_of(tokenizer.file)
    added = [token | {"id": number} for number, token in enumerate(spec.plain_added)]
    model = {"type": "BPE", "vocab": {}, "merges": []}
    rules = {name: spec.json[name] for name in ("normalizer", "pre_tokenizer")}
    return json.dumps(rules | {"model": model, "added_tokens": added}).encode()


def extend(base: Tokenizer, parts: Iterable["WordCounts"], count: int) -> Tokenizer:
    """Learns up to `count` merges from the word counts of all parts of a sample."""
    from tokenmill.tokenizer.training.count import sum_counts
    from tokenmill.tokenizer.training.merge import Encoded, learn_merges

    spec, limits = spec_of(base.file), Training()
    words, tokens = _spellable(sum_counts(parts), spec), [""] * spec.vocab_size
    for token, number in spec.vocabulary.items():
        tokens[number] = token
    if not len(words.counts):
        return base
    start = Encoded(_encoded(words, spec), [token_bytes(token) or b"" for token in tokens])
    # `tokenizers` numbers added tokens from the model's size, unless the model has them itself.
    vocabulary, merges = dict(spec.vocabulary), list(spec.model["merges"])
    for left, right, merged in learn_merges(
        words, start, spec.vocab_size + count, limits.min_frequency, limits.max_token_length
    ):
        merges.append([tokens[left], tokens[right]])
        tokens.append(tokens[left] + tokens[right])
        vocabulary[tokens[merged]] = merged
    content = spec.json | {"model": spec.model | {"vocab": vocabulary, "merges": merges}}
    file = tokenizers.Tokenizer.from_str(json.dumps(content)).to_str(pretty=True).encode()
    return dataclasses.replace(base, file=file, original_sha256=base.original_sha256 or base.sha256)


def _spellable(words: "WordCounts", spec: TokenizerSpec) -> "WordCounts":
    """Leaves out the words with a byte that has no token."""
    lengths = np.diff(words.bounds).astype(np.int64)
    places = np.flatnonzero(np.isin(words.data, spec.lacking_bytes))
    is_kept = np.ones(len(lengths), bool)
    is_kept[words.bounds.searchsorted(places, "right") - 1] = False
    bounds = np.append(0, np.cumsum(lengths[is_kept])).astype(np.uint32)
    return type(words)(words.data[np.repeat(is_kept, lengths)], bounds, words.counts[is_kept])


def _encoded(words: "WordCounts", spec: TokenizerSpec) -> np.ndarray:
    """Gives the words to the model alone, with spaces between them, which no letter is."""
    model = tokenizers.Tokenizer(spec.reference.model)
    model.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    letters = np.array([ord(LETTERS[byte]) for byte in range(256)], "<u2")

    def text(first: int) -> str:
        bounds = words.bounds[first : first + _WORDS_IN_A_TEXT + 1].astype(np.int64)
        spelled = letters[words.data[bounds[0] : bounds[-1]]]
        return np.insert(spelled, bounds[1:-1] - bounds[0], ord(" ")).tobytes().decode("utf-16-le")

    texts, ids = map(text, range(0, len(words.counts), _WORDS_IN_A_TEXT)), []
    while some := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
        ids += [np.array(found.ids, np.int32) for found in model.encode_batch_fast(some)]
    return np.concatenate(ids)
