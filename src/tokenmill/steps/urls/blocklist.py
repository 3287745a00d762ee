"""Tests URLs against lists of any length. A list is held as a table of 64-bit hashes.

Finding a registered domain is slow. So that is done only for a host of which some ending is listed.
"""

from typing import Any

import ahocorasick_rs
import numpy as np
import tldextract
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers, texts_of
from tokenmill.kernels import Bytes, Ints, inline_kernel, kernel, read_only

Table = NDArray[np.uint64]  # Open addressing, in which 0 is a free slot.

_PASSES, _DOMAIN, _SUBDOMAIN, _URL, _WORD, _SOFT_WORDS, _SUBSTRING = range(7)
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_DOT, _SLASH, _COLON, _AT, _SPACE, _NEWLINE = b"./:@ \n"
_AFTER_A_HOST = tuple(b"/?#")
# The lower case of each ASCII letter or digit, and 0 for any other byte.
_PLAIN = np.array([bytes([n]).lower()[0] * bytes([n]).isalnum() for n in range(256)], np.uint8)
_split_host = tldextract.TLDExtract(suffix_list_urls=(), cache_dir=None)


@inline_kernel
def _hash(data: Bytes, start: int, stop: int) -> np.uint64:
    value = np.uint64(stop - start)
    for at in range(start, stop):
        value = (value ^ (value >> np.uint64(32)) ^ np.uint64(data[np.uint64(at)])) * _FACTOR
    return (value ^ (value >> np.uint64(32))) | np.uint64(1 << 63)


@inline_kernel
def _slot(table: Table, value: np.uint64) -> np.uint64:
    mask = np.uint64(len(table) - 1)
    slot = value & mask
    while table[slot] and table[slot] != value:
        slot = (slot + np.uint64(1)) & mask
    return slot


@inline_kernel
def _has(table: Table, data: Bytes, start: int, stop: int) -> bool:
    return len(table) > 1 and table[_slot(table, _hash(data, start, stop))] != 0


@kernel
def _table_of(data: Bytes, offsets: Ints) -> Table:
    hashes, size = np.empty(len(offsets) - 1, np.uint64), 1
    for entry in range(len(hashes)):
        hashes[entry] = _hash(data, offsets[entry], offsets[entry + 1])
    while size < 2 * len(hashes):
        size *= 2
    table = np.zeros(size, np.uint64)
    for value in hashes:
        table[_slot(table, value)] = value
    return table


@kernel
def _is_listed(table: Table, data: Bytes) -> bool:
    return _has(table, data, 0, len(data))


@kernel
def _plain(data: Bytes, offsets: Ints) -> tuple[Bytes, Ints]:
    """Keeps each text's letters and digits, in lower case, and ends it with a newline."""
    out, ends, size = np.empty(len(data) + len(offsets), np.uint8), np.zeros_like(offsets), 0
    for row in range(len(offsets) - 1):
        for at in range(offsets[row], offsets[row + 1]):
            out[np.uint64(size)] = _PLAIN[data[np.uint64(at)]]
            size += out[np.uint64(size)] > 0
        out[size], size = _NEWLINE, size + 1
        ends[row + 1] = size
    return out[:size], ends


@inline_kernel
def _may_be_listed(domains: Table, data: Bytes, start: int, stop: int) -> bool:
    """Holds if an ending of the host is listed, or if only tldextract can say what the host is."""
    at = start
    while at < stop and data[at] != _COLON and _PLAIN[data[at]]:
        at += 1
    if not (
        start < at < stop - 2 and data[at] == _COLON and data[at + 1] == data[at + 2] == _SLASH
    ):
        return True
    start = end = at + 3
    while end < stop and data[end] not in _AFTER_A_HOST:
        if data[end] in (_AT, _COLON) or not _SPACE < data[end] < 0x80:
            return True
        end += 1
    for at in range(start, end):
        if (at == start or data[at - 1] == _DOT) and _has(domains, data, at, end):
            return True
    return bool(data[end - 1] == _DOT)


@kernel
def _scan(
    data: Bytes, offsets: Ints, tables: tuple[Table, Table, Table, Table], min_soft_words: int
) -> tuple[Bytes, NDArray[np.bool_]]:
    """Returns the verdicts by URL and by words, and which hosts need a closer look."""
    domains, urls, words, soft_words = tables
    verdicts, doubts = np.zeros(len(offsets) - 1, np.uint8), np.zeros(len(offsets) - 1, np.bool_)
    last_seen_in = np.full(len(soft_words), -1, np.int32)
    for row in range(len(offsets) - 1):
        first, stop, soft = offsets[row], offsets[row + 1], 0
        doubts[row] = len(domains) > 1 and _may_be_listed(domains, data, first, stop)
        if _has(urls, data, first, stop):
            verdicts[row] = _URL
            continue
        for at in range(first, stop + 1 if len(words) + len(soft_words) > 2 else 0):
            if at < stop and _PLAIN[data[np.uint64(at)]]:
                continue
            if first < at:
                value = _hash(data, first, at)
                if words[_slot(words, value)]:
                    verdicts[row] = _WORD
                    break
                slot = _slot(soft_words, value)
                if soft_words[slot] and last_seen_in[slot] != row:
                    last_seen_in[slot], soft = row, soft + 1
            first = at + 1
        if soft >= min_soft_words and not verdicts[row]:
            verdicts[row] = _SOFT_WORDS
    return verdicts, doubts


def _arrays(texts: Texts) -> tuple[Bytes, Ints]:
    data, offsets = buffers(texts)
    return read_only(data), offsets


def _plain_entries(entries: Texts) -> list[bytes]:
    return _plain(*_arrays(entries))[0].tobytes().split()


class Blocklist:
    def __init__(
        self, domains: Texts, urls: Texts, words: Texts, soft_words: Texts, substrings: Texts
    ) -> None:
        words, soft_words = (texts_of(_plain_entries(own)) for own in (words, soft_words))
        first, *others = (_table_of(*_arrays(own)) for own in (domains, urls, words, soft_words))
        self._domains = first
        self._tables: Any = (first, *others)
        patterns = _plain_entries(substrings)
        self._substrings = ahocorasick_rs.BytesAhoCorasick(patterns) if patterns else None

    def verdicts(self, urls: Texts, min_soft_words: int) -> Bytes:
        verdicts, doubts = _scan(*_arrays(urls), self._tables, min_soft_words)
        if self._substrings:
            plain, ends = _plain(*_arrays(urls))
            starts = [at for _, at, _ in self._substrings.find_matches_as_indexes(plain.tobytes())]
            rows = ends.searchsorted(np.array(starts, np.int64), "right") - 1
            verdicts[rows[verdicts[rows] == _PASSES]] = _SUBSTRING
        for row in np.flatnonzero(doubts).tolist():
            host = _split_host(urls[row].as_py().decode())
            for verdict, name in (
                (_SUBDOMAIN, host.fqdn),
                (_DOMAIN, host.top_domain_under_public_suffix),
            ):
                if name and _is_listed(self._domains, np.frombuffer(name.encode(), np.uint8)):
                    verdicts[row] = verdict
        return verdicts
