"""Finds words as spaCy's English tokenizer does, for which the published thresholds were set.

Between spaces, marks come off both ends, each as a word of its own. What is left is divided at
hyphens and the like, unless it is a URL. In a script without spaces, ICU's dictionaries find the
words. The result has a byte for each byte of the text: FIRST, LATER or BLANK.
"""

import numpy as np
import pyarrow as pa

from tokenmill.corpus.texts import Texts, buffers
from tokenmill.kernels import Bytes, Ints, code_point, inline_kernel, kernel, read_only, to_int64
from tokenmill.steps.quality.characters import (
    CURRENCY,
    DIGIT,
    FULL_STOP,
    ICON,
    LETTER,
    MARK,
    QUOTE,
    SPACE,
    UNSPACED,
    UPPER,
    Classes,
    bytes_of,
    class_at,
    classes,
    has_at,
    previous,
)

LATER, FIRST, BLANK = range(3)
_MIN_UNSPACED = 0.1  # A text with a smaller share of such bytes only quotes that script.

_HYPHEN, _PLUS, _COMMA, _COLON, _SLASH, _AT, _TILDE, _PERCENT, _EQUALS, _BAR = b"-+,:/@~%=|"
_SECTION, _SQUARED, _ELLIPSIS, _EN_DASH, _EM_DASH = map(ord, "\xa7\xb2\u2026\u2013\u2014")
_APOSTROPHES = (0x27, 0x2019)
_SIGNS, _RELATIONS, _AFTER_A_HOST = tuple(b"+-*^"), tuple(b":<>=/"), tuple(b"/?#:")
_SMALL_N, _SMALL_S, _SMALL_T, _UNDERSCORE = b"nst_"
_LONGEST_LISTED = 8
_CASELESS = 0x590  # From Hebrew on, scripts have no case.


def listed_words(words: str) -> Ints:
    """Packs words of up to eight bytes for `is_among`."""
    return np.sort([int.from_bytes(word.encode(), signed=True) for word in words.split()])


_WHOLE = listed_words(
    """Mr. Mrs. Ms. Dr. Prof. Gen. Gov. Rep. Sen. Rev. St. Mt. Jr. Inc. Ltd. Co. Corp. Bros. co. vs.
    Jan. Feb. Mar. Apr. Jun. Jul. Aug. Sep. Sept. Oct. Nov. Dec. Calif. Fla. Mass. Wash. Va. Ga.
    e.g. i.e. E.g. I.e. a.m. p.m. and/or C++ 's
    :) :( :-) ;) ;-) ): (: :] [: ]= =) 8) :* :/ :> <3 """
    + " ".join(f"{letter}." for letter in "abcdefghijklmnopqrstuvwxyz")
)
_UNITS = listed_words("m km cm mm nm ha yd in ft g kg mg t lb oz mph kb KB mb MB gb GB TB K M G T")
_CONTRACTED = listed_words("m d t re ve ll")
_CANNOT = bytes_of("annot")


@inline_kernel
def is_among(listed: Ints, data: Bytes, start: int, stop: int) -> bool:
    if not 0 < stop - start <= _LONGEST_LISTED:
        return False
    value = 0
    for at in range(start, stop):
        value = value << 8 | int(data[at])
    return bool(listed[min(to_int64(np.searchsorted(listed, value)), len(listed) - 1)] == value)


@inline_kernel
def _is_lower(kind: int) -> bool:
    return kind & (LETTER | UPPER) == LETTER


@inline_kernel
def _after_dots(data: Bytes, at: int, stop: int) -> int:
    """Passes over two full stops or more."""
    end = at
    while end < stop and data[end] == FULL_STOP:
        end += 1
    return end if end - at > 1 else at


@inline_kernel
def _after_prefix(data: Bytes, start: int, stop: int, table: Classes) -> int:
    point, after = code_point(data, start)
    if table[point] & (MARK | CURRENCY) or point in (_SECTION, _PERCENT, _EQUALS):
        return after
    if point == _PLUS and not (after < stop and table[data[after]] & DIGIT):
        return after
    return _after_dots(data, start, stop)


@inline_kernel
def _before_suffix(data: Bytes, start: int, stop: int, table: Classes) -> int:
    last = previous(data, stop)
    point = code_point(data, last)[0]
    if table[point] & MARK:
        return last
    if last == start:
        return stop
    second = previous(data, last)
    before = code_point(data, second)[0]
    if point == FULL_STOP and before == FULL_STOP:
        while second > start and data[second - 1] == FULL_STOP:
            second -= 1
        return second
    if point == FULL_STOP:
        kind = table[before]
        if kind & UPPER:  # An initial keeps its full stop.
            is_initial = (
                second == start or not class_at(data, previous(data, second), table)[0] & UPPER
            )
            return stop if is_initial else last
        is_sign = before in (_PERCENT, _SQUARED, _HYPHEN, _PLUS, _BAR)
        return last if kind & (LETTER | DIGIT | MARK) or is_sign else stop
    if point | 32 == _SMALL_S and before in _APOSTROPHES:
        return second
    if table[before] & DIGIT and (table[point] & CURRENCY or point in (_PLUS, _PERCENT)):
        return last
    for at in range(max(start + 1, stop - 3), stop):
        if table[data[at - 1]] & DIGIT and is_among(_UNITS, data, at, stop):
            return at
    return stop


@inline_kernel
def _is_url(data: Bytes, at: int, stop: int, table: Classes) -> bool:
    """Looks for a host whose last label is in lower case, after any scheme and user."""
    dots = label = 0
    is_lower = True
    while at < stop:
        point, after = code_point(data, at)
        has_scheme = point == _COLON and at + 2 < stop and data[at + 1] == data[at + 2] == _SLASH
        if has_scheme or point == _AT:
            dots, label, is_lower, after = 0, 0, True, after + 2 * has_scheme
        elif point in _AFTER_A_HOST:
            if point == _COLON and not (after < stop and table[data[after]] & DIGIT):
                return False
            break
        elif point == FULL_STOP and label:
            dots, label, is_lower = dots + 1, 0, True
        elif table[point] & (LETTER | DIGIT) or (label and point in (_HYPHEN, _UNDERSCORE)):
            label, is_lower = label + 1, is_lower and _is_lower(table[point])
        else:
            return False
        at = after
    return dots > 0 and label > 1 and is_lower


@inline_kernel
def _after_infix(data: Bytes, at: int, stop: int, before: int, table: Classes) -> int:
    """Returns where a mark ends that parts two words, or else `at`."""
    point, after = code_point(data, at)
    if table[point] & ICON or point == _ELLIPSIS:
        return after
    dots = _after_dots(data, at, stop)
    if dots > at or after == stop:
        return dots
    following = code_point(data, after)[0]
    kind = table[following]
    if before & DIGIT and point in _SIGNS and (kind & DIGIT or following == _HYPHEN):
        return after
    if point == FULL_STOP:
        is_upper = kind & (UPPER | QUOTE) or (kind & LETTER and following >= _CASELESS)
        return after if is_upper and (_is_lower(before) or before & QUOTE) else at
    if point == _COMMA:
        return after if before & kind & LETTER else at
    if point == _HYPHEN:
        while after < stop - 1 and after < at + 3 and data[after] == _HYPHEN:
            after += 1
        kind = class_at(data, after, table)[0]
    parts = point in (_HYPHEN, _EN_DASH, _EM_DASH, _TILDE) or point in _RELATIONS
    return after if parts and before & (LETTER | DIGIT) and kind & LETTER else at


@inline_kernel
def _mark_inside(data: Bytes, start: int, stop: int, table: Classes, marks: Bytes) -> None:
    if _is_url(data, start, stop, table):
        return
    before, at = class_at(data, start, table)
    while at < stop:
        point, after = code_point(data, at)
        if point in _APOSTROPHES and before & LETTER and is_among(_CONTRACTED, data, after, stop):
            is_negation = data[after] == _SMALL_T
            if not is_negation or data[at - 1] == _SMALL_N:
                marks[at - is_negation] = FIRST
        elif not table[point] & LETTER:
            end = _after_infix(data, at, stop, before, table)
            if end > at:
                marks[at], marks[end if end < stop else at], after = FIRST, FIRST, end
        before, at = class_at(data, previous(data, after), table)[0], after


@kernel
def _mark_chunk(data: Bytes, start: int, stop: int, table: Classes, marks: Bytes) -> None:
    """Divides what stands between two spaces."""
    while start < stop and not is_among(_WHOLE, data, start, stop):
        first = _after_prefix(data, start, stop, table)
        if first == stop:
            return
        last = stop
        if first == start or not is_among(_WHOLE, data, first, stop):
            last = _before_suffix(data, first, stop, table)
        if last < stop and is_among(_WHOLE, data, start, last):
            first = start
        if first == start and last == stop:
            _mark_inside(data, start, stop, table, marks)
            return
        marks[first], marks[last if last < stop else first] = FIRST, FIRST
        start, stop = first, last


@kernel
def _mark_words(data: Bytes, offsets: Ints, table: Classes) -> tuple[Bytes, Ints]:
    """Also counts each document's bytes in scripts without spaces."""
    marks, unspaced = np.zeros(len(data), np.uint8), np.zeros(len(offsets) - 1, np.int64)
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            start, every = at, LETTER
            kind, after = class_at(data, at, table)
            while not kind & SPACE:
                if kind & UNSPACED:
                    unspaced[document] += after - at
                at, every = after, every & kind
                if at == stop:
                    break
                kind, after = class_at(data, at, table)
            if start < at:
                marks[start] = FIRST
                if not every:
                    _mark_chunk(data, start, at, table, marks)
                elif at - start == 6 and has_at(data, start + 1, at, _CANNOT):
                    marks[start + 3] = FIRST
            while at < min(after, stop):
                marks[np.uint64(at)], at = BLANK, at + 1
    return marks, unspaced


@kernel
def _add_breaks(data: Bytes, breaks: Ints, table: Classes, marks: Bytes) -> None:
    for at in breaks:
        beside = class_at(data, at, table)[0] | class_at(data, previous(data, at), table)[0]
        if beside & UNSPACED and marks[at] == LATER:
            marks[at] = FIRST


def word_marks(texts: Texts) -> Bytes:
    data, offsets = buffers(texts)
    marks, unspaced = _mark_words(read_only(data), offsets, classes())
    for row in np.flatnonzero(unspaced > _MIN_UNSPACED * np.diff(offsets)).tolist():
        from icu4py.breakers import WordBreaker

        segments = pa.array(WordBreaker(texts[row].as_py().decode(), "en"), pa.large_binary())
        _add_breaks(read_only(data), offsets[row] + buffers(segments)[1][1:-1], classes(), marks)
    return marks


@inline_kernel
def next_word(marks: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Returns where the next word starts and ends. If there is none, it is empty."""
    while at < stop and marks[np.uint64(at)] == BLANK:
        at += 1
    end = min(at + 1, stop)
    while end < stop and marks[np.uint64(end)] == LATER:
        end += 1
    return at, end


@inline_kernel
def word_count(marks: Bytes, start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop):
        count += marks[np.uint64(at)] == FIRST
    return count
