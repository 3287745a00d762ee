"""Cuts a document's ids into the pieces of text that a person would point at."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenmill.tokenizer.model import Tokenizer
from tokenmill.tokenizer.spec import spec_of

_LONGEST_CHARACTER = 4  # in tokens


class Piece(NamedTuple):
    text: str
    special: bool


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[Piece]:
    """One for each token, but for tokens that share a character."""
    of = spec_of(tokenizer.file)
    special = {number: spelling for spelling, number in of.special.items()}
    before: list[int] = []  # some decoders give a token its space only after another
    held: list[int] = []
    for at, token in enumerate(ids):
        if token in special:
            before = []
            yield Piece(special[token], True)
            continue
        held.append(token)
        text = of.reference.decode([*before, *held]).removeprefix(of.reference.decode(before))
        last = at + 1 == len(ids) or ids[at + 1] in special
        if last or not text.endswith("\ufffd") or len(held) >= _LONGEST_CHARACTER:
            before, held = held, []
            yield Piece(text, False)
