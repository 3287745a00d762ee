"""The fields that travel with documents, and how a block stores them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

ID = "\0id"  # A batch has each document's id under this name, which no field of a file can have.


class CsvCell(str):
    """A field from CSV or a path. It has no type, so a filter reads it as the one it needs."""


class Timestamp(int):
    """A field from a column of dates or times, in nanoseconds since 1970."""

    def as_text(self) -> str:
        return str(np.datetime_as_string(np.datetime64(self // 10**9, "s"), timezone="UTC"))


def as_text(value: Any) -> str | None:
    """Spells out a single value. Returns None for a null, a list or an object."""
    if isinstance(value, Timestamp):
        return value.as_text()
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    return str(value) if isinstance(value, str) else None


def encode_fields(fields: Mapping[str, Sequence[Any]]) -> bytes:
    """Returns columns as JSON, in which times and the like are strings."""
    plain = {
        name: [value.as_text() if isinstance(value, Timestamp) else value for value in values]
        for name, values in fields.items()
    }
    return json.dumps(plain, default=str).encode()
