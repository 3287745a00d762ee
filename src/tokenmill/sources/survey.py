"""Reads the start of a source under trial settings, to find those that `tokenmill init` writes."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill.detect import filenames
from tokenmill.detect.separators import guess_documents
from tokenmill.detect.text_field import USUAL_FIELDS
from tokenmill.documents.ledger import BAD
from tokenmill.errors import InputError
from tokenmill.readers.errors import UnreadableFile
from tokenmill.sources.listing import Listing
from tokenmill.sources.model import Source
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.reading import (
    DocumentReader,
    FileDocuments,
    describe_bad_record,
)
from tokenmill.sources.sampling import opened

_MOST_FILES = 20
_MOST_BYTES = 16 << 20
_MOST_RECORDS = 20_000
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
    sizes: Counter[str] = field(default_factory=Counter)  # This is the text in each file or member.
    texts: list[bytes] = field(default_factory=list)
    bad_records: list[str] = field(default_factory=list)
    undecodable: list[str] = field(default_factory=list)
    text_bytes: int = 0
    is_complete: bool = False
    failure: InputError | None = None

    def add(self, name: str, url: str, part: FileDocuments) -> bool:
        """Reads a file or a member, and says whether there is room for more."""
        self.sizes[part.member or name] += 0
        for batch in part.batches:
            for drop in batch.drops_in_order():
                if drop.reason == BAD:
                    self.bad_records.append(describe_bad_record(self.source.label, name, url, drop))
                    if drop.cause == part.spec.settings.undecodable_cause() and not drop.detail:
                        self.undecodable.append(self.bad_records[-1])
            self.texts += batch.texts.to_pylist()
            self.text_bytes += batch.text_bytes
            self.sizes[part.member or name] += batch.text_bytes
            records = len(self.texts) + len(self.bad_records)
            if self.text_bytes > _MOST_BYTES or records > _MOST_RECORDS:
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
    listing, survey = listing._replace(source=source), Survey(source)
    reader = DocumentReader(listing.document_settings(), listing.unpacks_archives(), survey.notes)
    for number in range(0, len(listing.files), -(-len(listing.files) // _MOST_FILES)):
        name, info = listing.files[number].name, listing.files[number].info
        with opened(listing, listing.files[number]) as (stream, _):
            try:
                with closing(reader.read(stream, name, info.url, info.size or 1, number)) as parts:
                    for part in parts:
                        read = part._replace(batches=reader.documents([part], merge=False))
                        if not survey.add(name, info.url, read):
                            return survey
            except InputError as error:
                survey.failure = error
                return survey
    survey.is_complete = len(listing.files) <= _MOST_FILES
    return survey
