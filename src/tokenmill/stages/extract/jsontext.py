"""Reads JSON: one record on each line, an array of records, or records one after another."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenmill.display import quoted
from tokenmill.stages.extract.records import (
    MAX_RECORD_BYTES,
    TOO_LARGE,
    Bad,
    Reading,
    Record,
    Unreadable,
)
from tokenmill.stages.extract.stream import CHUNK, HEAD, Stream, line_end, pieces

_ABSENT = object()
_SURROGATE = re.compile("[\ud800-\udfff]")
_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_DEEP = "the JSON is nested too deeply (the limit is several hundred levels). Flatten it."
_KINDS = {dict: "an object", list: "a list", bool: "true or false", int: "a number"}
_FIRST_RECORDS = 100
# It takes what msgspec refuses: NaN, lone surrogates, and numbers of any length.
_LENIENT = json.JSONDecoder(
    parse_int=lambda digits: int(digits) if len(digits) < 99 else float(digits)
)


def looks_like_json(head: bytes) -> bool:
    """Whether it starts with a record. Prose such as `[Chapter 1]` or `{{Infobox` does not."""
    return bool(re.match(rb'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:', head))


def is_lines(head: bytes) -> bool:
    first, _, rest = head.lstrip().partition(line_end(head))
    if first.startswith(b"[") or _holds_several(first):
        return False
    spread = first.startswith(b"{") and not first.rstrip().endswith(b"}")
    return not (spread and rest.lstrip().startswith((b'"', b"}")))


def _holds_several(line: bytes) -> bool:
    if not re.search(rb"\}\s*\{", line):
        return False
    text = line.decode(errors="replace")
    try:
        return text[_LENIENT.raw_decode(text)[1] :].lstrip().startswith("{")
    except (json.JSONDecodeError, RecursionError):
        return False


def read_json(stream: Stream, reading: Reading) -> Iterator[Record]:
    values = (_lines if is_lines(stream.peek(HEAD)) else _values)(stream, reading)
    first: list[tuple[int, Any]] = []
    for item in () if reading.source.text_field else itertools.islice(values, _FIRST_RECORDS):
        first.append(item)
        if item[1] is TOO_LARGE or (isinstance(item[1], dict) and "text" in item[1]):
            break
    fields = [field for _, value in first if isinstance(value, dict) for field in _fields(value)]
    name = reading.source.text_field or "text"
    if fields:
        strings = dict.fromkeys(field for field, value in fields if isinstance(value, str))
        name = reading.text_field(list(dict(fields)), list(strings))
    others = reading.fields
    for number, value in itertools.chain(first, values):
        if type(value) is dict:
            text = value[name] if name in value else _get(value, name)
            found = [_get(value, other) for other in others] if others else ()
            if text is _ABSENT or _ABSENT in found:
                absent = name if text is _ABSENT else others[found.index(_ABSENT)]
                yield number, Bad(reading.no_field(absent, [*dict(_fields(value))])), ()
            else:
                yield number, _encoded(text, name, reading), found
        elif isinstance(value, Bad):
            yield number, value, ()
        elif isinstance(value, str | None) and not (others or reading.source.text_field):
            yield number, _encoded(value, name, reading), ()
        else:
            yield number, Bad(f"the record is {_kind(value)}, not an object. Mend it."), ()


def _kind(value: object) -> str:
    if isinstance(value, str | None):
        return "null" if value is None else "a string"
    return _KINDS.get(type(value), "a number")


def _encoded(text: object, name: str, reading: Reading) -> bytes | Bad | None:
    if not isinstance(text, str):
        if text is None:
            return None
        return Bad(f"{quoted(name)} is {_kind(text)}, not text. Mend it, or set text_field.")
    try:
        return text.encode()
    except UnicodeEncodeError:
        reading.counted["repaired"] += 1
        return _SURROGATE.sub("\ufffd", text).encode()


def _fields(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and value and prefix.count(".") < 4:
            yield from _fields(value, f"{prefix}{name}.")
        else:
            yield _SURROGATE.sub("\ufffd", prefix + name), value


def _get(record: Any, name: str) -> Any:
    if name in record:
        return record[name]
    for step in name.split("."):
        if record is None:
            return None
        if not isinstance(record, dict) or step not in record:
            return _ABSENT
        record = record[step]
    return record


def _lines(stream: Stream, reading: Reading) -> Iterator[tuple[int, Any]]:
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(pieces(stream, line_end(stream.peek(HEAD))), 1):
        if line is None:
            yield number, TOO_LARGE
        elif line and not line.isspace():
            try:
                value = decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                value = _leniently(line, reading)
            yield number, value


def _leniently(line: bytes, reading: Reading) -> Any:
    try:
        return _LENIENT.decode(line.decode("utf-8-sig"))  # files joined by `cat` keep their marks
    except UnicodeDecodeError:
        return reading.undecodable
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return Bad(f"not valid JSON: {problem} at column {error.pos + 1}. Mend or remove the line.")
    except RecursionError:
        return Bad(_TOO_DEEP)


class _Window:
    """The part of a JSON text that has been read and not yet parsed."""

    def __init__(self, stream: Stream) -> None:
        self._chunks = iter(stream)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._text, self._at, self._lines_before = "", 0, 0

    def _more(self) -> bool:
        """Doubles the window, so that a long record is parsed only a few times."""
        self._lines_before += self._text.count("\n", 0, self._at)
        parts = [self._text[self._at :]]
        if len(parts[0]) > MAX_RECORD_BYTES:
            raise Unreadable(TOO_LARGE.cause, self._lines_before + 1)
        wanted = min(max(CHUNK, len(parts[0])), MAX_RECORD_BYTES + 1 - len(parts[0]))
        while wanted > 0 and (chunk := next(self._chunks, b"")):
            parts.append(self._decoder.decode(chunk))
            wanted -= len(chunk)
        self._text, self._at = "".join(parts), 0
        return len(parts) > 1

    def next_character(self) -> str:
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.next_character() == character
        self._at += found
        return found

    def value(self, undecodable: Bad) -> Any:
        self.next_character()
        while True:
            try:
                value, end = _LENIENT.raw_decode(self._text, self._at)
            except RecursionError:
                raise Unreadable(_TOO_DEEP, self._line(self._at)) from None
            except json.JSONDecodeError as error:
                line = self._line(error.pos)
                open_ended = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                )
                if open_ended and self._more():
                    continue
                raise self.malformed(error.msg.removesuffix(" starting at"), line) from None
            source = self._text[self._at : end]
            if len(self._text) - end < 4 and self._more():  # a number may go on
                continue
            self._at += len(source)
            return value if source.isascii() or not _SURROGATE.search(source) else undecodable

    def _line(self, at: int) -> int:
        return self._lines_before + self._text.count("\n", 0, at) + 1

    def malformed(self, problem: str, line: int | None = None) -> Unreadable:
        cause = f"not valid JSON: {problem}. The file is cut off or malformed; mend it."
        return Unreadable(cause, line or self._line(self._at))


def _values(stream: Stream, reading: Reading) -> Iterator[tuple[int, Any]]:
    """Past a fault here, nothing shows where the next record starts."""
    window, numbers, undecodable = _Window(stream), itertools.count(1), reading.undecodable
    while window.next_character():
        if not window.take("["):
            yield next(numbers), window.value(undecodable)
        elif not window.take("]"):
            yield next(numbers), window.value(undecodable)
            while window.take(","):
                yield next(numbers), window.value(undecodable)
            if not window.take("]"):
                raise window.malformed("Expecting ',' or ']'")
