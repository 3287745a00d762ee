"""Checks the numbers that a training job passes in."""

import operator
from typing import Any

from tokenmill.errors import UsageError

NO_LIMIT = 2**62  # This leaves room to add two such numbers in an int64.


def require_int(name: str, value: Any, least: int, most: int = NO_LIMIT) -> int:
    """Returns `value` as an int, or raises UsageError if it is not a whole number in the range."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        wanted = f"at least {least}" if most == NO_LIMIT else f"from {least:,} to {most:,}"
        raise UsageError(f"{name} must be a whole number, {wanted}. It is {value!r}.")
    return operator.index(value)
