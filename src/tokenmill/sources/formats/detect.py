"""Settles how one file is read. Its content decides first, and its name only breaks a tie."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from tokenmill.corpus.fields import LENIENT_DECODER, CsvCell
from tokenmill.display import listed, quoted
from tokenmill.sources import filenames
from tokenmill.sources.filenames import COMPRESSIONS_BY_SUFFIX
from tokenmill.sources.formats import READERS, csv_header
from tokenmill.sources.formats.csv_header import with_layout
from tokenmill.sources.formats.encoding import as_utf8, has_wide_characters, is_binary
from tokenmill.sources.formats.reader import ReadSettings, ReadSpec
from tokenmill.sources.formats.stream import ByteStream, UnreadableFile
from tokenmill.sources.formats.text_field import choose_text_field
from tokenmill.sources.formats.warc import STARTS_AS_PAGE

_SIGNATURE_BYTES = 8192
_HEAD_BYTES = 64 << 10
_POINTER_FILES = (b"version https://git-lfs.github.com/spec/", b"/annex/objects/")
_XML = re.compile(rb"\s*<\?xml\s")
# An object with a quoted key. Prose such as `[Chapter 1]` or `{{Infobox` does not match.
_JSON_RECORD = re.compile(rb'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


def detect(
    stream: ByteStream,
    name: str,
    settings: ReadSettings,
    fields: Sequence[str],
    has_text: bool,
    optional_fields: Sequence[str] = (),
) -> tuple[ReadSpec, ByteStream]:
    """Returns how to read a file, and the stream to read. A text format's stream is UTF-8.

    `name` is the file's path below its source, and then inside any archives.
    """
    if not has_text:  # CSV's header is then found by one of the other columns.
        settings = settings.model_copy(update={"text_field": fields[0]})
    text_field = settings.text_field or "text"
    spec = ReadSpec(
        settings=settings,
        fields=fields,
        optional_fields=optional_fields,
        text_field=text_field,
        records=settings.records,
        has_text=has_text,
    )
    head = stream.peek(_SIGNATURE_BYTES)
    proven = next((kind for kind, reader in READERS.items() if reader.has_signature(head)), None)
    is_for_files = settings.documents in (None, "file") and not settings.text_field
    if proven == "pdf" and not (
        settings.pdf and is_for_files and settings.format in ("auto", "pdf")
    ):
        proven = None  # It is then a binary file among text or records.
    if settings.format == "code":
        spec = replace(spec, format="code", is_binary=is_binary(head, settings.encoding))
        if not spec.is_binary:
            stream = as_utf8(stream, settings)
    elif proven and not READERS[proven].is_text and (proven, settings.format) != ("warc", "text"):
        spec = replace(spec, format=proven)
    elif settings.format == "html" or (settings.format == "auto" and _is_page(head, name)):
        spec = replace(spec, format="html")
        _refuse_unread_file(head, name, settings)
        if settings.encoding:
            stream = as_utf8(stream, settings)
    else:
        kind = proven if proven and settings.format == "auto" else settings.format
        spec, stream = _as_text(stream, name, replace(spec, format=kind))
    if spec.records and spec.format != "json":
        raise UnreadableFile(f"`records` is for JSON, and this is {spec.format}. Remove that key.")
    if not settings.text_field and (sample := READERS[spec.format].sample_fields(stream, spec)):
        spec = choose_text_field(spec, sample)
    return _without_absent_columns(_with_partition_values(spec, stream, name), stream), stream


def _is_page(head: bytes, name: str) -> bool:
    """An error page that was saved in the place of records is left to fail as those."""
    if filenames.is_web_page(name):
        return not _JSON_RECORD.match(head)
    is_open = filenames.hint(name) in ("", "packed") and not filenames.is_web_archive(name)
    return is_open and bool(STARTS_AS_PAGE.match(head))


def _refuse_unread_file(head: bytes, name: str, settings: ReadSettings) -> None:
    if head.startswith(_POINTER_FILES) and len(head) < 1024:
        raise UnreadableFile("this is a pointer to a file, not the file. Run `git lfs pull`.")
    if has_wide_characters(head, settings.encoding):
        return
    if compression := unknown_compression(head, name):
        raise UnreadableFile(
            f"it is compressed with {compression}, which tokenmill does not read. Unpack it, or "
            "compress it with gzip, zstd, bz2 or xz."
        )


def _as_text(stream: ByteStream, name: str, spec: ReadSpec) -> tuple[ReadSpec, ByteStream]:
    settings, raw_head = spec.settings, stream.peek(_SIGNATURE_BYTES)
    _refuse_unread_file(raw_head, name, settings)
    is_wide = has_wide_characters(raw_head, settings.encoding)
    stream = as_utf8(stream, settings)
    head = stream.peek(_HEAD_BYTES)
    is_open = settings.format == "auto" and not settings.records
    if is_open and (container := unknown_container(head[:_SIGNATURE_BYTES])):
        more = " To read it as it is, set `format`." if is_utf8(head) else ""
        raise UnreadableFile(container + more)
    if not is_wide and (what := binary_kind(raw_head)):
        # As one plain text that is not UTF-8, it is a bad record, which a build may skip.
        is_one_text = settings.format in ("auto", "text") and settings.documents in (None, "file")
        if is_one_text and not (
            settings.encoding or filenames.holds_records(name) or is_utf8(head)
        ):
            return replace(spec, format="text", binary_kind=what), stream
        raise UnreadableFile(f"this is {what}, not text. Leave it out of the source's path.")
    kind = _guess_format(head, name, spec) if spec.format == "auto" else spec.format
    if kind == "html":  # Its tags were hidden by UTF-16, whose mark the page's reader needs.
        return replace(spec, format=kind), ByteStream(chain([BOM_UTF8], stream))
    if not READERS[kind].is_text:
        start = quoted(head.decode(errors="replace"), 40)
        wanted = kind.upper() if kind in ("warc", "pdf") else "Parquet or Arrow"
        raise UnreadableFile(f"this is not {wanted}: it starts with {start}. Get it again.")
    if spec.optional_fields and kind != "json" and head.strip():
        raise _no_chats_error(kind)
    spec = replace(spec, format=kind, line_end=_line_end(head))
    if kind == "json":
        spec = replace(spec, json_lines=_is_json_lines(head))
    elif kind == "csv":
        spec = with_layout(spec, stream)
    return spec, stream


def _guess_format(head: bytes, name: str, spec: ReadSpec) -> str:
    hint, settings = filenames.hint(name), spec.settings
    if _is_page(head, name):
        return "html"
    if READERS["wikiextractor"].has_signature(head):
        return "wikiextractor"
    if filenames.is_web_archive(name):
        return "warc"
    if settings.documents:
        return "text"
    if _JSON_RECORD.match(head) and hint != "code":
        return "json"
    has_header = csv_header.starts_with_header(head, settings)
    if hint == "json" and has_header and not head.lstrip().startswith((b"{", b"[")):
        return "csv"
    if hint in ("json", "csv"):
        return hint
    if hint == "table":
        return "parquet"
    if hint == "archive":
        raise UnreadableFile("this is not a tar or a zip file, or it is damaged. Get it again.")
    if settings.header is not None or (
        settings.text_field and csv_header.find_header(head, settings)
    ):
        return "csv"
    if has_header:
        if not csv_header.has_text_below_header(head, settings):
            raise _table_error()
        return "csv"
    if settings.text_field and head.strip() and not spec.optional_fields:
        what = "has a text_field" if spec.has_text else "names fields"
        raise UnreadableFile(
            f"source {quoted(settings.label)} {what}, but this is plain text. "
            "Leave the file out of the source's path, or set its format."
        )
    if hint == "code":
        return "code"
    if _XML.match(head):
        raise UnreadableFile(
            "this is XML, whose markup would be read as text. Convert it to JSON Lines, or set "
            "`format: text` to keep the markup."
        )
    if csv_header.is_table(head, settings):
        raise _table_error()
    return "text"


def _table_error() -> UnreadableFile:
    return UnreadableFile(
        "its lines look like the rows of a table. Set `format: csv` and text_field to read one "
        "column, or `format: text` to read it as it is.",
        suggestion={"format": "csv"},
    )


def _with_partition_values(spec: ReadSpec, stream: ByteStream, name: str) -> ReadSpec:
    """Takes the fields that a file lacks from folders such as lang=en, as Hive does."""
    values = {key: value for key, value in filenames.partitions(name).items() if key in spec.fields}
    if values and spec.csv_layout:
        values = {key: value for key, value in values.items() if key not in spec.csv_layout.names}
    elif values and (sample := READERS[spec.format].sample_fields(stream, spec)):
        values = {key: value for key, value in values.items() if key not in sample.names}
    if not values:
        return spec
    return replace(
        spec,
        fields=[field for field in spec.fields if field not in values],
        partition_values={
            key: None if text is None else CsvCell(text) for key, text in values.items()
        },
    )


def _no_chats_error(kind: str) -> UnreadableFile:
    return UnreadableFile(
        f"`chat` reads JSON, Parquet and Arrow, and this is {kind}. Convert the file, or leave it "
        "out of the source's path."
    )


def _without_absent_columns(spec: ReadSpec, stream: ByteStream) -> ReadSpec:
    """Gives None for each optional field that a table has no column for."""
    if not spec.optional_fields or READERS[spec.format].is_text:
        return spec
    if (sample := READERS[spec.format].sample_fields(stream, spec)) is None:
        raise _no_chats_error(spec.format)
    absent = [
        name for name in spec.optional_fields if name in spec.fields and name not in sample.names
    ]
    if not (present := [name for name in spec.fields if name not in absent]):
        raise UnreadableFile(f"it has no chat among {listed(sample.names)}. Set chat.field.")
    constants = dict.fromkeys(absent) | spec.partition_values
    return replace(spec, fields=present, partition_values=constants)


def _line_end(head: bytes) -> bytes:
    """Returns LF, unless the file's lines end in CR alone."""
    return b"\r" if b"\r" in head[:-1] and b"\n" not in head else b"\n"


def _is_json_lines(head: bytes) -> bool:
    first, _, rest = head.lstrip().partition(_line_end(head))
    if first.startswith(b"[") or _holds_several_objects(first):
        return False
    is_unfinished = first.startswith(b"{") and not first.rstrip().endswith(b"}")
    return not (is_unfinished and rest.lstrip().startswith((b'"', b"}")))


def _holds_several_objects(line: bytes) -> bool:
    if not re.search(rb"\}\s*\{", line):
        return False
    text = line.decode(errors="replace")
    try:
        return text[LENIENT_DECODER.raw_decode(text)[1] :].lstrip().startswith("{")
    except (json.JSONDecodeError, RecursionError):
        return False


_COMPRESSIONS = {
    "LZ4": rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18",
    "Snappy": rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0",
    "7-Zip": rb"7z\xbc\xaf\x27\x1c",
    "RAR": rb"Rar!\x1a\x07",
    "lzip": rb"LZIP\x01",
    "LZMA": rb"\x5d\0\0",
    "LZO": rb"\x89LZO\0",
    "compress (.Z)": rb"\x1f\x9d",
    "zlib": rb"\x78[\x01\x9c]|\x78\xda(?![\x80-\xbf])",
}
_OTHER_FORMATS = {
    "a PDF file": rb"%PDF-\d",
    "an image": rb"\x89PNG|\xff\xd8\xff|GIF8[79]a",
    "an SQLite database": rb"SQLite format 3\0",
    "a NumPy array": rb"\x93NUMPY",
    "an HDF5 file": rb"\x89HDF",
    "an Avro file": rb"Obj\x01",
    "a Python pickle": rb"\x80[\x04\x05]\x95",
    "an old Office document": rb"\xd0\xcf\x11\xe0",
}
_TO_WARC = "Convert it to WARC, or save its pages as HTML files."
# Each of these holds many pages or much markup, so it is not one bad record to skip.
_CONTAINERS = {
    "a ZIM archive": (rb"ZIM\x04", _TO_WARC),
    "a Safari web archive": (rb"bplist00(?s:.{0,64})Web(MainResource|Subresources)", _TO_WARC),
    "an MHTML web archive": (
        rb"From: [<\"]?Saved by|(?=[\w-]+:)(?:[^\r\n]++\r?\n){0,30}?"
        rb"(?i:Content-Type: *multipart/related)",
        _TO_WARC,
    ),
    "a HAR log of a browser's requests": (
        rb'\s*\{\s*"log"\s*:\s*\{(?=(?s:.*?)"(creator|startedDateTime)"\s*:)',
        _TO_WARC,
    ),
    "a CDX index of a web archive": (
        rb" ?CDX( [a-zA-Z])+\r?\n|[\w,:-]+\)/\S* \d{14} [{h]",
        "Give the WARC files that it lists.",
    ),
    "a MediaWiki XML dump": (rb"(<\?xml[^>]*>)?\s*<mediawiki\s", "Convert it with WikiExtractor."),
    "an RTF document": (rb"\{\\rtf1", "Convert it to plain text."),
}
_SIGNATURES = re.compile(
    b"|".join(b"(%s)" % mark for mark in (*_COMPRESSIONS.values(), *_OTHER_FORMATS.values()))
)
_ANY_CONTAINER = re.compile(b"|".join(mark for mark, _ in _CONTAINERS.values()))
_NAMES = [*_COMPRESSIONS, *_OTHER_FORMATS]
# Text may hold tabs, line breaks, form feeds, backspaces, bells and terminal escapes.
_CONTROL_BYTES = bytes([*range(7), *range(0x10, 0x1A)])


def unknown_compression(head: bytes, name: str) -> str | None:
    """Names a compression that tokenmill does not undo."""
    if (found := _by_signature(head)) in _COMPRESSIONS:
        return found
    by_name = COMPRESSIONS_BY_SUFFIX.get(name.rpartition(".")[2].lower())
    return by_name if by_name and not is_utf8(head) else None


def unknown_container(head: bytes) -> str | None:
    """Names a kind of archive or document that tokenmill does not read, and says what to do."""
    if not _ANY_CONTAINER.match(head):
        return None
    return next(
        f"this is {name}, which tokenmill does not read. {remedy}"
        for name, (mark, remedy) in _CONTAINERS.items()
        if re.match(mark, head)
    )


def binary_kind(head: bytes) -> str | None:
    """Says what a file is, such as "a PDF file", if it is not text."""
    if (found := _by_signature(head)) in _OTHER_FORMATS:
        return found
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    # Random bytes have 7% of these. Valid UTF-8 is given more benefit of the doubt.
    if (
        controls > 8
        and 40 * controls > len(head)
        and (4 * controls > len(head) or not is_utf8(head))
    ):
        return "binary data"
    return None


def is_utf8(head: bytes) -> bool:
    """Says whether bytes are valid UTF-8, but for a character that their end cuts off."""
    try:
        head.decode()
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return True


def _by_signature(head: bytes) -> str | None:
    found = _SIGNATURES.match(head)
    return _NAMES[found.lastindex - 1] if found and found.lastindex else None
