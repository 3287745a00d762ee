"""Reads source code: each file is one document, and binary files are dropped."""

from collections.abc import Iterator

from tokenmill.readers.parts import FilePart
from tokenmill.readers.reader import Record
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream
from tokenmill.readers.text import TextReader
from tokenmill.store.chunks import ChunkedFile


class CodeReader(TextReader):
    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        return [] if spec.is_binary else super().split(file, spec, size)

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.is_binary:
            yield Record(1, reason="binary")
        else:
            yield from super().records(stream, spec)
