"""Finds the runs of words (n-grams) that a text shares with evaluation records.

These are its runs of so many words, or all of it if it is shorter. A benchmark's stock instruction
gives no record away, and is left out. A text that several questions share does, and stays.
"""

import functools
import unicodedata
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of
from tokenmill.kernels import Bytes, Ints, code_point, kernel, read_only
from tokenmill.steps.decontaminate import DEFAULT_MIN_WORDS

Flags = NDArray[np.bool_]

WORD = 4  # Sizes count quarters of a word, which is about what a letter of Thai is.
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


Hashes = NDArray[np.uint64]

_BREAK, _IGNORED = 0, 1
_WHOLE_WORD = 1 << 21  # Marks the characters of scripts that have no spaces.
_UNSPACED = ((0x3040, 0x30FF), (0x3400, 0x9FFF), (0xF900, 0xFAFF), (0x20000, 0x3FFFF))
# Thai, Lao, Myanmar and Khmer have no spaces either, but spell a word with several letters.
_UNSPACED_LETTERS = ((0x0E00, 0x0EFF), (0x1000, 0x109F), (0x1780, 0x17FF))
_ACCENTS = (0x0300, 0x036F)
_INSIDE_WORDS = "'`\u2018\u2019\u02bc\u00ad"  # These are apostrophes and the soft hyphen.
_BASE = np.uint64(0x9E3779B97F4A7C15)


class NgramMatches(NamedTuple):
    """One entry for each document and each indexed file with which it shares an n-gram."""

    rows: Ints
    files: Ints
    starts: Ints  # The first shared n-gram starts at this byte of the document.


@functools.cache
def _folding(fold_accents: bool) -> NDArray[np.int32]:
    """Maps each letter, digit and mark to its lower case, and all else to _BREAK or _IGNORED."""
    table = np.zeros(0x110000, np.int32)
    for point in range(0x40000):
        if unicodedata.category(letter := chr(point))[0] in "LNM":
            folded = letter.casefold()
            table[point] = ord(folded if len(folded) == 1 else letter.lower()[0])
    for first, last in _UNSPACED + _UNSPACED_LETTERS:
        table[first : last + 1] |= (table[first : last + 1] > 0) * np.int32(_WHOLE_WORD)
    table[list(map(ord, _INSIDE_WORDS))] = _IGNORED
    if fold_accents:  # The same word may be composed or decomposed, or in full-width letters.
        table[_ACCENTS[0] : _ACCENTS[1] + 1] = _IGNORED
        for point in np.flatnonzero(table > _IGNORED).tolist():
            if unicodedata.decomposition(chr(point)):
                base, *rest = map(ord, unicodedata.normalize("NFKD", chr(point)))
                if table[base] > _IGNORED and all(table[mark] == _IGNORED for mark in rest):
                    table[point] = table[base]
    return table


@kernel
def _hash_words(
    data: Bytes, offsets: Ints, folding: NDArray[np.int32]
) -> tuple[Hashes, Ints, Ints]:
    words = np.empty(len(data) // 2 + len(offsets), np.uint64)
    places = np.empty(len(words), np.int64)
    bounds = np.zeros(len(offsets), np.int64)
    count = 0
    for document in range(len(offsets) - 1):
        at, stop = offsets[document], offsets[document + 1]
        while at < stop:
            start = at
            point, at = code_point(data, at)
            letter = folding[np.uint64(point)]
            if letter <= _IGNORED:
                continue
            word = np.uint64(letter) * _BASE
            while at < stop and letter < _WHOLE_WORD:
                point, after = code_point(data, at)
                letter = folding[np.uint64(point)]
                if letter == _BREAK or letter >= _WHOLE_WORD:
                    break
                if letter != _IGNORED:
                    word = (word ^ (word >> np.uint64(32)) ^ np.uint64(letter)) * _BASE
                at = after
            words[count], places[count] = word ^ (word >> np.uint64(32)), start
            count += 1
        bounds[document + 1] = count
    return words[:count], places[:count], bounds


@kernel
def _rolling_hashes(words: Hashes, bounds: Ints, length: int) -> Hashes:
    hashes = np.zeros(len(words), np.uint64)
    oldest = np.uint64(1)
    for _ in range(length):
        oldest *= _BASE
    for document in range(len(bounds) - 1):
        first, rolling = bounds[document], np.uint64(0)
        for at in range(first, bounds[document + 1]):
            rolling = rolling * _BASE + words[at]
            if at - first >= length:
                rolling -= words[at - length] * oldest
            if at - first >= length - 1:
                hashes[at] = rolling | np.uint64(1)
    return hashes


def words_of(texts: Texts, fold_accents: bool = False) -> tuple[Hashes, Ints, Ints]:
    """Returns each word's hash, the byte at which it starts, and each document's first word.

    In a script without spaces, each character is a word.
    """
    data, offsets = buffers(texts)
    return _hash_words(read_only(data), read_only(offsets), _folding(fold_accents))


def _is_in_scripts(words: Hashes, scripts: tuple[tuple[int, int], ...]) -> NDArray[np.bool_]:
    letters = "".join(chr(point) for first, last in scripts for point in range(first, last + 1))
    known = np.sort(words_of(texts_of([letters.encode()]))[0])
    return np.equal(known.take(known.searchsorted(words), mode="clip"), words)


class _Table(NamedTuple):
    """Passages, sorted by the hash of their last `anchor` words."""

    anchor: int
    hashes: Hashes
    files: Ints
    last_words: Ints
    lengths: Ints
    bitmap: NDArray[np.bool_]  # The hashes' top bits, which spare most n-grams the binary search.
    shift: np.uint64


@kernel
def _search(
    words: Hashes, bounds: Ints, hashes: Hashes, table: _Table, known: Hashes, file_count: int
) -> Ints:
    """Returns a row of document, file and first word for each document's first match in a file."""
    found, count = np.empty((64, 3), np.int64), 0
    last_document = np.full(file_count, -1)
    bitmap, shift = table.bitmap, table.shift
    for document in range(len(bounds) - 1):
        for end in range(bounds[document], bounds[document + 1]):
            if not (hashes[end] and bitmap[hashes[end] >> shift]):
                continue
            for entry in range(np.searchsorted(table.hashes, hashes[end]), len(table.hashes)):
                if table.hashes[entry] != hashes[end]:
                    break
                file, length = table.files[entry], table.lengths[entry]
                if last_document[file] == document or end + 1 - length < bounds[document]:
                    continue
                # Among trillions of n-grams some hashes agree by chance, so words are compared too.
                same, last = 0, table.last_words[entry]
                while same < length and words[end - same] == known[last - same]:
                    same += 1
                if same == length:
                    if count == len(found):
                        found = np.concatenate((found, found))
                    found[count, 0], found[count, 1] = document, file
                    found[count, 2], last_document[file] = end + 1 - length, document
                    count += 1
    return found[:count]


class NgramIndex:
    """The passages of some evaluation files.

    Attributes:
        files: The file of each record.
        short_records: The numbers of the records that have too few words to be looked for.
        short_words: About how many words each of those has.
    """

    def __init__(self, parts: Iterable[tuple[Texts, Ints]], length: int, min_words: int) -> None:
        """Each part is some records, and the number of each record's file."""
        columns = []
        for texts, files in parts:
            words, _, bounds = words_of(texts, fold_accents=True)
            columns.append((words.copy(), np.diff(bounds), files))
        self._words, counts, self.files = map(np.concatenate, zip(*columns, strict=True))
        words, bounds = self._words, np.append(0, np.cumsum(counts))
        sizes = np.where(_is_in_scripts(words, _UNSPACED_LETTERS), 1, WORD).astype(np.uint8)
        whole_sizes = sizes - _is_in_scripts(words, _UNSPACED)
        ngrams = _rolling_hashes(words, bounds, length)
        found = EvaluationWords(words, ngrams, sizes, whole_sizes, bounds, self.files)
        last_words, lengths, self.short_records, short_sizes = passages_of(found, length, min_words)
        self.short_words = short_sizes // WORD
        # Each anchor costs a pass over the corpus, so passages of most lengths share one.
        anchors = np.where(lengths >= length, length, np.minimum(lengths, DEFAULT_MIN_WORDS))
        self._tables = [
            self._table(anchor, bounds, last_words[anchors == anchor], lengths[anchors == anchor])
            for anchor in np.unique(anchors).tolist()
        ]

    def _table(self, anchor: int, bounds: Ints, last_words: Ints, lengths: Ints) -> _Table:
        hashes = _rolling_hashes(self._words, bounds, anchor)[last_words]
        files = self.files[bounds.searchsorted(last_words, "right") - 1]
        order = np.lexsort((lengths, files, hashes))
        is_repeat = np.zeros(len(order), bool)
        is_repeat[1:] = (np.diff(hashes[order]) == 0) & (np.diff(files[order]) == 0)
        order = order[~is_repeat | (lengths[order] > anchor)]
        bits = min(28, (64 * len(order) + 1).bit_length())
        bitmap, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
        bitmap[hashes >> shift] = True
        columns = (column[order] for column in (hashes, files, last_words, lengths))
        return _Table._make((anchor, *columns, bitmap, shift))

    def find(self, texts: Texts) -> NgramMatches:
        words, word_starts, bounds = words_of(texts, fold_accents=True)
        found, file_count = [np.empty((0, 3), np.int64)], int(self.files.max()) + 1
        for table in self._tables:
            hashes = _rolling_hashes(words, bounds, table.anchor)
            found.append(_search(words, bounds, hashes, table, self._words, file_count))
        matches = np.concatenate(found)
        rows, files, first_words = matches[np.argsort(matches[:, 2], kind="stable")].T
        _, first = np.unique(rows << 32 | files, return_index=True)
        starts = word_starts[first_words[first]] - buffers(texts)[1][rows[first]]
        return NgramMatches(rows[first], files[first], starts)
