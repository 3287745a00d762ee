"""Takes one string out of each line of JSON Lines, in a kernel that holds no GIL.

It accepts only strict JSON of the usual kind. Whatever else a line has, such as NaN, a null text or
a mistake, makes it give up on the whole run of lines, which is then parsed record by record.
"""

import numpy as np

from tokenmill.corpus.texts import Texts, texts_from
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, to_int64

_GIVE_UP = -1
_DEEPEST = 60
_QUOTE, _BACKSLASH, _COMMA, _COLON, _NEWLINE, _U = b'"\\,:\nu'
_OPEN_OBJECT, _CLOSE_OBJECT, _OPEN_ARRAY, _CLOSE_ARRAY = b"{}[]"
_MINUS, _PLUS, _POINT, _ZERO, _NINE, _E = b"-+.09e"
_SPACE, _TAB, _RETURN = b" \t\r"
_LITERALS = tuple(np.frombuffer(word, np.uint8) for word in (b"true", b"false", b"null"))
_ESCAPED = np.zeros(256, np.uint8)
_ESCAPED[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEX = np.full(256, -(1 << 20))
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]

# The data ends with a newline, at which each of these functions stops. None checks its bounds.


@inline_kernel
def _after_spaces(data: Bytes, at: int) -> int:
    while data[at] == _SPACE or data[at] == _TAB or data[at] == _RETURN:
        at += 1
    return at


@inline_kernel
def _after_digits(data: Bytes, at: int) -> int:
    start = at
    while _ZERO <= data[at] <= _NINE:
        at += 1
    return at if at > start else _GIVE_UP


@inline_kernel
def _after_number_or_literal(data: Bytes, at: int) -> int:
    for word in _LITERALS:
        same = 0
        while same < len(word) and data[at + same] == word[same]:
            same += 1
        if same == len(word):
            return at + same
    if data[at] == _MINUS:
        at += 1
    at = at + 1 if data[at] == _ZERO else _after_digits(data, at)
    if at != _GIVE_UP and data[at] == _POINT:
        at = _after_digits(data, at + 1)
    if at != _GIVE_UP and data[at] | 0x20 == _E:
        is_signed = data[at + 1] == _PLUS or data[at + 1] == _MINUS
        at = _after_digits(data, at + 2 if is_signed else at + 1)
    return at


@inline_kernel
def _code_unit(data: Bytes, at: int) -> int:
    """Reads an escape such as \\u00e9, and returns a negative number if there is none at `at`."""
    if at + 6 > len(data) or data[at] != _BACKSLASH or data[at + 1] != _U:
        return _GIVE_UP
    unit = 0
    for digit in range(at + 2, at + 6):
        unit = 16 * unit + _HEX[data[digit]]
    return unit


@inline_kernel
def _put_utf8(point: int, out: Bytes, size: int) -> int:
    if point < 0x80:
        out[size] = point
        return size + 1
    count = 2 if point < 0x800 else 3 if point < 0x10000 else 4
    out[size] = (0xF00 >> count) & 0xFF | point >> 6 * (count - 1)
    for byte in range(1, count):
        out[size + byte] = 0x80 | (point >> 6 * (count - 1 - byte)) & 0x3F
    return size + count


@inline_kernel
def _copy_string(data: Bytes, at: int, out: Bytes, size: int) -> tuple[int, int]:
    """Unescapes the string whose quote is at `at`. Returns where it ends, and where `out` does."""
    at += 1
    while True:
        byte = data[np.uint64(at)]
        if byte != _BACKSLASH and byte != _QUOTE and byte >= _SPACE:
            out[np.uint64(size)] = byte
            at, size = at + 1, size + 1
        elif byte != _BACKSLASH:
            return at + 1 if byte == _QUOTE else _GIVE_UP, size
        elif _ESCAPED[data[at + 1]]:
            out[size] = _ESCAPED[data[at + 1]]
            at, size = at + 2, size + 1
        else:
            point, at = _code_unit(data, at), at + 6
            if 0xD800 <= point < 0xDC00 and 0xDC00 <= _code_unit(data, at) < 0xE000:
                point = 0x10000 + (point - 0xD800 << 10) + _code_unit(data, at) - 0xDC00
                at += 6
            if point < 0 or 0xD800 <= point < 0xE000:
                return _GIVE_UP, size
            size = _put_utf8(point, out, size)


@inline_kernel
def _scan_record(data: Bytes, at: int, name: Bytes, out: Bytes, size: int) -> tuple[int, int]:
    """Checks the object at `at` and appends its text to `out`. Returns where both then end."""
    depth = in_arrays = texts = 0  # Each bit of `in_arrays` stands for one level.
    is_text = False
    while True:
        # A value starts here. Strings that are not the text are copied too, and then overwritten.
        byte, is_complete = to_int64(data[at]), True
        if byte == _QUOTE:
            at, end = _copy_string(data, at, out, size)
            if is_text:
                size, texts = end, texts + 1
        elif is_text or depth == _DEEPEST:
            return _GIVE_UP, size
        elif byte == _OPEN_OBJECT or byte == _OPEN_ARRAY:  # noqa: SIM109 (A tuple is slower.)
            depth, in_arrays = depth + 1, 2 * in_arrays + (byte == _OPEN_ARRAY)
            at = _after_spaces(data, at + 1)
            is_complete = data[at] == _CLOSE_OBJECT or data[at] == _CLOSE_ARRAY
        else:
            at = _after_number_or_literal(data, at)
        if at == _GIVE_UP:
            return _GIVE_UP, size
        if is_complete:
            at = _after_spaces(data, at)
            while data[at] == (_CLOSE_ARRAY if in_arrays & 1 else _CLOSE_OBJECT):
                depth, in_arrays, at = depth - 1, in_arrays >> 1, _after_spaces(data, at + 1)
                if depth == 0:
                    return at if texts == 1 else _GIVE_UP, size
            if data[at] != _COMMA:
                return _GIVE_UP, size
            at = _after_spaces(data, at + 1)
        is_text = False
        if not in_arrays & 1:
            if data[at] != _QUOTE:
                return _GIVE_UP, size
            at, end = _copy_string(data, at, out, size)
            if at == _GIVE_UP or data[_after_spaces(data, at)] != _COLON:
                return _GIVE_UP, size
            at = _after_spaces(data, _after_spaces(data, at) + 1)
            is_text = depth == 1 and end - size == len(name)
            for letter in range(len(name) if is_text else 0):
                is_text = is_text and out[size + letter] == name[letter]


@kernel
def _scan_lines(data: Bytes, name: Bytes, out: Bytes, offsets: Ints, lines: Ints) -> int:
    at = count = line = 0
    while at < len(data):
        at, line = _after_spaces(data, at), line + 1
        if data[at] == _OPEN_OBJECT:
            at, offsets[count + 1] = _scan_record(data, at, name, out, offsets[count])
            lines[count] = line
            count += 1
        if at == _GIVE_UP or data[at] != _NEWLINE:
            return _GIVE_UP
        at += 1
    return count


def scan_lines(lines: bytes, line_count: int, field: str) -> tuple[Texts, Ints] | None:
    """Returns a top-level field of each record and its line, from 1, or None if it gives up.

    Each of the `line_count` lines must end with a newline.
    """
    assert lines.endswith(b"\n")
    data, name = np.frombuffer(lines, np.uint8), np.frombuffer(field.encode(), np.uint8)
    out = np.empty(len(data), np.uint8)
    offsets, numbers = np.zeros(line_count + 1, np.int64), np.empty(line_count, np.int64)
    if (count := _scan_lines(data, name, out, offsets, numbers)) == _GIVE_UP:
        return None
    return texts_from(out, offsets[: count + 1]), numbers[:count]
