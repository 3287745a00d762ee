"""What every reader offers, and a base for those that parse one record at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from msgspec import Struct

from tokenmill.documents.batch import TOO_LARGE, DocumentBatch, FileOrigin
from tokenmill.documents.ledger import BAD, DropRecord
from tokenmill.documents.texts import texts_of, with_nulls
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.parts import FilePart
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream
from tokenmill.store.chunks import ChunkedFile

BATCH_BYTES = 1 << 20
BATCH_RECORDS = 8192


class FieldSample(NamedTuple):
    """The fields at the start of a file, under dotted names."""

    names: list[str]
    with_text: list[str]
    read_records: Callable[[], list[dict[str, Any]]]  # It gives the first few, by these names.
    is_one_object: bool = False  # The whole file is one JSON object, which may be a wrapper.


class Reader(ABC):
    """Turns the bytes of one file into batches of documents."""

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
    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        """Yields every record, as a document or as a drop, or raises `UnreadableFile`."""


class Record(Struct, gc=False):
    """One record of a file: its text and the values of `ReadSpec.fields`, or why it is dropped."""

    number: int
    text: bytes | None = None
    values: Sequence[Any] = ()
    reason: str = ""
    cause: str = ""
    member: str | None = None  # This is its own name inside the file, such as a page's URL.

    @classmethod
    def bad(cls, number: int, cause: str) -> "Record":
        return cls(number, reason=BAD, cause=cause)


class RecordReader(Reader):
    """A reader that parses records one by one, and leaves it to this class to batch them."""

    @abstractmethod
    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]: ...

    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        builder = _BatchBuilder(origin, spec.fields, stream.notices)
        try:
            for record in self.records(stream, spec):
                if builder.add(record):
                    yield builder.take()
        except UnreadableFile:
            # An earlier bad record, or the end of max_bytes, comes before this fault.
            yield builder.take()
            raise
        yield builder.take()


class _BatchBuilder:
    def __init__(self, origin: FileOrigin, fields: Sequence[str], new_notices: list[str]) -> None:
        self._origin, self._fields, self._new_notices = origin, fields, new_notices
        self._position = 0
        self._clear()

    def _clear(self) -> None:
        self._documents: list[Record] = []
        self._positions: list[int] = []
        self._drops: list[tuple[int, DropRecord]] = []
        self._notices: list[tuple[int, str]] = []
        self._size = 0

    def add(self, record: Record) -> bool:
        """Adds a record, and says whether the batch is now full."""
        self._position += 1
        if self._new_notices:
            self._collect_notices(self._position)
        if record.reason:
            drop = self._origin_of(record).drop(record.number, record.reason, record.cause)
            self._drops.append((self._position, drop))
            if record.cause == TOO_LARGE:
                return True  # The build may stop here, and need not read the rest of that record.
        else:
            self._documents.append(record)
            self._positions.append(self._position)
            self._size += len(record.text or b"")
        return self._size >= BATCH_BYTES or self._position % BATCH_RECORDS == 0

    def _origin_of(self, record: Record) -> FileOrigin:
        if record.member is None:
            return self._origin
        names = filter(None, (self._origin.member, record.member))
        return self._origin._replace(member=" ".join(names))

    def _collect_notices(self, position: int) -> None:
        self._notices += [(position, notice) for notice in self._new_notices]
        self._new_notices.clear()

    def take(self) -> DocumentBatch:
        self._collect_notices(self._position + 1)
        documents = self._documents
        texts = texts_of([document.text or b"" for document in documents])
        if nulls := [row for row, document in enumerate(documents) if document.text is None]:
            texts = with_nulls(texts, nulls)
        records = np.array([document.number for document in documents], np.int64)
        positions = np.array(self._positions, np.int64)
        fields = {
            name: [document.values[column] for document in documents]
            for column, name in enumerate(self._fields)
        }
        batch = DocumentBatch(
            [self._origin], texts, records, positions, fields, self._drops, self._notices
        )
        if any(document.member for document in documents):
            origins, numbers = list(map(self._origin_of, documents)), np.arange(len(documents))
            batch = batch.replace(origins=origins, origin_numbers=numbers.astype(np.int32))
        self._clear()
        return batch
