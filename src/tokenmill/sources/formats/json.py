"""Reads JSON: one record on each line, an array of records, or records one after another."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.corpus.fields import LENIENT_DECODER, RECORD, SURROGATE, Absent, value_below
from tokenmill.corpus.ledger import Drop, bad, missing_field
from tokenmill.corpus.texts import Texts, is_utf8, texts_of
from tokenmill.display import listed, quoted
from tokenmill.sources.formats.reader import (
    FieldSample,
    FilePart,
    Reader,
    ReadSpec,
    Record,
    RecordColumns,
    split_after,
)
from tokenmill.sources.formats.stream import (
    CHUNK_BYTES,
    ByteStream,
    UnreadableFile,
    split_at,
    whole_lines,
)
from tokenmill.sources.raw import ChunkedFile

_ABSENT = object()
_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_DEEP = "the JSON is nested too deeply (the limit is several hundred levels). Flatten it."


def parse_lines(stream: ByteStream, spec: ReadSpec) -> Iterator[tuple[int, Any]]:
    """Yields the value on each line that is not blank, with the line's number.

    Here and below, a `Drop` stands for a value that cannot be parsed while the others can.
    """
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(split_at(stream, spec.line_end), 1):
        if line is None:
            yield number, TOO_LARGE
        elif line and not line.isspace():
            try:
                value = decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                value = _parse_leniently(line, spec)
            yield number, value


def _parse_leniently(line: bytes, spec: ReadSpec) -> Any:
    try:
        # Files that were joined by `cat` keep their byte-order marks.
        return LENIENT_DECODER.decode(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return spec.settings.undecodable()
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        column = error.pos + 1
        why = f"not valid JSON: {problem} at column {column}. Fix or remove the line."
        return bad("invalid_json", why)
    except RecursionError:
        return bad("too_deep", _TOO_DEEP)


def parse_sequence(stream: ByteStream, spec: ReadSpec) -> Iterator[tuple[int, Any]]:
    """Yields the items of top-level arrays, and other top-level values, numbered from 1.

    A syntax error ends the file, since nothing shows where the next record starts.
    """
    window, numbers = _JsonWindow(stream, spec), itertools.count(1)
    while window.next_character():
        for _ in window.each_item():
            yield next(numbers), window.value()


def parse_wrapped(stream: ByteStream, spec: ReadSpec, path: str) -> Iterator[tuple[int, Any]]:
    """Yields the values in the lists at a dotted path, which may itself lead through lists."""
    window, numbers = _JsonWindow(stream, spec), itertools.count(1)
    while window.next_character():
        for value in _values_below(window, path):
            yield next(numbers), value


def _values_below(window: "_JsonWindow", path: str) -> Iterator[Any]:
    for _ in window.each_item():
        if not path:
            yield window.value()
            continue
        others, is_found = [], False
        for key in window.each_key():
            if f"{path}.".startswith(f"{key}."):
                is_found = True
                yield from _values_below(window, path[len(key) + 1 :])
            else:
                others.append(SURROGATE.sub("\ufffd", key))
                window.value()
        if not is_found:
            yield missing_field(path, listed(others), "Correct `records` on the source")


class _JsonWindow:
    """The part of a JSON text that has been read and not yet parsed."""

    def __init__(self, stream: ByteStream, spec: ReadSpec) -> None:
        self._chunks = iter(stream)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._undecodable = spec.settings.undecodable()
        self._text, self._offset, self._lines_before = "", 0, 0

    def _read_more(self) -> bool:
        """Doubles the window, so that a long record is parsed only a few times."""
        self._lines_before += self._text.count("\n", 0, self._offset)
        parts = [self._text[self._offset :]]
        if len(parts[0]) > MAX_RECORD_BYTES:
            raise UnreadableFile(TOO_LARGE.why, self._lines_before + 1)
        wanted = min(max(CHUNK_BYTES, len(parts[0])), MAX_RECORD_BYTES + 1 - len(parts[0]))
        while wanted > 0 and (chunk := next(self._chunks, b"")):
            parts.append(self._decoder.decode(chunk))
            wanted -= len(chunk)
        self._text, self._offset = "".join(parts), 0
        return len(parts) > 1

    def next_character(self) -> str:
        """Skips white space, and returns the next character, which is empty at the end."""
        while True:
            self._offset = _SPACE.match(self._text, self._offset).end()  # type: ignore[union-attr]
            if self._offset < len(self._text) or not self._read_more():
                return self._text[self._offset : self._offset + 1]

    def take(self, character: str) -> bool:
        """Moves past the next character if it is this one, and says whether it was."""
        if self.next_character() != character:
            return False
        self._offset += 1
        return True

    def each_item(self) -> Iterator[None]:
        """Stops before each item of an array, for the caller to take. Any other value is one."""
        if not self.take("["):
            yield
        elif not self.take("]"):
            yield
            while self.take(","):
                yield
            self._require("]", "Expecting ',' or ']'")

    def each_key(self) -> Iterator[str]:
        """Stops before each value of an object, for the caller to take. Skips any other value."""
        if not self.take("{"):
            self.value()
        elif not self.take("}"):
            while True:
                key = str(self.value())
                self._require(":", "Expecting ':' delimiter")
                yield key
                if not self.take(","):
                    break
            self._require("}", "Expecting ',' or '}'")

    def _require(self, character: str, problem: str) -> None:
        if not self.take(character):
            raise self.syntax_error(problem)

    def value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = LENIENT_DECODER.raw_decode(self._text, self._offset)
            except RecursionError:
                raise UnreadableFile(_TOO_DEEP, self._line(self._offset)) from None
            except json.JSONDecodeError as error:
                line, near_end = self._line(error.pos), len(self._text) - error.pos < 16
                if (near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                raise self.syntax_error(error.msg.removesuffix(" starting at"), line) from None
            source = self._text[self._offset : end]
            if len(self._text) - end < 4 and self._read_more():  # A number may go on.
                continue
            self._offset += len(source)
            return value if source.isascii() or not SURROGATE.search(source) else self._undecodable

    def _line(self, offset: int) -> int:
        return self._lines_before + self._text.count("\n", 0, offset) + 1

    def syntax_error(self, problem: str, line: int | None = None) -> UnreadableFile:
        cause = f"not valid JSON: {problem}. The file is cut off or malformed; fix it."
        return UnreadableFile(cause, line or self._line(self._offset))


_WORTH_A_BATCH = 64 << 10
_SAMPLED_RECORDS = 100
_DEEPEST_LISTED_FIELD = 4
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    bool: "true or false",
    str: "a string",
    type(None): "null",
}


class JsonReader(Reader):
    keys = ("text_field", "records", "list_separator", "html")

    def unit(self, spec: ReadSpec) -> str:
        return "line" if spec.json_lines and not spec.records else "record"

    def split(self, file: ChunkedFile, spec: ReadSpec, size: int) -> list[FilePart]:
        return split_after(file, rb"\n", size) if _has_plain_lines(spec) else []

    def read(self, stream: ByteStream, spec: ReadSpec) -> Iterator[Record | RecordColumns]:
        is_simple = _has_plain_lines(spec) and not (spec.fields or spec.settings.encoding)
        lines_before = 0
        if is_simple and len(stream.peek(_WORTH_A_BATCH)) == _WORTH_A_BATCH:
            for lines in whole_lines(stream):
                ends = np.flatnonzero(np.frombuffer(lines, np.uint8) == ord("\n"))
                if (texts := texts_on_lines(lines, ends, spec.text_field)) is None:
                    yield from _records(ByteStream([lines]), spec, lines_before)
                else:
                    yield RecordColumns(np.arange(len(ends)) + lines_before + 1, texts)
                lines_before += len(ends)
        # What is left is a last line without an end, or all from a line that is too long.
        yield from _records(stream, spec, lines_before)

    def sample_fields(self, stream: ByteStream, spec: ReadSpec) -> FieldSample | None:
        is_array = stream.peek(1024).lstrip().startswith(b"[")
        values: list[Any] = []
        for _, value in itertools.islice(_values(stream.look_ahead(), spec), _SAMPLED_RECORDS):
            values.append(value)
            if value is TOO_LARGE:
                break
            if isinstance(value, dict) and "text" in value and not _may_wrap(value, len(values)):
                break
        records = [dict(leaf_fields(value)) for value in values if isinstance(value, dict)]
        if not any(records):
            return None
        is_alone = len(values) == 1 and _may_wrap(values[0], 1)
        return sample_of(records, is_alone and not (is_array or spec.records))


def _records(stream: ByteStream, spec: ReadSpec, lines_before: int = 0) -> Iterator[Record]:
    name, takes_bare_strings = spec.text_field, spec.has_text and not spec.settings.text_field
    for number, value in _values(stream, spec):
        record = Record(lines_before + number)
        if type(value) is dict:
            text = _field(value, name) if spec.has_text else ""
            if spec.fields:
                record.values = [_field(value, other) for other in spec.fields]
            if isinstance(text, Absent):
                record.drop = missing_field(name, text, "Set text_field")
            elif isinstance(text, str) or text is None:
                record.set_text(text)
            elif _is_list_of_strings(text):
                record.set_text(spec.join_list(text))
            else:
                why = f"{quoted(name)} is {_type_name(text)}, not text. Fix it, or set text_field."
                record.drop = bad("not_text", why)
        elif isinstance(value, Drop):
            record.drop = value
        elif isinstance(value, str | None) and takes_bare_strings:
            record.values = [Absent(listed(()))] * len(spec.fields)
            record.set_text(value)
        else:
            why = f"the record is {_type_name(value)}, not an object. Fix it."
            record.drop = bad("not_an_object", why)
        yield record


def texts_on_lines(lines: bytes, ends: NDArray[np.intp], name: str) -> Texts | None:
    """Parses whole lines at once, if each is one object with a text. Returns None otherwise.

    The decoder would let a record span lines. But inside a record, a line that ends with } cannot
    come before one that starts with {.
    """
    data = np.frombuffer(lines, np.uint8)
    lasts = np.where(data[ends - 1] == ord("\r"), ends - 2, ends - 1)
    if (data[np.append(0, ends[:-1] + 1)] != ord("{")).any() or (data[lasts] != ord("}")).any():
        return None
    try:
        records = _text_decoder(name).decode_lines(lines)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    if len(records) != len(ends) or not is_utf8(texts_of([lines])):
        return None
    return texts_of([record.text.encode() for record in records])


@functools.lru_cache(maxsize=16)
def _text_decoder(name: str) -> msgspec.json.Decoder[Any]:
    """Returns a decoder that checks the other fields of a record, and builds none of them."""
    only_text = msgspec.defstruct("Line", [("text", str)], rename={"text": name}, gc=False)
    return msgspec.json.Decoder(only_text)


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


def leaf_fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted name and the value of each field that is not itself an object."""
    for name, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < _DEEPEST_LISTED_FIELD:
            yield from leaf_fields(value, f"{prefix}{name}.")
        else:
            yield SURROGATE.sub("\ufffd", prefix + name), value


def _field(record: dict[str, Any], name: str) -> Any:
    if name in record:
        return record[name]
    found = record if name == RECORD else value_below(record, name.split("."), _ABSENT)
    return Absent(listed(dict(leaf_fields(record)))) if found is _ABSENT else found
