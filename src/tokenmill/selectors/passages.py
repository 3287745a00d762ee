"""Chooses the passages of evaluation records that give a record away.

These are its runs of so many words, or all of it if it is shorter. A benchmark's stock instruction
gives no record away, and is left out. A text that several questions share does, and stays.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]  # `kernels` has this too, but loads Numba.
Flags = NDArray[np.bool_]

WORD = 4  # Sizes count quarters of a word, which is about what a letter of Thai is.
DEFAULT_MIN_WORDS = 6
_LONGEST_INSTRUCTION = 40 * WORD


class EvaluationWords(NamedTuple):
    """The words of all evaluation records."""

    words: NDArray[np.uint64]
    ngrams: NDArray[np.uint64]  # The hash of the n-gram that ends at each word, or 0.
    sizes: NDArray[np.uint8]  # What each word counts for in a run.
    whole_sizes: NDArray[np.uint8]  # What it counts for in a record that is shorter than a run.
    bounds: Ints  # Each record starts at this word, and the last entry is the end.
    files: Ints  # The file of each record.


class Passages(NamedTuple):
    last_words: Ints
    lengths: Ints
    short_records: Ints  # These have no passage.
    short_sizes: Ints


def passages_of(found: EvaluationWords, length: int, min_words: int) -> Passages:
    counts = np.diff(found.bounds)
    records = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
    before = np.append(0, np.cumsum(found.sizes, dtype=np.int64))
    is_stock = _stock_words(found, records, before, length)
    firsts, stops = _runs(~is_stock, records)

    last_words = np.flatnonzero(~is_stock)
    starts = before.searchsorted(before[last_words + 1] - length * WORD, "right") - 1
    fits = starts >= np.repeat(firsts, stops - firsts)
    last_words, starts = last_words[fits], starts[fits]

    # Any other record is known by the longest stretch of its own words, or else by all its words.
    before = np.append(0, np.cumsum(found.whole_sizes, dtype=np.int64))
    first, stop = found.bounds[:-1].copy(), found.bounds[1:].copy()
    least, sizes = min(min_words, length) * WORD, before[stops] - before[firsts]
    order = np.lexsort((-sizes, records[firsts]))
    order = order[sizes[order] >= least]
    owners, places = np.unique(records[firsts[order]], return_index=True)
    first[owners], stop[owners] = firsts[order[places]], stops[order[places]]
    sizes = before[stop] - before[first]
    has_no_run = np.bincount(records[last_words], minlength=len(counts)) == 0
    whole, short = has_no_run & (sizes >= least), has_no_run & (sizes < least)
    return Passages(
        np.append(last_words, stop[whole] - 1),
        np.append(last_words + 1 - starts, (stop - first)[whole]),
        np.flatnonzero(short),
        sizes[short],
    )


def _stock_words(
    found: EvaluationWords, records: NDArray[np.int32], before: Ints, length: int
) -> Flags:
    """Marks the words of a stock instruction, which stands in many records of a file.

    A reading passage has a few dozen questions at most, and is longer than most instructions. So a
    long text counts only if most of the file has it. In doubt, a text is looked for.
    """
    is_first = _first_of_their_kind(found)
    ends = np.flatnonzero(found.ngrams)
    ends = ends[np.lexsort((found.ngrams[ends], found.files[records[ends]]))]
    files = found.files[records[ends]]
    is_new = _differs(found.ngrams[ends]) | _differs(files)
    groups = np.cumsum(is_new) - 1
    is_counted = (is_new | _differs(records[ends])) & is_first[records[ends]]
    sharing = np.bincount(groups, is_counted)[groups]
    in_file = np.bincount(found.files, is_first)[files]

    is_stock = np.zeros(len(records), bool)
    for is_shared, longest in (
        (sharing >= np.clip(in_file / 4, 3, 50), _LONGEST_INSTRUCTION),
        ((sharing >= 10) & (sharing > in_file / 2), before[-1]),
    ):
        shared = ends[is_shared]
        firsts, stops = _runs(_covered(shared + 1 - length, shared + 1, len(records)), records)
        sizes = before[stops] - before[firsts]
        wanted = (sizes >= length * WORD) & (sizes <= longest)
        is_stock |= _covered(firsts[wanted], stops[wanted], len(records))
    return is_stock


def _first_of_their_kind(found: EvaluationWords) -> Flags:
    """Marks the records that do not repeat an earlier one of their file."""
    spans = zip(found.files.tolist(), found.bounds[:-1], found.bounds[1:], strict=True)
    firsts: dict[tuple[int, bytes], int] = {}
    for number, (file, start, stop) in enumerate(spans):
        firsts.setdefault((file, found.words[start:stop].tobytes()), number)
    return np.bincount(list(firsts.values()), minlength=len(found.files)) > 0


def _differs(values: NDArray[np.generic]) -> Flags:
    """Marks each value that is not the one before it."""
    return np.append(True, values[1:] != values[:-1])[: len(values)]


def _covered(firsts: Ints, stops: Ints, count: int) -> Flags:
    changes = np.bincount(firsts, minlength=count + 1) - np.bincount(stops, minlength=count + 1)
    return np.cumsum(changes[:-1]) > 0


def _runs(flags: Flags, records: NDArray[np.int32]) -> tuple[Ints, Ints]:
    """Returns where each run of marked words starts and stops. None goes past its record's end."""
    edges = np.append(np.flatnonzero(_differs(flags) | _differs(records)), len(flags))
    is_marked = flags[edges[:-1]]
    return edges[:-1][is_marked], edges[1:][is_marked]
