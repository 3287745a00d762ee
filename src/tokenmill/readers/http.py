"""Takes a web page out of the HTTP response in which a crawler stored it.

warcio parses the headers and the chunks. Its decompression has no limit on size, and passes over
damage in silence, so that part is here.
"""

import io
import re
import zlib

from tokenmill.readers.compression import compression_of, decompressed
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.html import MAX_PAGE_BYTES, Page
from tokenmill.readers.stream import ByteStream

PAGE_TYPES = ("text/html", "application/xhtml+xml")
STARTS_AS_PAGE = re.compile(
    rb"(\xef\xbb\xbf)?\s*+(<\?xml[^>]*+>\s*+)?(?><!--.*?-->\s*+)*+<(!doctype\s+html|html[\s>])",
    re.I | re.S,
)

_STATUS_LINE = re.compile(rb"\s*HTTP/?[\d.]*[ \t]+(\d{3})", re.I)
_FIRST_CHUNK = re.compile(rb"[0-9a-fA-F]+[ \t]*(;.*)?\r?\n")
_LAST_CHUNK = re.compile(rb"\r?\n0+[ \t]*(;.*)?(\r?\n[\w-]+:.*)*\s*\Z")
_MAX_TRAILER_BYTES = 2048


def page_in_response(stored: bytes, is_truncated: bool) -> Page | None:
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
    is_other_file = content_type and not content_type.lower().startswith(PAGE_TYPES)
    if status not in (200, 203) or is_other_file:
        return None
    body = file.read()
    if "chunked" in headers.get_header("Transfer-Encoding", "").lower():
        body, is_cut = _dechunked(body)
        is_truncated |= is_cut
    body = _uncompressed(body, headers.get_header("Content-Encoding", "").lower(), is_truncated)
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


def _uncompressed(body: bytes, coding: str, is_truncated: bool) -> bytes:
    """Gives at most a little more than the largest page."""
    compression = compression_of(body)
    if compression not in (None, "gzip"):
        return ByteStream(decompressed([body], str(compression))).read(MAX_PAGE_BYTES + 1)
    if not compression and (coding not in ("br", "deflate") or _is_markup(body)):
        return body
    import brotli

    try:
        if coding == "br" and not compression:
            unpacker = brotli.Decompressor()
            page: bytes = unpacker.process(body, output_buffer_limit=MAX_PAGE_BYTES + 1)
            is_complete = unpacker.is_finished()
        else:  # Servers disagree on whether deflate has zlib's header.
            inflater = zlib.decompressobj(47 if compression or body.startswith(b"x") else -15)
            page, is_complete = inflater.decompress(body, MAX_PAGE_BYTES + 1), inflater.eof
    except (brotli.error, zlib.error) as error:
        raise UnreadableFile(str(error)) from None
    if not (is_complete or is_truncated) and len(page) <= MAX_PAGE_BYTES:
        raise UnreadableFile("its body is cut off")
    return page


def _is_markup(body: bytes) -> bool:
    return bool(re.match(rb"(\xef\xbb\xbf)?\s*<", body))
