"""What every reader is given and what it yields, and the parts into which it may cut a file."""

import codecs
import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, BinaryIO, ClassVar, Literal, NamedTuple

import numpy as np
import pyarrow as pa
from msgspec import Struct
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, field_validator

from tokenmill.corpus.fields import SURROGATE
from tokenmill.corpus.ledger import Drop, bad, missing_field
from tokenmill.corpus.texts import Texts
from tokenmill.display import listed, quoted
from tokenmill.settings import Name, Section, Text, TextOrEmpty
from tokenmill.sources.formats.stream import CHUNK_BYTES, ByteStream, UnreadableFile
from tokenmill.sources.raw import ChunkedFile


class FilePart(Struct, frozen=True):
    start: int  # In a text format these two are bytes, and in Parquet they are row groups.
    stop: int
    records_before: int  # Counts what the records' numbers count: lines or rows.
    size: int  # It takes about this many of the file's bytes.


def split_after(file: ChunkedFile, boundary: bytes, size: int) -> list[FilePart]:
    """Cuts a text into parts of about `size` bytes, each ending with a match of `boundary`."""
    file.seek(0)
    cuts = [len(BOM_UTF8) if file.read(len(BOM_UTF8)) == BOM_UTF8 else 0]
    count = max(1, round(file.size / size))
    for number in range(1, count):
        target, limit = number * file.size // count, (number + 1) * file.size // count
        for position in range(max(target, cuts[-1]), limit, CHUNK_BYTES):
            file.seek(position)
            if found := re.search(boundary, file.read(CHUNK_BYTES)):
                cuts.append(position + found.end())
                break
    spans = zip(cuts, [*cuts[1:], file.size], strict=True)
    return [FilePart(a, b, file.lines_before(a), b - a) for a, b in spans if a < b]


def chunks_in(file: BinaryIO, part: FilePart) -> Iterator[bytes]:
    file.seek(part.start)
    while chunk := file.read(min(CHUNK_BYTES - file.tell() % CHUNK_BYTES, part.stop - file.tell())):
        yield chunk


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
    html: Literal["article", "resiliparse", "trafilatura"] | None = None
    """What turns web pages into text. Default: resiliparse. Set it if a field holds pages."""
    pdf: bool = True
    """Read the text of PDF files, alone or in a web archive."""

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
        """The source's name, which a recipe always fills in."""
        return self.name or "source"

    def undecodable(self) -> Drop:
        """Says what is wrong with a record whose bytes are not valid text."""
        problem = f"the text is not valid {self.encoding or 'UTF-8'}"
        if self.encoding:
            problem += ", or its file mixes encodings"
        remedy = "Set `encoding` on the source"
        if self.format != "code":
            remedy += ", or `format: code` to pass over binary files"
        return bad("undecodable", f"{problem}. {remedy}.")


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
    partition_values: dict[str, str | None] = {}
    skipped: float = 0  # The text of this many records is not needed, so a reader may spare it.
    # It gets a record's fields. A page for which it gives a text, its URL, is not extracted.
    stand_in: Callable[[Mapping[str, Any]], str | None] = lambda fields: None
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

    def missing_field(self, name: str, present: Sequence[str]) -> Drop:
        if name in self.fields:
            return missing_field(name, listed(present))
        return missing_field(name, listed(present), "Set text_field")


def _are_words(strings: Sequence[str | None]) -> bool:
    """Tells words from lines. Lines of Chinese have no spaces either, but more bytes."""
    if len(strings) < _MIN_WORDS:
        return False
    words = [text.strip() for text in strings if text and not text.isspace()]
    text = "".join(words)
    return len(words) >= _MIN_WORDS and " " not in text and len(text.encode()) < 14 * len(words)


BATCH_RECORDS = 8192


class FieldSample(NamedTuple):
    """The fields at the start of a file, under dotted names."""

    names: list[str]
    with_text: list[str]
    read_records: Callable[[], list[dict[str, Any]]]  # It gives the first few, by these names.
    is_one_object: bool = False  # The whole file is one JSON object, which may be a wrapper.


class Record(Struct, gc=False):
    """One record of a file: its text and the values of `ReadSpec.fields`, or why it is dropped."""

    number: int
    text: bytes | None = None
    values: Sequence[Any] = ()
    drop: Drop | None = None
    member: str | None = None  # Its own name inside the file, such as a page's URL.
    notices: Sequence[str] = ()
    is_binary: bool = False

    def set_text(self, text: str | None) -> None:
        """JSON can spell half of a surrogate pair, which becomes U+FFFD."""
        try:
            self.text = None if text is None else text.encode()
        except UnicodeEncodeError as error:
            self.text, self.notices = SURROGATE.sub("\ufffd", error.object).encode(), ["repaired"]


class RecordColumns(NamedTuple):
    """Many records at once, from a reader that needs no Python object for each."""

    numbers: NDArray[np.int64]
    texts: Texts
    fields: Sequence[pa.Array] = ()
    is_binary: bool = False  # Its column does not say that it is UTF-8.


class Reader(ABC):
    """Turns the bytes of one file into records."""

    # A text format gets its bytes as UTF-8. A binary one gets them as they are.
    is_text: ClassVar[bool] = True
    # These keys of a source act on this format.
    keys: ClassVar[tuple[str, ...]] = ()

    def has_signature(self, head: bytes) -> bool:
        """Says whether a file's first bytes prove that it has this format."""
        return False

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample | None:
        """Lists the fields, if there are any, so that detection can choose the text's."""
        return None

    def unit(self, spec: ReadSpec) -> str:
        """Says what a record's number counts."""
        return "line"

    def count_records(self, stream: ByteStream) -> int | None:
        """Returns how many records a file has, if it says so itself."""
        return None

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        """Cuts a file into parts of about `size` bytes of text, or returns none if it cannot.

        A text format's file is UTF-8, and its part is later read as if it were a whole file. A
        binary format's reader gets the whole file, and finds its part in `ReadSpec.part`.
        """
        return []

    @abstractmethod
    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record | RecordColumns]:
        """Yields every record, or raises `UnreadableFile`."""
