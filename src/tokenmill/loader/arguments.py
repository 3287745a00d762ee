"""Checks the numbers that a training job passes in."""

import operator
from typing import Any

from tokenmill.errors import UsageError


def require_int(name: str, value: Any, least: int, most: int = 2**62) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value <= most:
        wanted = f"at least {least}" if most == 2**62 else f"from {least:,} to {most:,}"
        raise UsageError(f"{name} must be a whole number, {wanted}. It is {value!r}.")
    return operator.index(value)
