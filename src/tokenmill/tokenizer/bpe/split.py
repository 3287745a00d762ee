"""Splits text into words as the gpt2 and gpt4 patterns do, with a table in place of a regex."""

import functools

import numpy as np
import tokenizers
from numpy.typing import NDArray

from tokenmill.kernels import Bytes, Ints, code_point, inline_kernel, kernel, to_int64

OTHER, LETTER, NUMBER, SPACE = range(4)
_BLANK, _QUOTE, _LF, _CR = b" '\n\r"
_D, _E, _L, _M, _R, _S, _T, _V = b"delmrstv"
_END_OF_LETTERS = 0x40000  # Unicode has no letter, number or space in its later planes.
_LONG_S = 0x17F  # A regex that ignores case takes this old letter for an s.


@functools.cache
def character_classes() -> Bytes:
    """Returns the class of each code point, according to the regex engine of `tokenizers`."""
    points = np.concatenate([np.arange(0xD800), np.arange(0xE000, _END_OF_LETTERS)]).astype("<u4")
    everything = points.tobytes().decode("utf-32-le")
    classes = np.zeros(0x110000, np.uint8)
    for kind, others in ((LETTER, r"\P{L}+"), (NUMBER, r"\P{N}+"), (SPACE, r"\S+")):
        members = tokenizers.normalizers.Replace(tokenizers.Regex(others), "")
        classes[np.frombuffer(members.normalize_str(everything).encode("utf-32-le"), "<u4")] = kind
    return classes


@inline_kernel
def _class_at(data: Bytes, at: int, stop: int, classes: Bytes) -> tuple[int, int]:
    """Returns the class of the character at `at`, or -1 at the end, and where the next starts."""
    if at >= stop:
        return -1, at
    point, after = code_point(data, at)
    return to_int64(classes[np.uint64(point)]), after


@inline_kernel
def _run_end(data: Bytes, at: int, stop: int, classes: Bytes, kind: int) -> int:
    """Returns where the characters of one class that start at `at` end."""
    while True:
        found, after = _class_at(data, at, stop, classes)
        if found != kind:
            return at
        at = after


@inline_kernel
def _contraction_end(data: Bytes, at: int, stop: int, any_case: bool) -> int:
    """Returns the end of 's, 't, 'm, 'd, 're, 've or 'll, or else 0. `at` is after the quote."""
    if at >= stop:
        return 0
    fold = 0x20 if any_case else 0  # Setting this bit makes an ASCII letter lower case.
    first, after = code_point(data, at)
    if first | fold in (_S, _T, _M, _D) or (any_case and first == _LONG_S):
        return after
    second = data[after] | fold if after < stop else 0
    if (first | fold in (_R, _V) and second == _E) or (first | fold == _L and second == _L):
        return after + 1
    return 0


@inline_kernel
def _spaces_end(data: Bytes, at: int, stop: int, classes: Bytes, gpt4: bool) -> int:
    """Returns the end of a word of white space, which leaves its last character to the next."""
    end = _run_end(data, at, stop, classes, SPACE)
    if gpt4:
        for last in range(end - 1, at - 1, -1):
            if data[last] == _LF or data[last] == _CR:
                return last + 1
    last = end - 1
    while data[last] & 0xC0 == 0x80:  # Go back to the first byte of the last character.
        last -= 1
    return end if end == stop or last == at else last


@inline_kernel
def _gpt2_word_end(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    if kind == SPACE:
        kind, following = _class_at(data, after, stop, classes)
        if data[at] != _BLANK or kind == SPACE or kind < 0:
            return _spaces_end(data, at, stop, classes, False)
        after = following
    return _run_end(data, after, stop, classes, kind)


@inline_kernel
def _gpt4_word_end(data: Bytes, at: int, stop: int, classes: Bytes) -> int:
    kind, after = _class_at(data, at, stop, classes)
    second, following = _class_at(data, after, stop, classes)
    if kind == NUMBER:
        if second != NUMBER:
            return after
        third, end = _class_at(data, following, stop, classes)
        return end if third == NUMBER else following
    if kind == LETTER or (second == LETTER and data[at] != _LF and data[at] != _CR):
        return _run_end(data, after, stop, classes, LETTER)
    if kind == OTHER or (data[at] == _BLANK and second == OTHER):
        end = _run_end(data, after, stop, classes, OTHER)
        while end < stop and (data[end] == _LF or data[end] == _CR):
            end += 1
        return end
    return _spaces_end(data, at, stop, classes, True)


@kernel
def word_bounds(data: Bytes, offsets: Ints, classes: Bytes, gpt4: bool) -> NDArray[np.uint32]:
    """Returns where each word of these documents starts, followed by where the last one ends."""
    bounds = np.empty(len(data) + 1, np.uint32)
    bounds[0] = 0
    count = 1
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            end = _contraction_end(data, at + 1, stop, gpt4) if data[at] == _QUOTE else 0
            if end:
                at = end
            elif gpt4:
                at = _gpt4_word_end(data, at, stop, classes)
            else:
                at = _gpt2_word_end(data, at, stop, classes)
            bounds[count] = at
            count += 1
    return bounds[:count]
