"""A record with all its fields, for a step that must see those whose names it cannot foresee."""

from typing import Any

RECORD = "\0record"  # A step asks for it as a field of this name, which no file can have.


class JsonLiteral:
    """A value from a column of JSON, with its spelling.

    `datasets` stores a string that happens to be valid JSON, such as 42, without quotes. So where
    only text makes sense, the spelling is the text.
    """

    spelling: str


_LITERALS = {
    kind: type(kind.__name__, (kind, JsonLiteral), {}) for kind in (dict, list, int, float)
}


def with_spelling(value: Any, spelling: str) -> Any:
    if type(value) in _LITERALS:
        value = _LITERALS[type(value)](value)
        value.spelling = spelling
    return value
