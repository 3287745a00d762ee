"""The rules of The Stack and StarCoder2. See Kocetkov et al. (2022), and Lozhkov et al. (2024)."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tokenmill.corpus.batch import TEXT, DocumentBatch, flags
from tokenmill.corpus.texts import match_spans
from tokenmill.steps.step import (
    CountLimit,
    Decision,
    Measures,
    NumberLimit,
    Rule,
    ShareLimit,
    Step,
    StepFile,
)

# Base64, bytes in hexadecimal, and Unicode escapes.
_ENCODED = (
    r"[A-Za-z0-9+/=\n]{64,}|(?:\b(?:0x|\\x)?[[:xdigit:]]{2}(?:,|\b\s*)){8,}"
    r"|(?:\\u[[:xdigit:]]{4}){8,}"
)
_GENERATED = r"(?i)^(?:[^\n]*\n){0,4}[^\n]*(?:auto-?generated|automatically generated)"


class CodeQuality(Step):
    """Drops source files that people did not write."""

    name = "code_quality"
    meaning = "The file looks like data, or like the output of a program."
    is_for_code = True
    revision = 2
    limits = ("drop_generated",)
    rules = (
        Rule("long_line", "max_line_length", "longest_line", "longest line's length"),
        Rule("long_lines", "max_mean_line_length", "line_length", "mean line length"),
        Rule("few_alphanumeric", "min_alphanumeric", "alphanumeric", "share of letters and digits"),
        Rule("many_lines", "max_lines", "lines", "number of lines"),
        Rule("encoded_run", "max_encoded_run", "encoded_run", "longest run of encoded data"),
        Rule("encoded", "max_encoded", "encoded", "share of encoded data"),
    )

    max_line_length: CountLimit = 1000
    """The most characters in one line."""
    max_mean_line_length: NumberLimit = 100
    """The most characters in a line, on average."""
    min_alphanumeric: ShareLimit = 0.25
    """The share of characters that are letters or digits."""
    max_lines: CountLimit = 100_000
    """The most lines in a file."""
    max_encoded_run: CountLimit = 1024
    """The most characters in one run of base64, of bytes in hexadecimal, or of Unicode escapes."""
    max_encoded: ShareLimit = 0.5
    """The share of characters in such runs."""
    drop_generated: bool = True
    """Drop a file whose first five lines say that it was generated."""

    def writes(self) -> list[str]:
        return [*super().writes(), "is_generated"]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import measure_code

        strings, runs = batch[TEXT].view(pa.large_string()), match_spans(batch[TEXT], _ENCODED)
        longest, sizes = np.zeros(len(batch)), runs.stops - runs.starts
        np.maximum.at(longest, runs.rows, sizes)
        share = np.bincount(runs.rows, sizes, len(batch)) / np.asarray(pc.utf8_length(strings))
        found = [
            *measure_code(batch[TEXT]),
            longest,
            share,
            pc.match_substring_regex(strings, _GENERATED),
        ]
        return dict(zip(self.writes(), found, strict=True))

    def decide(self, measures: DocumentBatch) -> Decision:
        broken = super().decide(measures)
        generated = np.flatnonzero(flags(measures["is_generated"]) & self.drop_generated).tolist()
        return Decision(
            dict.fromkeys(generated, "generated") | dict(broken.drops),
            lambda r: broken.explain(r) if r in broken.drops else "It says that it was generated.",
        )
