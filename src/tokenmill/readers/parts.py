"""The parts of a large file, which separate tasks can read."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO

from msgspec import Struct

from tokenmill.readers.stream import CHUNK_BYTES
from tokenmill.store.chunks import ChunkedFile


class FilePart(Struct, frozen=True):
    start: int  # In a text format these two are bytes, and in Parquet they are row groups.
    stop: int
    records_before: int  # This counts what the records' numbers count: lines or rows.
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
