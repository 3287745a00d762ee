"""Reads a web page as one document, which is its main text without menus and markup."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress

from tokenmill.documents.batch import TOO_LARGE
from tokenmill.errors import require_extra
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.reader import Record, RecordReader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream, split_at

MOST_PAGE_BYTES = 16 << 20  # Parsing takes many times a page's size in memory.
_CHARSET_TAG = re.compile(rb"<meta[^<>]{1,200}?charset\s*=\s*[\"']?([\w-]+)", re.I)
_MARKS = {
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class HtmlReader(RecordReader):
    is_text = False  # A page declares its own encoding.
    keys = ("html",)

    def unit(self, spec: ReadSpec) -> str:
        return ""

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.fields:
            raise UnreadableFile("a web page has no fields. Remove the keys that name any.")
        for page in split_at(stream, None):
            if page is None:
                yield Record.bad(1, TOO_LARGE)
            else:
                yield page_record(1, page, spec.settings.encoding, spec, stream.notices)


def page_record(
    number: int, page: bytes, encoding: str | None, spec: ReadSpec, notices: list[str]
) -> Record:
    """Returns the record of a page, given the encoding that its server or the recipe names."""
    if len(page) > MOST_PAGE_BYTES:
        return Record(number, reason="page_too_large")
    extractor = spec.settings.html or "resiliparse"
    require_extra("web", "resiliparse", extractor)
    html = _decoded(page, encoding, notices)
    if extractor == "trafilatura":
        import trafilatura

        text = trafilatura.extract(html, favor_precision=True, include_comments=False) or ""
    else:
        from resiliparse.extract.html2text import extract_plain_text

        text = extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False)
    return Record(number, text.encode(errors="replace"))


def _decoded(page: bytes, encoding: str | None, notices: list[str]) -> str:
    """Follows a byte-order mark, valid UTF-8, `encoding` or the page's own tag, in that order.

    Failing all of those it guesses, which is counted.
    """
    from resiliparse.parse.encoding import detect_encoding, map_encoding_to_html5

    marked = next((name for mark, name in _MARKS.items() if page.startswith(mark)), None)
    declared = encoding and map_encoding_to_html5(encoding, fallback_utf8=False)
    # UTF-16 and ISO-2022 can pass for UTF-8. Any other page that does was declared wrongly.
    first = declared if b"\0" in page[:100] or b"\x1b" in page else None
    for codec in [str(name) for name in (marked, first, "utf-8", declared) if name]:
        with suppress(UnicodeDecodeError, LookupError):
            return page.decode(codec)
    if tag := _CHARSET_TAG.search(page, 0, 4096):
        with suppress(UnicodeDecodeError, LookupError):
            return page.decode(map_encoding_to_html5(tag[1].decode(), fallback_utf8=False) or "")
    notices.append("guessed_encoding")
    return page.decode(detect_encoding(page) or "utf-8", "replace")
