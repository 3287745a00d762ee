"""Reads JSON: one record on each line, an array of records, or records one after another."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from tokenmill.display import quoted
from tokenmill.documents.batch import TOO_LARGE, DocumentBatch, FileOrigin
from tokenmill.documents.texts import is_utf8, texts_of
from tokenmill.documents.whole_record import RECORD
from tokenmill.readers.json_values import (
    SURROGATE,
    BadJson,
    parse_lines,
    parse_sequence,
    parse_wrapped,
    value_below,
)
from tokenmill.readers.parts import FilePart, split_after
from tokenmill.readers.reader import FieldSample, Record, RecordReader
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import ByteStream, whole_lines
from tokenmill.store.chunks import ChunkedFile

_WORTH_A_KERNEL = 512 << 10
_SAMPLED_RECORDS = 100
_DEEPEST_LISTED_FIELD = 4
_ABSENT = object()
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    bool: "true or false",
    str: "a string",
    type(None): "null",
}


class JsonReader(RecordReader):
    keys = ("text_field", "records", "list_separator")

    def unit(self, spec: ReadSpec) -> str:
        return "line" if spec.json_lines and not spec.records else "record"

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        return split_after(file, rb"\n", size) if _has_plain_lines(spec) else []

    def read(
        self, stream: ByteStream, spec: ReadSpec, origin: FileOrigin
    ) -> Iterator[DocumentBatch]:
        is_simple = _has_plain_lines(spec) and not (spec.fields or spec.settings.encoding)
        if not is_simple or len(stream.peek(_WORTH_A_KERNEL)) < _WORTH_A_KERNEL:
            yield from super().read(stream, spec, origin)
            return
        from tokenmill.readers.json_scan import scan_lines  # It loads Numba, which takes a while.

        lines_before = 0
        for lines in whole_lines(stream):
            count = int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))
            found = is_utf8(texts_of([lines])) and scan_lines(lines, count, spec.text_field)
            if found:
                yield DocumentBatch([origin], found[0], found[1] + lines_before, found[1])
            else:
                batches = super().read(ByteStream([lines]), spec, origin)
                yield from (batch.renumbered(lines_before) for batch in batches)
            lines_before += count
        # What is left is the last line if it has no end, or all from a line that is too long.
        yield from (batch.renumbered(lines_before) for batch in super().read(stream, spec, origin))

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample | None:
        is_array = stream.peek(1024).lstrip().startswith(b"[")
        values: list[Any] = []
        for _, value in itertools.islice(_values(stream.look_ahead(), spec), _SAMPLED_RECORDS):
            values.append(value)
            if value == BadJson(TOO_LARGE):
                break
            if isinstance(value, dict) and "text" in value and not _may_wrap(value, len(values)):
                break
        records = [dict(leaf_fields(value)) for value in values if isinstance(value, dict)]
        if not any(records):
            return None
        is_alone = len(values) == 1 and _may_wrap(values[0], 1)
        return sample_of(records, is_alone and not (is_array or spec.records))

    def records(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record]:
        name, others = spec.text_field, spec.fields
        defaults = [None if other in spec.optional_fields else _ABSENT for other in others]
        takes_bare_strings = not (others or spec.settings.text_field)
        for number, value in _values(stream, spec):
            if type(value) is dict:
                text = _field(value, name) if spec.has_text else ""
                values = (
                    list(map(_field, itertools.repeat(value), others, defaults)) if others else ()
                )
                if text is _ABSENT or _ABSENT in values:
                    absent = name if text is _ABSENT else others[values.index(_ABSENT)]
                    present = list(dict(leaf_fields(value)))
                    yield Record.bad(number, spec.missing_field_cause(absent, present))
                elif isinstance(text, str) or text is None:
                    yield Record(number, _encoded(text, stream), values)
                elif _is_list_of_strings(text):
                    yield Record(number, _encoded(spec.join_list(text), stream), values)
                else:
                    cause = f"{quoted(name)} is {_type_name(text)}, not text."
                    yield Record.bad(number, f"{cause} Mend it, or set text_field.")
            elif isinstance(value, BadJson):
                yield Record.bad(number, value.cause)
            elif isinstance(value, str | None) and takes_bare_strings:
                yield Record(number, _encoded(value, stream))
            else:
                cause = f"the record is {_type_name(value)}, not an object. Mend it."
                yield Record.bad(number, cause)


def _has_plain_lines(spec: ReadSpec) -> bool:
    return spec.json_lines and not spec.records and spec.line_end == b"\n"


def sample_of(records: list[dict[str, Any]], is_one_object: bool = False) -> FieldSample:
    fields = [field for record in records for field in record.items()]
    with_text = dict.fromkeys(name for name, value in fields if isinstance(value, str))
    return FieldSample(list(dict(fields)), list(with_text), lambda: records, is_one_object)


def _values(stream: ByteStream, spec: ReadSpec) -> Iterator[tuple[int, Any]]:
    if spec.records:
        return parse_wrapped(stream, spec, spec.records)
    return parse_lines(stream, spec) if spec.json_lines else parse_sequence(stream, spec)


def _may_wrap(record: dict[str, Any], number: int) -> bool:
    """Says whether a record could be a wrapper, should it be the only one in its file."""
    return number == 1 and any(isinstance(value, list) for _, value in leaf_fields(record))


def _is_list_of_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str | None) for item in value)


def _type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "a number")


def _encoded(text: str | None, stream: ByteStream) -> bytes | None:
    """Encodes a text as UTF-8. JSON can spell half of a surrogate pair, which becomes U+FFFD."""
    if text is None:
        return None
    try:
        return text.encode()
    except UnicodeEncodeError:
        stream.notices.append("repaired")
        return SURROGATE.sub("\ufffd", text).encode()


def leaf_fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each field that is not itself an object."""
    for name, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < _DEEPEST_LISTED_FIELD:
            yield from leaf_fields(value, f"{prefix}{name}.")
        else:
            yield SURROGATE.sub("\ufffd", prefix + name), value


def _field(record: Any, name: str, default: Any = _ABSENT) -> Any:
    if name in record:
        return record[name]
    return record if name == RECORD else value_below(record, name.split("."), default)
