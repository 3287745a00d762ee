"""Settles how one file is read. Its content decides first, and its name only breaks a tie."""

import json
import re
from collections.abc import Sequence

from msgspec.structs import replace

from tokenmill.detect import csv_header, filenames
from tokenmill.detect.encoding import as_utf8, is_binary
from tokenmill.detect.text_field import choose_text_field
from tokenmill.display import quoted
from tokenmill.readers import READERS
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.json_values import LENIENT_DECODER
from tokenmill.readers.spec import ReadSettings, ReadSpec
from tokenmill.readers.stream import ByteStream

_SIGNATURE_BYTES = 8192
_HEAD_BYTES = 64 << 10
_POINTER_FILES = (b"version https://git-lfs.github.com/spec/", b"/annex/objects/")
# This is an object with a quoted key. Prose such as `[Chapter 1]` or `{{Infobox` does not match.
_JSON_RECORD = re.compile(rb'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


def detect(
    stream: ByteStream, name: str, settings: ReadSettings, fields: Sequence[str]
) -> tuple[ReadSpec, ByteStream]:
    """Returns how to read a file, and the stream to read. A text format's stream is UTF-8."""
    spec = ReadSpec(settings=settings, fields=fields, text_field=settings.text_field or "text")
    head = stream.peek(_SIGNATURE_BYTES)
    if settings.format == "code":
        if is_binary(head, settings.encoding):
            return replace(spec, format="code", is_binary=True), stream
        return replace(spec, format="code"), as_utf8(stream, settings)
    if head.startswith(_POINTER_FILES) and len(head) < 1024:
        raise UnreadableFile("this is a pointer to a file, not the file. Run `git lfs pull`.")

    proven = next((kind for kind, reader in READERS.items() if reader.has_signature(head)), None)
    if proven and not READERS[proven].is_text:
        spec = replace(spec, format=proven)
    else:
        stream = as_utf8(stream, settings)
        spec = _text_spec(stream, name, replace(spec, format=proven or settings.format))
    if not settings.text_field and (sample := READERS[spec.format].sample_fields(stream, spec)):
        spec = choose_text_field(spec, sample)
    return spec, stream


def _text_spec(stream: ByteStream, name: str, spec: ReadSpec) -> ReadSpec:
    head = stream.peek(_HEAD_BYTES)
    kind = _guess_format(head, name, spec.settings) if spec.format == "auto" else spec.format
    if not READERS[kind].is_text:
        start = quoted(head.decode(errors="replace"), 40)
        raise UnreadableFile(f"this is not Parquet or Arrow: it starts with {start}. Get it again.")
    spec = replace(spec, format=kind, line_end=_line_end(head))
    if kind == "json":
        return replace(spec, json_lines=_is_json_lines(head))
    if kind == "csv":
        return csv_header.with_layout(spec, stream)
    return spec


def _guess_format(head: bytes, name: str, settings: ReadSettings) -> str:
    hint = filenames.hint(name)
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
    if has_header or (settings.text_field and csv_header.find_header(head, settings)):
        return "csv"
    if settings.text_field and head.strip():
        raise UnreadableFile(
            f"source {quoted(settings.label)} has a text_field, but this is plain text. "
            "Leave the file out of the source's path, or set its format."
        )
    return "code" if hint == "code" else "text"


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
