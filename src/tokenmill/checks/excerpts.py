"""Compares the start of a stored document with what `tokenizers` makes of its text."""

from typing import Any

import numpy as np

from tokenmill import storage
from tokenmill.documents.rendered import RenderedText
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.tokenizer.controls import ControlEncoder
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import TokenizerSpec, spec_of

# Cutting a text changes its last tokens, and in one long word perhaps many of them. So an excerpt
# that differs is tried again at the next size before it counts as wrong.
_EXCERPT_BYTES = (4 << 10, 64 << 10, 1 << 20)


def excerpt_problem(
    url: str, start: int, stop: int, text: memoryview, tokenizer: Tokenizer, framing: Framing
) -> str | None:
    """Says how a stored document differs from its text, or returns None if it agrees.

    The document is the tokens from `start` up to `stop` in the shard at `url`.
    """
    spec, token_type = spec_of(tokenizer.file), token_type_for(tokenizer.vocab_size)
    before, after = tokenizer.special_tokens.frame(framing)
    start, stop = start + len(before), stop - len(after)
    for size in _EXCERPT_BYTES:
        is_whole = len(text) <= size
        excerpt = bytes(text[:size]).decode(errors="ignore")
        wanted = spec.encode([excerpt])[0].ids
        if is_whole:
            count = len(wanted) + 1  # One more token shows if the document is too long.
        else:
            count = len(wanted) * 3 // 4
            wanted = wanted[:count]
        found = _read_ids(url, start, min(stop, start + count), token_type)
        if found == wanted:
            if spec.lossless and not _decodes_to(spec, found, excerpt, is_whole):
                return "does not decode to its text"
            return None
        if is_whole:
            break
    return "does not have the ids that `tokenizers` gives its text"


def rendered_problem(
    url: str,
    mask_url: str | None,
    start: int,
    stop: int,
    rendered: RenderedText,
    encoder: ControlEncoder,
    framing: Framing,
) -> str | None:
    """Does the same for a document with control tokens, and compares its mask too."""
    tokenizer = encoder.tokenizer
    is_plain = rendered.controls is None
    if is_plain and (mask_url is None or len(rendered.text) > _EXCERPT_BYTES[-1]):
        return excerpt_problem(
            url, start, stop, memoryview(rendered.text.encode()), tokenizer, framing
        )
    before, after = tokenizer.special_tokens.frame(framing)
    ids, mask = encoder.by_reference(rendered)
    found = _read_ids(url, start, stop, token_type_for(tokenizer.vocab_size))
    if found != [*before, *ids.tolist(), *after]:
        return "does not have the ids that `tokenizers` gives its text"
    if mask_url:
        stored = np.frombuffer(storage.read(mask_url, start // 8, -(-stop // 8)), np.uint8)
        if not np.array_equal(
            np.unpackbits(stored, bitorder="little")[start % 8 :][: len(ids)], mask
        ):
            return "does not have the mask that the offsets of `tokenizers` give it"
    return None


def _read_ids(url: str, start: int, stop: int, token_type: np.dtype[Any]) -> list[int]:
    if stop <= start:
        return []
    data = storage.read(url, start * token_type.itemsize, stop * token_type.itemsize)
    ids: list[int] = np.frombuffer(data, token_type).tolist()
    return ids


def _decodes_to(spec: TokenizerSpec, ids: list[int], excerpt: str, is_whole: bool) -> bool:
    decoded: str = spec.reference.decode(ids, skip_special_tokens=False)
    if is_whole:
        return decoded == spec.normalize(excerpt)
    # The ids may stop in the middle of a character, which then decodes to U+FFFD.
    return spec.normalize(excerpt).startswith(decoded.rstrip("\ufffd"))
