"""What reading a source chose, and the doubts that only all its files together can raise.

Notes are not part of a version.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from tokenmill.display import counted, listed, quoted, record_location
from tokenmill.errors import InputError
from tokenmill.sources import filenames
from tokenmill.sources.formats import READERS
from tokenmill.sources.formats.reader import ReadSpec
from tokenmill.sources.formats.text_field import USUAL_FIELDS
from tokenmill.sources.settings import Source

T = TypeVar("T")


_MAX_WARNINGS = 20


_MAX_MEMBERS = 1000


_FORMAT_KEYS = sorted({key for reader in READERS.values() for key in reader.keys})


class AffectedFiles(NamedTuple):
    """The first file that a warning is about, and how many there are."""

    file: int
    member: str | None
    total: int


class ReadingNotes(Struct, frozen=True):
    formats: list[str] = []
    chosen_fields: list[str] = []  # Detection took these for the text.
    chosen_records: list[str | None] = []  # It took the records from these lists.
    warnings: dict[str, AffectedFiles] = {}
    split_members: list[str] = []  # The names of these members of archives may name a split.
    packages: dict[str, str] = {}  # These versions of packages shaped the text.

    def add_file(self, spec: ReadSpec, file: int, member: str | None) -> None:
        _add_new(self.formats, [spec.format])
        _add_new(self.chosen_records, [spec.records])
        if spec.text_field_was_chosen:
            _add_new(self.chosen_fields, [spec.text_field])
        self.packages.update(spec.packages)
        for message in spec.warnings:
            self._add_warning(message, AffectedFiles(file, member, 1))
        may_be_held_out = member and spec.format != "code" and filenames.may_name_a_split(member)
        if member and may_be_held_out and len(self.split_members) < _MAX_MEMBERS:
            self.split_members.append(member)

    def merge(self, other: "ReadingNotes", first_file: int) -> None:
        _add_new(self.formats, other.formats)
        _add_new(self.chosen_fields, other.chosen_fields)
        _add_new(self.chosen_records, other.chosen_records)
        self.packages.update(other.packages)
        for message, affected in other.warnings.items():
            self._add_warning(message, affected._replace(file=first_file + affected.file))
        self.split_members.extend(other.split_members[: _MAX_MEMBERS - len(self.split_members)])

    def update(self, later: "ReadingNotes") -> None:
        """Adds the notes on a later piece of the same files, which repeat much of these."""
        self.merge(structs.replace(later, warnings={}, split_members=[]), 0)
        self.warnings.update(later.warnings)
        _add_new(self.split_members, later.split_members)

    def _add_warning(self, message: str, affected: AffectedFiles) -> None:
        if known := self.warnings.get(message):
            self.warnings[message] = known._replace(total=known.total + affected.total)
        elif len(self.warnings) < _MAX_WARNINGS:
            self.warnings[message] = affected

    def require_no_doubt(self, settings: Source, goes_to_train: bool) -> None:
        self.require_one_text_field(settings.label)
        for doubt in self._doubts(settings, goes_to_train):
            raise InputError(doubt)

    def _doubts(self, settings: Source, goes_to_train: bool) -> Iterator[str]:
        source = f"Source {quoted(settings.label)}"
        if {"html", "code"} <= set(self.formats):
            yield (
                f"{source} holds both web pages and code, such as their scripts and styles. Narrow "
                "its path to the pages, as in **/*.html, or set `format: code` to read every file "
                "as it is."
            )
        held_out = filenames.held_out_by_name(self.split_members)
        if held_out and goes_to_train and not settings.fixed_split:
            yield (
                f"{source} puts {listed(held_out, 3)} into train, though its name says that it is "
                "held out. Unpack the archive, and give each split a source with its `split`, or "
                "set `split: train`."
            )

    def require_one_text_field(self, source: str) -> None:
        """Refuses files whose text was guessed to be in different fields, since one is wrong."""
        if len(self.chosen_fields) > 1 and self._guessed_fields():
            raise InputError(
                f"The files of source {quoted(source)} have their text in different fields: "
                f"{listed(sorted(self.chosen_fields))}. Set text_field, with a source for each "
                "kind of file."
            )

    def _guessed_fields(self) -> list[str]:
        return [name for name in self.chosen_fields if name.lower() not in USUAL_FIELDS]

    def describe(
        self, settings: Source, name_of: Callable[[int], str], goes_to_train: bool
    ) -> Iterator[str]:
        """Yields the warnings, given the source's settings and the name of each of its files."""
        source = f"Source {quoted(settings.label)}"
        yield from self._doubts(settings, goes_to_train)
        if guessed := self._guessed_fields():
            yield f"{source} has no text_field, so {listed(guessed)} is taken for its text."
        for message, (file, member, total) in self.warnings.items():
            where = record_location(name_of(file), member)
            if total > 1:
                where += f" and {counted(total - 1, 'more file')}"
            yield f"{source}, {where}: {message}"
        used = {key for name in self.formats for key in READERS[name].keys}
        is_set = settings.model_dump(exclude_defaults=True)
        if self.formats and (idle := [key for key in _FORMAT_KEYS if key in is_set.keys() - used]):
            formats = " and ".join(self.formats)
            yield f"{source} holds {formats}, on which {listed(idle)} has no effect. Remove it."
        if self.formats and settings.format not in ("auto", *self.formats):
            yield f"{source} has the format {settings.format}, but holds {listed(self.formats)}."


def _add_new(items: list[T], new: Iterable[T]) -> None:
    items.extend(item for item in new if item not in items)
