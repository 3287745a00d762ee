"""The way from a raw file to batches of documents: unpack, detect, read, and check the text."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple, cast

import pyarrow as pa
from msgspec.structs import replace

from tokenmill.corpus.batch import (
    MAX_RECORD_BYTES,
    ORIGIN,
    OUTCOME,
    TEXT,
    TOO_LARGE,
    UNITS,
    DocumentBatch,
    batch_of,
    column_of,
    fields_among,
    is_kept,
    missing_fields,
    with_columns,
    with_drops,
    with_drops_of_reading,
)
from tokenmill.corpus.fields import RECORD, field_column, field_values
from tokenmill.corpus.ledger import Drop, DropRecord
from tokenmill.corpus.texts import blank_rows, buffers, is_utf8, texts_of
from tokenmill.display import quoted, record_location, redact
from tokenmill.errors import InputError
from tokenmill.sources import filenames
from tokenmill.sources.formats import READERS
from tokenmill.sources.formats.archives import (
    UnpackedFile,
    Unpacker,
    compression_of,
    is_packed,
    only_data_files,
    without_system_files,
)
from tokenmill.sources.formats.detect import detect
from tokenmill.sources.formats.encoding import has_wide_characters
from tokenmill.sources.formats.html import UTF8_PAGE, Page, page_record
from tokenmill.sources.formats.reader import (
    BATCH_RECORDS,
    FilePart,
    ReadSpec,
    Record,
    RecordColumns,
    chunks_in,
)
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile
from tokenmill.sources.formats.warc import split_between_members
from tokenmill.sources.join import joined
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.raw import ChunkedFile
from tokenmill.sources.records import ChatText, DocumentSettings, TemplateText
from tokenmill.steps.running import ReadyStep
from tokenmill.steps.urls import BlockUrls
from tokenmill.steps.where import Where

BATCH_BYTES = 1 << 20


class FileRecords(NamedTuple):
    """The records of one file, or of one member of an archive."""

    name: str
    file: int
    member: str | None
    spec: ReadSpec
    records: Iterable[Record | RecordColumns]


class DocumentReader:
    """Reads the files of one source. Its errors name the file, the line and the source.

    Attributes:
        is_at_the_end: Whether every file has been read, though a batch may still be to come.
    """

    def __init__(
        self,
        settings: DocumentSettings,
        unpack: bool,
        fields: Sequence[str] = (),
        where: Where | None = None,
        skipped: float = 0,
        blocklists: Sequence[ReadyStep] = (),
    ) -> None:
        """
        Args:
            unpack: False for a folder of code, whose archives are fixtures and not data.
            fields: The fields that the batches are to have.
            where: A filter to apply at once, and so before `join`.
            skipped: How many records at the start may come without their text.
            blocklists: Steps that will drop some pages, which so need no extraction.
        """
        self._settings, self._unpack, self._where = settings, unpack, where
        self._maker, self._skipped = settings.text_maker(), 0 if settings.join else skipped
        by = [settings.join.by] if settings.join and settings.join.by else []
        self._tested = [*(fields_among(where.reads()) if where else ()), *by]
        self._fields = list(dict.fromkeys([*self._tested, *fields]))
        made_of = self._maker.fields if self._maker else ()
        self._to_read = list(dict.fromkeys([*made_of, *self._fields]))
        self._blocklists = blocklists
        self.notes, self.is_at_the_end = ReadingNotes(), False

    def read(
        self,
        stream: ByteStream,
        name: str,
        url: str,
        size: int,
        number: int,
        part: FilePart | None = None,
    ) -> Generator[FileRecords, None, None]:
        """Yields what a raw file holds. Use up each item's records before taking the next item."""

        def located(error: UnreadableFile, member: str | None) -> InputError:
            where = record_location(name, member, error.line, "line")
            return InputError(f"{where}: {error} {_whose_file(self._settings.label, url)}")

        def records(
            content: ByteStream, spec: ReadSpec, member: str | None
        ) -> Iterator[Record | RecordColumns]:
            reader = READERS[spec.format]
            if part and reader.is_text:
                content = ByteStream(chunks_in(stream.as_file(), part))
            try:
                yield from reader.read(content, spec)
            except UnreadableFile as error:
                raise located(error, member) from error

        member = None
        if part and compression_of(stream.peek(512)):
            stream = ByteStream(chunks_in(stream.as_file(), part))
        try:
            for member, content in self._unpacked(stream, name, size):
                spec, content = self._detect(content, f"{name}/{member}" if member else name)
                spec = replace(spec, part=part, skipped=self._skipped, stand_in=self._stand_in)
                spec = self._with_path_fields(spec, name, member)
                try:
                    yield FileRecords(name, number, member, spec, records(content, spec, member))
                finally:
                    self.notes.add_file(spec, number, member)
                member = None
        except UnreadableFile as error:
            raise located(error, member) from error

    def _stand_in(self, fields: Mapping[str, Any]) -> str | None:
        for ready in self._blocklists:
            step = cast(BlockUrls, ready.step)
            url = fields.get(step.field)
            if isinstance(url, str) and url.strip() and step.blocks(url, ready.file):
                return url
        return None

    def _with_path_fields(self, spec: ReadSpec, name: str, member: str | None) -> ReadSpec:
        if self._settings.format != "code" or not spec.fields:
            return spec
        found = filenames.path_fields(name, member, self._settings.repository_depth or 0)
        others = [field for field in spec.fields if field not in found]
        return replace(spec, fields=others, partition_values=spec.partition_values | found)

    def batches(self, files: Iterable[FileRecords]) -> Iterator[DocumentBatch]:
        """Makes batches of what `read` gave. Several small files share one."""
        rule = self._settings.join
        if not rule:
            return map(self._trimmed, map(self._checked, self._gathered(files)))
        return (
            self._trimmed(batch)
            for file in files
            for batch in joined(map(self._checked, self._gathered([file])), rule, file.name)
        )

    def _gathered(self, files: Iterable[FileRecords]) -> Iterator[DocumentBatch]:
        builder = _BatchBuilder(self._fields, self._maker)
        try:
            for file in files:
                builder.start(file)
                has_pages = self._settings.html and "text_field" in READERS[file.spec.format].keys
                for item in _one_by_one(file.records) if has_pages else file.records:
                    if isinstance(item, Record):
                        self._skipped -= 1
                        if builder.add(
                            item, partial(self._extract, file.spec) if has_pages else None
                        ):
                            yield from builder.take()
                    else:
                        self._skipped -= len(item.numbers)
                        yield from builder.take()
                        yield builder.batch_of_columns(item)
        except InputError:
            yield from builder.take()  # A bad record, or the end of max_bytes, may come first.
            raise
        self.is_at_the_end = not self._settings.join
        yield from builder.take()

    def _extract(self, spec: ReadSpec, record: Record, fields: Mapping[str, Any]) -> None:
        """Turns a field that holds a page into its text. One that is not valid is left to fail."""
        if self._skipped >= 0:
            record.text = b""
        elif url := self._stand_in(fields):
            record.set_text(url)
        elif record.text and (record.is_binary or is_utf8(texts_of([record.text]))):
            page = Page(record.text, None if record.is_binary else UTF8_PAGE)
            found = page_record(1, page, replace(spec, skipped=0))
            record.text, record.drop = found.text, found.drop

    def _checked(self, batch: DocumentBatch) -> DocumentBatch:
        """Drops text that is null, too large or not UTF-8, and then what fails `where`."""
        texts = batch[TEXT]
        if texts.null_count or len(buffers(texts)[0]) > MAX_RECORD_BYTES or not is_utf8(texts):
            batch = _without_unfit_texts(batch, self._settings.undecodable())
        if self._tested:
            lacking = missing_fields(
                batch.select(list(dict.fromkeys(map(column_of, self._tested))))
            )
            failing = self._where.drops_in(batch) if self._where else {}
            batch = with_drops_of_reading(batch, failing | lacking)
        return batch

    def _trimmed(self, batch: DocumentBatch) -> DocumentBatch:
        is_usable = is_kept(batch)
        empty = [row for row in blank_rows(batch[TEXT]) if is_usable[row]]
        batch = with_drops_of_reading(batch, dict.fromkeys(empty, Drop("empty")))
        if not self._settings.strip:
            return batch
        stripped = [text.decode().strip().encode() for text in batch[TEXT].to_pylist()]
        return with_columns(batch, {TEXT: texts_of(stripped)})

    def split(self, file: ChunkedFile, name: str, size: int) -> list[FilePart]:
        """Cuts a raw file into parts that give the same documents, or returns none."""
        stream, settings = ByteStream.from_file(cast(BinaryIO, file)), self._settings
        head = stream.peek(512)
        is_crawl = filenames.holds_pages(name) and settings.format in ("auto", "warc")
        if settings.join or (is_packed(head) and not (is_crawl and compression_of(head) == "gzip")):
            return []
        with suppress(UnreadableFile):  # Reading the whole file will say where the fault is.
            if is_packed(head):
                return split_between_members(stream, size)
            spec, _ = self._detect(stream, name)
            is_utf8 = settings.encoding in (None, "utf-8") and not has_wide_characters(head, None)
            if is_utf8 or not READERS[spec.format].is_text:
                return READERS[spec.format].split(file, spec, size)
        return []

    def _detect(self, stream: ByteStream, path: str) -> tuple[ReadSpec, ByteStream]:
        optional = [RECORD] if self._settings.chat else []
        return detect(stream, path, self._settings, self._to_read, not self._maker, optional)

    def _unpacked(self, stream: ByteStream, name: str, size: int) -> Iterable[UnpackedFile]:
        if self._unpack and not size and filenames.promises_binary(name):
            raise UnreadableFile("the file is empty, so it was cut off. Get it again.")
        if not self._unpack and filenames.hint(name) != "code":
            return [UnpackedFile(None, stream)]
        if self._settings.format == "code":
            return Unpacker(size, without_system_files, unpack_members=False).unpack(stream)
        return Unpacker(size, only_data_files).unpack(stream)


_Extract = Callable[[Record, Mapping[str, Any]], None]


def _one_by_one(items: Iterable[Record | RecordColumns]) -> Iterator[Record]:
    for item in items:
        if isinstance(item, Record):
            yield item
            continue
        rows = zip(
            item.numbers.tolist(),
            item.texts.to_pylist(),
            *map(field_values, item.fields),
            strict=True,
        )
        yield from (Record(n, text, values, is_binary=item.is_binary) for n, text, *values in rows)


class _BatchBuilder:
    """Turns records into columns."""

    def __init__(self, fields: Sequence[str], maker: TemplateText | ChatText | None) -> None:
        self._maker, self._size = maker, 0
        self._records: list[Record] = []
        self._files: list[int] = []
        self._units: list[int] = []
        self._is_unparsed: list[bool | None] = []
        self._fields: dict[str, list[Any]] = {name: [] for name in fields}

    def start(self, file: FileRecords) -> None:
        """Says whose records come next."""
        spec = file.spec
        self._file, self._unit = file, UNITS.index(READERS[spec.format].unit(spec))
        self._records_before = spec.part.records_before if spec.part else 0

    def add(self, record: Record, extract: "_Extract | None" = None) -> bool:
        """Adds a record, and says whether the batch is now full."""
        file, is_unparsed = self._file, record.drop is not None
        values = {}
        if self._fields or self._maker:
            if not is_unparsed:
                values = dict(zip(file.spec.fields, record.values, strict=True))
                values |= file.spec.partition_values
                if self._maker:
                    self._maker.make(record, values)
            for name, column in self._fields.items():
                column.append(values.get(name))
        if extract and record.text and not record.drop:
            extract(record, values)
        record.number += self._records_before
        record.values = ()
        if file.member:
            record.member = f"{file.member} {record.member}" if record.member else file.member
        self._records.append(record)
        self._files.append(file.file)
        self._units.append(self._unit)
        self._is_unparsed.append(is_unparsed or None)
        self._size += len(record.text or b"")
        # The build may stop at a record that is too large, and need not read the rest of it.
        is_full = self._size >= BATCH_BYTES or len(self._records) == BATCH_RECORDS
        return is_full or record.drop is TOO_LARGE

    def take(self) -> Iterator[DocumentBatch]:
        """Yields the records so far, if there are any."""
        if not (records := self._records):
            return
        values = {
            "file": self._files,
            "member": [record.member for record in records],
            "record": [record.number for record in records],
            "unit": self._units,
        }
        drops = {row: record.drop for row, record in enumerate(records) if record.drop}
        if drops:
            values["is_unparsed"] = self._is_unparsed
        if any(record.notices for record in records):
            values["notices"] = [record.notices or None for record in records]
        columns = {name: pa.array(own, _TYPES[name]) for name, own in values.items()}
        columns[TEXT] = texts_of([r.text or b"" if r.drop else r.text for r in records])
        columns |= {column_of(name): field_column(own) for name, own in self._fields.items()}
        self._records, self._files, self._units, self._is_unparsed = [], [], [], []
        self._fields, self._size = {name: [] for name in self._fields}, 0
        yield with_drops(batch_of(columns), drops)

    def batch_of_columns(self, read: RecordColumns) -> DocumentBatch:
        file, count = self._file, len(read.numbers)
        fields = dict(zip(file.spec.fields, read.fields, strict=True))
        for name, value in file.spec.partition_values.items():
            fields[name] = field_column([value] * count)
        same = {"file": file.file, "member": file.member, "unit": self._unit}
        columns = {name: pa.repeat(pa.scalar(v, _TYPES[name]), count) for name, v in same.items()}
        columns |= {"record": pa.array(read.numbers + self._records_before), TEXT: read.texts}
        return batch_of(columns | {column_of(name): fields[name] for name in self._fields})


_TYPES = {column.name: column.type for column in (*ORIGIN, *OUTCOME)}


def _without_unfit_texts(batch: DocumentBatch, undecodable: Drop) -> DocumentBatch:
    drops, records = {}, batch["record"].to_pylist()
    for row, text in enumerate(batch[TEXT].to_pylist()):
        if text is None:
            drops[row] = Drop("empty")
        elif len(text) > MAX_RECORD_BYTES:
            drops[row] = TOO_LARGE
        else:
            try:
                text.decode()
            except UnicodeDecodeError as error:
                drops[row] = undecodable
                if not UNITS[batch["unit"][row].as_py()]:  # One record, so its line says more.
                    records[row] = text.count(b"\n", 0, error.start) + 1
    return with_drops_of_reading(with_columns(batch, {"record": pa.array(records)}), drops)


def describe_bad_record(
    source: str, name: str, url: str, drop: DropRecord, remedy: str = ""
) -> str:
    """Says where a bad record is and what is wrong with it."""
    where = record_location(name, drop.member, drop.record, drop.unit)
    return f"{where}: {' '.join(filter(None, (drop.why, remedy, _whose_file(source, url))))}"


def _whose_file(source: str, url: str) -> str:
    return f"The file is {redact(url)}, in source {quoted(source)}."
