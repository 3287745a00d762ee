"""A batch of documents on its way from a reader, through the steps, into a block."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tokenmill.documents.hashes import digests_of
from tokenmill.documents.ledger import EXCERPT_BYTES, DropRecord, Ledger, StepTally
from tokenmill.documents.texts import Texts, buffers, filter_texts

MAX_RECORD_BYTES = 256 << 20
TOO_LARGE = (
    f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit. Split it; "
    "for plain text, set `documents` on the source."
)


class FileOrigin(NamedTuple):
    """The file, or the member of an archive, that a batch comes from."""

    file: int
    member: str | None
    unit: str  # This says what its record numbers count. It is empty if the file is one record.
    detail: str = ""  # An error adds this to the cause of any bad record in it.
    name: str = ""  # This is the file's name in its source.

    def drop(self, record: int, reason: str, cause: str = "", failed_test: str = "") -> DropRecord:
        unit = self.unit or "line"
        return DropRecord(
            reason,
            self.file,
            self.member,
            int(record),
            unit,
            cause,
            self.detail,
            failed_test=failed_test,
        )


class StepEffect(NamedTuple):
    """Some documents that a cleaning step dropped or changed, and the bytes that each lost."""

    step: int
    is_drop: bool
    positions: NDArray[np.int64]
    lost_bytes: NDArray[np.int64]

    def up_to(self, position: int) -> "StepEffect":
        wanted = self.positions <= position
        return self._replace(positions=self.positions[wanted], lost_bytes=self.lost_bytes[wanted])


class DocumentBatch(Struct, frozen=True, dict=True):
    """Consecutive documents, with an account of the records between them.

    Each document, drop and notice has a position in the order of reading. When `max_bytes` ends a
    source in the middle of a batch, the positions tell which drops came before the end.
    """

    origins: Sequence[FileOrigin]
    texts: Texts  # A reader may give null or invalid text, which `CheckTextStep` drops.
    records: NDArray[np.int64]  # These are the lines or rows of the documents, from 1.
    positions: NDArray[np.int64]
    fields: Mapping[str, Sequence[Any]] = {}  # Only the fields that steps ask for are here.
    drops: Sequence[tuple[int, DropRecord]] = ()
    notices: Sequence[tuple[int, str]] = ()
    origin_numbers: NDArray[np.int32] | None = None  # With None, all documents have the first.
    effects: Sequence[StepEffect] = ()
    # The SHA-256 of each text as it was read, once a step has changed it. Other rows have zeros.
    original_hashes: NDArray[np.uint8] | None = None

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def buffers(self) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
        """These are the bytes of all documents, and where each starts and the last ends."""
        return buffers(self.texts)

    @property
    def text_bytes(self) -> int:
        return len(self.buffers[0])

    def origin(self, row: int) -> FileOrigin:
        return self.origins[0 if self.origin_numbers is None else self.origin_numbers[row]]

    def numbered_origins(self) -> NDArray[np.int32]:
        return np.zeros(len(self), np.int32) if self.origin_numbers is None else self.origin_numbers

    def replace(self, **changes: Any) -> "DocumentBatch":
        return structs.replace(self, **changes)

    def before_editing(self, rows: NDArray[np.int64]) -> "DocumentBatch":
        """Fixes the identity of the documents whose text is about to change."""
        if not len(rows):
            return self
        known = self.original_hashes
        hashes = np.zeros((len(self), 32), np.uint8) if known is None else known.copy()
        rows = rows[~hashes[rows].any(axis=1)]
        hashes[rows] = digests_of(self.texts, rows)
        return self.replace(original_hashes=hashes)

    def drop(
        self,
        reasons: Mapping[int, str],
        causes: Mapping[int, str] | None = None,
        failed_tests: Mapping[int, str] | None = None,
        with_excerpts: bool = False,
    ) -> "DocumentBatch":
        """Drops documents, given the reason for each of their rows and the cause for bad ones.

        `failed_tests` may have a sentence on why a row was dropped, which the report shows.
        Those rows can keep an excerpt too.
        """
        if not reasons:
            return self
        causes, failed_tests = causes or {}, failed_tests or {}
        drops = [
            (
                int(self.positions[row]),
                self.origin(row).drop(
                    self.records[row], reason, causes.get(row, ""), failed_tests.get(row, "")
                ),
            )
            for row, reason in reasons.items()
        ]
        for number, row in enumerate(reasons if with_excerpts else ()):
            if row in failed_tests:
                text, (position, drop) = self.texts[row].as_buffer(), drops[number]
                excerpt = text[:EXCERPT_BYTES].to_pybytes().decode(errors="ignore")
                drops[number] = position, structs.replace(drop, excerpt=excerpt, length=len(text))
        kept = np.ones(len(self), bool)
        kept[list(reasons)] = False
        return self.filter(kept).replace(drops=[*self.drops, *drops])

    def up_to(self, position: int, count: int) -> "DocumentBatch":
        """Keeps the first `count` documents, and the drops and notices up to `position`."""
        return self.filter(np.arange(len(self)) < count).replace(
            drops=[drop for drop in self.drops if drop[0] <= position],
            notices=[notice for notice in self.notices if notice[0] <= position],
            effects=[effect.up_to(position) for effect in self.effects],
        )

    def renumbered(self, records_before: int) -> "DocumentBatch":
        """Returns the batch of a part of a file with the numbers that its records have in all."""
        drops = [
            (position, structs.replace(drop, record=drop.record + records_before))
            for position, drop in self.drops
        ]
        return self.replace(records=self.records + records_before, drops=drops)

    def enter_into(self, ledger: Ledger) -> None:
        for drop in self.drops_in_order():
            ledger.add(drop)
        for _, notice in self.notices:
            ledger.notice(notice)
        for step, is_drop, positions, lost_bytes in self.effects:
            counts = (len(positions), 0) if is_drop else (0, len(positions))
            ledger.tally(step, StepTally(*counts, int(lost_bytes.sum())))

    def drops_in_order(self) -> list[DropRecord]:
        return [drop for _, drop in sorted(self.drops, key=lambda item: item[0])]

    def filter(self, kept: NDArray[np.bool_]) -> "DocumentBatch":
        flags = kept.tolist() if self.fields else []
        return self.replace(
            texts=filter_texts(self.texts, kept),
            records=self.records[kept],
            positions=self.positions[kept],
            origin_numbers=None if self.origin_numbers is None else self.origin_numbers[kept],
            original_hashes=None if self.original_hashes is None else self.original_hashes[kept],
            fields={name: list(compress(values, flags)) for name, values in self.fields.items()},
        )
