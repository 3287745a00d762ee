"""Works out what to cut from some texts, and cuts it.

A cut is a row of its text's number, its start and its end, in bytes from the first text's start.
"""

import numpy as np

from tokenmill.corpus.texts import Texts, buffers, texts_from
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only
from tokenmill.steps.dedup.repeats import VERIFIED_BYTES
from tokenmill.steps.dedup.structure import line_stops, structure_of
from tokenmill.steps.quality.characters import (
    MARK,
    NEWLINE,
    SENTENCE_END,
    SPACE,
    UNSPACED,
    Classes,
    class_at,
    measured,
    previous,
    stripped,
)

_PAST_THE_END = 0xFF  # UTF-8 has no such byte.
_STUB_WORDS, _STUB_BYTES = 5, 64  # Less than both between two cuts goes with them.


def read_outwards(texts: Texts, rows: Ints, places: Ints, ends: Ints, size: int) -> Bytes:
    """Returns the bytes from each place in a row on. For an even end, it reads backwards."""
    data, offsets = buffers(texts)
    return _outwards(
        read_only(data), offsets, rows, places, ends.astype(np.int64) % 2 * 2 - 1, size
    )


def of_lines(texts: Texts, rows: Ints, starts: Ints) -> Ints:
    data, offsets = buffers(texts)
    starts = starts + offsets[rows]
    return np.column_stack([rows, starts, line_stops(read_only(data), starts, offsets[rows + 1])])


def of_passages(
    texts: Texts, rows: Ints, places: Ints, contexts: Bytes, length: int, cut_code: bool
) -> Ints:
    """Widens each run, given by its two ends, for as long as it equals its earlier copy."""
    if not len(rows):
        return np.empty((0, 3), np.int64)
    ours = read_outwards(texts, rows, places, np.arange(len(rows)), contexts.shape[1])
    equal, places = _count_equal(ours, contexts), places + buffers(texts)[1][rows]
    cuts = np.column_stack([rows[::2], places[::2] + 1 - equal[::2], places[1::2] + equal[1::2]])
    cuts = cuts[np.minimum(equal[::2], equal[1::2]) >= VERIFIED_BYTES]
    structure = structure_of(texts, cut_code)
    return measured(_settled_cuts, texts, cuts, (structure.starts, structure.stops), length // 10)


def carried_out(texts: Texts, cuts: Ints) -> Texts:
    return texts_from(*measured(_without, texts, cuts[np.argsort(cuts[:, 1], kind="stable")]))


@kernel
def _outwards(
    data: Bytes, offsets: Ints, rows: Ints, places: Ints, steps: Ints, size: int
) -> Bytes:
    found = np.full((len(rows), size), _PAST_THE_END, np.uint8)
    for number in range(len(rows)):
        start, stop = offsets[rows[number]], offsets[rows[number] + 1]
        at = start + places[number]
        for column in range(min(size, stop - at if steps[number] > 0 else at - start + 1)):
            found[number, column] = data[at + column * steps[number]]
    return found


def _count_equal(ours: Bytes, theirs: Bytes) -> Ints:
    """Says how many bytes at the start of each row are the same in both."""
    differs = (ours != theirs) | (ours == _PAST_THE_END)
    return np.asarray(np.where(differs.any(axis=1), differs.argmax(axis=1), ours.shape[1]))


@inline_kernel
def _parts_words(data: Bytes, at: int, low: int, high: int, table: Classes) -> bool:
    if at in (low, high):
        return True
    if data[at] & 0xC0 == 0x80:
        return False
    before = class_at(data, previous(data, at), table)[0]
    beside = before | class_at(data, at, table)[0]
    return bool(beside & SPACE or (before & MARK and data[at - 1] >= 0x80 and beside & UNSPACED))


@inline_kernel
def _parts_sentences(data: Bytes, at: int, low: int, high: int, table: Classes) -> bool:
    if not _parts_words(data, at, low, high, table):
        return False
    left = right = at
    while left > low and class_at(data, previous(data, left), table)[0] & SPACE:
        left = previous(data, left)
    while right < high and class_at(data, right, table)[0] & SPACE:
        right = class_at(data, right, table)[1]
    if (
        right == high
        or left == low
        or class_at(data, previous(data, left), table)[0] & SENTENCE_END
    ):
        return True
    return _count_newlines(data, left, right) > 0


@inline_kernel
def _count_newlines(data: Bytes, start: int, stop: int) -> int:
    count = 0
    for at in range(start, stop):
        count += data[at] == NEWLINE
    return count


@kernel
def _moved_in(
    data: Bytes, at: int, to: int, low: int, high: int, table: Classes, reach: int
) -> int:
    """Moves a cut's end towards its other end: to a word's edge, or a near sentence's."""
    step, first = 1 if to > at else -1, at
    while at != to and not _parts_words(data, at, low, high, table):
        # In a script without spaces, a long run without punctuation is cut between characters.
        is_far = abs(at - first) > 2 * reach and data[at] & 0xC0 != 0x80
        if is_far and class_at(data, at, table)[0] & UNSPACED:
            return at
        at += step
    for further in range(at, at + step * min(reach, abs(to - at)), step):
        if _parts_sentences(data, further, low, high, table):
            return further
    return at


@kernel
def _settled_cuts(
    data: Bytes, offsets: Ints, table: Classes, cuts: Ints, blocks: tuple[Ints, Ints], reach: int
) -> Ints:
    """Narrows rows of (document, start, stop), which are in order, to what may be cut.

    No end lies inside a word, or inside one of the `blocks` of code or of a table.
    """
    out, count, (starts, stops) = np.empty_like(cuts), 0, blocks
    for cut in range(len(cuts)):
        row, first, last = cuts[cut]
        low, high = offsets[row], offsets[row + 1]
        first = _moved_in(data, first, last, low, high, table, reach)
        last = _moved_in(data, last, first, low, high, table, reach)
        block = np.searchsorted(stops, first, "right")
        if block < len(stops) and starts[block] < first:
            first = stops[block]
        block = np.searchsorted(stops, last, "right")
        if block < len(stops) and starts[block] < last:
            last = starts[block]
        first, last = stripped(data, first, last, table)
        if first >= last:
            continue
        if count and out[count - 1, 0] == row and _is_stub(data, out[count - 1, 2], first, table):
            out[count - 1, 2] = max(out[count - 1, 2], last)
        else:
            out[count, 0], out[count, 1], out[count, 2], count = row, first, last, count + 1
    return out[:count]


@inline_kernel
def _is_stub(data: Bytes, at: int, stop: int, table: Classes) -> bool:
    if stop - at >= _STUB_BYTES:
        return False
    halves, before = 0, SPACE  # A character of a script without spaces is half a word.
    while at < stop:
        kind, at = class_at(data, at, table)
        halves += 1 if kind & UNSPACED else 2 * (before & SPACE > 0 and not kind & SPACE)
        before = kind
    return halves < 2 * _STUB_WORDS


@inline_kernel
def _after_last_newline(data: Bytes, start: int, stop: int) -> int:
    """Returns `stop` if there is none."""
    for at in range(stop - 1, start - 1, -1):
        if data[at] == NEWLINE:
            return at + 1
    return stop


@kernel
def _without(data: Bytes, offsets: Ints, table: Classes, cuts: Ints) -> tuple[Bytes, Ints]:
    """Takes cuts out of the texts. Of the white space on their two sides, the wider break stays."""
    out, ends, size, cut = np.empty(len(data), np.uint8), np.zeros_like(offsets), 0, 0
    for row in range(len(offsets) - 1):
        at, high = offsets[row], offsets[row + 1]
        while cut < len(cuts) and cuts[cut, 0] == row:
            first = last = right = cuts[cut, 1]
            while cut < len(cuts) and cuts[cut, 0] == row and cuts[cut, 1] <= right:
                last, cut = max(last, cuts[cut, 2]), cut + 1
                right = max(right, last)
                while right < high and class_at(data, right, table)[0] & SPACE:
                    right = class_at(data, right, table)[1]
            left = first
            while left > at and class_at(data, previous(data, left), table)[0] & SPACE:
                left = previous(data, left)
            is_wider = _count_newlines(data, left, first) > _count_newlines(data, last, right)
            if left == offsets[row]:
                first, last = left, _after_last_newline(data, last, right)
            elif right < high and (is_wider or last == right):
                first = _after_last_newline(data, left, first)
                last = _after_last_newline(data, last, right)
            else:
                first = left
            out[size : size + first - at] = data[at:first]
            size, at = size + first - at, last
        out[size : size + high - at] = data[at:high]
        size += high - at
        ends[row + 1] = size
    return out, ends
