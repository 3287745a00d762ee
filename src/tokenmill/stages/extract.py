"""extract: reads raw files into blocks of documents, and accounts for the other records."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing

from msgspec.structs import asdict, replace

from tokenmill import progress
from tokenmill.cleaning.running import ReadyStep, fields_wanted_by, run_cleaning
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import ID
from tokenmill.documents.ledger import BAD, DropRecord, Ledger
from tokenmill.errors import InputError
from tokenmill.jobs.job import Job, describe_files, group_by_content
from tokenmill.jobs.runner import MapJobs
from tokenmill.readers.parts import FilePart
from tokenmill.readers.stream import ByteStream
from tokenmill.recipe import Recipe
from tokenmill.sources.corpus import Corpus, ExtractedFiles, ExtractResult, SourceCursor
from tokenmill.sources.model import DocumentSettings, KeyedSettings
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.raw import RawFile, open_raw_files
from tokenmill.sources.reading import DocumentReader, FileDocuments, describe_bad_record
from tokenmill.stages.clean import clean_wave, stored_fields
from tokenmill.store.blocks import BlockWriter
from tokenmill.store.store import Blob, Store

PART_BYTES = 128 << 20
_JOB_BYTES = 8 << 20
_REJECTS_IN_A_BLOB = 50_000


class ExtractJob(Job[ExtractResult], frozen=True):
    stage = "extract"
    revision = 4
    unkeyed = ("most_bad_records",)

    files: list[RawFile]
    settings: KeyedSettings
    unpack: bool
    budget: int | None  # This much is left of the source's max_bytes.
    is_evaluation: bool
    most_bad_records: int | None  # With more than this the build must fail, so the job stops early.
    kept_fields: list[str]  # The blocks hold these.
    steps: list[ReadyStep]  # Only with a budget does this job itself run the cleaning steps.

    def describe(self) -> str:
        return describe_files([file.name for file in self.files])

    def input_bytes(self) -> int:
        return sum(file.blob.size for file in self.files)

    def input_paths(self) -> Iterable[str]:
        return {(file.packed.pack if file.packed else file.blob).path for file in self.files}

    def run(self, store: Store) -> ExtractResult:
        return _Extractor(self, store).read()


class SplitFileJob(Job[list[FilePart]], frozen=True):
    """Finds where a large file can be cut, so that several tasks read it."""

    stage = "extract"

    file: RawFile
    settings: DocumentSettings
    part_bytes: int
    fields: list[str]

    def describe(self) -> str:
        return f"split {self.file.name}"

    def run(self, store: Store) -> list[FilePart]:
        assert self.file.chunks
        reader = DocumentReader(self.settings, True, ReadingNotes(), self.fields)
        with store.open_chunked(self.file.blob, self.file.chunks) as content:
            return reader.split(content, self.file.name, self.part_bytes)


class ExtractPartJob(ExtractJob, frozen=True):
    """Reads one part of its only file."""

    part: FilePart

    def describe(self) -> str:
        return f"{self.files[0].name}, from record {self.part.records_before + 1:,}"

    def input_bytes(self) -> int:
        return self.part.size

    def run(self, store: Store) -> ExtractResult:
        try:
            return _Extractor(self, store, self.part).read()
        except InputError:
            # An earlier part may have a fault too, and the error must not depend on which task
            # comes first. Reading from the start stops at the file's first fault.
            _Extractor(self, store).read()
            raise


def _fields_to_read(job: ExtractJob) -> list[str]:
    return [name for name in job.kept_fields if name != ID] + fields_wanted_by(job.steps)


def extract_wave(
    recipe: Recipe, cursors: list[SourceCursor], fetched: list[list[RawFile]], map_jobs: MapJobs
) -> None:
    """Reads the files that were fetched for each source, and moves its cursor past them."""
    wave = [_plan_source(recipe, *pair) for pair in zip(cursors, fetched, strict=True)]
    pieces = _in_parts([job for jobs in wave for job in jobs], map_jobs)
    results = iter(_results([piece for job_pieces in pieces for piece in job_pieces], map_jobs))
    counts = iter(map(len, pieces))
    extracted: list[list[ExtractedFiles]] = [[] for _ in wave]
    for done, jobs in zip(extracted, wave, strict=True):
        for job in jobs:
            parts = list(itertools.islice(results, next(counts)))
            whole = ExtractResult.of_parts(parts) if len(parts) > 1 else parts[0]
            done.append(ExtractedFiles(job.files, whole))
    for cursor, done in zip(cursors, clean_wave(cursors, extracted, map_jobs), strict=True):
        cursor.advance(done)


def _results(jobs: list[ExtractJob], map_jobs: MapJobs) -> list[ExtractResult]:
    """Runs the jobs, and once more those whose cached text came from other packages' versions."""
    results = map_jobs(jobs)
    stale = {
        number: replace(job, settings=settings)
        for number, job in enumerate(jobs)
        if (settings := job.settings.renewed(results[number].notes.packages))
    }
    for number, result in zip(stale, map_jobs(list(stale.values())), strict=True):
        results[number] = result
    return results


def _plan_source(recipe: Recipe, cursor: SourceCursor, files: list[RawFile]) -> list[ExtractJob]:
    listing, allowed = cursor.listing, recipe.max_bad_records
    settings, unpack = listing.document_settings(), listing.unpacks_archives()
    most_bad_records = allowed if isinstance(allowed, int) else None
    limits = cursor.budget, listing.is_evaluation, most_bad_records
    # max_bytes counts the text that the steps leave, so reading must see what they do.
    now, later = ([], listing.steps) if cursor.budget is None else (list(listing.steps), [])
    return [
        ExtractJob(group, settings, unpack, *limits, stored_fields(settings, later), now)
        for group in group_by_content(((file, file.blob) for file in files), _JOB_BYTES)
    ]


def _in_parts(jobs: list[ExtractJob], map_jobs: MapJobs) -> list[Sequence[ExtractJob]]:
    """Returns for each job the jobs of its file's parts, or else the job itself."""
    large = {
        number: SplitFileJob(job.files[0], job.settings, PART_BYTES, _fields_to_read(job))
        for number, job in enumerate(jobs)
        if len(job.files) == 1 and job.files[0].chunks and job.input_bytes() > PART_BYTES // 2
        if job.budget is None  # Only reading from the start shows where max_bytes ends.
    }
    pieces: list[Sequence[ExtractJob]] = [[job] for job in jobs]
    for number, parts in zip(large, map_jobs(list(large.values())), strict=True):
        if len(parts) > 1:
            pieces[number] = [ExtractPartJob(**asdict(jobs[number]), part=part) for part in parts]
    return pieces


def reading_warnings(corpus: Corpus) -> Iterator[str]:
    """Yields what reading chose."""
    for source in (*corpus.sources(), *corpus.sources(evaluation=True)):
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

    def __init__(self, job: ExtractJob, store: Store, part: FilePart | None = None) -> None:
        self._job, self._store, self._part, self._budget = job, store, part, job.budget
        self._writer, self._ledger, self._notes = (
            BlockWriter(store, job.kept_fields),
            Ledger(),
            ReadingNotes(),
        )
        self._reader = DocumentReader(job.settings, job.unpack, self._notes, _fields_to_read(job))
        self._rejects: list[DropRecord] = []
        self._reject_blobs: list[Blob] = []
        self._is_full, self._files_reached, self._bad_records = False, 0, 0

    def read(self) -> ExtractResult:
        with closing(self._writer), closing(self._read_files()) as files:
            # With a budget, no file may be looked at beyond the one in which that ends.
            batches = self._reader.documents(files, merge=self._budget is None)
            for batch in run_cleaning(self._job.steps, batches):
                self._add(self._within_budget(batch))
                if self._is_full:
                    break
            blocks = self._writer.finish()
        self._save_rejects()
        accounts = self._ledger, self._notes, self._reject_blobs
        return ExtractResult(blocks, self._files_reached, self._is_full, *accounts)

    def _read_files(self) -> Generator[FileDocuments, None, None]:
        files, part = self._job.files, self._part
        for number, content in enumerate(open_raw_files(self._store, files)):
            file, self._files_reached = files[number], number + 1
            stream, size = ByteStream.from_file(content), file.blob.size
            with content:
                yield from self._reader.read(stream, file.name, file.url, size, number, part)
            if not file.chunks:  # A file with chunks reports each as it is read.
                progress.advance(size)

    def _within_budget(self, batch: DocumentBatch) -> DocumentBatch:
        """Cuts a batch at the document that uses up the budget, which stays if it fits exactly."""
        if self._budget is None:
            return batch
        if batch.text_bytes < self._budget:
            self._budget -= batch.text_bytes
            return batch
        self._is_full = True
        ends = batch.buffers[1][1:]
        last = int(ends.searchsorted(self._budget))
        return batch.up_to(batch.positions[last], int(ends.searchsorted(self._budget, "right")))

    def _add(self, batch: DocumentBatch) -> None:
        for drop in batch.drops_in_order():
            if drop.reason == BAD:
                self._reject(drop)
        batch.enter_into(self._ledger)
        self._writer.add(batch)

    def _reject(self, drop: DropRecord) -> None:
        source, file = self._job.settings.label, self._job.files[drop.file]
        if self._job.is_evaluation:
            reason = (
                "This is evaluation data, of which no record may be skipped, since its copies in "
                "train would go unnoticed."
            )
            raise InputError(describe_bad_record(source, file.name, file.url, drop, reason))
        self._bad_records += 1
        count, allowed = self._bad_records, self._job.most_bad_records
        if allowed is not None and count > allowed:
            raise too_many_bad_records(source, file, drop, count, allowed)
        self._rejects.append(drop)
        if len(self._rejects) == _REJECTS_IN_A_BLOB:
            self._save_rejects()

    def _save_rejects(self) -> None:
        if self._rejects:
            self._reject_blobs.append(self._store.put_record(self._rejects))
            self._rejects = []
