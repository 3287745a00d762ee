"""Joins consecutive rows of a file into documents."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
import xxhash
from pydantic import model_validator

from tokenmill.display import quoted, record_location
from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE, DocumentBatch
from tokenmill.documents.ledger import BAD, JOINED
from tokenmill.documents.texts import Texts, matching_rows, texts_of
from tokenmill.errors import InputError
from tokenmill.settings import Positive, Section, Text, TextOrEmpty
from tokenmill.steps.step import Step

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


class JoinStep(Step):
    spans_batches = True

    join: Join | None = None
    """Join consecutive rows into documents."""

    def wanted_fields(self) -> list[str]:
        return [self.join.by] if self.join and self.join.by else []

    def run(self, batches: Iterable[DocumentBatch]) -> Iterator[DocumentBatch]:
        assert self.join
        joiner, batch = _RowJoiner(self.join), None
        for batch in batches:
            yield joiner.add(batch)
        if batch is not None:
            yield joiner.finish(batch)


class _OpenDocument:
    """A document that may get more rows. It has the number and the fields of its first row."""

    def __init__(self, batch: DocumentBatch, row: int) -> None:
        self.record = batch.records[row]
        self.fields: dict[str, Any] = {name: values[row] for name, values in batch.fields.items()}
        self.texts: list[bytes] = []
        self.rows = self.size = 0
        self.position = sys.maxsize  # Once it is complete, it stands where the next one starts.


class _RowJoiner:
    def __init__(self, rule: Join) -> None:
        self._rule, self._separator = rule, rule.separator.encode()
        self._open: _OpenDocument | None = None
        self._recent_keys: set[int] = set()
        self._older_keys = np.empty(0, np.uint64)  # Sorted, and a tenth the size of a set.

    def add(self, batch: DocumentBatch) -> DocumentBatch:
        """Returns the documents that this batch completes. Their later rows count as joined."""
        complete, drops = [], list(batch.drops)
        starts = self._rule.find_starts(batch.texts)
        for row, text in enumerate(batch.texts.to_pylist()):
            if self._open and not (row in starts or self._ends_before(self._open, batch, row)):
                drop = batch.origin(row).drop(batch.records[row], JOINED)
                drops.append((batch.positions[row], drop))
            else:
                if self._open:
                    self._open.position = batch.positions[row]
                    complete.append(self._open)
                self._open = _OpenDocument(batch, row)
                if self._rule.by and not self._rule.consecutive:
                    self._require_new_key(batch, row, self._rule.by)
            self._open.rows += 1
            self._open.size += len(text) + len(self._separator)
            if self._open.size <= MAX_RECORD_BYTES:
                self._open.texts.append(text)
        return self._with_documents(batch.replace(drops=drops), complete)

    def finish(self, last: DocumentBatch) -> DocumentBatch:
        """Returns the document that the end of the file completes."""
        complete = [self._open] if self._open else []
        return self._with_documents(last.replace(drops=(), notices=()), complete)

    def _require_new_key(self, batch: DocumentBatch, row: int, field: str) -> None:
        """Refuses a document whose key began an earlier one, since each would be a fragment."""
        digest = xxhash.xxh3_64_intdigest(ascii(batch.fields[field][row]).encode())
        older = self._older_keys
        place = older.searchsorted(np.uint64(digest)) if len(older) else 0
        if digest in self._recent_keys or (place < len(older) and int(older[place]) == digest):
            origin = batch.origin(row)
            where = record_location(origin.name, origin.member, batch.records[row], origin.unit)
            raise InputError(
                f"{where}: its value of {quoted(field)} began an earlier document, so the rows are "
                "not grouped, and join would give fragments. Sort them by that field, or set "
                "`join.consecutive: true` to make a document of each run of rows."
            )
        self._recent_keys.add(digest)
        if len(self._recent_keys) == _MAX_RECENT_KEYS:
            recent = np.sort(np.fromiter(self._recent_keys, np.uint64))
            self._older_keys = np.insert(older, older.searchsorted(recent), recent)
            self._recent_keys.clear()

    def _ends_before(self, document: _OpenDocument, batch: DocumentBatch, row: int) -> bool:
        if by := self._rule.by:
            return bool(batch.fields[by][row] != document.fields[by])
        return document.rows == self._rule.rows

    def _with_documents(self, batch: DocumentBatch, found: list[_OpenDocument]) -> DocumentBatch:
        too_large = [row for row, document in enumerate(found) if document.size > MAX_RECORD_BYTES]
        joined = batch.replace(
            texts=texts_of([self._separator.join(document.texts) for document in found]),
            records=np.array([document.record for document in found], np.int64),
            positions=np.array([document.position for document in found], np.int64),
            fields={name: [document.fields[name] for document in found] for name in batch.fields},
        )
        return joined.drop(dict.fromkeys(too_large, BAD), dict.fromkeys(too_large, TOO_LARGE))
