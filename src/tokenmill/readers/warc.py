"""Reads web archives: WARC and its forerunner ARC, which hold pages, and WET, which holds text."""

import io
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.errors import require_extra
from tokenmill.readers.errors import UnreadableFile, damaged_file
from tokenmill.readers.html import MAX_PAGE_BYTES, NOT_A_PAGE, UNREADABLE_PAGE, Page, page_record
from tokenmill.readers.http import PAGE_TYPES, page_in_response
from tokenmill.readers.reader import Record, RecordReader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream

MAX_HEADER_BYTES = 32 << 10
_LARGE_HEADER = f"its header is larger than {MAX_HEADER_BYTES >> 10} KiB, the limit. Remove it."
_FIELDS = {
    "url": "WARC-Target-URI",
    "id": "WARC-Record-ID",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_END_OF_RECORD = b"\r\n\r\n"
_ARC_SIGNATURE = re.compile(rb"filedesc://[^\n]* \d{14} [^\n]* \d+\r?\n")
# URL, address, time, content type (and more, in version 2) and length. Old URLs hold spaces.
_ARC_HEADER = re.compile(rb"(?>(.+?) \S++ (\d{12,17}) ).* (\d{1,18})\r?\n")
_WAT_START = re.compile(rb'\s*\{\s*"(Container|Envelope)"')


class _Entry(NamedTuple):
    """A record of an archive, under WARC's names. Its content can be read until the next comes."""

    headers: Mapping[str, str]
    header_bytes: int
    size: int
    read: Callable[[int], bytes]


class WarcReader(RecordReader):
    is_text = False
    keys = ("html",)

    def has_signature(self, head: bytes) -> bool:
        return bool(re.match(rb"WARC/[01]\.\d+\r?\n[\w-]+:", head) or _ARC_SIGNATURE.match(head))

    def unit(self, spec: ReadSpec) -> str:
        return "record"

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        require_extra("web", "fastwarc", "warcio")
        if unknown := [name for name in spec.fields if name not in _FIELDS]:
            raise UnreadableFile(spec.missing_field_cause(unknown[0], list(_FIELDS)))
        is_arc = stream.peek(9) == b"filedesc:"
        for number, entry in enumerate(_arc_entries(stream) if is_arc else _entries(stream), 1):
            # Every byte is read, so that a false length cannot hide the records after it.
            is_text = _has_type(entry, "conversion", "text/plain")
            limit = MAX_RECORD_BYTES if is_text else 2 * MAX_PAGE_BYTES
            content = entry.read(min(entry.size, limit))
            left = entry.size - len(content)
            while left and (skipped := entry.read(min(left, CHUNK_BYTES))):
                left -= len(skipped)
            if left:
                raise damaged_file("ARC" if is_arc else "WARC", f"it ends inside record {number:,}")
            if entry.header_bytes > MAX_HEADER_BYTES:
                yield Record.bad(number, _LARGE_HEADER)
                continue
            fields = {name: entry.headers.get(header) for name, header in _FIELDS.items()}
            url = fields["url"] = fields["url"] and fields["url"].strip("<>")
            if not is_text:
                record = _page_record(number, entry, content, url, spec, stream.notices)
            elif len(content) < entry.size:
                record = Record.bad(number, TOO_LARGE)
            else:
                record = Record(number, content)
            record.member, record.values = url, [fields[name] for name in spec.fields]
            yield record


def _has_type(entry: _Entry, kind: str, content_type: str | tuple[str, ...]) -> bool:
    if entry.headers.get("WARC-Type") != kind:
        return False
    return entry.headers.get("Content-Type", "").lower().startswith(content_type)


def _page_record(
    number: int, entry: _Entry, content: bytes, url: str | None, spec: ReadSpec, notices: list[str]
) -> Record:
    headers, page = entry.headers, None
    is_truncated = "WARC-Truncated" in headers or "WARC-Segment-Number" in headers
    is_http = (url or "http").lower().startswith("http") or content.startswith(b"HTTP/")
    if _has_type(entry, "resource", PAGE_TYPES):
        page = Page(content, headers["Content-Type"], is_truncated=is_truncated)
    elif headers.get("WARC-Type") == "response" and is_http and content:
        try:
            page = page_in_response(content, is_truncated or len(content) < entry.size)
        except UnreadableFile:
            return Record(number, reason=UNREADABLE_PAGE)
    elif _has_type(entry, "metadata", "application/json") and _WAT_START.match(content):
        raise UnreadableFile(
            "this is a WAT file, which describes pages and holds none of their text. Give the "
            "crawl's WARC or WET files in the source's path."
        )
    if page is None:
        return Record(number, reason=NOT_A_PAGE)
    if page.is_truncated:
        notices.append("truncated_pages")
    return page_record(number, page._replace(url=url), spec)


def _entries(stream: ByteStream) -> Iterator[_Entry]:
    from fastwarc.warc import ArchiveIterator

    file, number = _ArchiveFile(stream), 0

    def read(size: int) -> bytes:
        data: bytes = archived.reader.read(size) if size else b""
        if len(data) < size and file.fault:
            raise file.fault
        return data

    archived: Any
    try:
        # The library cannot go on after a header that is past its own limit.
        for archived in ArchiveIterator(file, parse_http=False, max_header_len=MAX_RECORD_BYTES):
            number += 1
            size = sum(len(name) + len(value) + 4 for name, value in archived.headers.items_bytes())
            yield _Entry(archived.headers, size, archived.content_length, read)
    except OSError as error:
        raise file.fault or damaged_file("WARC", f"{error} after record {number:,}") from None
    # The library takes a file that ends inside a record for one that ends after it.
    if file.fault or not file.tail.endswith(_END_OF_RECORD):
        raise file.fault or damaged_file("WARC", f"it ends inside record {number:,}")


def _arc_entries(stream: ByteStream) -> Iterator[_Entry]:
    """FastWARC reads no ARC, and warcio only its first version, with no check of its lengths."""
    number = 0
    while line := _read_line(stream):
        if line.isspace():
            continue
        if not (header := _ARC_HEADER.fullmatch(line)):
            raise damaged_file("ARC", f"no record starts after record {number:,}")
        url, time = header[1].decode(errors="replace"), header[2].decode().ljust(14, "0")
        date = "{}{}-{}-{}T{}:{}:{}Z".format(*re.findall("..", time))
        headers = {"WARC-Type": "response", "WARC-Target-URI": url, "WARC-Date": date}
        number += 1
        yield _Entry(headers, len(line), int(header[3]), stream.read)


def _read_line(stream: ByteStream) -> bytes:
    size = 256
    while b"\n" not in (head := stream.peek(size)) and len(head) == size < MAX_RECORD_BYTES:
        size *= 4
    return stream.read(head.find(b"\n") + 1 or size)


class _ArchiveFile(io.RawIOBase):
    """Gives the library a stream as a file, and keeps the errors that it would not pass on."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream, self._position = stream, 0
        self.tail = b""
        self.fault: Exception | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> bytes:
        try:
            data = b"" if self.fault else self._stream.read(size)
        except Exception as error:
            self.fault, data = error, b""
        self._position += len(data)
        self.tail = (self.tail + data[-len(_END_OF_RECORD) :])[-len(_END_OF_RECORD) :]
        return data
