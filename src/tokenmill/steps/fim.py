"""Fill-in-the-middle. It is listed as a step, and carried out when documents are encoded.

So holdout, dedup, decontamination and tokenizer training all see a document as it was written.
"""

import hashlib
import itertools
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


class FimRenderer:
    def __init__(
        self, rate: float, spm_rate: float, tokens: Sequence[str], parsed: Collection[str]
    ) -> None:
        self._rate, self._spm_rate, self._tokens = rate, spm_rate, tokens
        self.controls = set(tokens) - set(parsed)
        self._control, self._parsed = pattern_of(self.controls), pattern_of(parsed)

    def render(self, document: str) -> RenderedText:
        # The holdout draws on the plain hash, so this one has a prefix.
        digest = hashlib.sha256(b"fim " + document.encode()).digest()
        chance, order, *draws = (int.from_bytes(digest[at : at + 8]) for at in range(0, 32, 8))
        parts, notices = [document], []
        if chance < self._rate * 2**64:
            start, stop = sorted(self._cut(document, draw % (len(document) + 1)) for draw in draws)
            before, after, between = self._tokens
            if order < self._spm_rate * 2**64:
                parts = ["", before, "", after, document[stop:], between, document[:stop]]
                notices = ["fim:spm"]
            else:
                prefix, middle, suffix = document[:start], document[start:stop], document[stop:]
                parts, notices = ["", before, prefix, after, suffix, between, middle], ["fim:psm"]
        controls = None
        if self._control.search(document):
            edges = list(itertools.accumulate(map(len, parts)))
            controls = list(zip(edges[:-1:2], edges[1::2], strict=True))
        return RenderedText("".join(parts), None, controls, notices)

    def _cut(self, document: str, place: int) -> int:
        """Moves a place out of a parsed token, whose halves would be plain text."""
        spans = (found.span() for found in self._parsed.finditer(document))
        return next((start for start, stop in spans if start < place < stop), place)
