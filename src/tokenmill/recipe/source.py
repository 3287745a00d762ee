"""A recipe's sources: where the files are, and how to read documents out of them."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, field_validator, model_validator

from tokenmill.display import quoted
from tokenmill.settings import Name, Place, Positive, Section, Sha256, Size, Text, TextOrEmpty

Format = Literal["auto", "parquet", "arrow", "json", "csv", "text", "code"]
Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Value = StrictBool | StrictInt | Finite | TextOrEmpty


class Hub(Section):
    """A dataset on the Hugging Face Hub."""

    dataset: Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")]
    """Its name, such as Salesforce/wikitext."""
    config: Text | None = None
    """Which of its configs to read. Default: its default or only one."""
    split: Text | None = None
    """One upstream split to read, as train data. Default: all, each kept as a split."""
    revision: Text | None = None
    """A branch, tag or commit. Default: main."""
    files: Text | None = None
    """A path or glob inside the repository, in place of a config."""

    @model_validator(mode="after")
    def _config_or_files(self) -> Self:
        if self.config and self.files:
            raise ValueError("give config or files, not both")
        return self


class Separator(Section):
    separator: Text
    """The text that stands between two documents."""


class Join(Section):
    """Joins consecutive rows into one document. With no rule, each file is one document."""

    separator: TextOrEmpty = "\n"
    """What to put between the rows."""
    start: Text | None = None
    """A regular expression (RE2) that finds the first row of each document."""
    by: Text | None = None
    """A field whose value is the same on all rows of a document."""
    rows: Positive | None = None
    """A fixed number of rows for each document."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if sum(rule is not None for rule in (self.start, self.by, self.rows)) > 1:
            raise ValueError("give only one of start, by and rows")
        if self.start:
            import pyarrow as pa
            import pyarrow.compute as pc

            try:
                pc.match_substring_regex(pa.array([""]), self.start)
            except pa.ArrowInvalid as error:
                raise ValueError(f"start: {error}") from None
        return self


class Condition(Section):
    """A test that a record must pass to be kept."""

    field: Text
    """The column or field; a.b for a nested one."""
    op: Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"] = "=="
    """How to compare it."""
    value: Value | list[Value]
    """What to compare it with; a list for `in` and `not in`."""

    @model_validator(mode="after")
    def _list_goes_with_in(self) -> Self:
        if isinstance(self.value, list) != self.op.endswith("in") or self.value == []:
            raise ValueError('"in" and "not in" take a list of values; the other operators, one')
        return self


class Source(Section):
    """A set of files that are read the same way."""

    name: Name | None = None
    """Its name in the manifest and in messages. Default: source-1, source-2 and so on."""
    path: Place | Annotated[list[Place], Field(min_length=1)] | None = None
    """A file, folder or glob, or a list of these: local, s3://, https:// or any fsspec URL."""
    url_list: Place | None = None
    """A text file with one URL a line, each optionally followed by its SHA-256."""
    hub: Hub | None = None
    """A dataset on the Hugging Face Hub."""
    sha256: Sha256 | dict[str, Sha256] | None = None
    """The SHA-256 that the file must have, or one for each file name."""
    profile: Text | None = None
    """The AWS profile, set up on the worker, with which to read this source."""
    endpoint: Annotated[str, Field(pattern=r"^https?://[^\s@?]+$")] | None = None
    """The S3 server that holds this source, if it is not the store's."""

    format: Format = "auto"
    """How to read the files. Default: by their content."""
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
    strip: bool = False
    """Remove white space from both ends of each document."""
    join: Join | None = None
    """Join consecutive rows into documents."""
    where: list[Condition] = Field(default=[])
    """Keep only the records that pass all of these tests."""

    min_length: Size | None = None
    """Drop documents with fewer bytes of text than this."""
    max_length: Size | None = None
    """Drop documents with more bytes of text than this."""
    max_bytes: Size | None = None
    """Stop reading at the last document that fits in this much text, in each of its splits."""
    split: Name | None = None
    """Send the whole source to this split. Default: train, less the holdout."""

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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if sum(place is not None for place in (self.path, self.url_list, self.hub)) != 1:
            raise ValueError("give exactly one of path, url_list and hub")
        if self.documents and (self.text_field or self.format not in ("auto", "text")):
            raise ValueError("documents is for plain text. Remove it, or text_field and format")
        if self.min_length and self.max_length and self.min_length > self.max_length:
            raise ValueError("min_length is greater than max_length")
        return self

    @property
    def label(self) -> str:
        """The name, which the recipe has filled in."""
        return self.name or "source"

    def whereabouts(self) -> dict[str, Any]:
        """The settings that say where the files are. They stay out of the manifest."""
        return self.model_dump(mode="json", include={"path", "url_list", "profile", "endpoint"})

    def settings(self) -> dict[str, Any]:
        hidden = {*self.whereabouts(), "sha256"}
        return self.model_dump(mode="json", exclude=hidden, exclude_defaults=True)
