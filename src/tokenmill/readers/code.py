"""Reads source code: each file is one document, and binary files are dropped."""

from collections.abc import Iterator

from tokenmill.readers.reader import Record
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream
from tokenmill.readers.text import TextReader


class CodeReader(TextReader):
    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.is_binary:
            yield Record(1, reason="binary")
        else:
            yield from super().records(stream, spec)
