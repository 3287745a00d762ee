"""The quality rules of Gopher, C4 and FineWeb, as datatrove applies them, and of DCLM.

See Rae et al. (2021), Raffel et al. (2020), Penedo et al. (2024) and Li et al. (2024). The
kernels that measure are imported late, since they load Numba.
"""

from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from tokenmill.corpus.attributes import attribute_column
from tokenmill.corpus.batch import TEXT, DocumentBatch, flags, with_columns
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.texts import Texts, buffers, filter_texts, lengths_of, with_replaced
from tokenmill.settings import Location, Positive, Text
from tokenmill.steps.quality import configs
from tokenmill.steps.quality.configs import Config, Limits
from tokenmill.steps.step import (
    CountLimit,
    Decision,
    FetchFile,
    Measures,
    NumberLimit,
    Rule,
    ShareLimit,
    Step,
    StepFailure,
    StepFile,
    Threshold,
)
from tokenmill.storage import urls

_ENGLISH = ["the", "be", "to", "of", "and", "that", "have", "with"]


_LANGUAGE = "language"
OTHER_LANGUAGE = "other_language"
_IN_LINES = "share of text in repeated lines"
_REPEATS = {
    "repeated_paragraphs": "share of repeated paragraphs",
    "repeated_paragraph_text": "share of text in repeated paragraphs",
    "repeated_lines": "share of repeated lines",
    "repeated_line_text": _IN_LINES,
    **{f"top_{n}_gram": f"share of text in the commonest run of {n} words" for n in range(2, 5)},
    **{f"repeated_{n}_grams": f"share of text in repeated runs of {n} words" for n in range(5, 11)},
}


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
        has_config = flags(measures["config"].is_valid()) if "config" in self.writes() else None
        rows = (
            row
            for row, rule in decision.drops.items()
            if (rule, is_wide[row]) in unsuited and (has_config is None or not has_config[row])
        )
        return decision._replace(notices=dict.fromkeys(rows, f"{self.name}:{OTHER_LANGUAGE}"))

    def apply_rules(self, measures: DocumentBatch) -> Decision:
        return super().decide(measures)


class _WithConfig(Step):
    """Takes each document's limits from the config for its language. English needs none."""

    limits = ("config",)
    revision = 2

    config: Location | None = None
    """A FineWeb-2 config or a folder of them, from which each document's `language` chooses."""

    def limits_in(self, config: Config) -> Limits:
        """Returns the limits that FineWeb-2's pipeline gives this step. 0 turns one off."""
        raise NotImplementedError

    def find_file(self, fetch: FetchFile) -> StepFile | None:
        has_stop_words = "stop_words" in type(self).model_fields
        return (
            configs.config_file(self.config, self.limits_in, has_stop_words)
            if self.config
            else None
        )

    def settings(self) -> dict[str, Any]:
        name = {"config": urls.split(self.config.rstrip("/"))[1]} if self.config else {}
        return super().settings() | name

    def thresholds(self) -> list[Threshold]:
        """With a config, each language has its own limits, unless the recipe sets them."""
        if not self.config:
            return super().thresholds()
        return [
            own._replace(
                limit=own.limit if own.setting in self.model_fields_set else None, besides=()
            )
            for own in super().thresholds()
        ]

    def needs(self) -> list[str]:
        return [_LANGUAGE] if self.config and not self.config.endswith(configs.SUFFIXES) else []

    def reads(self) -> list[str]:
        return [TEXT, attribute_column(_LANGUAGE)] if self.config else [TEXT]

    def writes(self) -> list[str]:
        return [*super().writes(), "config"]

    def configs_for(self, batch: DocumentBatch, file: StepFile | None) -> pa.Array:
        if not file:
            return pa.nulls(len(batch), pa.string())
        labels = [own and str(own) for own in plain_values(batch[attribute_column(_LANGUAGE)])]
        names = list(map(configs.chooser(file.content), labels))
        for row, (label, name) in enumerate(zip(labels, names, strict=True)):
            if not (name or (label and configs.is_english(label))):
                raise StepFailure(row, configs.lacking_config(label))
        return pa.array(names, pa.string())

    def with_limits(self, measures: DocumentBatch, file: StepFile | None) -> DocumentBatch:
        if not file:
            return measures
        names, columns = measures["config"].dictionary_encode("encode"), {}
        own = [configs.by_config(file.limits).get(n, {}) for n in names.dictionary.to_pylist()]
        for setting in {rule.setting for rule in self.rules} - self.settings().keys():
            limits = np.array([found.get(setting, getattr(self, setting)) for found in own], float)
            columns[setting] = pa.array(limits[np.asarray(names.indices)])
        return with_columns(measures, columns)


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


class GopherRepetition(_WithConfig):
    """Drops documents that repeat their paragraphs, their lines or runs of words."""

    name = "gopher_repetition"
    meaning = "The document repeats itself."
    rules = tuple(Rule(name, f"max_{name}", name, measure) for name, measure in _REPEATS.items())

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
        return dict(zip(self.writes(), [*found, self.configs_for(batch, file)], strict=True))

    def limits_in(self, config: Config) -> Limits:
        return {
            "max_repeated_paragraphs": 0,
            "max_repeated_paragraph_text": 0,
            "max_repeated_lines": config.dup_line_frac,
            "max_repeated_line_text": 0,
            **{f"max_top_{words}_gram": limit for words, limit in config.top_n_grams},
            **{f"max_repeated_{words}_grams": limit for words, limit in config.dup_n_grams},
        }


class GopherQuality(_ForEnglish, _WithConfig):
    """Drops documents that do not look like prose."""

    name = "gopher_quality"
    meaning = "The document does not look like prose."
    rules = (
        Rule("too_few_words", "min_words", "words", "number of words"),
        Rule("too_many_words", "max_words", "words", "number of words"),
        Rule("short_words", "min_mean_word_length", "word_length", "mean word length"),
        Rule("long_words", "max_mean_word_length", "word_length", "mean word length"),
        Rule("hashes", "max_hashes_per_word", "hashes", "number of # per word"),
        Rule("ellipses", "max_ellipses_per_word", "ellipses", "number of ellipses per word"),
        Rule("bullet_lines", "max_bullet_lines", "bullet_lines", "share of lines with a bullet"),
        Rule(
            "ellipsis_lines",
            "max_ellipsis_lines",
            "ellipsis_lines",
            "share of lines that end in an ellipsis",
        ),
        Rule(
            "few_letters", "min_words_with_letters", "with_letters", "share of words with a letter"
        ),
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
        from tokenmill.steps.quality.measures import GopherMeasures, gopher_measures

        names, found = (
            self.configs_for(batch, file),
            np.empty((len(GopherMeasures._fields), len(batch))),
        )
        for name in names.unique().to_pylist():
            words = self.stop_words
            if file and name and words is None:
                words = configs.by_config(file.content)[name]
            is_own = flags(pc.equal(names, name) if name else names.is_null())
            texts = filter_texts(batch[TEXT], is_own)
            found[:, is_own] = gopher_measures(texts, _ENGLISH if words is None else words)
        others = {"config": names, "is_wide": _is_wide(batch[TEXT])}
        return GopherMeasures._make(found)._asdict() | others

    def limits_in(self, config: Config) -> Limits:
        return {
            "min_mean_word_length": config.min_avg_word_length,
            "max_mean_word_length": config.max_avg_word_length,
            "min_words_with_letters": config.max_non_alpha_words_ratio,
        }


class C4(_ForEnglish):
    """Removes the lines that are not sentences, and drops documents in which few are left."""

    name = "c4"
    meaning = "The document has code or filler, or few sentences once its other lines are gone."
    suits_chats = False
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


class FineWebQuality(_ForEnglish, _WithConfig):
    """Drops documents that look like lists or menus."""

    name = "fineweb_quality"
    meaning = "The document looks like a list or a menu."
    rules = (
        Rule(
            "few_punctuated_lines",
            "min_punctuated_lines",
            "punctuated",
            "share of lines that end a sentence",
        ),
        Rule("short_lines", "max_short_lines", "short_lines", "share of short lines"),
        Rule("repeated_line_text", "max_repeated_line_text", "repeated_line_text", _IN_LINES),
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
        found = measure_fineweb(texts, self.short_line_length)
        others = self.configs_for(batch, file), _is_wide(texts)
        return dict(zip(self.writes(), [*found, *others], strict=True))

    def limits_in(self, config: Config) -> Limits:
        return {
            "min_punctuated_lines": config.line_punct_thr,
            "max_short_lines": 0,
            "max_repeated_line_text": 0.1,
            "max_newlines_per_word": config.new_line_ratio,
        }


_MAX_WORDS_IN_A_PROMPT = 10
_COUNTER = (
    r"(?i)^[^\pL\pN_]*\d[\d,.]*[kmb]?\s+(?:likes|shares|comments|retweets|reposts|quotes|bookmarks"
    r"|upvotes|downvotes|downloads|views|followers)[^\pL\pN_]*$"
)
_PROMPT = r"(?i)^sign-in\s?|\s?items in cart|\s?read more(?:[^\r]{3}|…)(\r?)$"


class CleanLines(_ForEnglish):
    """Removes the lines that belong to a site and not to its text, by DCLM's rules."""

    name = "clean_lines"
    meaning = "Too many of the document's words are in lines such as menus, counters and prompts."
    suits_chats = False
    rules = (Rule("lost_words", "max_lost_words", "lost_words", "share of removed words"),)

    max_lost_words: ShareLimit = 0.05
    """The share of its words that a document may lose."""
    max_uppercase: ShareLimit = 0.5
    """A line with a greater share of capitals is removed."""
    min_words_in_line: CountLimit = 2
    """A line with fewer words is removed."""
    remove_numbers: bool = True
    """Remove a line that has only digits."""
    remove_counters: bool = True
    """Remove a line such as "3 likes"."""
    remove_prompts: bool = True
    """Cut "Sign-in", "Read more..." and "items in cart" from a line of up to ten words."""

    def writes(self) -> list[str]:
        return [*super().writes(), TEXT]

    def misjudges(self, rule: Rule, is_wide: bool) -> bool:
        return super().misjudges(rule, is_wide) and "min_words_in_line" not in self.settings()

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        from tokenmill.steps.quality.measures import count_in_lines

        texts = batch[TEXT].view(pa.large_string())
        split = pc.split_pattern(texts, "\n")
        lines, rows = split.flatten(), np.asarray(pc.list_parent_indices(split))
        counts = count_in_lines(lines)
        characters = counts.characters - flags(pc.ends_with(lines, "\r"))
        goes = counts.pieces < (self.min_words_in_line or 0)
        if self.max_uppercase is not None:
            goes |= counts.capitals > self.max_uppercase * characters
        goes |= self.remove_numbers & (counts.digits == characters)
        is_short, words = counts.pieces <= _MAX_WORDS_IN_A_PROMPT, counts.words.copy()
        short = lines.filter(is_short)
        goes[is_short] |= self.remove_counters & flags(pc.match_substring_regex(short, _COUNTER))
        if self.remove_prompts:
            short = pc.replace_substring_regex(short, _PROMPT, r"\1")
            left = count_in_lines(short)
            goes[is_short], words[is_short] = goes[is_short] | (left.pieces == 0), left.words
            lines = pc.replace_with_mask(lines, is_short, short)
        stays = ~goes | (counts.pieces == 0)  # Blank lines part paragraphs.
        ends = np.cumsum(np.bincount(rows[stays], minlength=len(batch)))
        kept = pa.LargeListArray.from_arrays(np.append(0, ends), lines.filter(stays))
        cleaned = pc.binary_join(kept, pa.scalar("\n", pa.large_string()))
        before, after = (
            np.bincount(rows, own, len(batch)) for own in (counts.words, words * stays)
        )
        cleaned = pc.if_else(pc.equal(cleaned, texts), texts, pc.utf8_trim_whitespace(cleaned))
        return {
            TEXT: cleaned.view(pa.large_binary()),
            "lost_words": (before - after) / np.maximum(1, before),
            "is_wide": _is_wide(batch[TEXT]),
        }
