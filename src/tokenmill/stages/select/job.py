"""The one job that sees every document's hash, and gives the verdicts."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill import progress, storage
from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Rows, read_members, read_rows, read_texts
from tokenmill.stages.extract import Part
from tokenmill.stages.extract.job import EXAMPLES_OF_A_REASON
from tokenmill.stages.select.copies import Partitions
from tokenmill.stages.select.overlap import Hits, read_hits
from tokenmill.stages.select.verdicts import (
    CONTAMINATED,
    DUPLICATE,
    FIRST_REASON,
    REASONS,
    TRAIN,
    Rules,
    Verdicts,
    first_verdicts,
)
from tokenmill.storage.retry import with_retries
from tokenmill.threads import prefetch_map

_EXCERPT_BYTES = 240


class Sample(Struct, frozen=True):
    source: int
    reason: str
    file: int
    member: str | None
    record: int
    text: str
    evaluation_file: int | None


class Selection(Struct, frozen=True):
    verdicts: list[Blob]  # for each part
    present: list[list[int]]  # for each part, the splits that have a document in it
    documents: list[int]  # for each split
    sizes: list[int]
    dropped: list[dict[str, int]]  # for each source
    counted: list[dict[str, int]]
    overlaps: dict[int, int]  # train documents, by evaluation file
    samples: list[Sample]


def judge(store: str, parts: list[Part], hits: list[Blob | None], rules: Rules) -> Selection:
    def in_scratch_folder() -> Selection:
        with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
            court = _Court(store, parts, rules, folder)
            court.judge_alone(hits)
            court.judge_copies()
            return court.record()

    return with_retries("write to", tempfile.gettempdir(), in_scratch_folder)


class _Court:
    """The verdicts of the whole corpus lie in a mapped file, so memory does not grow with it."""

    def __init__(self, store: str, parts: list[Part], rules: Rules, folder: str) -> None:
        self._store, self._parts, self._rules = store, parts, rules
        self._starts = np.cumsum([0, *(part.block.count for part in parts)])
        total = int(self._starts[-1])
        self._verdicts = np.memmap(os.path.join(folder, "verdicts"), np.uint8, "w+", shape=total)
        self._partitions = Partitions(folder, total)
        self._counted: list[Counter[str]] = [Counter() for _ in rules.lengths]
        self._overlaps: Counter[int] = Counter()
        self._samples: list[Sample] = []
        self._sampled: Counter[tuple[object, ...]] = Counter()

    def _each_part(self) -> Iterator[tuple[int, Part, Rows, Verdicts]]:
        width = storage.io_concurrency(self._store)
        tables = prefetch_map(lambda part: read_rows(self._store, part.block), self._parts, width)
        for number, (part, rows) in enumerate(zip(self._parts, tables, strict=True)):
            yield (
                number,
                part,
                rows,
                self._verdicts[self._starts[number] : self._starts[number + 1]],
            )
            progress.advance(part.block.size // 2)

    def judge_alone(self, hits: list[Blob | None]) -> None:
        for number, part, rows, verdicts in self._each_part():
            verdicts[:] = first_verdicts(part, rows, self._rules)
            if found := hits[number]:
                self._contaminate(part, rows, verdicts, read_hits(self._store, found))
            kept = np.flatnonzero(verdicts < FIRST_REASON)
            numbers = kept + self._starts[number]
            self._partitions.add(rows.hashes[kept], numbers, verdicts[kept] == TRAIN)

    def _contaminate(self, part: Part, rows: Rows, verdicts: Verdicts, hits: Hits) -> None:
        hits = Hits(*(column[verdicts[hits.rows] == TRAIN] for column in hits))
        self._overlaps.update(hits.files.tolist())
        for row, file, place in zip(*(column.tolist() for column in hits), strict=True):
            self._sample(part, rows, row, "contaminated", file, place)
        if self._rules.drop_contaminated:
            verdicts[hits.rows] = CONTAMINATED
        else:
            self._counted[part.source]["contaminated"] += len(np.unique(hits.rows))

    def judge_copies(self) -> None:
        for copies in self._partitions.copies():
            if self._rules.dedup:
                self._verdicts[copies.later] = DUPLICATE
            else:
                self._count("copies", copies.later)
                self._count("also_in_train", copies.leaked)

    def _count(self, what: str, documents: NDArray[np.int64]) -> None:
        parts = np.searchsorted(self._starts, documents, "right") - 1
        sources = np.array([part.source for part in self._parts])[parts]
        for source, count in enumerate(np.bincount(sources).tolist()):
            self._counted[source][what] += count

    def _sample(
        self, part: Part, rows: Rows, row: int, reason: str, file: int | None = None, at: int = 0
    ) -> None:
        self._sampled[part.source, reason, file] += 1
        if self._sampled[part.source, reason, file] <= EXAMPLES_OF_A_REASON:
            text = read_texts(self._store, part.block)[row].as_buffer()[at : at + _EXCERPT_BYTES]
            origin = part.first_file + int(rows.files[row])
            member, record = (
                read_members(self._store, part.block, rows)[row],
                int(rows.records[row]),
            )
            excerpt = text.to_pybytes().decode(errors="ignore")
            self._samples.append(Sample(part.source, reason, origin, member, record, excerpt, file))

    def record(self) -> Selection:
        splits = len(self._rules.splits)
        documents, sizes = np.zeros(splits, np.int64), np.zeros(splits, np.int64)
        dropped: list[Counter[str]] = [Counter() for _ in self._rules.lengths]
        present = []

        def tallied() -> Iterator[bytes]:
            for _, part, rows, verdicts in self._each_part():
                counts = np.bincount(verdicts, minlength=256)
                documents[:] += counts[:splits]
                sizes[:] += np.bincount(verdicts, rows.lengths, 256)[:splits].astype(np.int64)
                present.append(np.flatnonzero(counts[:splits]).tolist())
                for code, reason in REASONS.items():
                    dropped[part.source][reason] += int(counts[code])
                    if code != CONTAMINATED:  # those are sampled with the words that they share
                        for row in np.flatnonzero(verdicts == code)[:EXAMPLES_OF_A_REASON]:
                            self._sample(part, rows, int(row), reason)
                yield verdicts.tobytes()

        width = storage.io_concurrency(self._store)
        written = list(prefetch_map(lambda data: blobs.put(self._store, data), tallied(), width))
        return Selection(
            written,
            present,
            documents.tolist(),
            sizes.tolist(),
            [dict(+counts) for counts in dropped],
            [dict(+counts) for counts in self._counted],
            dict(self._overlaps),
            self._samples,
        )
