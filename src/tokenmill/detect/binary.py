"""Names the files that no reader understands."""

import re

from tokenmill.detect.filenames import COMPRESSIONS_BY_SUFFIX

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
