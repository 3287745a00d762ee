"""Applies C4's rules to each line of a document."""

from typing import NamedTuple

import numpy as np

from tokenmill.corpus.texts import Texts, texts_from
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel
from tokenmill.steps.quality.characters import (
    DIGIT,
    NEWLINE,
    SPACE,
    Classes,
    bytes_of,
    class_at,
    has_at,
    line_end,
    measured,
    stripped,
)

_KEEP, _REMOVE, _LOREM_IPSUM, _CURLY_BRACKET = range(4)
_RULES = {_LOREM_IPSUM: "lorem_ipsum", _CURLY_BRACKET: "curly_bracket"}

_EDIT, _NEEDED, _DOTS, _KELVIN = map(bytes_of, ("[edit]", "[citation needed]", "...", "\u212a"))
_LOREM, _JAVASCRIPT, _CURLY = map(bytes_of, ("lorem ipsum", "javascript", "{"))
_COOKIES = ("cookie policy", "uses cookies", "use of cookies", "use cookies")
_POLICY = tuple(map(bytes_of, ("terms of use", "privacy policy", *_COOKIES)))
_OPEN, _CLOSE, _K = b"[]k"
_STOPS, _QUOTES = tuple(b".!?"), tuple(b"\"'")
_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8)


class LineRules(NamedTuple):
    """The settings of `C4`. A limit of -1 is none."""

    min_words_in_line: int
    max_word_length: int
    require_final_punctuation: bool
    remove_citations: bool
    remove_javascript_lines: bool
    remove_policy_lines: bool
    drop_lorem_ipsum: bool
    drop_curly_brackets: bool


@inline_kernel
def _words_and_sentences(data: Bytes, at: int, stop: int, table: Classes) -> tuple[int, int, int]:
    """Counts what white space divides, gives the longest one's length, and counts sentences.

    A sentence ends with such a word whose last character, but for one quote, is one of . ! and ?.
    """
    words = longest = length = 0
    sentences, ends_sentence, is_stop = 1, False, False
    while at < stop:
        kind, after = class_at(data, at, table)
        if kind & SPACE:
            length, is_stop = 0, False
        else:
            words += length == 0
            sentences += length == 0 and ends_sentence
            length += 1
            longest = max(longest, length)
            ends_sentence = data[at] in _STOPS or (is_stop and data[at] in _QUOTES)
            is_stop = data[at] in _STOPS
        at = after
    return words, longest, sentences


@inline_kernel
def _after_citation(data: Bytes, at: int, stop: int, table: Classes) -> int:
    """Returns where the citation ends that starts with the bracket at `at`, or else `at`."""
    if has_at(data, at, stop, _EDIT):
        return at + len(_EDIT)
    if has_at(data, at, stop, _NEEDED):
        return at + len(_NEEDED)
    end = at + 1
    while end < stop and class_at(data, end, table)[0] & DIGIT:
        end = class_at(data, end, table)[1]
    return end + 1 if end < stop and data[end] == _CLOSE else at


@kernel
def _contains(line: Bytes, wanted: Bytes) -> bool:
    for at in range(len(line) - len(wanted) + 1):
        if line[np.uint64(at)] == wanted[0] and has_at(line, at, len(line), wanted):
            return True
    return False


@kernel
def _fate_of(line: Bytes, words: int, rules: LineRules, lower: Bytes) -> int:
    """Judges a line that has lost its citations. `lower` is room for its lower case."""
    size = len(line)
    if rules.require_final_punctuation:
        is_finished = size > 0 and (line[-1] in _STOPS or line[-1] in _QUOTES)
        if not is_finished or (size >= 3 and has_at(line, size - 3, size, _DOTS)):
            return _REMOVE
    if words < rules.min_words_in_line:
        return _REMOVE
    at = count = 0
    while at < size:
        # No other character beyond ASCII has a lower case that could be in one of the phrases.
        is_kelvin = line[at] == _KELVIN[0] and has_at(line, at, size, _KELVIN)
        lower[count] = _K if is_kelvin else _LOWER_CASE[line[at]]
        at, count = at + (3 if is_kelvin else 1), count + 1
    lower = lower[:count]
    if rules.drop_lorem_ipsum and _contains(lower, _LOREM):
        return _LOREM_IPSUM
    if rules.remove_javascript_lines and _contains(lower, _JAVASCRIPT):
        return _REMOVE
    if rules.drop_curly_brackets and _contains(lower, _CURLY):
        return _CURLY_BRACKET
    for phrase in _POLICY:
        if rules.remove_policy_lines and _contains(lower, phrase):
            return _REMOVE
    return _KEEP


@kernel
def _clean(
    data: Bytes, offsets: Ints, table: Classes, rules: LineRules
) -> tuple[Bytes, Ints, Ints, Ints]:
    out, lower = np.empty(len(data) + 1, np.uint8), np.empty(len(data), np.uint8)
    ends = np.zeros(len(offsets), np.int64)
    sentences, fates = np.zeros(len(offsets) - 1, np.int64), np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(offsets) - 1):
        following, stop, size = offsets[document], offsets[document + 1], ends[document]
        while following < stop and fates[document] == _KEEP:
            end, after = line_end(data, following, stop, table)
            at, last = stripped(data, following, end, table)
            words, longest, _ = _words_and_sentences(data, at, last, table)
            following, line_stop = after, size
            if 0 <= rules.max_word_length < longest:
                continue
            while at < last:
                may_cite = rules.remove_citations and data[at] == _OPEN
                cited = _after_citation(data, at, last, table) if may_cite else at
                if cited > at:
                    at = cited
                else:
                    out[line_stop] = data[at]
                    at, line_stop = at + 1, line_stop + 1
            fate = _fate_of(out[size:line_stop], words, rules, lower)
            if fate == _KEEP:
                sentences[document] += _words_and_sentences(out, size, line_stop, table)[2]
                out[line_stop], size = NEWLINE, line_stop + 1
            elif fate != _REMOVE:
                fates[document] = fate
        first, last = stripped(out, ends[document], size, table)
        ends[document + 1] = ends[document] + last - first
        out[ends[document] : ends[document + 1]] = out[first:last]
    return out, ends, sentences, fates


def clean_lines(texts: Texts, rules: LineRules) -> tuple[Texts, Ints, dict[int, str]]:
    """Returns what is left of each text, its sentences, and the rule for each row to drop."""
    out, ends, sentences, fates = measured(_clean, texts, rules)
    drops = {int(row): _RULES[fates[row]] for row in np.flatnonzero(fates)}
    return texts_from(out, ends), sentences, drops
