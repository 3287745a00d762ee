"""Tests records against a source's `where`."""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from tokenmill.display import quoted
from tokenmill.recipe import Condition
from tokenmill.stages.extract.records import Bad, Cell, Dropped, Moment, Record

_FILTERED = Dropped("filtered")
_EPOCH = datetime.fromtimestamp(0, UTC)
_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}


def filtered(records: Iterable[Record], conditions: list[Condition]) -> Iterator[Record]:
    for number, text, values in records:
        for condition, value in zip(conditions, () if isinstance(text, Bad) else values):  # noqa: B905
            if (passed := _test(condition, value)) is not True:
                text = passed or _FILTERED
                break
        yield number, text, values


def _kind(value: object) -> type:
    return float if type(value) is int else type(value)


def _test(condition: Condition, value: Any) -> bool | Bad:
    """A null or NaN passes no test."""
    examples = condition.value if isinstance(condition.value, list) else [condition.value]
    if isinstance(value, Moment):
        moments = list(map(_moment, examples))
        if None in moments:
            return Bad(
                f"{quoted(condition.field)} holds times, but the filter's value is "
                f"{condition.value!r}. Write it as 2024-01-31 or 2024-01-31T12:00:00."
            )
        return _OPERATORS[condition.op](value, moments if "in" in condition.op else moments[0])
    if isinstance(value, Cell):
        value = _typed(value, _kind(examples[0]))
    if value is None or value != value:
        return False
    if _kind(value) not in map(_kind, examples):
        return Bad(
            f"{quoted(condition.field)} is {quoted(str(value), 40)}, which has another type than "
            f"the filter's value, {condition.value!r}. Correct `where`, or mend the record."
        )
    return _OPERATORS[condition.op](value, condition.value)


@functools.lru_cache(4096)
def _moment(written: Any) -> Moment | None:
    try:
        time = datetime.fromisoformat(written)
    except (TypeError, ValueError):
        return None
    since = time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH
    return Moment(since // timedelta(microseconds=1) * 1000)


def _typed(cell: str, kind: type) -> Any:
    if kind is str or not cell.strip():
        return str(cell) if kind is str else None
    if kind is bool:
        return {"true": True, "false": False}.get(cell.strip().lower(), str(cell))
    try:
        return int(cell) if cell.strip().isdigit() else float(cell)
    except ValueError:
        return str(cell)
