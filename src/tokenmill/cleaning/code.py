"""The rules with which The Stack (Kocetkov et al., 2022) left out data files and generated code."""

from tokenmill.cleaning.rules import CountLimit, NumberLimit, Rule, ShareLimit, first_broken
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import matching_rows

_GENERATED = r"(?i)^(?:[^\n]*\n){0,4}[^\n]*(?:auto-?generated|automatically generated)"


class CodeQuality(CleaningStep):
    """Drops source files that people did not write."""

    name = "code_quality"
    meaning = "The file looks like data, or like the output of a program."

    max_line_length: CountLimit = 1000
    """The most characters in one line."""
    max_mean_line_length: NumberLimit = 100
    """The most characters in a line, on average."""
    min_alphanumeric: ShareLimit = 0.25
    """The share of characters that are letters or digits."""
    drop_generated: bool = True
    """Drop a file whose first five lines say that it was generated."""

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        from tokenmill.cleaning.measures import characters, lines

        longest, mean, alphanumeric = characters.measured(lines.measure_code, batch.texts)
        rules = [
            ("long_line", "max_line_length", "longest line's length", longest),
            ("long_lines", "max_mean_line_length", "mean line length", mean),
            ("few_alphanumeric", "min_alphanumeric", "share of letters and digits", alphanumeric),
        ]
        drops, _, _, explain = first_broken(Rule.of(self, *rule) for rule in rules)
        generated = matching_rows(batch.texts, _GENERATED) if self.drop_generated else []
        return Judgement(
            dict.fromkeys(generated, "generated") | dict(drops),
            explain=lambda row: explain(row) if row in drops else "It says that it was generated.",
        )
