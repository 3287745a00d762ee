"""Takes a web page out of the HTTP response in which a crawler stored it."""

import http.client
import io
import re
import zlib
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenmill.readers.compression import compression_of, decompressed
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.html import MOST_PAGE_BYTES
from tokenmill.readers.stream import ByteStream

PAGE_TYPES = ("text/html", "application/xhtml+xml")


class Page(NamedTuple):
    content: bytes
    encoding: str | None


def page_in_response(stored: bytes) -> Page | None:
    """Returns None for an error, a redirect or another kind of file.

    A crawler may undo a body's chunks or compression and keep their headers, so the body itself
    must show either.
    """
    file = io.BytesIO(stored)
    connection: Any = SimpleNamespace(makefile=lambda mode: file)
    response = http.client.HTTPResponse(connection)
    try:
        response.begin()
        body = stored[file.tell() :]
        if response.chunked and re.match(rb"[0-9a-fA-F]+[ \t]*(;.*)?\r?\n", body):
            body = response.read()
    except (http.client.HTTPException, ValueError, OverflowError) as error:
        raise UnreadableFile(repr(error)) from None
    kind = response.headers.get_content_type() if "Content-Type" in response.headers else None
    if response.status != 200 or kind not in (None, *PAGE_TYPES):
        return None
    body = _uncompressed(body, response.headers.get("Content-Encoding", "").strip().lower())
    if kind is None and not re.match(rb"\s*<(!doctype html|html)", body, re.I):
        return None
    return Page(body, response.headers.get_content_charset())


def _uncompressed(body: bytes, coding: str) -> bytes:
    if compression := compression_of(body):
        return ByteStream(decompressed([body], compression)).read(MOST_PAGE_BYTES + 1)
    if coding not in ("br", "deflate") or body.lstrip().startswith(b"<"):
        return body
    import brotli

    try:
        if coding == "br":
            unpacker = brotli.Decompressor()
            page: bytes = unpacker.process(body, output_buffer_limit=MOST_PAGE_BYTES + 1)
            is_whole = unpacker.is_finished()
        else:  # Servers disagree on whether deflate has zlib's header.
            inflater = zlib.decompressobj(15 if body.startswith(b"x") else -15)
            page, is_whole = inflater.decompress(body, MOST_PAGE_BYTES + 1), inflater.eof
    except (brotli.error, zlib.error) as error:
        raise UnreadableFile(str(error)) from None
    if not is_whole and len(page) <= MOST_PAGE_BYTES:
        raise UnreadableFile("its body is cut off")
    return page
