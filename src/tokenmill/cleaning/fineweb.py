"""The rules that FineWeb (Penedo et al., 2024) added to those of Gopher and C4."""

from tokenmill.cleaning.rules import (
    NumberLimit,
    Rule,
    ShareLimit,
    first_broken,
    noting_other_language,
    with_plain_line_ends,
)
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.settings import Positive


class FineWebQuality(CleaningStep):
    """Drops documents that look like lists or menus."""

    name = "fineweb_quality"
    meaning = "The document looks like a list or a menu."
    revision = 2

    min_punctuated_lines: ShareLimit = 0.12
    """The share of lines that end as a sentence does."""
    max_short_lines: ShareLimit = 0.67
    """The share of lines that are short."""
    short_line_length: Positive = 30
    """The most characters in a short line."""
    max_repeated_line_text: ShareLimit = 0.01
    """The share of characters in lines that repeat an earlier one."""
    max_newlines_per_word: NumberLimit = 0.3
    """How many newlines it may have for each word."""

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        from tokenmill.cleaning.measures import characters, lines

        texts = with_plain_line_ends(batch.texts)
        measures = characters.measured(lines.measure_fineweb, texts, self.short_line_length)
        rules = [
            ("few_punctuated_lines", "min_punctuated_lines", "share of such lines"),
            ("short_lines", "max_short_lines", "share of such lines"),
            ("repeated_line_text", "max_repeated_line_text", "share"),
            ("newlines", "max_newlines_per_word", "number of newlines per word"),
        ]
        made = [Rule.of(self, *rule, values) for rule, values in zip(rules, measures, strict=True)]
        unsuited = {rule.name for rule in made if rule.is_default}
        return noting_other_language(self.name, first_broken(made), texts, unsuited)
