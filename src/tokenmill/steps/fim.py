"""Fill-in-the-middle. It is listed as a step, and carried out when documents are encoded.

So holdout, dedup, decontamination and tokenizer training all see a document as it was written.
"""

import hashlib
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Annotated, Self

from pydantic import Field, model_validator

from tokenmill.settings import Text
from tokenmill.steps.step import Step
from tokenmill.tokenizer.chat import RenderedText, pattern_of

# The spellings of Qwen and StarCoder. A tokenizer that we train gets the first.
USUAL_FIM_TOKENS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
)

_Rate = Annotated[float, Field(ge=0, le=1)]


class Fim(Step):
    """Rearranges some documents, so that a model learns to fill in the middle of a text."""

    name = "fim"
    suits_chats = False
    is_for_code = True

    rate: _Rate = 0.5
    """The share of documents to rearrange."""
    spm_rate: _Rate = 0.5
    """The share of those in which the suffix comes first."""
    tokens: Annotated[list[Text], Field(min_length=3, max_length=3)] | None = None
    """The spellings of the tokens for prefix, suffix and middle. Default: the tokenizer's own."""

    @model_validator(mode="after")
    def _on_every_document(self) -> Self:
        if self.when or self.unless:
            raise ValueError(
                "fim is carried out as shards are encoded, so it takes no `when` or `unless`. "
                "Give the documents that it is for a source of their own"
            )
        return self


# The parts of a grouped document: text of a header, a field's value in it, and a file.
LITERAL, VALUE, CONTENT = range(3)


def packed_part(characters: int, kind: int) -> int:
    return characters << 2 | kind


class CodeRenderer:
    """Writes the control tokens of fill-in-the-middle and of `group`'s headers."""

    def __init__(
        self,
        rates: Sequence[float],
        tokens: Sequence[str],
        header_tokens: Collection[str],
        parsed: Collection[str],
    ) -> None:
        self._rate, self._spm_rate = list(rates) or [0.0, 0.0]
        self._tokens = tokens
        self.controls = {*tokens, *header_tokens} - set(parsed)
        self._control, self._parsed = pattern_of(self.controls), pattern_of(parsed)
        self._in_a_header = re.compile(f"({pattern_of(header_tokens).pattern})")

    def render(self, document: str, parts: Sequence[int] | None = None) -> RenderedText:
        pieces, notices, start = [""], list[str](), 0  # Text and control tokens take turns.
        for part in parts or [packed_part(len(document), CONTENT)]:
            text, kind = document[start : (start := start + (part >> 2))], part & 3
            own = self._in_a_header.split(text) if kind == LITERAL else [text]
            first, *others = self._rearranged(text, notices) if kind == CONTENT else own
            pieces[-1:] = [pieces[-1] + first, *others]
        controls = None
        if any(map(self._control.search, pieces[::2])):
            edges = list(itertools.accumulate(map(len, pieces)))
            spans = zip(edges[:-1:2], edges[1::2], pieces[1::2], strict=True)
            controls = [(start, stop) for start, stop, token in spans if token in self.controls]
        return RenderedText("".join(pieces), None, controls, notices)

    def _rearranged(self, file: str, notices: list[str]) -> list[str]:
        # The holdout draws on the plain hash, so this one has a prefix.
        digest = hashlib.sha256(b"fim " + file.encode()).digest() if self._rate else bytes(32)
        chance, order, *draws = (int.from_bytes(digest[at : at + 8]) for at in range(0, 32, 8))
        if chance >= self._rate * 2**64:
            return [file]
        start, stop = sorted(self._cut(file, draw % (len(file) + 1)) for draw in draws)
        before, after, between = self._tokens
        if order < self._spm_rate * 2**64:
            notices.append("fim:spm")
            return ["", before, "", after, file[stop:], between, file[:stop]]
        notices.append("fim:psm")
        return ["", before, file[:start], after, file[stop:], between, file[start:stop]]

    def _cut(self, document: str, place: int) -> int:
        """Moves a place out of a parsed token, whose halves would be plain text."""
        spans = (found.span() for found in self._parsed.finditer(document))
        return next((start for start, stop in spans if start < place < stop), place)
