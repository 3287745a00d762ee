"""The rules of Gopher's MassiveWeb (Rae et al., 2021), as datatrove applies them."""

from typing import Annotated

import numpy as np
from pydantic import Field

from tokenmill.cleaning.rules import (
    CountLimit,
    NumberLimit,
    Rule,
    ShareLimit,
    first_broken,
    noting_other_language,
    with_plain_line_ends,
)
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.documents.batch import DocumentBatch
from tokenmill.settings import Text

_ENGLISH = ["the", "be", "to", "of", "and", "that", "have", "with"]


class GopherRepetition(CleaningStep):
    """Drops documents that repeat their paragraphs, their lines or runs of words."""

    name = "gopher_repetition"
    meaning = "The document repeats itself."
    revision = 2

    max_repeated_paragraphs: ShareLimit = 0.3
    """The share of paragraphs that repeat an earlier one."""
    max_repeated_paragraph_text: ShareLimit = 0.2
    """The share of characters in those."""
    max_repeated_lines: ShareLimit = 0.3
    """The share of lines that repeat an earlier one."""
    max_repeated_line_text: ShareLimit = 0.2
    """The share of characters in those."""
    max_top_2_gram: NumberLimit = 0.2
    """The share of characters in the commonest run of two words."""
    max_top_3_gram: NumberLimit = 0.18
    """The share of characters in the commonest run of three words."""
    max_top_4_gram: NumberLimit = 0.16
    """The share of characters in the commonest run of four words."""
    max_repeated_5_grams: ShareLimit = 0.15
    """The share of characters in runs of five words that repeat an earlier one."""
    max_repeated_6_grams: ShareLimit = 0.14
    """The share of characters in runs of six words that repeat an earlier one."""
    max_repeated_7_grams: ShareLimit = 0.13
    """The share of characters in runs of seven words that repeat an earlier one."""
    max_repeated_8_grams: ShareLimit = 0.12
    """The share of characters in runs of eight words that repeat an earlier one."""
    max_repeated_9_grams: ShareLimit = 0.11
    """The share of characters in runs of nine words that repeat an earlier one."""
    max_repeated_10_grams: ShareLimit = 0.1
    """The share of characters in runs of ten words that repeat an earlier one."""

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        from tokenmill.cleaning.measures import characters, repetition

        limits = np.array([np.inf if limit is None else limit for _, limit in self])
        texts = with_plain_line_ends(batch.texts)
        measures = characters.measured(repetition.measure_repetition, texts, limits)
        # The measures come in the order of the settings, and each rule is named for its setting.
        return first_broken(
            Rule.of(self, key.removeprefix("max_"), key, "share", values)
            for key, values in zip(type(self).model_fields, measures, strict=True)
        )


class GopherQuality(CleaningStep):
    """Drops documents that do not look like English prose."""

    name = "gopher_quality"
    meaning = "The document does not look like prose."
    revision = 2

    min_words: CountLimit = 50
    """How many words it must have, apart from punctuation."""
    max_words: CountLimit = 100_000
    """How many words it may have, apart from punctuation."""
    min_mean_word_length: NumberLimit = 3
    """The least mean length of those words, in characters."""
    max_mean_word_length: NumberLimit = 10
    """The greatest mean length of those words."""
    max_hashes_per_word: NumberLimit = 0.1
    """How many # it may have for each word."""
    max_ellipses_per_word: NumberLimit = 0.1
    """How many ellipses it may have for each word."""
    max_bullet_lines: ShareLimit = 0.9
    """The share of lines that start with a bullet or a hyphen."""
    max_ellipsis_lines: ShareLimit = 0.3
    """The share of lines that end with an ellipsis."""
    min_words_with_letters: ShareLimit = 0.8
    """The share of words, with punctuation among them, that have a letter."""
    min_stop_words: CountLimit = 2
    """How many different stop words it must have."""
    stop_words: Annotated[list[Text], Field(max_length=1000)] | None = None
    """Common words of its language. Default: the, be, to, of, and, that, have and with."""

    @property
    def assumes_english(self) -> bool:
        return self.stop_words is None and bool(self.min_stop_words)

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        from tokenmill.cleaning.measures import prose

        stop_words = _ENGLISH if self.stop_words is None else self.stop_words
        found = prose.gopher_measures(batch.texts, stop_words)
        words, length = ("number of words", found.words), ("mean word length", found.word_length)
        rules = [
            ("too_few_words", "min_words", *words),
            ("too_many_words", "max_words", *words),
            ("short_words", "min_mean_word_length", *length),
            ("long_words", "max_mean_word_length", *length),
            ("hashes", "max_hashes_per_word", "number of # per word", found.hashes),
            ("ellipses", "max_ellipses_per_word", "number of ellipses per word", found.ellipses),
            ("bullet_lines", "max_bullet_lines", "share of such lines", found.bullet_lines),
            ("ellipsis_lines", "max_ellipsis_lines", "share of such lines", found.ellipsis_lines),
            ("few_letters", "min_words_with_letters", "share of such words", found.with_letters),
            ("few_stop_words", "min_stop_words", "number of stop words", found.stop_words),
        ]
        made = [Rule.of(self, *rule) for rule in rules]
        unsuited = {rule.name for rule in made if rule.is_default} - {"few_stop_words"}
        english = "few_stop_words" if self.assumes_english else ""
        return noting_other_language(self.name, first_broken(made), batch.texts, unsuited, english)
