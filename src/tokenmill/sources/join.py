"""Joins consecutive rows of a file into documents."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import model_validator

from tokenmill.corpus.batch import (
    MAX_RECORD_BYTES,
    TEXT,
    TOO_LARGE,
    DocumentBatch,
    column_of,
    concat_batches,
    is_kept,
    location_of,
    with_columns,
    with_drops,
)
from tokenmill.corpus.fields import field_values
from tokenmill.corpus.ledger import JOINED, Drop
from tokenmill.corpus.texts import Texts, matching_rows, texts_of
from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.settings import Positive, Section, Text, TextOrEmpty

_MAX_RECENT_KEYS = 500_000


class Join(Section):
    """Joins consecutive rows into one document. With no rule, each file is one document."""

    separator: TextOrEmpty = "\n"
    """What to put between the rows."""
    start: Text | None = None
    """A regular expression (RE2) that finds the first row of each document."""
    by: Text | None = None
    """A field whose value is the same on all rows of a document."""
    consecutive: bool = False
    """With by, let a value that comes again later start another document, as a speaker's does."""
    rows: Positive | None = None
    """A fixed number of rows for each document."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if sum(rule is not None for rule in (self.start, self.by, self.rows)) > 1:
            raise ValueError("give only one of start, by and rows")
        if self.consecutive and not self.by:
            raise ValueError("consecutive is for by. Give that, or remove it")
        try:
            self.find_starts(texts_of([b""]))
        except pa.ArrowInvalid as error:
            raise ValueError(f"start: {error}") from None
        return self

    def find_starts(self, texts: Texts) -> set[int]:
        return set(matching_rows(texts, self.start) if self.start else ())


def joined(batches: Iterable[DocumentBatch], rule: Join, file_name: str) -> Iterator[DocumentBatch]:
    """Joins the rows of one file. A document is its first row, and comes once it is complete."""
    joiner = _RowJoiner(rule, file_name)
    yield from map(joiner.add, batches)
    yield from joiner.finish()


@dataclass
class _OpenDocument:
    key: Any
    texts: list[bytes]
    rows: int = 0
    size: int = 0


class _RowJoiner:
    def __init__(self, rule: Join, file_name: str) -> None:
        self._rule, self._separator, self._file_name = rule, rule.separator.encode(), file_name
        self._open: _OpenDocument | None = None
        self._first_row: list[DocumentBatch] = []  # That of the open document, if there is one.
        self._recent_keys: set[int] = set()
        self._older_keys = np.empty(0, np.uint64)  # Sorted, and a tenth the size of a set.

    def add(self, new: DocumentBatch) -> DocumentBatch:
        """Returns the documents that these rows complete, and the rows that are no document."""
        batch, first = concat_batches([*self._first_row, new]), 0
        starts, texts = self._rule.find_starts(batch[TEXT]), batch[TEXT].to_pylist()
        keys = (
            field_values(batch[column_of(self._rule.by)]) if self._rule.by else [None] * len(batch)
        )
        order: list[int] = []
        complete: dict[int, _OpenDocument] = {}
        drops: dict[int, Drop] = {}
        for row, is_usable in enumerate(is_kept(new).tolist(), len(self._first_row)):
            document = self._open
            if not is_usable:
                order.append(row)
                continue
            is_full = document and document.rows == self._rule.rows
            if document and not (row in starts or keys[row] != document.key or is_full):
                drops[len(order)] = Drop(JOINED)
                order.append(row)
            else:
                if document:
                    complete[len(order)] = document
                    order.append(first)
                document, first = _OpenDocument(keys[row], []), row
                if self._rule.by and not self._rule.consecutive:
                    self._require_new_key(batch, row, keys[row])
            self._open = document
            document.rows += 1
            document.size += len(texts[row]) + len(self._separator)
            if document.size <= MAX_RECORD_BYTES:
                document.texts.append(texts[row])
        self._first_row = [batch.take([first])] if self._open else []
        return self._with_documents(batch.take(pa.array(order, pa.int64())), complete, drops)

    def finish(self) -> Iterator[DocumentBatch]:
        if self._open:
            yield self._with_documents(self._first_row[0], {0: self._open}, {})

    def _with_documents(
        self, batch: DocumentBatch, documents: dict[int, _OpenDocument], drops: dict[int, Drop]
    ) -> DocumentBatch:
        texts = [b""] * len(batch)
        for row, document in documents.items():
            if document.size > MAX_RECORD_BYTES:
                drops[row] = TOO_LARGE
            else:
                texts[row] = self._separator.join(document.texts)
        return with_columns(with_drops(batch, drops), {TEXT: texts_of(texts)})

    def _require_new_key(self, batch: DocumentBatch, row: int, key: object) -> None:
        """Refuses a document whose key began an earlier one, since each would be a fragment."""
        digest, older = xxhash.xxh3_64_intdigest(ascii(key).encode()), self._older_keys
        place = older.searchsorted(np.uint64(digest)) if len(older) else 0
        if digest in self._recent_keys or (place < len(older) and int(older[place]) == digest):
            raise InputError(
                f"{location_of(batch, row, self._file_name)}: its value of "
                f"{quoted(self._rule.by or '')} began an earlier document, so the rows are not "
                "grouped, and join would give fragments. Sort them by that field, or set "
                "`join.consecutive: true` to make a document of each run of rows."
            )
        self._recent_keys.add(digest)
        if len(self._recent_keys) == _MAX_RECENT_KEYS:
            recent = np.sort(np.fromiter(self._recent_keys, np.uint64))
            self._older_keys = np.insert(older, older.searchsorted(recent), recent)
            self._recent_keys.clear()
