"""Reads the start of a source under trial settings, to find those that `tokenmill init` writes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill import storage
from tokenmill.detect import filenames
from tokenmill.detect.separators import guess_documents
from tokenmill.detect.text_field import USUAL_FIELDS, NoTextField
from tokenmill.display import record_location
from tokenmill.documents.ledger import BAD
from tokenmill.errors import InputError
from tokenmill.readers.stream import ByteStream
from tokenmill.sources.listing import Listing
from tokenmill.sources.model import Source
from tokenmill.sources.reading import DocumentReader, FileDocuments
from tokenmill.storage import urls

_MOST_FILES = 20
_MOST_BYTES = 16 << 20
_MOST_RECORDS = 20_000
_MOST_TRIED_FIELDS = 50


@dataclass
class Survey:
    """What the start of a source gives under some settings."""

    formats: Counter[str] = field(default_factory=Counter)
    sizes: Counter[str] = field(default_factory=Counter)  # This is the text in each file or member.
    texts: list[bytes] = field(default_factory=list)
    bad_records: list[str] = field(default_factory=list)
    chosen_fields: set[str] = field(default_factory=set)
    text_bytes: int = 0
    is_complete: bool = False
    failure: InputError | None = None
    unclear_fields: Sequence[str] = ()  # A file has these fields, and none is clearly the text.

    def add(self, name: str, part: FileDocuments) -> bool:
        """Reads a file or a member, and says whether there is room for more."""
        self.sizes[part.member or name] += 0
        self.formats[part.spec.format] += 1
        if part.spec.text_field_was_chosen:
            self.chosen_fields.add(part.spec.text_field)
        for batch in part.batches:
            for drop in batch.drops_in_order():
                if drop.reason == BAD:
                    where = record_location(name, drop.member, drop.record, drop.unit)
                    self.bad_records.append(f"{where}: {drop.cause}")
            self.texts += batch.texts.to_pylist()
            self.text_bytes += batch.text_bytes
            self.sizes[part.member or name] += batch.text_bytes
            records = len(self.texts) + len(self.bad_records)
            if self.text_bytes > _MOST_BYTES or records > _MOST_RECORDS:
                return False
        return True


class Suggestion(NamedTuple):
    value: Any
    reason: str


def suggest_settings(listing: Listing) -> tuple[dict[str, Suggestion], Survey]:
    """Returns the settings that a source needs, and what its start gives with them."""
    suggested: dict[str, Suggestion] = {}

    def try_reading(**more: Any) -> Survey:
        return _survey(listing, {name: found.value for name, found in suggested.items()} | more)

    survey = try_reading()
    sizes = {file.name: file.info.size or 0 for file in listing.files}
    if all(filenames.hint(name) == "archive" for name in sizes):
        sizes = (try_reading(format="code") if survey.failure else survey).sizes
    if filenames.is_repository(sizes):
        reason = "each file is a document, and binary files are passed over"
        suggested["format"] = Suggestion("code", reason)
        survey = try_reading()
    mean_lengths = {}
    for name in filter(None, survey.unclear_fields[:_MOST_TRIED_FIELDS]):
        if (tried := try_reading(text_field=name)).texts and not tried.failure:
            mean_lengths[name] = tried.text_bytes / (len(tried.texts) + len(tried.bad_records))
    if mean_lengths:
        longest = max(mean_lengths, key=mean_lengths.__getitem__)
        suggested["text_field"] = Suggestion(longest, "a guess: it holds the most text")
        survey = try_reading()
    if 10 * sum("`encoding`" in cause for cause in survey.bad_records) > len(survey.texts):
        suggested["encoding"] = Suggestion(
            "cp1252", "a guess: the text is not UTF-8, so check this"
        )
        survey = try_reading()
    if len(survey.chosen_fields) == 1 and survey.formats.keys().isdisjoint(["text", "code"]):
        (name,) = survey.chosen_fields
        reason = "the field that holds the text"
        if name.lower() not in USUAL_FIELDS:
            reason = f"a guess at {reason}"
        suggested["text_field"] = Suggestion(name, reason)
    if set(survey.formats) == {"text"} and survey.texts:
        files = max(len(listing.files), len(survey.sizes))
        suggested["documents"] = Suggestion(*guess_documents(survey.texts, files))
        survey = try_reading()
    return suggested, survey


def _survey(listing: Listing, settings: dict[str, Any]) -> Survey:
    source = Source.model_validate({"name": listing.source.name, "path": "-", **settings})
    listing, survey = listing._replace(source=source), Survey()
    reader = DocumentReader(listing.document_settings(), listing.unpacks_archives())
    for file in listing.files[:: -(-len(listing.files) // _MOST_FILES)]:
        with _opened(file.info) as stream:
            try:
                for part in reader.read(stream, file.name, file.info.size or 1):
                    if not survey.add(file.name, part):
                        return survey
            except InputError as error:
                survey.failure = error
                if isinstance(error.__cause__, NoTextField):
                    survey.unclear_fields = error.__cause__.present
                return survey
    survey.is_complete = len(listing.files) <= _MOST_FILES
    return survey


@contextmanager
def _opened(file: storage.FileInfo) -> Iterator[ByteStream]:
    if urls.is_local(file.url) and os.access(file.url, os.R_OK):
        with open(file.url, "rb") as content:
            yield ByteStream.from_file(content)
    else:
        yield ByteStream(storage.stream(file))
