"""What the readers of all formats share: records, their faults, and the choice of a field."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenmill.display import listed, quoted
from tokenmill.recipe import Source

MAX_RECORD_BYTES = 256 << 20

USUAL_FIELDS = ("text", "content", "raw_content", "story", "body")
_NEVER_TEXT = re.compile(r"(.*[._])?(id|uuid|url|uri|path|date|timestamp|source|lang(uage)?)", re.I)


class Bad(NamedTuple):
    """A record that cannot be read, in a file whose other records can."""

    cause: str


class Dropped(NamedTuple):
    reason: str


class Cell(str):
    """A CSV value. It has no type, so a filter reads it as whatever it compares it with."""


class Moment(int):
    """A date or a time in a typed column, as nanoseconds since 1970."""


class Unreadable(Exception):
    """A file that cannot be read on, whatever max_bad_records allows."""

    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class NoTextField(Unreadable):
    def __init__(self, cause: str, present: Sequence[str]) -> None:
        super().__init__(cause)
        self.present = present


# Its line or row from 1, its text in UTF-8, and the values of `Reading.fields`.
Record = tuple[int, bytes | Bad | Dropped | None, Sequence[Any]]

TOO_LARGE = Bad(
    f"the record is larger than {MAX_RECORD_BYTES >> 20} MiB, the limit. Split it; "
    "for plain text, set `documents` on the source."
)


def cut_off(kind: str, detail: object) -> Unreadable:
    cause = str(detail).strip().rstrip(".")
    return Unreadable(f"this {kind} file is cut off or damaged ({cause}). Get it again.")


@dataclass
class Reading:
    """A source's settings, and what is noticed while reading with them."""

    source: Source
    counted: Counter[str] = field(default_factory=Counter)
    chosen: set[str] = field(default_factory=set)  # the text fields, where none was set

    @property
    def fields(self) -> list[str]:
        """The fields that the source's filters and its join look at."""
        by = self.source.join and self.source.join.by
        return [*(condition.field for condition in self.source.where), *([by] if by else [])]

    @property
    def undecodable(self) -> Bad:
        source = self.source
        mixed = ", or its file mixes encodings" if source.encoding else ""
        binary = "" if source.format == "code" else ", or `format: code` to pass over binary files"
        return Bad(
            f"the text is not valid {source.encoding or 'UTF-8'}{mixed}. "
            f"Set `encoding` on source {quoted(source.label)}{binary}."
        )

    def no_field(self, name: str, present: Sequence[str]) -> str:
        setting = "Correct where or join" if name in self.fields else "Set text_field"
        return (
            f"no field {quoted(name)} (it has {listed(present)}). "
            f"{setting} on source {quoted(self.source.label)}."
        )

    def text_field(self, present: Sequence[str], strings: Sequence[str]) -> str:
        """The field to read, given all fields and those that hold strings."""
        if self.source.text_field:
            return self.source.text_field
        for candidates in (
            [name for name in present if name == "text"],
            [name for name in present if name.lower() == "text"],
            [name for name in present if name.lower() in USUAL_FIELDS],
            [name for name in strings if name.rpartition(".")[2].lower() in USUAL_FIELDS],
            [name for name in strings if not _NEVER_TEXT.fullmatch(name)],
        ):
            if len(candidates) == 1:
                self.chosen.add(candidates[0])
                return candidates[0]
            if candidates:
                break
        raise NoTextField(self.no_field("text", present), present)
