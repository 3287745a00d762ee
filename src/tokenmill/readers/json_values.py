"""Parses a JSON file into numbered values, holding little more than one value in memory."""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenmill.display import listed, quoted
from tokenmill.documents.batch import MAX_RECORD_BYTES, TOO_LARGE
from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.spec import ReadSpec
from tokenmill.readers.stream import CHUNK_BYTES, ByteStream, split_at

SURROGATE = re.compile("[\ud800-\udfff]")
# This decoder takes what msgspec refuses: NaN, lone surrogates, and numbers of any length.
LENIENT_DECODER = json.JSONDecoder(
    parse_int=lambda digits: int(digits) if len(digits) < 99 else float(digits)
)

_ABSENT = object()
_SPACE = re.compile(r"[ \t\r\n]*")
_TOO_DEEP = "the JSON is nested too deeply (the limit is several hundred levels). Flatten it."


@dataclass(frozen=True)
class BadJson:
    """Stands in for a value that cannot be parsed, in a file whose other values can."""

    cause: str


def parse_lines(stream: ByteStream, spec: ReadSpec) -> Iterator[tuple[int, Any]]:
    """Yields the value on each line that is not blank, with the line's number."""
    decode = msgspec.json.Decoder().decode
    for number, line in enumerate(split_at(stream, spec.line_end), 1):
        if line is None:
            yield number, BadJson(TOO_LARGE)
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
        return BadJson(spec.settings.undecodable_cause())
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        column = error.pos + 1
        return BadJson(f"not valid JSON: {problem} at column {column}. Mend or remove the line.")
    except RecursionError:
        return BadJson(_TOO_DEEP)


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
            yield BadJson(
                f"no field {quoted(path)} (it has {listed(others)}). Correct `records` on the "
                "source."
            )


def value_below(value: Any, names: list[str], default: Any) -> Any:
    """Looks up a nested field. Below a null it is null, and below a list of objects a list."""
    for depth, name in enumerate(names):
        if value is None:
            return None
        if isinstance(value, list) and all(isinstance(item, dict) for item in value):
            found = [value_below(item, names[depth:], _ABSENT) for item in value]
            if found and all(item is _ABSENT for item in found):
                return default
            return [None if item is _ABSENT else item for item in found]
        if not isinstance(value, dict) or name not in value:
            return default
        value = value[name]
    return value


class _JsonWindow:
    """The part of a JSON text that has been read and not yet parsed."""

    def __init__(self, stream: ByteStream, spec: ReadSpec) -> None:
        self._chunks = iter(stream)
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._undecodable = BadJson(spec.settings.undecodable_cause())
        self._text, self._offset, self._lines_before = "", 0, 0

    def _read_more(self) -> bool:
        """Doubles the window, so that a long record is parsed only a few times."""
        self._lines_before += self._text.count("\n", 0, self._offset)
        parts = [self._text[self._offset :]]
        if len(parts[0]) > MAX_RECORD_BYTES:
            raise UnreadableFile(TOO_LARGE, self._lines_before + 1)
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
        cause = f"not valid JSON: {problem}. The file is cut off or malformed; mend it."
        return UnreadableFile(cause, line or self._line(self._offset))
