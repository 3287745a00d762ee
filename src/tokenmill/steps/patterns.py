"""Steps that follow a regular expression. RE2 takes linear time, whatever the pattern."""

from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, create_model, model_validator

from tokenmill.corpus.batch import TEXT, DocumentBatch, flags
from tokenmill.corpus.texts import Texts, texts_of
from tokenmill.display import quoted
from tokenmill.settings import Text, TextOrEmpty
from tokenmill.steps.step import Decision, Measures, Step, StepFile


class _PatternStep(Step):
    pattern: Text
    """A regular expression, in RE2's syntax."""

    @model_validator(mode="after")
    def _try_it(self) -> Self:
        try:
            self.measure(pa.record_batch({TEXT: texts_of([b"a"])}), None)
        except pa.ArrowInvalid as error:
            raise ValueError(f"{error}. RE2 has no look-around and no back-references") from None
        return self


class DropMatching(_PatternStep):
    """Drops documents in which a pattern is found."""

    name = "drop_matching"
    meaning = "The document has text that matches a pattern."

    def writes(self) -> list[str]:
        return ["matches"]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        strings = batch[TEXT].view(pa.large_string())
        return {"matches": pc.match_substring_regex(strings, self.pattern)}

    def decide(self, measures: DocumentBatch) -> Decision:
        rows = np.flatnonzero(flags(measures["matches"])).tolist()
        return Decision(dict.fromkeys(rows, ""), lambda row: f"It matches {quoted(self.pattern)}.")


class ReplaceBase(_PatternStep):
    name = "replace"
    meaning = "Replacing a pattern left no text."
    only_edits = True

    def writes(self) -> list[str]:
        return [TEXT]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        return {TEXT: self.replaced(batch[TEXT])}

    def replaced(self, texts: Texts) -> Texts:
        strings = texts.view(pa.large_string())
        edited = pc.replace_substring_regex(strings, self.pattern, getattr(self, "with"))
        return edited.view(pa.large_binary())


# A class statement cannot have a field named `with`.
Replace: type[Step] = create_model(  # type: ignore[call-overload]
    "Replace",
    __base__=ReplaceBase,
    __doc__=r"Replaces each match of a pattern. In `with`, \1 stands for its first group.",
    __module__=__name__,
    **{"with": (TextOrEmpty, Field(description="What takes the place of a match."))},
)
