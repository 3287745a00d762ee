"""Steps that follow a regular expression. RE2 takes linear time, whatever the pattern."""

from typing import Self

import pyarrow as pa
from pydantic import Field, create_model, model_validator

from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.display import quoted
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import Texts, matching_rows, texts_of
from tokenmill.settings import Text, TextOrEmpty


class _PatternStep(CleaningStep):
    pattern: Text
    """A regular expression, in RE2's syntax."""

    @model_validator(mode="after")
    def _try_it(self) -> Self:
        try:
            self._judge(texts_of([b"a"]))
        except pa.ArrowInvalid as error:
            raise ValueError(f"{error}. RE2 has no look-around and no back-references") from None
        return self

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        return self._judge(batch.texts)

    def _judge(self, texts: Texts) -> Judgement:
        raise NotImplementedError


class DropMatching(_PatternStep):
    """Drops documents in which a pattern is found."""

    name = "drop_matching"
    meaning = "The document has text that matches a pattern."

    def _judge(self, texts: Texts) -> Judgement:
        drops = dict.fromkeys(matching_rows(texts, self.pattern), "")
        return Judgement(drops, explain=lambda row: f"It matches {quoted(self.pattern)}.")


class _Replace(_PatternStep):
    name = "replace"
    meaning = "Replacing a pattern left no text."
    edits_text = True

    def _judge(self, texts: Texts) -> Judgement:
        import pyarrow.compute as pc  # This is slow to import, and few recipes need it.

        strings = texts.view(pa.large_string())
        replaced = pc.replace_substring_regex(strings, self.pattern, getattr(self, "with"))
        return Judgement(texts=replaced.view(pa.large_binary()))


# A class statement cannot have a field named `with`.
Replace: type[CleaningStep] = create_model(  # type: ignore[call-overload]
    "Replace",
    __base__=_Replace,
    __doc__=r"Replaces each match of a pattern. In `with`, \1 stands for its first group.",
    __module__=__name__,
    **{"with": (TextOrEmpty, Field(description="What takes the place of a match."))},
)
