"""Splits text into words as the gpt2 and gpt4 patterns do, with a table in place of a regex."""

import functools

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, code_point, kernel, step, wide

OTHER, LETTER, NUMBER, SPACE = range(4)
_BLANK, _QUOTE, _LONG_S = 0x20, 0x27, 0x17F


@functools.cache
def character_classes() -> Bytes:
    """The class of each code point, asked of the very regex engine that `tokenizers` uses."""
    points = np.concatenate([np.arange(0xD800), np.arange(0xE000, 0x110000)]).astype("<u4")
    everything = points.tobytes().decode("utf-32-le")
    classes = np.zeros(0x110000, np.uint8)
    for kind, others in ((LETTER, r"\P{L}+"), (NUMBER, r"\P{N}+"), (SPACE, r"\S+")):
        members = tokenizers.normalizers.Replace(tokenizers.Regex(others), "")
        classes[np.frombuffer(members.normalize_str(everything).encode("utf-32-le"), "<u4")] = kind
    return classes


@step
def _class_at(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    if at >= stop:
        return -1, at
    point, after = code_point(data, at)
    return wide(classes[np.uint64(point)]), after


@step
def _run(data: Bytes, at: int, stop: int, classes: Bytes, kind: int) -> int:
    while True:
        found, after = _class_at(data, at, stop, classes)
        if found != kind:
            return at
        at = after


@step
def _contraction(data: Bytes, at: int, stop: int, any_case: bool) -> int:
    """The end of 's, 't, 'm, 'd, 're, 've or 'll, given the place after the quote; else 0."""
    if at >= stop:
        return 0
    fold = 0x20 if any_case else 0
    first, after = code_point(data, at)
    if first | fold in (115, 116, 109, 100) or (any_case and first == _LONG_S):
        return after
    second = data[after] | fold if after < stop else 0
    if (first | fold in (114, 118) and second == 101) or (first | fold == 108 and second == 108):
        return after + 1
    return 0


@step
def _spaces(data: Bytes, at: int, stop: int, classes: Bytes, gpt4: bool) -> int:
    """The end of a word of white space, which leaves its last character to the next word."""
    end = _run(data, at, stop, classes, SPACE)
    if gpt4:
        for last in range(end - 1, at - 1, -1):
            if data[last] == 10 or data[last] == 13:
                return last + 1
    last = end - 1
    while data[last] & 0xC0 == 0x80:
        last -= 1
    return end if end == stop or last == at else last


@step
def _gpt2_word(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    if kind == SPACE:
        kind, following = _class_at(data, after, stop, classes)
        if data[at] != _BLANK or kind == SPACE or kind < 0:
            return _spaces(data, at, stop, classes, False)
        after = following
    return _run(data, after, stop, classes, kind)


@step
def _gpt4_word(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    second, following = _class_at(data, after, stop, classes)
    if kind == NUMBER:
        if second != NUMBER:
            return after
        third, end = _class_at(data, following, stop, classes)
        return end if third == NUMBER else following
    if kind == LETTER or (second == LETTER and data[at] != 10 and data[at] != 13):
        return _run(data, after, stop, classes, LETTER)
    if kind == OTHER or (data[at] == _BLANK and second == OTHER):
        end = _run(data, after, stop, classes, OTHER)
        while end < stop and (data[end] == 10 or data[end] == 13):
            end += 1
        return end
    return _spaces(data, at, stop, classes, True)


@kernel
def word_bounds(data: Bytes, offsets: Ints, classes: Bytes, gpt4: bool) -> NDArray[np.uint32]:
    """Where each word of these documents starts, and the last ends."""
    bounds = np.empty(len(data) + 1, np.uint32)
    bounds[0] = 0
    count = 1
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            end = _contraction(data, at + 1, stop, gpt4) if data[at] == _QUOTE else 0
            if end:
                at = end
            elif gpt4:
                at = _gpt4_word(data, at, stop, classes)
            else:
                at = _gpt2_word(data, at, stop, classes)
            bounds[count] = at
            count += 1
    return bounds[:count]
