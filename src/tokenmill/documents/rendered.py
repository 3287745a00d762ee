"""A document as the tokenizer gets it, once a template or fill-in-the-middle has laid it out."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

Span = tuple[int, int]


class RenderedText(NamedTuple):
    """Its spans count characters."""

    text: str
    trained: Sequence[Span] | None = None  # With None, all of it is trained on.
    # With None, each spelling of a control token is one. Otherwise only these are.
    controls: Sequence[Span] | None = None
    notices: Sequence[str] = ()


def pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that finds the longest of these, as `tokenizers` does, or nothing."""
    longest_first = sorted(spellings, key=lambda spelling: (-len(spelling), spelling))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def unused_letters(text: str) -> Iterator[str]:
    """Yields letters that a text lacks. They have no case, and JSON and `repr` leave them alone."""
    used = set(text)
    return (letter for letter in map(chr, range(0x20000, 0x2A6E0)) if letter not in used)
