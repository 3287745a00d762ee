"""Decodes ids one at a time, so that a person can see where each token begins and ends."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

_MOST_TOKENS_IN_A_CHARACTER = 4


class DecodedToken(NamedTuple):
    text: str
    special: bool


def decode_tokens(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[DecodedToken]:
    """Yields the text of each token. Tokens that share a character come out as one."""
    spec = spec_of(tokenizer.file)
    special = {number: spelling for spelling, number in spec.special.items()}
    previous: list[int] = []  # Some decoders give a token its space only after another token.
    pending: list[int] = []
    for at, token in enumerate(ids):
        if token in special:
            previous = []
            yield DecodedToken(special[token], True)
            continue
        pending.append(token)
        text = spec.reference.decode([*previous, *pending]).removeprefix(
            spec.reference.decode(previous)
        )
        is_last = at + 1 == len(ids) or ids[at + 1] in special
        if is_last or not text.endswith("\ufffd") or len(pending) >= _MOST_TOKENS_IN_A_CHARACTER:
            previous, pending = pending, []
            yield DecodedToken(text, False)
