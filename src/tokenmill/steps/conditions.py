"""The tests of `where`, `when` and `unless`."""

import functools
import json
import operator
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, StrictBool, StrictInt, model_validator

from tokenmill.corpus.fields import CsvCell, Timestamp, field_values, is_text
from tokenmill.display import quoted
from tokenmill.settings import Section, Text, TextOrEmpty

Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Value = StrictBool | StrictInt | Finite | TextOrEmpty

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


class NotComparable(Exception):
    """A value cannot be compared with the filter's."""


class Verdicts(NamedTuple):
    passes: NDArray[np.bool_]
    faults: dict[int, str]  # Says of some rows why they cannot be tested.


class Condition(Section):
    """A test on a field of a record, or on an attribute of a document."""

    field: Text
    """The field or the attribute; a.b for a nested field."""
    op: Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"] = "=="
    """How to compare it."""
    value: Value | list[Value]
    """What to compare it with; a list for `in` and `not in`."""

    @model_validator(mode="after")
    def _list_goes_with_in(self) -> Self:
        if isinstance(self.value, list) != self.op.endswith("in") or self.value == []:
            raise ValueError('"in" and "not in" take a list of values; the other operators, one')
        return self

    def accepts(self, found: Any) -> bool:
        """Tests a record's value. A null or a NaN passes no test."""
        wanted = self.value if isinstance(self.value, list) else [self.value]
        if isinstance(found, Timestamp):
            times = list(map(_timestamp, wanted))
            if None in times:
                raise NotComparable(
                    f"{quoted(self.field)} holds times, but the filter's value is "
                    f"{self.value!r}. Write it as 2024-01-31 or 2024-01-31T12:00:00."
                )
            return _OPERATORS[self.op](found, times if self.op.endswith("in") else times[0])
        if isinstance(found, CsvCell):
            found = _parse_cell(found, _type_of(wanted[0]))
        if found is None or found != found:
            return False
        if _type_of(found) not in map(_type_of, wanted):
            raise NotComparable(
                f"{quoted(self.field)} is {quoted(str(found), 40)}, which has another type than "
                f"the filter's value, {self.value!r}. Correct the filter, or fix the record."
            )
        return _OPERATORS[self.op](found, self.value)

    def test(self, column: pa.Array) -> Verdicts:
        if column.type == pa.float64() and _type_of(self.value) is float:
            numbers = np.asarray(column.fill_null(np.nan))
            return Verdicts(_OPERATORS[self.op](numbers, self.value) & ~np.isnan(numbers), {})
        values, places = _distinct_values(column)
        passes, faults = np.zeros(len(values), bool), {}
        for number, value in enumerate(values):
            try:
                passes[number] = self.accepts(value)
            except NotComparable as error:
                faults[number] = str(error)
        rows = np.flatnonzero(np.isin(places, list(faults))).tolist()
        return Verdicts(passes[places], {row: faults[places[row]] for row in rows})

    def suits(self, kind: type) -> bool:
        """Says whether it can test an attribute of this type."""
        return kind in map(_type_of, self.value if isinstance(self.value, list) else [self.value])

    def describe_failure(self, found: Any) -> str:
        """Says in a sentence that a record's value fails this test."""
        wanted = json.dumps(self.value, ensure_ascii=False)
        return f"Its {self.field} is {_shown(found)}, which fails {self.op} {wanted}."


Conditions = Annotated[
    list[Condition],
    BeforeValidator(
        lambda value: [value] if isinstance(value, dict) else value,
        json_schema_input_type=list[Condition] | Condition,
    ),
]


class Failures(NamedTuple):
    """The rows that do not pass all of some tests."""

    failed: dict[int, Condition]  # The first test that each fails.
    faults: dict[int, str]


def failures(
    conditions: list[Condition], column_for: Callable[[str], pa.Array], count: int
) -> Failures:
    """Tests `count` rows. One that fails a test is not put to the later ones."""
    found, is_open = Failures({}, {}), np.ones(count, bool)
    for condition in conditions:
        passes, faults = condition.test(column_for(condition.field))
        for row in np.flatnonzero(is_open & ~passes).tolist():
            if row in faults:
                found.faults[row] = faults[row]
            else:
                found.failed[row] = condition
        is_open &= passes
    return found


def _distinct_values(column: pa.Array) -> tuple[list[Any], NDArray[np.int64]]:
    """Returns the values that need a test, and which of them each row has."""
    if not (pa.types.is_primitive(column.type) or is_text(column.type)) or isinstance(
        column, pa.ExtensionArray
    ):
        return field_values(column), np.arange(len(column))
    encoded = column.dictionary_encode("encode")
    return field_values(encoded.dictionary), np.asarray(encoded.indices)


def _shown(found: Any) -> str:
    if isinstance(found, Timestamp):
        return found.as_text()
    return quoted(found) if isinstance(found, str) else json.dumps(found, default=str)


def _type_of(value: object) -> type:
    """Returns a value's type, counting whole numbers as floats."""
    return float if type(value) is int else type(value)


@functools.lru_cache(4096)
def _timestamp(written: Any) -> Timestamp | None:
    try:
        time = datetime.fromisoformat(written)
    except (TypeError, ValueError):
        return None
    since_epoch = time.replace(tzinfo=time.tzinfo or UTC) - _EPOCH
    return Timestamp(since_epoch // timedelta(microseconds=1) * 1000)


def _parse_cell(cell: str, wanted_type: type) -> Any:
    """Reads a CSV cell as the wanted type. One that is not of that type stays a string."""
    if wanted_type is str:
        return str(cell)
    if not cell.strip():
        return None
    if wanted_type is bool:
        return {"true": True, "false": False}.get(cell.strip().lower(), str(cell))
    try:
        return int(cell) if cell.strip().isdigit() else float(cell)
    except ValueError:
        return str(cell)
