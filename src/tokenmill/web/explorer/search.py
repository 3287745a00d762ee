"""Searches the text of documents a little at a time, so that a page can show it and stop it."""

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tokenmill.corpus.batch import flags
from tokenmill.corpus.texts import Texts
from tokenmill.manage.documents import GROUP_ROWS
from tokenmill.web.explorer.table import (
    KEY,
    NOT_EXCLUDED,
    Filter,
    Sql,
    VersionTable,
    all_of,
    key_of,
    keys_between,
)

SECONDS = 0.4
MAX_MATCHES = 25
_BEFORE, _AFTER = 80, 200


class Match(NamedTuple):
    key: int
    before: str
    text: str
    after: str


class Searched(NamedTuple):
    matches: list[Match]
    following: int | None  # The key at which to go on, unless it has reached the end.
    share: float


def search(table: VersionTable, wanted: Filter, text: str, start: int) -> Searched:
    """Looks for a text, in any case, from the key `start` on."""
    deadline, pattern = time.monotonic() + SECONDS, re.compile(re.escape(text), re.IGNORECASE)
    numbers, matches = table.files_for(wanted), list[Match]()

    def stopped_after(key: int) -> Searched:
        done = sum(table.sizes[n] for n in numbers if n < key >> 32) + key % (1 << 32) + 1
        return Searched(matches, key + 1, done / sum(table.sizes[n] for n in numbers))

    for keys, texts in _batches(table, numbers, table.matching(wanted), start):
        found = pc.match_substring(texts.view(pa.large_string()), text, ignore_case=True)
        for row in np.flatnonzero(flags(found)).tolist():
            key = int(keys[row])
            # What `redact` hides must not be found either.
            shown = table.shown(table.files[key >> 32].source, texts[row].as_py())
            if match := pattern.search(shown):
                first, last = match.span()
                before = "…" * (first > _BEFORE) + shown[max(0, first - _BEFORE) : first]
                after = shown[last : last + _AFTER] + "…" * (last + _AFTER < len(shown))
                matches.append(Match(key, before, match[0], after))
            if len(matches) == MAX_MATCHES or time.monotonic() > deadline:
                return stopped_after(key)
        if time.monotonic() > deadline:
            return stopped_after(int(keys[-1]))
    return Searched(matches, None, 1)


def _batches(
    table: VersionTable, numbers: list[int], where: Sql, start: int
) -> Iterator[tuple[NDArray[np.int64], Texts]]:
    columns = f'{KEY} AS key, "origin:block", "origin:row", "origin:number"'
    for number in numbers:
        for first in range(max(0, start - key_of(number, 0)), table.sizes[number], GROUP_ROWS):
            span = keys_between(key_of(number, first), key_of(number, first + GROUP_ROWS - 1))
            rows = table.select(columns, all_of([span, where, NOT_EXCLUDED]), "ORDER BY key")
            keys = rows["key"].to_numpy()
            for texts in table.texts(number, rows) if len(rows) else ():
                yield keys[: len(texts)], texts
                keys = keys[len(texts) :]
