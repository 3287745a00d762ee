"""The way from a raw file to its documents: unpack, detect, read, and run the steps."""

from collections.abc import Generator, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from tokenmill.detect import filenames, members
from tokenmill.detect.formats import detect
from tokenmill.detect.separators import notice_missing_separator
from tokenmill.display import record_location
from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.errors import InputError
from tokenmill.readers import READERS
from tokenmill.readers.archives import UnpackedFile, Unpacker
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream
from tokenmill.sources.model import DocumentSettings
from tokenmill.steps import run_steps, steps_of


class FileDocuments(NamedTuple):
    """The documents of one file, or of one member of an archive."""

    member: str | None
    spec: ReadSpec
    batches: Iterable[DocumentBatch]


class DocumentReader:
    """Reads the files of one source. Its errors name the file, the member and the line."""

    def __init__(self, settings: DocumentSettings, unpack: bool = True) -> None:
        """`unpack` is False for a folder of code, whose archives are fixtures and not data."""
        self._settings, self._unpack = settings, unpack
        self._steps = steps_of(settings)
        self._fields = list(dict.fromkeys(n for step in self._steps for n in step.wanted_fields()))

    def read(
        self, stream: ByteStream, name: str, size: int, number: int = 0
    ) -> Generator[FileDocuments, None, None]:
        """Yields what a raw file holds. Use up each item's batches before taking the next item."""
        member = None
        try:
            for member, content in self._unpacked(stream, name, size):
                spec, content = detect(content, member or name, self._settings, self._fields)
                origin = FileOrigin(number, member, READERS[spec.format].unit(spec))
                yield FileDocuments(member, spec, self._batches(content, name, spec, origin))
                member = None
        except UnreadableFile as error:
            raise _located(error, name, member) from error

    def _unpacked(self, stream: ByteStream, name: str, size: int) -> Iterable[UnpackedFile]:
        if self._unpack and not size and filenames.promises_binary(name):
            raise UnreadableFile("the file is empty, so it was cut off. Get it again.")
        if not self._unpack and filenames.hint(name) != "code":
            return [UnpackedFile(None, stream)]
        if self._settings.format == "code":
            return Unpacker(size, members.without_litter, unpack_members=False).unpack(stream)
        return Unpacker(size, members.without_litter_and_paperwork).unpack(stream)

    def _batches(
        self, stream: ByteStream, name: str, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        batches = READERS[spec.format].read(stream, spec, origin)
        try:
            yield from run_steps(self._steps, map(partial(notice_missing_separator, spec), batches))
        except UnreadableFile as error:
            raise _located(error, name, origin.member) from error


def _located(error: UnreadableFile, name: str, member: str | None) -> InputError:
    return InputError(f"{record_location(name, member, error.line, 'line')}: {error}")
