"""Drops text that is null, too large or not UTF-8. The steps after this one can rely on that."""

from typing import Self

from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE, DocumentBatch
from tokenmill.documents.ledger import BAD
from tokenmill.documents.texts import is_utf8
from tokenmill.readers.spec import ReadSettings
from tokenmill.steps.step import Step


class CheckTextStep(Step):
    _undecodable_cause: str = ""

    @classmethod
    def for_source(cls, source: ReadSettings) -> Self:
        step = cls()
        step._undecodable_cause = source.undecodable_cause()
        return step

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        texts = batch.texts
        if texts.null_count or batch.text_bytes > MAX_RECORD_BYTES or not is_utf8(texts):
            return self._check_each(batch)
        return batch

    def _check_each(self, batch: DocumentBatch) -> DocumentBatch:
        reasons, causes, records = {}, {}, batch.records.copy()
        for row, text in enumerate(batch.texts.to_pylist()):
            if text is None:
                reasons[row] = "empty"
            elif len(text) > MAX_RECORD_BYTES:
                reasons[row], causes[row] = BAD, TOO_LARGE
            elif line := _first_invalid_line(text):
                reasons[row], causes[row] = BAD, self._undecodable_cause
                if not batch.origin(row).unit:  # The file is one record, so the line says more.
                    records[row] = line
        return batch.replace(records=records).drop(reasons, causes)


def _first_invalid_line(text: bytes) -> int | None:
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return text.count(b"\n", 0, error.start) + 1
    return None
