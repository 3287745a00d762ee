"""Reads WikiExtractor's output: articles between a `<doc ...>` line and a `</doc>` line."""

import html
import re
from collections.abc import Iterator

from tokenmill.corpus.batch import TOO_LARGE
from tokenmill.corpus.fields import Absent, CsvCell
from tokenmill.display import listed
from tokenmill.sources.formats.reader import Reader, ReadSpec, Record
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile, split_at, without_crlf

_SIGNATURE = re.compile(rb'(\xef\xbb\xbf)?\s*<doc id="[^\n]*">[ \t]*[\r\n]')
_OPENING_TAG = re.compile(rb'(\s*)<doc (id="[^\n]*)>[ \t]*(?:\n|\Z)')
_ATTRIBUTE = re.compile(r'(\w+)="(.*?)"(?= \w+="|$)')  # A title's quotes are not escaped.
_CLOSING_TAG = b"\n</doc>"


class WikiExtractorReader(Reader):
    def has_signature(self, head: bytes) -> bool:
        return bool(_SIGNATURE.match(head))

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        pieces, line = split_at(without_crlf(stream), _CLOSING_TAG), 1
        article = next(pieces)
        for following in pieces:  # Only another piece shows that this one was closed.
            if article is None:
                yield Record(line, drop=TOO_LARGE)
            else:
                yield _record(article, line, spec)
                line += article.count(b"\n") + 1
            article = following
        if article and b"\r</doc>" in article:
            raise UnreadableFile("its lines end in a lone CR. Convert them to LF.")
        if article is None or article.strip():
            raise UnreadableFile("its last <doc> is not closed, so it is cut off. Get it again.")


def _record(article: bytes, line: int, spec: ReadSpec) -> Record:
    tag = _OPENING_TAG.match(article)
    if tag is None or b'\n<doc id="' in article[tag.end() - 1 :]:
        raise UnreadableFile("its <doc> and </doc> lines do not pair up. Get it again.", line)
    line += tag[1].count(b"\n")
    attributes = dict(_ATTRIBUTE.findall(tag[2].decode(errors="replace")))
    values = [
        CsvCell(html.unescape(attributes[name]))
        if name in attributes
        else Absent(listed(attributes))
        for name in spec.fields
    ]
    return Record(line, article[tag.end() :].strip(b"\n"), values)
