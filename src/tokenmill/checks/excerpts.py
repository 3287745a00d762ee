"""Compares the start of a stored document with what `tokenizers` makes of its text."""

import numpy as np

from tokenmill import storage
from tokenmill.format.manifest import token_type_for
from tokenmill.format.roles import Framing
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

# Cutting a text changes its last tokens, and in one long word perhaps many. A longer excerpt tells.
_EXCERPT_BYTES = (4 << 10, 64 << 10, 1 << 20)


def excerpt_problem(
    url: str, start: int, stop: int, text: memoryview, tokenizer: Tokenizer, framing: Framing
) -> str | None:
    """`start` and `stop` are the document's tokens in the shard at `url`."""
    of, token_type = spec_of(tokenizer.file), token_type_for(tokenizer.vocab_size)
    before, after = tokenizer.special_tokens.frame(framing)
    start, stop = start + len(before), stop - len(after)
    for size in _EXCERPT_BYTES:
        whole = len(text) <= size
        excerpt = bytes(text[:size]).decode(errors="ignore")
        wanted = of.reference.encode(excerpt, add_special_tokens=False).ids
        wanted = wanted if whole else wanted[: len(wanted) * 3 // 4]
        end = min(stop, start + len(wanted) + whole)  # one more shows a document that is too long
        span = start * token_type.itemsize, end * token_type.itemsize
        found = np.frombuffer(storage.read(url, *span) if end > start else b"", token_type).tolist()
        if found == wanted:
            break
        if whole or size == _EXCERPT_BYTES[-1]:
            return "does not have the ids that `tokenizers` gives its text"
    if of.lossless:
        decoded, normal = of.reference.decode(found, False), of.normalize(excerpt)
        if not (decoded == normal if whole else normal.startswith(decoded.rstrip("\ufffd"))):
            return "does not decode to its text"
    return None
