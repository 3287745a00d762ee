"""The classes of characters, and how the quality rules find lines and repeats in UTF-8."""

import functools
import unicodedata
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers
from tokenmill.kernels import Bytes, Ints, code_point, inline_kernel, kernel, read_only

T = TypeVar("T")
MeasureRows = NDArray[np.float64]  # Each row is one measure, with a column for each document.

Classes = NDArray[np.uint16]

SPACE, LETTER, ALPHANUMERIC, DIGIT, UPPER, SYMBOL, SENTENCE_END, LINE_BREAK = (
    1 << bit for bit in range(8)
)
# A mark comes off either end of a word. Quotes are marks, and so are icons, which part words too.
MARK, QUOTE, ICON, CURRENCY, UNSPACED = (1 << bit for bit in range(8, 13))
NEWLINE, RETURN, FULL_STOP = b"\n\r."

# These are Unicode's sentence terminals, with Khmer's, and what else FineWeb takes for punctuation.
_SENTENCE_ENDS = """
    21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E
    1735-1736 17D4-17D6 17D9-17DA 1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E
    1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 2E2E 2E3C 2E53-2E54 3002 A4FF A60E-A60F A6F3 A6F7
    A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52 FE56-FE57 FF01 FF0E FF1F FF61
    10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6 111CD
    111DE-111DF 11238-11239 1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642
    1173C-1173E 11944 11946 11A42-11A43 11A9B-11A9C 11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F
    16AF5 16B37-16B38 16B44 16E98 1BC9F 1DA88
"""
_OTHER_SYMBOLS = """
    0-8 B-1F 22-2D 2F 3A-3E 40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA
    3001 3008-300D 3010-3011 FF05 FF08-FF09 FF0C FF11 FF1A-FF1B FF5E
"""
_QUOTES = (
    "22 27 2C 60 AB B4 BB 2018-201A 201C-201E 2329-232A 27E6-27E7 3008-3011 3014-3015 FF08-FF09"
)
_MARKS = """
    21 23 26 28-2A 3A-3C 3E-3F 5B 5D 5F 7B 7D A1 B7 BF 60C 61B 61F 66A 6D4 964 2013-2014 2026
    3001-3002 FF01 FF0C FF1A-FF1B FF1F FF5E
"""
# Thai, Lao, Burmese, Khmer, kana and Chinese characters.
_UNSPACED = "E01-EFF 1000-109F 1780-17FF 3041-30FF 3400-9FFF F900-FAFF FF66-FF9F 20000-3FFFF"


@functools.cache
def classes() -> Classes:
    """Returns the classes of each code point, as bits. They are those of Python's `str`."""
    characters = np.arange(0x40000, dtype=np.uint32).view("U1")
    table = np.zeros(0x110000, np.uint16)
    tests = {
        ALPHANUMERIC: np.strings.isalnum,
        UPPER: np.strings.isupper,
        SPACE: np.strings.isspace,
        LETTER: np.strings.isalpha,
        DIGIT: np.strings.isdecimal,
    }
    for bits, test in tests.items():
        table[np.flatnonzero(test(characters))] |= bits
    categories = np.array([unicodedata.category(chr(point)) for point in range(0x1FC00)])
    table[np.flatnonzero(categories == "So")] |= ICON | MARK
    table[np.flatnonzero(categories == "Sc")] |= CURRENCY
    table[list(map(ord, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"))] |= LINE_BREAK
    for bits, ranges in (
        (SYMBOL | SENTENCE_END, _SENTENCE_ENDS),
        (SYMBOL, _OTHER_SYMBOLS),
        (MARK | QUOTE, _QUOTES),
        (MARK, _MARKS),
        (UNSPACED, _UNSPACED),
    ):
        for ends in (written.split("-") for written in ranges.split()):
            table[int(ends[0], 16) : int(ends[-1], 16) + 1] |= bits
    return table


def measured(measure: Callable[..., T], texts: Texts, *settings: Any) -> T:
    data, offsets = buffers(texts)
    return measure(read_only(data), offsets, classes(), *settings)


@inline_kernel
def class_at(data: Bytes, at: int, table: Classes) -> tuple[int, int]:
    """Returns the classes of the character at `at`, and where the next one starts."""
    point, after = code_point(data, at)
    return int(table[np.uint64(point)]), after


@inline_kernel
def previous(data: Bytes, at: int) -> int:
    """Returns where the character starts that ends at `at`."""
    at -= 1
    while data[at] & 0xC0 == 0x80:
        at -= 1
    return at


@inline_kernel
def character_count(data: Bytes, start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop):
        count += data[np.uint64(at)] & 0xC0 != 0x80
    return count


@inline_kernel
def stripped(data: Bytes, start: int, stop: int, table: Classes) -> tuple[int, int]:
    """Narrows a range as `str.strip` would."""
    while start < stop and class_at(data, start, table)[0] & SPACE:
        start = class_at(data, start, table)[1]
    while start < stop and class_at(data, previous(data, stop), table)[0] & SPACE:
        stop = previous(data, stop)
    return start, stop


@inline_kernel
def line_end(data: Bytes, at: int, stop: int, table: Classes) -> tuple[int, int]:
    """Returns where a line ends and where the next starts, as `str.splitlines` finds them."""
    while at < stop:
        kind, after = class_at(data, at, table)
        if kind & LINE_BREAK:
            is_pair = data[at] == RETURN and after < stop and data[after] == NEWLINE
            return at, after + is_pair
        at = after
    return stop, stop


@inline_kernel
def has_at(data: Bytes, at: int, stop: int, wanted: Bytes) -> bool:
    if at + len(wanted) > stop:
        return False
    same = 0
    while same < len(wanted) and data[at + same] == wanted[same]:
        same += 1
    return same == len(wanted)


def bytes_of(text: str) -> Bytes:
    return np.frombuffer(text.encode(), np.uint8)


# Each row of `slots` has a range's hash, start, stop and count. A count of 0 marks a free slot.
HASH, START, STOP, COUNT = range(4)
_SPREAD = np.uint64(0x9E3779B97F4A7C15)


@kernel
def empty_slots(ranges: int) -> Ints:
    size = 16
    while size < ranges + ranges // 2:
        size *= 2
    return np.zeros((size, 4), np.int64)


@inline_kernel
def count_range(slots: Ints, data: Bytes, start: int, stop: int, digest: int) -> int:
    """Counts one more of a range's text, and returns its slot."""
    mixed = np.uint64(digest)
    mask = np.uint64(len(slots) - 1)
    slot = ((mixed ^ (mixed >> np.uint64(31))) * _SPREAD >> np.uint64(32)) & mask
    while slots[slot, COUNT]:
        first = slots[slot, START]
        if slots[slot, HASH] == digest and slots[slot, STOP] - first == stop - start:
            difference = 0
            for at in range(stop - start):
                difference |= data[np.uint64(start + at)] ^ data[np.uint64(first + at)]
            if not difference:
                break
        slot = (slot + np.uint64(1)) & mask
    if not slots[slot, COUNT]:
        slots[slot, HASH], slots[slot, START], slots[slot, STOP] = digest, start, stop
    slots[slot, COUNT] += 1
    return int(np.int64(slot))


@kernel
def count_repeats(data: Bytes, starts: Ints, stops: Ints) -> tuple[int, int]:
    """Returns how many ranges equal an earlier one, and how many characters those have."""
    slots, repeats, characters = empty_slots(len(starts)), 0, 0
    for number in range(len(starts)):
        start, stop, digest = starts[number], stops[number], 0
        for at in range(start, stop):
            digest = (digest ^ int(data[np.uint64(at)])) * 0x100000001B3
        if slots[count_range(slots, data, start, stop, digest), COUNT] > 1:
            repeats += 1
            characters += character_count(data, start, stop)
    return repeats, characters


@kernel
def between_newlines(data: Bytes, start: int, stop: int, least: int) -> tuple[Ints, Ints]:
    """Splits a range at each run of at least `least` newlines, as `re.split` would."""
    most = 1
    for at in range(start, stop):
        most += data[np.uint64(at)] == NEWLINE
    starts, stops, count = np.empty(most, np.int64), np.empty(most, np.int64), 0
    starts[0] = at = start
    while at < stop:
        end = at
        while end < stop and data[end] == NEWLINE:
            end += 1
        if end - at >= least:
            stops[count], starts[count + 1] = at, end
            count += 1
        at = max(end, at + 1)
    stops[count] = stop
    return starts[: count + 1], stops[: count + 1]
