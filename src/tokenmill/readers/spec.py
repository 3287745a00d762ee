"""How to read a file: what the recipe says, and what detection has settled for that file."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct
from pydantic import BeforeValidator, Field, field_validator

from tokenmill.display import listed, quoted
from tokenmill.documents.fields import CsvCell
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.parts import FilePart
from tokenmill.settings import Name, Section, Text, TextOrEmpty

_MIN_WORDS = 4

_FieldName = Annotated[
    Text,
    BeforeValidator(
        lambda name: str(name) if type(name) is int else name, json_schema_input_type=str | int
    ),
]


class Separator(Section):
    separator: Text
    """The text that stands between two documents."""


class ReadSettings(Section):
    """The keys of a source that readers and detection look at."""

    name: Name | None = None
    """Its name in the manifest and in messages. Default: source-1, source-2 and so on."""
    format: str = "auto"
    text_field: _FieldName | None = None
    """The column or field that holds the text; a.b for a nested one, or a column's number from 1
    in CSV without a header."""
    records: Text | None = None
    """In JSON, the field of a wrapping object that holds the list of records."""
    list_separator: TextOrEmpty | None = None
    """What to put between the strings of a text that is a list. Default: a newline."""
    documents: Literal["file", "line", "paragraph"] | Separator | None = None
    """What one document is in plain text. Default: a file."""
    encoding: Text | None = None
    """The encoding of text without a byte-order mark. Default: UTF-8."""
    keep_crlf: bool = False
    """Keep CRLF in plain text and CSV, rather than turn it into LF."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The CSV delimiter. Default: found from the header."""
    quoting: bool | None = None
    """Whether double quotes enclose CSV values. Turn it off for TSV in which they are text.
    Default: they do, but a file that looks otherwise is refused."""
    header: bool | None = None
    """Whether CSV has a header. Without one, its columns are named 1, 2 and so on."""
    escape: Literal["backslash"] | None = None
    """Whether a backslash escapes quotes and delimiters in CSV, as Spark and MySQL write it."""
    html: Literal["resiliparse", "trafilatura"] | None = None
    """What turns web pages into text. Default: resiliparse."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        if name is None:
            return None
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"unknown encoding {quoted(name)}. Try cp1252 or utf-16-le") from None
        return codecs.lookup(name).name

    @property
    def label(self) -> str:
        """This is the source's name, which a recipe always fills in."""
        return self.name or "source"

    def filters_by(self, field: str) -> bool:
        """Says whether `where` or `join` names a field. A source's settings know."""
        return False

    def undecodable_cause(self) -> str:
        """Says what is wrong with a record whose bytes are not valid text."""
        problem = f"the text is not valid {self.encoding or 'UTF-8'}"
        if self.encoding:
            problem += ", or its file mixes encodings"
        remedy = f"Set `encoding` on source {quoted(self.label)}"
        if self.format != "code":
            remedy += ", or `format: code` to pass over binary files"
        return f"{problem}. {remedy}."


class CsvLayout(NamedTuple):
    """Where the rows of a CSV file start, and how they are written."""

    delimiter: str
    names: list[str]
    header_line: int | None  # With no header, the names are the columns' numbers.
    skipped_lines: int  # The header and any title take this many lines.
    space_after_delimiter: bool


class ReadSpec(Struct, frozen=True, kw_only=True):
    """Everything that a reader needs to know about one file. It leaves nothing to guess."""

    settings: ReadSettings
    fields: Sequence[str]  # The steps ask for these fields beside the text.
    optional_fields: Sequence[str] = ()  # A record may lack these among them.
    format: str = "auto"
    text_field: str = "text"
    has_text: bool = True  # Otherwise each text is left empty, for a step to make out of fields.
    text_field_was_chosen: bool = False  # Detection chose it, since the recipe names none.
    line_end: bytes = b"\n"
    json_lines: bool = True  # Otherwise a JSON file is an array, or values one after another.
    csv_layout: CsvLayout | None = None  # An empty CSV file has none.
    records: str | None = None  # This field of a JSON object holds the records.
    is_binary: bool = False  # A file among source code is not text.
    binary_kind: str | None = None  # A file that is read as plain text looks like this instead.
    # The file's path gives these fields. Optional ones that a table lacks are here too.
    partition_values: dict[str, CsvCell | None] = {}
    part: FilePart | None = None  # Only this part of the file is to be read.
    # Detection and the reader add what they chose that loses no text, as a sentence.
    warnings: list[str] = []
    packages: dict[str, str] = {}  # The reader adds the versions of those that shaped the text.

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def join_list(self, strings: Sequence[str | None]) -> str:
        """Makes one text of a list of strings. Nulls in it are left out."""
        separator = self.settings.list_separator
        if separator is None:
            if _are_words(strings):
                raise UnreadableFile(
                    f"{quoted(self.text_field)} holds lists of words or tokens, which would each "
                    'get a line. Set `list_separator` to what belongs between them, such as " ".',
                    suggestion={"list_separator": " "},
                )
            self.warn(
                f"{quoted(self.text_field)} holds lists of strings, and each list is joined with "
                "newlines into one document. Set `list_separator` to confirm or change that."
            )
            separator = "\n"
        return separator.join(text for text in strings if text is not None)

    def missing_field_cause(self, name: str, present: Sequence[str]) -> str:
        remedy = "Set text_field"
        if name in self.fields:
            remedy = (
                "Correct where or join" if self.settings.filters_by(name) else "Correct its name"
            )
        return (
            f"no field {quoted(name)} (it has {listed(present)}). "
            f"{remedy} on source {quoted(self.settings.label)}."
        )


def _are_words(strings: Sequence[str | None]) -> bool:
    """Tells words from lines. Lines of Chinese have no spaces either, but more bytes."""
    if len(strings) < _MIN_WORDS:
        return False
    words = [text.strip() for text in strings if text and not text.isspace()]
    text = "".join(words)
    return len(words) >= _MIN_WORDS and " " not in text and len(text.encode()) < 14 * len(words)
