"""Chooses the field that holds the text, for a source that names none."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from tokenmill.readers.errors import UnreadableFile
from tokenmill.readers.reader import FieldSample
from tokenmill.readers.spec import ReadSpec

USUAL_FIELDS = ("text", "content", "raw_content", "story", "body")
_NEVER_TEXT = re.compile(r"(.*[._])?(id|uuid|url|uri|path|date|timestamp|source|lang(uage)?)", re.I)


class NoTextField(UnreadableFile):
    """None of a file's fields is clearly its text."""

    def __init__(self, cause: str, present: Sequence[str]) -> None:
        super().__init__(cause)
        self.present = present


def choose_text_field(spec: ReadSpec, fields: FieldSample) -> ReadSpec:
    """Tries the rules in order. The first that fits any field must fit exactly one."""
    for candidates in (
        [name for name in fields.names if name == "text"],
        [name for name in fields.names if name.lower() == "text"],
        [name for name in fields.names if name.lower() in USUAL_FIELDS],
        [name for name in fields.with_text if name.rpartition(".")[2].lower() in USUAL_FIELDS],
        [name for name in fields.with_text if not _NEVER_TEXT.fullmatch(name)],
    ):
        if len(candidates) == 1:
            return replace(spec, text_field=candidates[0], text_field_was_chosen=True)
        if candidates:
            break
    raise NoTextField(spec.missing_field_cause("text", fields.names), fields.names)
