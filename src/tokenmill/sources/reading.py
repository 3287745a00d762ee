"""The way from a raw file to its documents: unpack, detect, read, and run the steps."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO, NamedTuple, cast

from msgspec.structs import replace

from tokenmill.detect import filenames, members
from tokenmill.detect.encoding import has_wide_characters
from tokenmill.detect.formats import detect
from tokenmill.detect.separators import require_one_document
from tokenmill.display import quoted, record_location, redact
from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.documents.ledger import DropRecord
from tokenmill.documents.merging import merge_small
from tokenmill.errors import InputError
from tokenmill.readers import READERS
from tokenmill.readers.archives import UnpackedFile, Unpacker, is_packed
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.parts import FilePart, chunks_in
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream
from tokenmill.sources.model import DocumentSettings
from tokenmill.sources.notes import ReadingNotes
from tokenmill.steps import run_steps, steps_of
from tokenmill.store.chunks import ChunkedFile


class FileDocuments(NamedTuple):
    """The records of one file, or of one member of an archive, before any step has seen them."""

    member: str | None
    spec: ReadSpec
    batches: Iterable[DocumentBatch]


class DocumentReader:
    """Reads the files of one source. Its errors name the file, the line and the source."""

    def __init__(
        self,
        settings: DocumentSettings,
        unpack: bool,
        notes: ReadingNotes,
        later_fields: Sequence[str] = (),
    ) -> None:
        """`unpack` is False for a folder of code, whose archives are fixtures and not data."""
        self._settings, self._unpack, self._notes = settings, unpack, notes
        self._steps = steps_of(settings)
        wanted = (name for step in self._steps for name in step.wanted_fields())
        required = [*wanted, *later_fields]
        optional = (name for step in self._steps for name in step.optional_fields())
        self._optional = [name for name in optional if name not in required]
        self._fields = list(dict.fromkeys([*required, *self._optional]))
        self._has_text = not any(step.makes_text for step in self._steps)

    def read(
        self,
        stream: ByteStream,
        name: str,
        url: str,
        size: int,
        number: int,
        part: FilePart | None = None,
    ) -> Generator[FileDocuments, None, None]:
        """Yields what a raw file holds. Use up each item's batches before taking the next item."""

        def located(error: UnreadableFile, member: str | None) -> InputError:
            where = record_location(name, member, error.line, "line")
            return InputError(f"{where}: {error} {_whose_file(self._settings.label, url)}")

        def batches(
            content: ByteStream, spec: ReadSpec, member: str | None
        ) -> Iterator[DocumentBatch]:
            reader = READERS[spec.format]
            detail = spec.binary_kind and f"This seems to be {spec.binary_kind}, and not text."
            origin = FileOrigin(number, member, reader.unit(spec), detail or "", name)
            if part and reader.is_text:
                content = ByteStream(chunks_in(stream.as_file(), part))
            try:
                for batch in reader.read(content, spec, origin):
                    yield _as_detected(spec, batch)
            except UnreadableFile as error:
                raise located(error, member) from error

        member = None
        try:
            for member, content in self._unpacked(stream, name, size):
                path = f"{name}/{member}" if member else name
                spec, content = self._detect(content, path)
                spec = replace(spec, part=part) if part else spec
                try:
                    yield FileDocuments(member, spec, batches(content, spec, member))
                finally:
                    self._notes.add_file(spec, number, member)
                member = None
        except UnreadableFile as error:
            raise located(error, member) from error

    def documents(self, files: Iterable[FileDocuments], merge: bool) -> Iterable[DocumentBatch]:
        """Runs the steps on what `read` gave. With `merge`, it may read some small files ahead."""
        if merge and not any(step.spans_batches for step in self._steps):
            return run_steps(self._steps, merge_small(b for file in files for b in file.batches))
        return (batch for file in files for batch in run_steps(self._steps, file.batches))

    def split(self, file: ChunkedFile, name: str, size: int) -> list[FilePart]:
        """Cuts a raw file into parts that give the same documents, or returns none."""
        stream, settings = ByteStream.from_file(cast(BinaryIO, file)), self._settings
        head = stream.peek(512)
        if is_packed(head) or any(step.spans_batches for step in self._steps):
            return []
        with suppress(UnreadableFile):  # Reading the whole file will say where the fault is.
            spec, _ = self._detect(stream, name)
            is_utf8 = settings.encoding in (None, "utf-8") and not has_wide_characters(head, None)
            if is_utf8 or not READERS[spec.format].is_text:
                return READERS[spec.format].split(file, spec, size)
        return []

    def _detect(self, stream: ByteStream, path: str) -> tuple[ReadSpec, ByteStream]:
        return detect(stream, path, self._settings, self._fields, self._has_text, self._optional)

    def _unpacked(self, stream: ByteStream, name: str, size: int) -> Iterable[UnpackedFile]:
        if self._unpack and not size and filenames.promises_binary(name):
            raise UnreadableFile("the file is empty, so it was cut off. Get it again.")
        if not self._unpack and filenames.hint(name) != "code":
            return [UnpackedFile(None, stream)]
        if self._settings.format == "code":
            return Unpacker(size, members.without_litter, unpack_members=False).unpack(stream)
        return Unpacker(size, members.without_litter_and_paperwork).unpack(stream)


def _as_detected(spec: ReadSpec, batch: DocumentBatch) -> DocumentBatch:
    """Adds what detection knows to a reader's batch."""
    if spec.part:
        batch = batch.renumbered(spec.part.records_before)
    if spec.partition_values:
        constants = {name: [value] * len(batch) for name, value in spec.partition_values.items()}
        batch = batch.replace(fields={**batch.fields, **constants})
    require_one_document(spec, batch)
    return batch


def describe_bad_record(
    source: str, name: str, url: str, drop: DropRecord, remedy: str = ""
) -> str:
    """Says where a bad record is and what is wrong with it."""
    where = record_location(name, drop.member, drop.record, drop.unit)
    sentences = (drop.cause, drop.detail, remedy, _whose_file(source, url))
    return f"{where}: {' '.join(filter(None, sentences))}"


def _whose_file(source: str, url: str) -> str:
    return f"The file is {redact(url)}, in source {quoted(source)}."
