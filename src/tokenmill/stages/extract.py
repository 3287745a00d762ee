"""extract: reads raw files into blocks of documents, and accounts for the other records."""

from collections.abc import Iterator
from contextlib import closing
from typing import BinaryIO, NamedTuple

from tokenmill import progress
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.ledger import BAD, DropRecord, Ledger
from tokenmill.errors import InputError
from tokenmill.jobs.job import Job, describe_files, group_by_content
from tokenmill.readers.stream import ByteStream
from tokenmill.recipe import Recipe
from tokenmill.sources.corpus import Corpus, ExtractedFiles, ExtractResult, RawFile, SourceCursor
from tokenmill.sources.model import DocumentSettings
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.reading import DocumentReader, describe_bad_record
from tokenmill.store.blocks import BlockWriter
from tokenmill.store.store import Blob, Store
from tokenmill.threads import prefetch_map

_JOB_BYTES = 8 << 20
_REJECTS_IN_A_BLOB = 50_000


class ExtractJob(Job[ExtractResult], frozen=True):
    stage = "extract"
    revision = 3
    unkeyed = ("most_bad_records",)

    files: list[RawFile]
    settings: DocumentSettings
    unpack: bool
    budget: int | None  # This much is left of the source's max_bytes.
    is_evaluation: bool
    most_bad_records: int | None  # With more than this the build must fail, so the job stops early.

    def describe(self) -> str:
        return describe_files([file.name for file in self.files])

    def input_bytes(self) -> int:
        return sum(file.blob.size for file in self.files)

    def run(self, store: Store) -> ExtractResult:
        extractor = _Extractor(self, store)
        concurrency = min(len(self.files), store.io_concurrency)
        opened = prefetch_map(store.open, [file.blob for file in self.files], concurrency)
        for number, content in enumerate(opened):
            with content:
                extractor.read_file(content, number)
            if extractor.is_full:
                return extractor.result(number + 1)
        return extractor.result(len(self.files))


class SourceExtraction(NamedTuple):
    """One source's part of a wave."""

    cursor: SourceCursor
    jobs: list[ExtractJob]


def plan_extract(recipe: Recipe, cursor: SourceCursor, files: list[RawFile]) -> SourceExtraction:
    listing, allowed = cursor.listing, recipe.max_bad_records
    settings, unpack = listing.document_settings(), listing.unpacks_archives()
    most_bad_records = allowed if isinstance(allowed, int) else None
    jobs = [
        ExtractJob(group, settings, unpack, cursor.budget, listing.is_evaluation, most_bad_records)
        for group in group_by_content(((file, file.blob) for file in files), _JOB_BYTES)
    ]
    return SourceExtraction(cursor, jobs)


def collect_extracted(wave: list[SourceExtraction], results: list[ExtractResult]) -> None:
    """Moves each source's cursor on, given the results of the wave's jobs in order."""
    remaining = iter(results)
    for cursor, jobs in wave:
        cursor.advance([ExtractedFiles(job.files, next(remaining)) for job in jobs])


def reading_warnings(corpus: Corpus) -> Iterator[str]:
    """Yields the guesses that reading took, and refuses those that contradict each other."""
    for source in (*corpus.sources(), *corpus.sources(evaluation=True)):
        source.notes.require_one_text_field(source.name)
        settings, names = source.listing.source, [file.name for file in source.files]
        goes_to_train = not source.listing.is_evaluation and settings.split in (None, "train")
        yield from source.notes.describe(settings, names.__getitem__, goes_to_train)


def too_many_bad_records(
    source: str, file: RawFile, drop: DropRecord, count: int, allowed: object
) -> InputError:
    remedy = "To skip such records, set max_bad_records."
    if allowed != 0:
        remedy = f"That is one of at least {count:,} bad records, and max_bad_records is {allowed}."
    return InputError(describe_bad_record(source, file.name, file.url, drop, remedy))


class _Extractor:
    """The state of one job: its blocks, its ledger, and what is left of its budget."""

    def __init__(self, job: ExtractJob, store: Store) -> None:
        self._job, self._store, self._budget = job, store, job.budget
        self._writer, self._ledger, self._notes = BlockWriter(store), Ledger(), ReadingNotes()
        self._reader = DocumentReader(job.settings, job.unpack, self._notes)
        self._rejects: list[DropRecord] = []
        self._reject_blobs: list[Blob] = []
        self.is_full = False

    def read_file(self, content: BinaryIO, number: int) -> None:
        file, stream, reported = self._job.files[number], ByteStream.from_file(content), 0
        with closing(
            self._reader.read(stream, file.name, file.url, file.blob.size, number)
        ) as parts:
            for batch in (batch for part in parts for batch in part.batches):
                self._add(self._within_budget(batch))
                if self.is_full:
                    break
                progress.advance(max(0, content.tell() - reported))
                reported = max(reported, content.tell())
        progress.advance(file.blob.size - reported)

    def _within_budget(self, batch: DocumentBatch) -> DocumentBatch:
        """Cuts a batch at the document that uses up the budget, which stays if it fits exactly."""
        if self._budget is None:
            return batch
        if batch.text_bytes < self._budget:
            self._budget -= batch.text_bytes
            return batch
        self.is_full = True
        ends = batch.buffers[1][1:]
        last = int(ends.searchsorted(self._budget))
        return batch.up_to(batch.positions[last], int(ends.searchsorted(self._budget, "right")))

    def _add(self, batch: DocumentBatch) -> None:
        for drop in batch.drops_in_order():
            self._ledger.add(drop)
            if drop.reason == BAD:
                self._reject(drop)
        for _, notice in batch.notices:
            self._ledger.notice(notice)
        self._writer.add(batch)

    def _reject(self, drop: DropRecord) -> None:
        source, file = self._job.settings.label, self._job.files[drop.file]
        if self._job.is_evaluation:
            reason = (
                "This is evaluation data, of which no record may be skipped, since its copies in "
                "train would go unnoticed."
            )
            raise InputError(describe_bad_record(source, file.name, file.url, drop, reason))
        count, allowed = self._ledger.dropped[BAD], self._job.most_bad_records
        if allowed is not None and count > allowed:
            raise too_many_bad_records(source, file, drop, count, allowed)
        self._rejects.append(drop)
        if len(self._rejects) == _REJECTS_IN_A_BLOB:
            self._save_rejects()

    def _save_rejects(self) -> None:
        if self._rejects:
            self._reject_blobs.append(self._store.put_record(self._rejects))
            self._rejects = []

    def result(self, files_reached: int) -> ExtractResult:
        self._writer.flush()
        self._save_rejects()
        blocks, rejects = self._writer.blocks, self._reject_blobs
        return ExtractResult(
            blocks, files_reached, self.is_full, self._ledger, self._notes, rejects
        )
