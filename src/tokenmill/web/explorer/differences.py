"""Marks what differs between two texts: lines first, and then words within the changed lines."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from rapidfuzz.distance import LCSseq

MAX_CHARACTERS = 200_000
_MAX_UNITS = 20_000  # Memory grows with the product of the two lengths.
_CONTEXT = 160
# In a script without spaces, each character stands for a word.
_WORD = re.compile(r"[^\W\u0e00-\u0eff\u3040-\u9fff]+ ?|\s+|.", re.DOTALL)


class Piece(NamedTuple):
    text: str
    is_changed: bool


class Hunk(NamedTuple):
    """The same stretch of two texts. One that is folded is equal in both."""

    left: list[Piece]
    right: list[Piece]
    is_folded: bool = False


class Differences(NamedTuple):
    hunks: list[Hunk]
    is_cut: bool  # Only the first MAX_CHARACTERS were compared.


def _aligned(left: list[str], right: list[str]) -> Iterator[tuple[str, str, bool]]:
    """Yields stretches of both, and whether they differ."""
    if max(len(left), len(right)) > _MAX_UNITS:
        size = -(-max(len(left), len(right)) // _MAX_UNITS)
        left, right = (
            ["".join(own[n : n + size]) for n in range(0, len(own), size)] for own in (left, right)
        )
    at_left = at_right = 0
    for block in LCSseq.opcodes(left, right).as_matching_blocks():  # The last one is empty.
        if block.a > at_left or block.b > at_right:
            yield "".join(left[at_left : block.a]), "".join(right[at_right : block.b]), True
        at_left, at_right = block.a + block.size, block.b + block.size
        if same := "".join(left[block.a : at_left]):
            yield same, same, False


def _stretches(left: str, right: str) -> list[tuple[str, str, bool]]:
    found: list[tuple[str, str, bool]] = []
    for lines in _aligned(left.splitlines(True), right.splitlines(True)):
        words = _aligned(_WORD.findall(lines[0]), _WORD.findall(lines[1])) if lines[2] else [lines]
        for old, new, differs in words:
            if found and found[-1][2] == differs:
                before = found.pop()
                old, new = before[0] + old, before[1] + new
            found.append((old, new, differs))
    return found


def differences(left: str, right: str) -> Differences:
    hunks, stretches = [Hunk([], [])], _stretches(left[:MAX_CHARACTERS], right[:MAX_CHARACTERS])

    def add(old: str, new: str, differs: bool) -> None:
        hunks[-1].left.append(Piece(old, differs))
        hunks[-1].right.append(Piece(new, differs))

    for old, new, differs in stretches:
        if differs or len(old) < 4 * _CONTEXT:
            add(old, new, differs)
            continue
        head = old.rfind("\n", _CONTEXT // 2, _CONTEXT) + 1 or _CONTEXT
        tail = old.find("\n", -_CONTEXT, -_CONTEXT // 2) + 1 or len(old) - _CONTEXT
        add(old[:head], old[:head], False)
        middle = [Piece(old[head:tail], False)]
        hunks += [Hunk(middle, middle, is_folded=True), Hunk([], [])]
        add(old[tail:], old[tail:], False)
    return Differences(hunks, max(len(left), len(right)) > MAX_CHARACTERS)
