"""extract: reads raw files into blocks, and runs each source's steps on those.

Reading is keyed by the files and by `DocumentSettings`, and for pages by `block_urls`. It takes
along the fields that the steps need now, and a field that is needed later is added to the same
blocks. With `max_bytes` it stops early, and a build that needs more reads on from there.
"""

import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import TypeVar

from msgspec import Struct, structs
from msgspec.structs import replace

from tokenmill import progress
from tokenmill.corpus.batch import (
    ORIGIN,
    TEXT,
    DocumentBatch,
    column_of,
    concat_batches,
    drop_record,
    fields_among,
    flags,
    rows_dropped_as,
)
from tokenmill.corpus.blocks import AccountedBlock, Block, BlockWriter, Columns, put_fields
from tokenmill.corpus.job import Job, describe_files, hashed
from tokenmill.corpus.ledger import BAD, UNREAD
from tokenmill.corpus.store import Store
from tokenmill.corpus.texts import buffers
from tokenmill.display import byte_size, counted
from tokenmill.errors import InputError
from tokenmill.pipeline.accounts import Tolerance, require_few_bad_records
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.fetch import fetch, fetch_listed, list_corpus
from tokenmill.sources import filenames
from tokenmill.sources.corpus import Corpus, Piece, ReadBlock, SourceCursor
from tokenmill.sources.dolma import ID_FIELD, SideFile, columns_beside, own_fields
from tokenmill.sources.formats.html import is_installed
from tokenmill.sources.formats.reader import FilePart
from tokenmill.sources.formats.stream import ByteStream
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.raw import RawFile, open_chunked, open_raw_files
from tokenmill.sources.reading import DocumentReader, FileRecords
from tokenmill.sources.records import DocumentSettings
from tokenmill.steps.listed import require_attributes
from tokenmill.steps.running import ReadyStep, StepsJob
from tokenmill.steps.where import Where

PART_BYTES = 128 << 20


class Reading(Struct, frozen=True):
    """All that decides the rows of some blocks."""

    files: list[RawFile]
    settings: DocumentSettings
    where: Where | None  # Only with `join`, which needs the rows that are left.
    unpack: bool
    part: FilePart | None
    skipped: int  # The rows that earlier jobs have given.
    blocklists: list[ReadyStep]

    def fingerprint(self) -> object:
        """In code, a file's name gives fields."""
        names = [file.name for file in self.files if self.settings.format == "code"]
        return hashed(structs.astuple(self)), names

    @property
    def size(self) -> int:
        return self.part.size if self.part else sum(file.blob.size for file in self.files)

    def batches(self, store: Store, reader: DocumentReader) -> Generator[DocumentBatch, None, None]:
        to_skip = self.skipped
        with closing(self._files(store, reader)) as files:
            for batch in reader.batches(files):
                if to_skip < len(batch):
                    yield batch[to_skip:]
                to_skip = max(0, to_skip - len(batch))

    def _files(self, store: Store, reader: DocumentReader) -> Generator[FileRecords, None, None]:
        for number, content in enumerate(open_raw_files(store, self.files)):
            file, stream = self.files[number], ByteStream.from_file(content)
            with content:
                yield from reader.read(
                    stream, file.name, file.url, file.blob.size, number, self.part
                )
            if not file.chunks:  # A file with chunks reports each as it is read.
                progress.advance(file.blob.size)


J = TypeVar("J", covariant=True)


class _ReadingJob(Job[J], frozen=True):
    stage = "extract"

    reading: Reading
    fields: list[str]

    def describe(self) -> str:
        names, part = [file.name for file in self.reading.files], self.reading.part
        return describe_files(names) + (
            f", from record {part.records_before + 1:,}" if part else ""
        )

    def input_bytes(self) -> int:
        return self.reading.size

    def holds_gil(self) -> bool:
        settings, names = self.reading.settings, (file.name for file in self.reading.files)
        is_web = any(filenames.holds_pages(n) or filenames.is_web_page(n) for n in names)
        return bool(is_web or settings.html or settings.format == "warc" or settings.text_maker())

    def input_paths(self) -> Iterable[str]:
        return {
            (file.packed.pack if file.packed else file.blob).path for file in self.reading.files
        }

    def _reader(self, skipped: float) -> DocumentReader:
        how = self.reading
        return DocumentReader(
            how.settings, how.unpack, self.fields, how.where, skipped, how.blocklists
        )


class ExtractResult(Struct, frozen=True):
    blocks: list[AccountedBlock]
    notes: ReadingNotes
    is_complete: bool


class ExtractJob(_ReadingJob[ExtractResult], frozen=True):
    kind = "extract"
    activity = "Reading files"
    # These only say how much is stored now, or how soon a build fails that must fail anyway.
    unkeyed = ("fields", "text_wanted", "tolerance")

    text_wanted: int | None
    tolerance: Tolerance

    def run(self, store: Store) -> ExtractResult:
        try:
            return self._read(store)
        except InputError:
            # An earlier part may have a fault too, and the error must not depend on which task
            # comes first. Reading from the start stops at the file's first fault.
            if self.reading.part and self.text_wanted is None:
                replace(self, reading=replace(self.reading, part=None, skipped=0))._read(store)
            raise

    def _read(self, store: Store) -> ExtractResult:
        reader = self._reader(self.reading.skipped)
        rows = size = bad_records = 0
        is_complete = False
        with (
            closing(BlockWriter(store)) as writer,
            closing(self.reading.batches(store, reader)) as read,
        ):
            try:
                for batch in read:
                    writer.add(batch)
                    rows, size = rows + len(batch), size + len(buffers(batch[TEXT])[0])
                    bad_records = self._count_bad_records(batch, bad_records)
                    if size >= (self.text_wanted or math.inf) and not reader.is_at_the_end:
                        break
                else:
                    is_complete = True
            except InputError:  # max_bytes may end before the fault. If not, reading on meets it.
                if self.text_wanted is None or not rows:
                    raise
            return ExtractResult(writer.finish(), reader.notes, is_complete)

    def _count_bad_records(self, batch: DocumentBatch, count: int) -> int:
        """Adds a batch's bad records to a count, and raises once the build is sure to fail."""
        tolerance, rows = self.tolerance, rows_dropped_as(batch, BAD, UNREAD)
        if tolerance.may_be_filtered:
            rows = rows[flags(batch["is_unparsed"])[rows]]
        limit = tolerance.allowed if isinstance(tolerance.allowed, int) else math.inf
        for row in rows.tolist():
            drop, count = drop_record(batch, row), count + 1
            source, file = self.reading.settings.label, self.reading.files[drop.file]
            if error := tolerance.error_for(source, file, drop, count, limit):
                raise error
        return count


class ReadFieldsJob(_ReadingJob[list[list[Columns]]], frozen=True):
    """Gives blocks some more fields. It extracts no page, and stores no text."""

    kind = "fields"
    activity = "Reading fields"

    rows: list[int]  # Of each block.

    def run(self, store: Store) -> list[list[Columns]]:
        names, found = list(map(column_of, self.fields)), []
        with closing(self.reading.batches(store, self._reader(math.inf))) as read:
            parts: list[DocumentBatch] = []
            for rows in self.rows:
                while sum(map(len, parts)) < rows:
                    parts.append(next(read).select(names))
                surplus = sum(map(len, parts)) - rows
                last, cut = parts.pop(), -surplus or None
                found.append(put_fields(store, concat_batches([*parts, last[:cut]])))
                parts = [last[cut:]] if surplus else []
        return found


class AttributeFilesJob(Job[list[Columns]], frozen=True):
    """Gives blocks the fields that Dolma keeps in files of their own."""

    stage = "extract"
    kind = "attribute files"
    activity = "Reading attributes"
    unkeyed = ("source",)

    blocks: list[Block]
    files: list[RawFile]  # One for each file of documents.
    names: list[str]
    source: str

    def describe(self) -> str:
        return describe_files([file.name for file in self.files])

    def run(self, store: Store) -> list[Columns]:
        @contextmanager
        def open_file(number: int) -> Iterator[SideFile]:
            file = self.files[number]
            with next(open_raw_files(store, [file])) as content:
                yield SideFile(file.name, file.url, file.blob.size, ByteStream.from_file(content))

        parts = [block.read(store, *ORIGIN.names, column_of(ID_FIELD)) for block in self.blocks]
        found = columns_beside(self.source, concat_batches(parts), self.names, open_file)
        starts = itertools.accumulate(map(len, parts), initial=0)
        return [
            Columns.put(store, {name: column[start:stop] for name, column in found.items()})
            for start, stop in itertools.pairwise(starts)
        ]


class SplitFileJob(Job[list[FilePart]], frozen=True):
    """Finds where a large file can be cut, so that several tasks read it."""

    stage = "extract"
    kind = "split file"
    activity = "Dividing large files"

    file: RawFile
    settings: DocumentSettings
    part_bytes: int

    def describe(self) -> str:
        return f"split {self.file.name}"

    def run(self, store: Store) -> list[FilePart]:
        assert self.file.chunks
        with open_chunked(store, self.file.blob, self.file.chunks) as content:
            return DocumentReader(self.settings, True).split(
                content, self.file.name, self.part_bytes
            )


def read_corpus(build: Build) -> Corpus:
    """Fetches and extracts in waves. Only a source with max_bytes needs more than one."""
    corpus = list_corpus(build)
    while cursors := corpus.unfinished():
        fetch(build, cursors)
        extract(build, cursors)
    check_extracted(build, corpus)
    return corpus


def extract(build: Build, cursors: list[SourceCursor]) -> None:
    """Takes the files that were fetched through reading and the steps, as far as max_bytes goes."""
    with build.runner.stage("extract"):
        _divide_large_files(build, cursors)
        while cursors := [cursor for cursor in cursors if cursor.unread or cursor.unfiltered]:
            _read(build, [cursor for cursor in cursors if not cursor.unfiltered])
            _run_steps(build, cursors)
            for cursor in cursors:
                _require_few_so_far(build, cursor)


def _divide_large_files(build: Build, cursors: list[SourceCursor]) -> None:
    def job_for(cursor: SourceCursor, piece: Piece) -> list[SplitFileJob]:
        is_large = len(piece.files) == 1 and piece.files[0].chunks and piece.size > PART_BYTES // 2
        if not is_large:
            return []
        return [SplitFileJob(piece.files[0], cursor.listing.document_settings(), PART_BYTES)]

    found = iter(build.runner.map_groups([job_for(c, p) for c in cursors for p in c.unread]))
    for cursor in cursors:
        cursor.unread = [
            piece._replace(part=part)
            for piece, results in zip(cursor.unread, found, strict=False)
            for part in (results[0] if results and len(results[0]) > 1 else [None])
        ]


def _reading_jobs(build: Build, cursor: SourceCursor) -> list[ExtractJob]:
    listing, where = cursor.listing, cursor.listing.source.where_step()
    settings, unpack = listing.document_settings(), listing.unpacks_archives()
    at_once, blocklists = where if settings.join else None, listing.blocklists()
    tolerance = Tolerance(build.recipe.max_bad_records, listing.is_evaluation, where != at_once)
    return [
        ExtractJob(
            reading=Reading(
                piece.files, settings, at_once, unpack, piece.part, piece.skipped, blocklists
            ),
            fields=own_fields(listing),
            text_wanted=cursor.text_wanted(),
            tolerance=tolerance,
        )
        for piece in cursor.next_pieces()
    ]


def _read(build: Build, cursors: list[SourceCursor]) -> None:
    by_cursor = [_reading_jobs(build, cursor) for cursor in cursors]
    jobs = [job for own in by_cursor for job in own]
    results = build.runner.map(jobs, is_current=lambda result: is_installed(result.notes.packages))
    added = build.runner.map_groups(list(map(_jobs_for_lacking_fields, jobs, results)))
    found = zip(jobs, results, added, strict=True)
    for cursor, own in zip(cursors, by_cursor, strict=True):
        for job, result, fields in list(itertools.islice(found, len(own))):
            more = fields[0] if fields else [[]] * len(result.blocks)
            blocks = list(map(partial(_with_only, job.fields), result.blocks, more))
            cursor.add_read(blocks, result.notes, result.is_complete)
            if not result.is_complete:
                break  # The later pieces come after the rest of this one, from the cache.
        _add_attribute_files(build, cursor)


def _add_attribute_files(build: Build, cursor: SourceCursor) -> None:
    listing = cursor.listing
    for names, beside in listing.attribute_sets:
        pieces = [list(own) for _, own in itertools.groupby(cursor.unfiltered, lambda b: b.piece)]
        needed = list(dict.fromkeys(file.name for own in pieces for file in own[0].piece.files))
        files = fetch_listed(build, listing._replace(files=[beside[name] for name in needed]))
        by_name = dict(zip(needed, files, strict=True))
        jobs = [
            AttributeFilesJob(
                [found.read.block for found in own],
                [by_name[file.name] for file in own[0].piece.files],
                names,
                listing.source.label,
            )
            for own in pieces
        ]
        added = itertools.chain.from_iterable(build.runner.map(jobs))
        cursor.unfiltered = [
            found._replace(read=replace(found.read, block=found.read.block.with_columns(columns)))
            for found, columns in zip(cursor.unfiltered, added, strict=True)
        ]


def _jobs_for_lacking_fields(job: ExtractJob, result: ExtractResult) -> list[ReadFieldsJob]:
    blocks = [found.block for found in result.blocks]
    lacking = [name for name in job.fields if blocks and not blocks[0].holder_of(column_of(name))]
    return [ReadFieldsJob(job.reading, lacking, [b.rows for b in blocks])] if lacking else []


def _with_only(fields: list[str], read: AccountedBlock, added: list[Columns]) -> AccountedBlock:
    """Leaves a block just the fields that are wanted, in one order, whenever they were read."""
    block = read.block.with_columns(*added)
    others = (part for part in block.columns if not fields_among(part.names))
    wanted = filter(None, (block.holder_of(column_of(name)) for name in fields))
    return replace(read, block=replace(block, columns=(*others, *wanted)))


def _run_steps(build: Build, cursors: list[SourceCursor]) -> None:
    def job_for(cursor: SourceCursor, found: ReadBlock, budget: int | None = None) -> StepsJob:
        steps, names = (
            list(cursor.listing.steps.in_extract),
            [file.name for file in found.piece.files],
        )
        return StepsJob(found.read.block, steps, budget, names, frozenset(build.runner.damaged))

    taken = [cursor.next_blocks() for cursor in cursors]
    jobs = [
        [job_for(cursor, found) for found in blocks if cursor.listing.steps.in_extract]
        for cursor, blocks in zip(cursors, taken, strict=True)
    ]
    last_blocks: list[tuple[SourceCursor, ReadBlock]] = []
    for cursor, blocks, results in zip(cursors, taken, build.runner.map_groups(jobs), strict=True):
        del cursor.unfiltered[: len(blocks)]
        build.runner.roots.update(entry for result in results for entry in result.measured.entries)
        for number, found in enumerate(blocks):
            left = results[number] if results else found.read
            if cursor.budget is not None and left.block.size >= cursor.budget:
                last_blocks.append((cursor, found))
                break
            cursor.add_filtered(found, left.block, left.ledger)
    cuts = build.runner.map(
        [job_for(cursor, found, cursor.budget) for cursor, found in last_blocks]
    )
    for (cursor, found), cut in zip(last_blocks, cuts, strict=True):
        cursor.add_filtered(found, cut.block, cut.ledger)
        cursor.stop_at(found.piece.first_file + cut.last_file)


def _require_few_so_far(build: Build, cursor: SourceCursor) -> None:
    allowed, listing = build.recipe.max_bad_records, cursor.listing
    limit, count = (
        allowed if isinstance(allowed, int) else math.inf,
        cursor.ledger.dropped.get(BAD, 0),
    )
    for drop in (drop for drop in cursor.ledger.examples if drop.reason in (BAD, UNREAD)):
        tolerance, file = Tolerance(allowed, listing.is_evaluation), cursor.files[drop.file]
        if error := tolerance.error_for(listing.source.label, file, drop, count, limit):
            raise error


def check_extracted(build: Build, corpus: Corpus) -> None:
    """Refuses what reading left in doubt and too many bad records, and says what it chose."""
    corpus.require_no_doubt(build.recipe.tolerated)
    sources = corpus.sources()
    for source in (*sources, *corpus.sources(evaluation=True)):
        settings, names = source.listing.source, [file.name for file in source.files]
        goes_to_train = not source.listing.is_evaluation and settings.split in (None, "train")
        for warning in source.notes.describe(settings, names.__getitem__, goes_to_train):
            build.warn(warning)
    require_few_bad_records(build, sources)
    for source in (source for source in sources if source.records_read):
        steps = [ready.step for ready in source.listing.steps.in_extract]
        require_attributes(source.name, steps, (found.block for found in source.blocks))
    files = [file.blob.size for source in sources for file in source.files]
    build.runner.end_stage("fetch", f"{counted(len(files), 'file')}, {byte_size(sum(files))}")
    kept, read = sum(s.documents for s in sources), sum(s.records_read for s in sources)
    size = byte_size(sum(source.text_bytes_read for source in sources))
    outcome = f"{counted(kept, 'document')} of {counted(read, 'record')}, {size} of text"
    build.runner.end_stage("extract", outcome)
