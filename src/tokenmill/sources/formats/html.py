"""Reads a web page as one document, which is its main text without menus and markup."""

import functools
import importlib.metadata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from tokenmill.corpus.batch import TOO_LARGE
from tokenmill.corpus.ledger import Drop
from tokenmill.errors import require_extra
from tokenmill.sources.formats.reader import Reader, ReadSettings, ReadSpec, Record
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile, split_at

MAX_PAGE_BYTES = 16 << 20  # Parsing takes many times a page's size in memory.
# Reasons for which a record of a crawl is dropped.
NOT_A_PAGE, UNREADABLE_PAGE, PAGE_TOO_LARGE = "not_a_page", "unreadable_page", "page_too_large"

UTF8_PAGE = "text/html; charset=utf-8"

_DECODING_PACKAGES = ("warcio", "w3lib", "frostwork")  # w3lib decodes with frostwork.
EXTRACTORS = {  # With their packages.
    "article": ("selectolax", "resiliparse"),
    "resiliparse": ("resiliparse",),
    "trafilatura": ("trafilatura", "lxml", "justext"),
}


class Page(NamedTuple):
    content: bytes
    content_type: str | None = None  # The HTTP header, which may name a charset.
    url: str | None = None
    is_truncated: bool = False


class HtmlReader(Reader):
    is_text = False  # A page declares its own encoding.
    keys = ("html",)

    def unit(self, spec: ReadSpec) -> str:
        return ""

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        if spec.fields:
            raise UnreadableFile("a web page has no fields. Remove the keys that name any.")
        # With `encoding`, detection has converted the stream.
        content_type = UTF8_PAGE if spec.settings.encoding else None
        for content in split_at(stream, None):
            if content is None:
                yield Record(1, drop=TOO_LARGE)
            else:
                yield page_record(1, Page(content, content_type), spec)


def page_record(number: int, page: Page, spec: ReadSpec) -> Record:
    if number <= spec.skipped:
        return Record(number)
    if len(page.content) > MAX_PAGE_BYTES:
        return Record(number, drop=Drop(PAGE_TOO_LARGE))
    extractor = spec.settings.html or "resiliparse"
    require_extra("web", "w3lib", EXTRACTORS[extractor][0])
    from w3lib.encoding import html_to_unicode

    from tokenmill.sources.formats.html_limits import is_within_limits  # Loads Numba.

    spec.packages.update(page_packages(spec.settings))
    _, html = html_to_unicode(page.content_type, page.content, url=page.url)
    if not is_within_limits(html.encode()):
        return Record(number, drop=Drop(PAGE_TOO_LARGE))
    return Record(number, main_text(html, extractor).encode(errors="replace"))


def main_text(html: str, extractor: str) -> str:
    if extractor == "article":
        from tokenmill.sources.formats.article import article_text

        return article_text(html)
    if extractor == "trafilatura":
        import trafilatura

        return trafilatura.extract(html, favor_precision=True, include_comments=False) or ""
    from resiliparse.extract.html2text import extract_plain_text

    return str(extract_plain_text(html, main_content=True, alt_texts=False, list_bullets=False))


def page_packages(settings: ReadSettings) -> dict[str, str]:
    """Returns the installed versions of the packages that make a source's pages into text."""
    names = (*_DECODING_PACKAGES, *EXTRACTORS[settings.html or "resiliparse"])
    return {name: version for name in names if (version := installed_version(name))}


@functools.cache
def installed_version(package: str) -> str | None:
    with suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return None


def is_installed(versions: Mapping[str, str]) -> bool:
    """Says whether the packages that made some cached text would make it now."""
    return all(installed_version(name) == version for name, version in versions.items())
