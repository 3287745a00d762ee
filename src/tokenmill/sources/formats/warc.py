"""Reads web archives: WARC and its forerunner ARC, which hold pages, and WET, which holds text."""

import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tokenmill.corpus.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.corpus.ledger import Drop, bad
from tokenmill.errors import require_extra
from tokenmill.sources.formats.archives import compression_of, decompressed, gzip_pieces
from tokenmill.sources.formats.html import (
    MAX_PAGE_BYTES,
    NOT_A_PAGE,
    UNREADABLE_PAGE,
    Page,
    page_record,
)
from tokenmill.sources.formats.pdf import MAX_PDF_BYTES, PDF_TYPES, is_pdf, pdf_record
from tokenmill.sources.formats.reader import FilePart, Reader, ReadSpec, Record
from tokenmill.sources.formats.stream import CHUNK_BYTES, ByteStream, UnreadableFile, damaged_file

MAX_HEADER_BYTES = 32 << 10
_LARGE_HEADER = f"its header is larger than {MAX_HEADER_BYTES >> 10} KiB, the limit. Remove it."
_FIELDS = {
    "url": "warc-target-uri",
    "id": "warc-record-id",
    "date": "warc-date",
    "language": "warc-identified-content-language",
}
_END_OF_RECORD = b"\r\n\r\n"
_CONTENT_LENGTH = re.compile(rb"\ncontent-length: *(\d{1,18})(?:\r|\Z)", re.I)
_ARC_SIGNATURE = re.compile(rb"filedesc://[^\n]* \d{14} [^\n]* \d+\r?\n")
# URL, address, time, content type (and more, in version 2) and length. Old URLs hold spaces.
_ARC_HEADER = re.compile(rb"(?>(.+?) \S++ (\d{12,17}) ).* (\d{1,18})\r?\n")
_WAT_START = re.compile(rb'\s*\{\s*"(Container|Envelope)"')


class _Entry(NamedTuple):
    """A record of an archive, under WARC's names. Its content can be read until the next comes."""

    headers: Mapping[str, str]  # Their names are in lower case.
    header_bytes: int
    size: int
    read: Callable[[int], bytes]


class WarcReader(Reader):
    is_text = False
    keys = ("html",)

    def has_signature(self, head: bytes) -> bool:
        return bool(re.match(rb"WARC/[01]\.\d+\r?\n[\w-]+:", head) or _ARC_SIGNATURE.match(head))

    def unit(self, spec: ReadSpec) -> str:
        return "record"

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        require_extra("web", "fastwarc", "warcio")
        if unknown := [name for name in spec.fields if name not in _FIELDS]:
            raise UnreadableFile(spec.missing_field(unknown[0], list(_FIELDS)).why)
        is_arc = stream.peek(9) == b"filedesc:"
        for number, entry in enumerate(_arc_entries(stream) if is_arc else _entries(stream), 1):
            # Every byte is read, so that a false length cannot hide the records after it.
            is_text = _has_type(entry, "conversion", "text/plain")
            limit = MAX_RECORD_BYTES if is_text else MAX_PDF_BYTES + MAX_HEADER_BYTES
            content = entry.read(min(entry.size, limit))
            left = entry.size - len(content)
            while left and (skipped := entry.read(min(left, CHUNK_BYTES))):
                left -= len(skipped)
            if left:
                raise damaged_file("ARC" if is_arc else "WARC", f"it ends inside record {number:,}")
            if entry.header_bytes > MAX_HEADER_BYTES:
                yield Record(number, drop=bad("large_header", _LARGE_HEADER))
                continue
            fields = {name: entry.headers.get(header) for name, header in _FIELDS.items()}
            url = fields["url"] = fields["url"] and fields["url"].strip("<>")
            if number <= spec.skipped:
                record = Record(number)
            elif not is_text:
                record = _page_record(number, entry, content, fields, spec)
            elif len(content) < entry.size:
                record = Record(number, drop=TOO_LARGE)
            else:
                record = Record(number, content)
            record.member, record.values = url, [fields[name] for name in spec.fields]
            yield record


def split_between_members(chunks: Iterable[bytes], size: int) -> list[FilePart]:
    """Cuts a WARC whose every record is a gzip member, as crawlers write it, and no other."""
    parts, start, before = list[FilePart](), 0, 0
    head, length, records, last = b"", 0, 0, 0
    for data, end in gzip_pieces(chunks):
        head, length = head + data[: MAX_HEADER_BYTES - len(head)], length + len(data)
        if end is None:
            continue
        header = head.partition(_END_OF_RECORD)[0]
        stated = header.startswith(b"WARC/") and _CONTENT_LENGTH.search(header)
        if not stated or length != len(header) + int(stated[1]) + 2 * len(_END_OF_RECORD):
            return []
        head, length, records, last = b"", 0, records + 1, end
        if last - start >= size:
            parts.append(FilePart(start, last, before, last - start))
            start, before = last, records
    return parts + [FilePart(start, last, before, last - start)] * (start < last)


def _has_type(entry: _Entry, kind: str, content_type: str | tuple[str, ...]) -> bool:
    if entry.headers.get("warc-type") != kind:
        return False
    return entry.headers.get("content-type", "").lower().startswith(content_type)


def _page_record(
    number: int, entry: _Entry, content: bytes, fields: Mapping[str, Any], spec: ReadSpec
) -> Record:
    headers, url, page = entry.headers, fields["url"], None
    types = (*PAGE_TYPES, *PDF_TYPES) if spec.settings.pdf else PAGE_TYPES
    is_truncated = "warc-truncated" in headers or "warc-segment-number" in headers
    is_http = (url or "http").lower().startswith("http") or content.startswith(b"HTTP/")
    if _has_type(entry, "resource", types):
        page = Page(content, headers["content-type"], is_truncated=is_truncated)
    elif headers.get("warc-type") == "response" and is_http and content:
        try:
            page = page_in_response(content, is_truncated or len(content) < entry.size, types)
        except UnreadableFile:
            return Record(number, drop=Drop(UNREADABLE_PAGE))
    elif _has_type(entry, "metadata", "application/json") and _WAT_START.match(content):
        raise UnreadableFile(
            "this is a WAT file, which describes pages and holds none of their text. Give the "
            "crawl's WARC or WET files in the source's path."
        )
    if page is None:
        return Record(number, drop=Drop(NOT_A_PAGE))
    if stand_in := spec.stand_in(fields):
        return Record(number, stand_in.encode(errors="replace"))
    if spec.settings.pdf and (
        is_pdf(page.content) or (page.content_type or "").lower().startswith(PDF_TYPES)
    ):
        record = pdf_record(number, page.content, spec)
    else:
        record = page_record(number, page._replace(url=url), spec)
    record.notices = ["truncated_pages"] if page.is_truncated else ()
    return record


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
            pairs = archived.headers.items_bytes()
            size = sum(len(name) + len(value) + 4 for name, value in pairs)
            headers = {
                name.decode(errors="replace").lower(): value.decode(errors="replace")
                for name, value in reversed(pairs)  # The first of a name counts.
            }
            yield _Entry(headers, size, archived.content_length, read)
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
        headers = {"warc-type": "response", "warc-target-uri": url, "warc-date": date}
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


# Takes a web page out of the HTTP response in which a crawler stored it. warcio parses the headers
# and the chunks. Its decompression has no limit on size, and passes over damage in silence, so that
# part is here.

PAGE_TYPES = ("text/html", "application/xhtml+xml")
STARTS_AS_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*+(<\?xml[^>]*+>\s*+)?(?><!--.*?-->\s*+)*+<(!doctype\s+html|html[\s>])",
    re.I | re.S,
)

_STATUS_LINE = re.compile(rb"\s*HTTP/?[\d.]*[ \t]+(\d{3})", re.I)
_FIRST_CHUNK = re.compile(rb"[0-9a-fA-F]+[ \t]*(;.*)?\r?\n")
_LAST_CHUNK = re.compile(rb"\r?\n0+[ \t]*(;.*)?(\r?\n[\w-]+:.*)*\s*\Z")
_MAX_TRAILER_BYTES = 2048


def page_in_response(stored: bytes, is_truncated: bool, types: tuple[str, ...]) -> Page | None:
    """Returns None for an error, a redirect or another kind of file.

    A crawler may undo a body's chunks or compression and keep their headers, so the body itself
    must show either.
    """
    from warcio.statusandheaders import StatusAndHeadersParser

    if STARTS_AS_PAGE.match(stored):  # HTTP/0.9 has no headers.
        return Page(stored, is_truncated=is_truncated)
    file, status = io.BytesIO(stored), 100
    while status < 200 and status != 101:  # Such as "100 Continue", before the response itself.
        if not (found := _STATUS_LINE.match(stored, file.tell())):
            raise UnreadableFile("it has no status line")
        file.seek(found.start(1))
        status, headers = int(found[1]), StatusAndHeadersParser([], verify=False).parse(file)
    content_type = headers.get_header("Content-Type", "")
    is_other_file = content_type and not content_type.lower().startswith(types)
    if status not in (200, 203) or is_other_file:
        return None
    body = file.read()
    if "chunked" in headers.get_header("Transfer-Encoding", "").lower():
        body, is_cut = _dechunked(body)
        is_truncated |= is_cut
    limit = MAX_PDF_BYTES if content_type.lower().startswith(PDF_TYPES) else MAX_PAGE_BYTES
    coding = headers.get_header("Content-Encoding", "").lower()
    body = _uncompressed(body, coding, is_truncated, limit)
    if not (content_type or STARTS_AS_PAGE.match(body)):
        return None
    return Page(body, content_type, is_truncated=is_truncated)


def _dechunked(body: bytes) -> tuple[bytes, bool]:
    """Returns the content of a body's chunks, and whether they are cut off."""
    from warcio.bufferedreaders import ChunkedDataReader

    if not _FIRST_CHUNK.match(body):
        return body, False
    # warcio takes trailers, like any fault, for the start of a body that has no chunks.
    if last := _LAST_CHUNK.search(body, max(0, len(body) - _MAX_TRAILER_BYTES)):
        body = body[: last.start()] + b"\r\n0\r\n\r\n"
    reader = ChunkedDataReader(io.BytesIO(body))
    content = reader.read()
    if last and reader.not_chunked:
        raise UnreadableFile("its chunks are damaged")
    return content, not last


def _uncompressed(body: bytes, coding: str, is_truncated: bool, limit: int) -> bytes:
    """Gives at most a little more than the limit."""
    compression = compression_of(body)
    if compression not in (None, "gzip"):
        return ByteStream(decompressed([body], str(compression))).read(limit + 1)
    if not compression and (coding not in ("br", "deflate") or _is_markup(body)):
        return body
    import brotli

    try:
        if coding == "br" and not compression:
            unpacker = brotli.Decompressor()
            page: bytes = unpacker.process(body, output_buffer_limit=limit + 1)
            is_complete = unpacker.is_finished()
        else:  # Servers disagree on whether deflate has zlib's header.
            inflater = zlib.decompressobj(47 if compression or body.startswith(b"x") else -15)
            page, is_complete = inflater.decompress(body, limit + 1), inflater.eof
    except (brotli.error, zlib.error) as error:
        raise UnreadableFile(str(error)) from None
    if not (is_complete or is_truncated) and len(page) <= limit:
        raise UnreadableFile("its body is cut off")
    return page


def _is_markup(body: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<", body))
