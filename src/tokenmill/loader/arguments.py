"""Checks the numbers that a training job passes in."""

import operator
from typing import Any

from tokenmill.errors import UsageError

NO_LIMIT = 2**62  # This leaves room to add two such numbers in an int64.


def require_int(name: str, value: Any, least: int, most: int = NO_LIMIT) -> int:
    """Returns `value` as an int, or raises UsageError if it is not a whole number in the range."""
    number = _as_int(value)
    if number is None or not least <= number <= most:
        wanted = f"at least {least}" if most == NO_LIMIT else f"from {least:,} to {most:,}"
        raise UsageError(f"{name} must be a whole number, {wanted}. It is {value!r}.")
    return number


def require_seed(seed: Any) -> int:
    return require_int("seed", seed, 0, 2**64 - 1)


def _as_int(value: Any) -> int | None:
    """Converts an integer of Python, NumPy or PyTorch, and returns None for any other value."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None
