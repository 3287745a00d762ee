"""Keeps the records whose fields pass a source's `where` tests."""

import functools
import json
import operator
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StrictBool, StrictInt, model_validator

from tokenmill.display import quoted
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import CsvCell, Timestamp
from tokenmill.documents.ledger import BAD, EXAMPLES_PER_REASON
from tokenmill.settings import Section, Text, TextOrEmpty
from tokenmill.steps.step import Step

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


class _NotComparable(Exception):
    """A record's value cannot be compared with the filter's, which makes it a bad record."""


class Condition(Section):
    """A test that a record must pass to be kept."""

    field: Text
    """The column or field; a.b for a nested one."""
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
                raise _NotComparable(
                    f"{quoted(self.field)} holds times, but the filter's value is "
                    f"{self.value!r}. Write it as 2024-01-31 or 2024-01-31T12:00:00."
                )
            return _OPERATORS[self.op](found, times if self.op.endswith("in") else times[0])
        if isinstance(found, CsvCell):
            found = _parse_cell(found, _type_of(wanted[0]))
        if found is None or found != found:
            return False
        if _type_of(found) not in map(_type_of, wanted):
            raise _NotComparable(
                f"{quoted(self.field)} is {quoted(str(found), 40)}, which has another type than "
                f"the filter's value, {self.value!r}. Correct `where`, or mend the record."
            )
        return _OPERATORS[self.op](found, self.value)

    def describe_failure(self, found: Any) -> str:
        """Says in a sentence that a record's value fails this test."""
        wanted = json.dumps(self.value, ensure_ascii=False)
        return f"Its {self.field} is {_shown(found)}, which fails {self.op} {wanted}."


class WhereStep(Step):
    where: list[Condition] = Field(default=[])
    """Keep only the records that pass all of these tests."""

    def wanted_fields(self) -> list[str]:
        return [condition.field for condition in self.where]

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        for condition in self.where:
            reasons, causes = {}, {}
            failed_tests: dict[int, str] = {}
            for row, value in enumerate(batch.fields[condition.field]):
                try:
                    if not condition.accepts(value):
                        reasons[row] = "filtered"
                        if len(failed_tests) < EXAMPLES_PER_REASON:
                            failed_tests[row] = condition.describe_failure(value)
                except _NotComparable as error:
                    reasons[row], causes[row] = BAD, str(error)
            batch = batch.drop(reasons, causes, failed_tests)
        return batch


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
