"""Tells source code and tables from prose, so that no cut breaks them, and hashes other lines."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only
from tokenmill.steps.quality.characters import bytes_of, has_at
from tokenmill.steps.quality.words import is_among, listed_words

_PROSE, _BLANK, _COMMENT, _CODE, _DECLARATION, _ROW, _FENCE = range(7)
_LONGEST_CODE_LINE = 200
_WORTH_OF_A_DECLARATION = 10  # In lines of code. A module may be mostly its docstrings.
_LINES_FOR_ONE_OF_CODE = 5  # A document is code if it has no more lines than this for each such.

_IS_SPACE = np.isin(np.arange(256), list(b" \t\r\n\v\f"))
_IS_WORD = np.array([bytes([n]).isalnum() for n in range(256)])
_IS_LETTER = np.array([bytes([n]).isalpha() or n >= 0x80 for n in range(256)])
_NEWLINE, _TAB, _SPACE, _BAR, _EQUALS, _OPEN, _UNDERSCORE, _STOP, _COLON = b"\n\t |=(_.:"
_SEMICOLON, _HASH, _SLASH, _STAR, _LESS, _GREATER, _BANG = b";#/*<>!"
_BRACES, _AFTER_A_CALL, _FENCES = tuple(b"{}"), tuple(b"(),:"), tuple(b"`~")
_KEYWORDS = listed_words("import def class return else: try: end fi done esac package require func")
_DECLARATIONS = listed_words("import def class package")
_SHEBANG = bytes_of("#!/")
_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class Structure(NamedTuple):
    """The blocks of code and the tables in some texts. They count bytes from the first text."""

    starts: Ints
    stops: Ints
    is_code: NDArray[np.bool_]  # Such a document is one block.


@inline_kernel
def _line_at(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """Returns a line without the white space around it, and where it ends."""
    end = at
    while end < stop and data[np.uint64(end)] != _NEWLINE:
        end += 1
    last = end
    while at < last and _IS_SPACE[data[np.uint64(at)]]:
        at += 1
    while at < last and _IS_SPACE[data[np.uint64(last - 1)]]:
        last -= 1
    return at, last, end


@inline_kernel
def _kind_of(data: Bytes, first: int, last: int, is_indented: bool) -> int:
    if first == last:
        return _BLANK
    lead, second, final = data[first], data[min(first + 1, last - 1)], data[last - 1]
    if last - first >= 3 and lead in _FENCES and second == lead and data[first + 2] == lead:
        return _FENCE
    bars = tabs = spaces = calls = assignments = names = 0
    for at in range(first + 1, min(last, first + _LONGEST_CODE_LINE)):
        byte, before = data[np.uint64(at)], data[np.uint64(at - 1)]
        bars, tabs, spaces = bars + (byte == _BAR), tabs + (byte == _TAB), spaces + (byte == _SPACE)
        calls += (byte == _OPEN) & _IS_WORD[before]
        names += (byte == _UNDERSCORE) & _IS_WORD[before]
        assignments += byte == _EQUALS
    if last - first <= _LONGEST_CODE_LINE:
        word = first
        while word < last and data[word] != _SPACE:
            word += 1
        is_short = spaces < 2 or (calls and final == _COLON)
        if (
            not is_indented
            and is_short
            and is_among(_DECLARATIONS, data, first, word)
            and word < last
            and final != _STOP
        ):
            return _DECLARATION
        if (
            final in _BRACES
            or (final == _SEMICOLON and (calls or assignments or names or spaces < 3))
            or (calls and final in _AFTER_A_CALL)
            or (0 < assignments < 4 and final != _STOP and _IS_WORD[lead] and spaces < 9)
            or (is_indented and final == _COLON and spaces < 6)
            or (lead == _HASH and (_IS_WORD[second] or second == _BANG))
            or (lead == _SLASH and second in (_SLASH, _STAR))
            or (lead == _LESS and final == _GREATER)
            or (spaces < 5 and final != _STOP and is_among(_KEYWORDS, data, first, word))
            or (tabs and names)
        ):
            return _CODE
    if lead == _BAR or bars > 1 or tabs:
        return _ROW
    return _COMMENT if lead in (_HASH, _STAR) else _PROSE


@kernel
def _find(data: Bytes, offsets: Ints) -> tuple[Ints, Ints, NDArray[np.bool_]]:
    """A block is a fence, or two or more lines of code or of a table with those indented below."""
    starts, stops, is_code = [0][:0], [0][:0], np.zeros(len(offsets) - 1, np.bool_)
    for document in range(len(offsets) - 1):
        at, stop, before = offsets[document], offsets[document + 1], len(starts)
        code = others = in_block = 0
        is_fenced, opened = False, at
        while at < stop:
            first, last, end = _line_at(data, at, stop)
            kind = _kind_of(data, first, last, first > at)
            if not is_fenced:
                code += (kind == _CODE) + _WORTH_OF_A_DECLARATION * (kind == _DECLARATION)
                others += kind in (_PROSE, _ROW)
            if is_fenced or kind >= _CODE or (in_block and kind != _BLANK and first > at):
                in_block, opened = in_block + 1, opened if in_block else first
                if in_block == 2:
                    starts.append(opened)
                    stops.append(last)
                elif in_block > 2 and first < last:
                    stops[-1] = last
            else:
                in_block = 0
            is_fenced, at = is_fenced != (kind == _FENCE), end + 1
        is_script = has_at(data, offsets[document], stop, _SHEBANG)
        if is_script or (code > 1 and code * _LINES_FOR_ONE_OF_CODE >= code + others):
            is_code[document] = True
            del starts[before:], stops[before:]
            starts.append(offsets[document])
            stops.append(stop)
    return np.array(starts, np.int64), np.array(stops, np.int64), is_code


def structure_of(texts: Texts, cut_code: bool) -> Structure:
    if cut_code:
        return Structure(np.empty(0, np.int64), np.empty(0, np.int64), np.zeros(len(texts), bool))
    data, offsets = buffers(texts)
    return Structure(*_find(read_only(data), offsets))


@kernel
def _hash_lines(
    data: Bytes, offsets: Ints, starts: Ints, stops: Ints
) -> tuple[NDArray[np.uint64], Ints]:
    most, count, block = len(offsets), 0, 0
    for at in range(len(data)):
        most += data[np.uint64(at)] == _NEWLINE
    hashes, places = np.empty(most, np.uint64), np.empty(most, np.int64)
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            first, last, end = _line_at(data, at, stop)
            at = end + 1
            while block < len(stops) and stops[block] <= first:
                block += 1
            if block < len(stops) and starts[block] <= first:
                at = max(at, stops[block])
                continue
            value, has_letter = np.uint64(last - first), False
            for place in range(first, last):
                byte = data[np.uint64(place)]
                value = (value ^ (value >> np.uint64(32)) ^ np.uint64(byte)) * _FACTOR
                has_letter |= _IS_LETTER[byte]
            if has_letter:  # A rule or a bracket recurs rightly.
                hashes[count], places[count] = value ^ (value >> np.uint64(32)), first
                count += 1
    return hashes[:count], places[:count]


def hash_lines(texts: Texts, structure: Structure) -> tuple[NDArray[np.uint64], Ints]:
    """Returns the hash of each line that may be cut, and where it starts."""
    data, offsets = buffers(texts)
    return _hash_lines(read_only(data), offsets, structure.starts, structure.stops)


@kernel
def line_stops(data: Bytes, starts: Ints, limits: Ints) -> Ints:
    stops = np.empty_like(starts)
    for line in range(len(starts)):
        stops[line] = _line_at(data, starts[line], limits[line])[1]
    return stops
