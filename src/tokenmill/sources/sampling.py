"""Draws a sample of a source's documents from the starts of files that are evenly spaced."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tokenmill import storage
from tokenmill.corpus.batch import (
    TEXT,
    DocumentBatch,
    drop_record,
    is_kept,
    ledger_of,
    rows_dropped_as,
    with_columns,
)
from tokenmill.corpus.ledger import BAD, UNREAD, Ledger
from tokenmill.corpus.texts import buffers
from tokenmill.errors import InputError
from tokenmill.sources import filenames
from tokenmill.sources.formats import READERS
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile
from tokenmill.sources.formats.text import guess_documents
from tokenmill.sources.formats.text_field import USUAL_FIELDS
from tokenmill.sources.listing import Listing, SourceFile, login_of
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.reading import DocumentReader, FileRecords, describe_bad_record
from tokenmill.sources.settings import Source
from tokenmill.storage import urls

_MAX_LARGE_FILES = 12
_SMALL_FILE_BYTES = 64 << 10
_MIN_TEXT_BYTES = 256 << 10  # With less, the bytes read ahead would spoil the estimate.
_MAX_TEXT_BYTES = 64 << 20
_PIECE_BYTES = 16 << 10


class WeightedBatch(NamedTuple):
    batch: DocumentBatch
    weight: float | None  # Each of its bytes stands for this many in the source, if that is known.


class SourceSample(NamedTuple):
    files: int
    batches: list[WeightedBatch]
    ledger: Ledger  # Has the drops of reading.
    warnings: list[str]


def sample_files(listing: Listing, documents: int, fields: Sequence[str]) -> SourceSample:
    total = len(listing.files)

    def spread(count: int) -> list[int]:
        return [(2 * number + 1) * total // (2 * count) for number in range(count)]

    def sizes_of(numbers: Iterable[int]) -> list[int | None]:
        return [file.info.size for file in listing.described([listing.files[n] for n in numbers])]

    # Each file on the web costs a request, so a few stand for all.
    is_listed = all(file.identity for file in listing.files)
    sizes = sizes_of(range(total) if is_listed else spread(min(total, _MAX_LARGE_FILES)))
    small = sum(size is not None and size < _SMALL_FILE_BYTES for size in sizes)
    count = min(total, documents, documents if 2 * small > len(sizes) else _MAX_LARGE_FILES)
    sample, left = SourceSample(count, [], Ledger(), []), documents
    reader, numbers, scale = _reader_of(listing, fields), spread(count), None
    if None not in sizes:
        whole = sum(filter(None, sizes)) * total / len(sizes)
        scale = whole / max(1, sum(filter(None, sizes_of(numbers))))
    for done, number in enumerate(numbers):
        wanted = -(-left // (count - done))
        file = listing.files[number]
        batches, share = _read_start(listing, reader, number, wanted)
        for batch in batches:
            sample.ledger.merge(ledger_of(batch))
            for drop in _bad_records(batch, listing.source.label, file.name, file.info.url)[:1]:
                if not sample.warnings:
                    sample.warnings.append(f"Bad records count against max_bad_records. {drop}")
        kept = [batch.filter(is_kept(batch)) for batch in batches]
        chosen = _evenly_spaced(kept, wanted)
        read, taken = (sum(map(_text_bytes, found)) for found in (kept, chosen))
        weight = scale and share and scale * read / max(1, taken) / share
        sample.batches.extend(WeightedBatch(batch, weight) for batch in chosen if len(batch))
        left -= sum(map(len, chosen))
    names = [file.name for file in listing.files]
    sample.warnings.extend(reader.notes.describe(listing.source, names.__getitem__, True))
    return sample


def _reader_of(listing: Listing, fields: Sequence[str] = ()) -> DocumentReader:
    settings, where = listing.document_settings(), listing.source.where_step()
    return DocumentReader(
        settings, listing.unpacks_archives(), fields, where, 0, listing.blocklists()
    )


def _text_bytes(batch: DocumentBatch) -> int:
    return len(buffers(batch[TEXT])[0])


def _bad_records(batch: DocumentBatch, source: str, name: str, url: str) -> list[str]:
    """Describes a batch's bad records, and stops at one that no build may skip."""
    for row in rows_dropped_as(batch, UNREAD).tolist():
        raise InputError(describe_bad_record(source, name, url, drop_record(batch, row)))
    drops = (drop_record(batch, row) for row in rows_dropped_as(batch, BAD).tolist())
    return [describe_bad_record(source, name, url, drop) for drop in drops]


def _read_start(
    listing: Listing, reader: DocumentReader, number: int, wanted: int
) -> tuple[list[DocumentBatch], float | None]:
    """Returns a file's first batches, and the share of the file that they are."""
    (file,) = listing.described([listing.files[number]])
    batches, records = list[DocumentBatch](), None
    with opened(listing, file) as (stream, bytes_read):
        # Given a small size, the reader unpacks nothing ahead.
        parts = reader.read(stream, file.name, file.info.url, 1, number)

        def noting_count(part: FileRecords) -> FileRecords:
            nonlocal records
            records = None if part.member else READERS[part.spec.format].count_records(stream)
            return part

        with closing(parts):
            size = count = 0
            for batch in reader.batches(map(noting_count, parts)):
                batches.append(batch)
                size, count = size + _text_bytes(batch), count + int(is_kept(batch).sum())
                if (count >= wanted and size >= _MIN_TEXT_BYTES) or size > _MAX_TEXT_BYTES:
                    if records:
                        return batches, sum(map(len, batches)) / records
                    return batches, file.info.size and bytes_read() / file.info.size
    return batches, 1.0


def _evenly_spaced(batches: list[DocumentBatch], wanted: int) -> list[DocumentBatch]:
    starts = np.cumsum([0, *map(len, batches)])
    count = min(wanted, starts[-1])
    is_chosen = np.zeros(starts[-1], bool)
    is_chosen[np.arange(count) * starts[-1] // max(1, count)] = True
    return [
        with_columns(batch, {"notices": pa.nulls(len(batch), batch["notices"].type)}).filter(
            is_chosen[start : start + len(batch)]
        )
        for batch, start in zip(batches, starts, strict=False)
    ]


@contextmanager
def opened(listing: Listing, file: SourceFile) -> Iterator[tuple[ByteStream, Callable[[], int]]]:
    """Gives a file that has not been fetched as a stream, and a way to ask how much was read."""
    given = 0

    def pieces() -> Iterator[bytes]:
        nonlocal given
        for chunk in storage.stream(file.info, login_of(listing.source)):
            for start in range(0, len(chunk), _PIECE_BYTES):
                piece = chunk[start : start + _PIECE_BYTES]
                given += len(piece)
                yield piece

    if urls.is_local(file.info.url) and os.access(file.info.url, os.R_OK):
        with open(file.info.url, "rb") as content:
            yield ByteStream(pieces(), content), lambda: given
    else:
        yield ByteStream(pieces()), lambda: given


_MAX_FILES = 20
_MAX_BYTES = 16 << 20
_MAX_RECORDS = 20_000
_REASONS = {
    "text_field": "a guess: it holds clearly the most text",
    "chat": "a guess: the records are conversations",
    "records": "a guess: this list holds most of the text",
    "header": "a guess: the first row looks like the others",
    "format": "a guess: its lines look like the rows of a table",
    "documents": "a guess: file, line, paragraph or {separator: ...}",
    "list_separator": "a guess: the lists hold words",
    "quoting": "a guess: true if quotes enclose values, false if they are part of the text",
    "escape": "a guess: backslashes stand before quotes",
}


@dataclass
class Survey:
    """What the start of a source gives under some settings."""

    source: Source
    notes: ReadingNotes = field(default_factory=ReadingNotes)
    sizes: Counter[str] = field(default_factory=Counter)  # The text in each file or member.
    texts: list[bytes] = field(default_factory=list)
    bad_records: list[str] = field(default_factory=list)
    undecodable: list[str] = field(default_factory=list)
    text_bytes: int = 0
    is_complete: bool = False
    failure: InputError | None = None

    def add(self, part: FileRecords, url: str, batches: Iterable[DocumentBatch]) -> bool:
        """Reads a file or a member, and says whether there is room for more."""
        self.sizes[part.member or part.name] += 0
        for batch in batches:
            described = _bad_records(batch, self.source.label, part.name, url)
            problems = batch["problem"].take(rows_dropped_as(batch, BAD)).to_pylist()
            self.bad_records += described
            self.undecodable += compress(described, (p == "undecodable" for p in problems))
            self.texts += batch[TEXT].filter(is_kept(batch)).to_pylist()
            self.text_bytes += _text_bytes(batch)
            self.sizes[part.member or part.name] += _text_bytes(batch)
            records = len(self.texts) + len(self.bad_records)
            if self.text_bytes > _MAX_BYTES or records > _MAX_RECORDS:
                return False
        return True

    @property
    def suggestion(self) -> dict[str, object]:
        """These settings would probably get past the failure."""
        cause = self.failure.__cause__ if self.failure else None
        return cause.suggestion if isinstance(cause, UnreadableFile) else {}

    def require_readable(self) -> None:
        """Stops where the data leaves a doubt that only the user can settle."""
        if self.failure:
            raise self.failure
        # A few invalid records among valid UTF-8 beyond ASCII are damage, and not an encoding.
        beyond_ascii = sum(not text.isascii() for text in self.texts)
        if 10 * len(self.undecodable) > beyond_ascii and not self.source.encoding:
            raise InputError(f"{self.undecodable[0]} tokenmill does not guess an encoding.")
        if not self.texts:
            empty = f"Source {self.source.label} holds no documents. Check its path."
            raise InputError(next(iter(self.bad_records), empty))
        self.notes.require_no_doubt(self.source, goes_to_train=True)


class Suggestion(NamedTuple):
    value: Any
    reason: str


def suggest_settings(
    listing: Listing, given: Mapping[str, Any]
) -> tuple[dict[str, Suggestion], Survey]:
    """Returns the settings that a source needs, with those given, and what its start then gives."""
    settings = {name: Suggestion(value, "as given") for name, value in given.items()}

    def try_reading(**more: Any) -> Survey:
        return survey_source(listing, {name: item.value for name, item in settings.items()} | more)

    survey = try_reading()
    sizes = {file.name: file.info.size or 0 for file in listing.files}
    if settings.keys() <= {"encoding", "split"}:
        if all(filenames.hint(name) == "archive" for name in sizes):
            sizes = (try_reading(format="code") if survey.failure else survey).sizes
        if filenames.is_repository(sizes):
            reason = "a guess: it looks like source code, of which each text file is a document"
            settings["format"] = Suggestion("code", reason)
            survey = try_reading()
    while new := {name: value for name, value in survey.suggestion.items() if name not in settings}:
        settings |= {name: Suggestion(value, _REASONS[name]) for name, value in new.items()}
        survey = try_reading()
    found = _from_survey(listing, survey) if not survey.failure else {}
    # `documents: file` was suggested only so that the texts could be looked at.
    settled = settings.keys() - ({"documents"} - given.keys())
    if found := {name: item for name, item in found.items() if name not in settled}:
        settings |= found
        survey = try_reading()
    return settings, survey


def _from_survey(listing: Listing, survey: Survey) -> dict[str, Suggestion]:
    """Returns the choices that reading made, so that the recipe states them."""
    notes, found = survey.notes, {}
    if notes.formats == ["json"] and len(notes.chosen_records) == 1 and notes.chosen_records[0]:
        found["records"] = Suggestion(notes.chosen_records[0], _REASONS["records"])
    if len(notes.chosen_fields) == 1 and {"text", "code", "wikiextractor"}.isdisjoint(
        notes.formats
    ):
        (name,) = notes.chosen_fields
        if name.lower() not in USUAL_FIELDS:
            found["text_field"] = Suggestion(name, "a guess: no other field holds text")
        else:
            found["text_field"] = Suggestion(name, "the field that holds the text")
    if notes.formats == ["text"] and survey.texts:
        files = max(len(listing.files), len(survey.sizes))
        found["documents"] = Suggestion(*guess_documents(survey.texts, files))
    return found


def survey_source(listing: Listing, settings: Mapping[str, Any]) -> Survey:
    source = Source.model_validate({"name": listing.source.name, "path": "-", **settings})
    reader = _reader_of(listing := listing._replace(source=source))
    survey = Survey(source, reader.notes)
    for number in range(0, len(listing.files), -(-len(listing.files) // _MAX_FILES)):
        name, info = listing.files[number].name, listing.files[number].info
        with opened(listing, listing.files[number]) as (stream, _):
            try:
                with closing(reader.read(stream, name, info.url, info.size or 1, number)) as parts:
                    for part in parts:
                        if not survey.add(part, info.url, reader.batches([part])):
                            return survey
            except InputError as error:
                survey.failure = error
                return survey
    survey.is_complete = len(listing.files) <= _MAX_FILES
    return survey
