"""How to read a file: what the recipe says, and what detection has settled for that file."""

import codecs
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from msgspec import Struct
from pydantic import Field, field_validator

from tokenmill.display import listed, quoted
from tokenmill.settings import Name, Section, Text


class Separator(Section):
    separator: Text
    """The text that stands between two documents."""


class ReadSettings(Section):
    """The keys of a source that readers and detection look at."""

    name: Name | None = None
    """Its name in the manifest and in messages. Default: source-1, source-2 and so on."""
    format: str = "auto"
    text_field: Text | None = None
    """The column or field that holds the text; a.b for a nested one."""
    documents: Literal["file", "line", "paragraph"] | Separator | None = None
    """What one document is in plain text. Default: a file."""
    encoding: Text | None = None
    """The encoding of text without a byte-order mark. Default: UTF-8."""
    keep_crlf: bool = False
    """Keep CRLF in plain text and CSV, rather than turn it into LF."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The CSV delimiter. Default: found from the header."""
    quoting: bool = True
    """Whether double quotes enclose CSV values. Turn it off for TSV in which they are text."""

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
    header_line: int
    skipped_lines: int  # The header and any title take this many lines.
    space_after_delimiter: bool


class ReadSpec(Struct, frozen=True, kw_only=True):
    """Everything that a reader needs to know about one file. It leaves nothing to guess."""

    settings: ReadSettings
    fields: Sequence[str]  # The steps ask for these fields beside the text.
    format: str = "auto"
    text_field: str = "text"
    text_field_was_chosen: bool = False  # Detection chose it, since the recipe names none.
    line_end: bytes = b"\n"
    json_lines: bool = True  # Otherwise a JSON file is an array, or values one after another.
    csv_layout: CsvLayout | None = None  # An empty CSV file has none.
    is_binary: bool = False  # A file among source code is not text.

    def missing_field_cause(self, name: str, present: Sequence[str]) -> str:
        remedy = "Correct where or join" if name in self.fields else "Set text_field"
        return (
            f"no field {quoted(name)} (it has {listed(present)}). "
            f"{remedy} on source {quoted(self.settings.label)}."
        )
