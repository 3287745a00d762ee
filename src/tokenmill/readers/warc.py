"""Reads web archives: WARC, which holds pages, and WET, which holds their text."""

import io
import re
from collections.abc import Iterator
from typing import Any

from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.errors import require_extra
from tokenmill.readers.errors import UnreadableFile, damaged_file
from tokenmill.readers.html import page_record
from tokenmill.readers.http import PAGE_TYPES, Page, page_in_response
from tokenmill.readers.reader import Record, RecordReader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream

_FIELDS = {
    "url": "WARC-Target-URI",
    "id": "WARC-Record-ID",
    "date": "WARC-Date",
    "language": "WARC-Identified-Content-Language",
}
_END_OF_RECORD = b"\r\n\r\n"
_NOT_A_PAGE = "not_a_page"


class WarcReader(RecordReader):
    is_text = False
    keys = ("html",)

    def has_signature(self, head: bytes) -> bool:
        return bool(re.match(rb"WARC/[01]\.\d+\r?\n[\w-]+:", head))

    def unit(self, spec: ReadSpec) -> str:
        return "record"

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        require_extra("web", "fastwarc")
        from fastwarc.warc import ArchiveIterator

        if unknown := [name for name in spec.fields if name not in _FIELDS]:
            raise UnreadableFile(spec.missing_field_cause(unknown[0], list(_FIELDS)))
        file, number = _ArchiveFile(stream), 0
        try:
            for number, archived in enumerate(ArchiveIterator(file, parse_http=False), 1):
                headers = {name: archived.headers.get(header) for name, header in _FIELDS.items()}
                headers["url"] = headers["url"] and headers["url"].strip("<>")
                record = _record_of(number, archived, spec, stream.notices)
                record.member, record.values = headers["url"], [headers[n] for n in spec.fields]
                yield record
        except UnreadableFile as error:
            raise file.fault or error from None
        except OSError as error:
            raise file.fault or damaged_file("WARC", f"{error} after record {number:,}") from None
        # The library takes a file that ends inside a record for one that ends after it.
        if file.fault or not file.tail.endswith(_END_OF_RECORD):
            raise file.fault or damaged_file("WARC", f"it ends inside record {number:,}")


def _record_of(number: int, archived: Any, spec: ReadSpec, notices: list[str]) -> Record:
    kind, content_type = archived.headers.get("WARC-Type"), archived.headers.get("Content-Type", "")
    if archived.content_length > MAX_RECORD_BYTES:
        return Record.bad(number, TOO_LARGE) if kind == "conversion" else _no_page(number)
    content = archived.reader.read()
    if len(content) < archived.content_length:
        raise damaged_file("WARC", f"it ends inside record {number:,}")
    if kind == "conversion" and content_type.lower().startswith("text/plain"):
        return Record(number, content)
    page = Page(content, None)
    if kind == "response" and content.startswith(b"HTTP/"):
        try:
            found = page_in_response(content)
        except UnreadableFile:
            return Record(number, reason="unreadable_page")
        if found is None:
            return _no_page(number)
        page = found
    elif not (kind == "resource" and content_type.lower().startswith(PAGE_TYPES)):
        return _no_page(number)
    if archived.headers.get("WARC-Truncated"):
        notices.append("truncated_pages")
    return page_record(number, page.content, page.encoding, spec, notices)


def _no_page(number: int) -> Record:
    return Record(number, reason=_NOT_A_PAGE)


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
