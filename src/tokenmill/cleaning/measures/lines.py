"""Measures the lines of a document, for FineWeb's rules and those for code."""

import numpy as np

from tokenmill.cleaning.measures.characters import (
    ALPHANUMERIC,
    NEWLINE,
    SENTENCE_END,
    Measures,
    character_count,
    class_at,
    line_end,
    previous,
    stripped,
    word_count,
)
from tokenmill.cleaning.measures.ranges import between_newlines, count_repeats
from tokenmill.kernels import Bytes, Ints, kernel


@kernel
def measure_fineweb(data: Bytes, offsets: Ints, table: Bytes, short_length: int) -> Measures:
    """Gives the shares of punctuated lines, short lines and repeats, and newlines per word."""
    measures = np.empty((4, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        start, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        starts, stops = between_newlines(data, start, stop, 1)
        lines = punctuated = short = newlines = 0
        for line in range(len(starts)):
            first, last = starts[line], stops[line]
            if stripped(data, first, last, table)[0] < last:
                starts[lines], stops[lines] = first, last
                lines += 1
                punctuated += class_at(data, previous(data, last), table)[0] & SENTENCE_END > 0
                short += character_count(data, first, last) <= short_length
        for at in range(start, stop):
            newlines += data[np.uint64(at)] == NEWLINE
        repeated = count_repeats(data, starts[:lines], stops[:lines])[1]
        own[0], own[1] = punctuated / lines, short / lines
        own[2] = repeated / (character_count(data, start, stop) - newlines)
        own[3] = newlines / word_count(data, start, stop, table)
    return measures


@kernel
def measure_code(data: Bytes, offsets: Ints, table: Bytes) -> Measures:
    """Gives the length of the longest line, the mean one, and the share of letters and digits."""
    measures = np.empty((3, len(offsets) - 1))
    for document in range(len(offsets) - 1):
        at, stop, own = offsets[document], offsets[document + 1], measures[:, document]
        characters = character_count(data, at, stop)
        lines = longest = in_lines = alphanumeric = 0
        while at < stop:
            end, following = line_end(data, at, stop, table)
            length = 0
            while at < end:
                kind, at = class_at(data, at, table)
                length, alphanumeric = length + 1, alphanumeric + (kind & ALPHANUMERIC > 0)
            lines, longest, in_lines = lines + 1, max(longest, length), in_lines + length
            at = following
        own[0], own[1], own[2] = longest, in_lines / lines, alphanumeric / characters
    return measures
