"""The quality rules of Gopher, C4 and FineWeb, as datatrove applies them, and of The Stack.

See Rae et al. (2021), Raffel et al. (2020), Penedo et al. (2024) and Kocetkov et al. (2022). The
kernels that measure are imported late, since they load Numba.
"""

from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from tokenmill.corpus.batch import TEXT, DocumentBatch, flags
from tokenmill.corpus.texts import Texts, buffers, lengths_of, with_replaced
from tokenmill.settings import Positive, Text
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

_ENGLISH = ["the", "be", "to", "of", "and", "that", "have", "with"]


OTHER_LANGUAGE = "other_language"
_REPEATS = (
    *("repeated_paragraphs", "repeated_paragraph_text", "repeated_lines", "repeated_line_text"),
    *(f"top_{words}_gram" for words in range(2, 5)),
    *(f"repeated_{words}_grams" for words in range(5, 11)),
)


class _ForEnglish(Step):
    """Notes the drops that may say more of a document's language than of its quality.

    Rules at their defaults misjudge scripts such as Chinese and Thai, which have no spaces and
    take three bytes for a character. The column `is_wide` marks those.
    """

    def writes(self) -> list[str]:
        return [*super().writes(), "is_wide"]

    def misjudges(self, rule: Rule, is_wide: bool) -> bool:
        return is_wide and rule.setting not in self.settings()

    def decide(self, measures: DocumentBatch) -> Decision:
        decision, is_wide = self.apply_rules(measures), flags(measures["is_wide"]).tolist()
        cases = [(rule, wide) for rule in self.rules for wide in (False, True)]
        unsuited = {(rule.name, wide) for rule, wide in cases if self.misjudges(rule, wide)}
        rows = (row for row, rule in decision.drops.items() if (rule, is_wide[row]) in unsuited)
        return decision._replace(notices=dict.fromkeys(rows, f"{self.name}:{OTHER_LANGUAGE}"))

    def apply_rules(self, measures: DocumentBatch) -> Decision:
        return super().decide(measures)


def _is_wide(texts: Texts) -> NDArray[np.bool_]:
    characters = np.asarray(pc.utf8_length(texts.view(pa.large_string())))
    return np.asarray(lengths_of(texts) > 2 * characters)


_ENDS_A_BLANK = [c.encode()[-1] for c in map(chr, range(0x3001)) if c.isspace() and c != "\n"]


def _with_plain_line_ends(texts: Texts) -> Texts:
    """Takes all white space off the ends of lines, so that it decides nothing."""
    data, offsets = buffers(texts)
    line_ends = np.flatnonzero(data[offsets[0] : offsets[-1]] == ord("\n")) + offsets[0]
    last_bytes = np.concatenate([line_ends, offsets[1:]]) - 1
    last_bytes = last_bytes[last_bytes >= offsets[0]]
    blanks = last_bytes[np.isin(data[last_bytes], _ENDS_A_BLANK)]
    changes = {
        row: "\n".join(map(str.rstrip, texts[row].as_py().decode().split("\n"))).encode()
        for row in np.unique(offsets.searchsorted(blanks, "right") - 1).tolist()
    }
    return with_replaced(texts, changes)


class GopherRepetition(Step):
    """Drops documents that repeat their paragraphs, their lines or runs of words."""

    name = "gopher_repetition"
    meaning = "The document repeats itself."
    rules = tuple(Rule(name, f"max_{name}", name, "share") for name in _REPEATS)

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

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import measure_repetition

        found = measure_repetition(_with_plain_line_ends(batch[TEXT]))
        return dict(zip(_REPEATS, found, strict=True))


class GopherQuality(_ForEnglish):
    """Drops documents that do not look like English prose."""

    name = "gopher_quality"
    meaning = "The document does not look like prose."
    rules = (
        Rule("too_few_words", "min_words", "words", "number of words"),
        Rule("too_many_words", "max_words", "words", "number of words"),
        Rule("short_words", "min_mean_word_length", "word_length", "mean word length"),
        Rule("long_words", "max_mean_word_length", "word_length", "mean word length"),
        Rule("hashes", "max_hashes_per_word", "hashes", "number of # per word"),
        Rule("ellipses", "max_ellipses_per_word", "ellipses", "number of ellipses per word"),
        Rule("bullet_lines", "max_bullet_lines", "bullet_lines", "share of such lines"),
        Rule("ellipsis_lines", "max_ellipsis_lines", "ellipsis_lines", "share of such lines"),
        Rule("few_letters", "min_words_with_letters", "with_letters", "share of such words"),
        Rule("few_stop_words", "min_stop_words", "stop_words", "number of stop words"),
    )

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

    def misjudges(self, rule: Rule, is_wide: bool) -> bool:
        if rule.name == "few_stop_words":
            return self.assumes_english
        return super().misjudges(rule, is_wide)

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import gopher_measures

        found = gopher_measures(
            batch[TEXT], _ENGLISH if self.stop_words is None else self.stop_words
        )
        return found._asdict() | {"is_wide": _is_wide(batch[TEXT])}


class C4(_ForEnglish):
    """Removes the lines that are not sentences, and drops documents in which few are left."""

    name = "c4"
    meaning = "The document has code or filler, or few sentences once its other lines are gone."
    rules = (Rule("too_few_sentences", "min_sentences", "sentences", "number of sentences"),)

    min_sentences: CountLimit = 5
    """How many sentences must be left."""
    min_words_in_line: CountLimit = 3
    """A line with fewer words is removed."""
    max_word_length: CountLimit = 1000
    """A line with a longer word is removed."""
    require_final_punctuation: bool = True
    """Remove a line that does not end as a sentence does."""
    remove_citations: bool = True
    """Remove marks such as [1] and [citation needed]."""
    remove_javascript_lines: bool = True
    """Remove a line that mentions JavaScript."""
    remove_policy_lines: bool = True
    """Remove a line about cookies, privacy or terms of use."""
    drop_lorem_ipsum: bool = True
    """Drop a document that has "lorem ipsum"."""
    drop_curly_brackets: bool = True
    """Drop a document that has a curly bracket."""

    def writes(self) -> list[str]:
        return [*super().writes(), "filler", TEXT]

    def misjudges(self, rule: Rule, is_wide: bool) -> bool:
        return super().misjudges(rule, is_wide) and "min_words_in_line" not in self.settings()

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.c4 import LineRules, clean_lines

        settings = self.model_dump(exclude={"min_sentences", *Step.model_fields})
        settings = {key: -1 if value is None else value for key, value in settings.items()}
        texts, sentences, fillers = clean_lines(batch[TEXT], LineRules(**settings))
        return {
            TEXT: texts,
            "sentences": sentences,
            "filler": pa.array(map(fillers.get, range(len(batch))), pa.string()),
            "is_wide": _is_wide(batch[TEXT]),
        }

    def apply_rules(self, measures: DocumentBatch) -> Decision:
        few = super().apply_rules(measures)
        found = {row: rule for row, rule in enumerate(measures["filler"].to_pylist()) if rule}
        return Decision({**few.drops, **found}, lambda r: "" if r in found else few.explain(r))


class FineWebQuality(_ForEnglish):
    """Drops documents that look like lists or menus."""

    name = "fineweb_quality"
    meaning = "The document looks like a list or a menu."
    rules = (
        Rule("few_punctuated_lines", "min_punctuated_lines", "punctuated", "share of such lines"),
        Rule("short_lines", "max_short_lines", "short_lines", "share of such lines"),
        Rule("repeated_line_text", "max_repeated_line_text", "repeated_line_text", "share"),
        Rule("newlines", "max_newlines_per_word", "newlines", "number of newlines per word"),
    )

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

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import measure_fineweb

        texts = _with_plain_line_ends(batch[TEXT])
        found = [*measure_fineweb(texts, self.short_line_length), _is_wide(texts)]
        return dict(zip(self.writes(), found, strict=True))


_GENERATED = r"(?i)^(?:[^\n]*\n){0,4}[^\n]*(?:auto-?generated|automatically generated)"


class CodeQuality(Step):
    """Drops source files that people did not write."""

    name = "code_quality"
    meaning = "The file looks like data, or like the output of a program."
    limits = ("drop_generated",)
    rules = (
        Rule("long_line", "max_line_length", "longest_line", "longest line's length"),
        Rule("long_lines", "max_mean_line_length", "line_length", "mean line length"),
        Rule("few_alphanumeric", "min_alphanumeric", "alphanumeric", "share of letters and digits"),
    )

    max_line_length: CountLimit = 1000
    """The most characters in one line."""
    max_mean_line_length: NumberLimit = 100
    """The most characters in a line, on average."""
    min_alphanumeric: ShareLimit = 0.25
    """The share of characters that are letters or digits."""
    drop_generated: bool = True
    """Drop a file whose first five lines say that it was generated."""

    def writes(self) -> list[str]:
        return [*super().writes(), "is_generated"]

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import measure_code

        is_generated = pc.match_substring_regex(batch[TEXT].view(pa.large_string()), _GENERATED)
        return dict(zip(self.writes(), [*measure_code(batch[TEXT]), is_generated], strict=True))

    def decide(self, measures: DocumentBatch) -> Decision:
        broken = super().decide(measures)
        generated = np.flatnonzero(flags(measures["is_generated"]) & self.drop_generated).tolist()
        return Decision(
            dict.fromkeys(generated, "generated") | dict(broken.drops),
            lambda r: broken.explain(r) if r in broken.drops else "It says that it was generated.",
        )
