"""The steps that are keys of a source: `where` tests its fields, and `id_field` keeps one."""

import functools
import json
import operator
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, StrictBool, StrictInt, model_validator

from tokenmill.corpus.batch import ID, DocumentBatch, column_of, flags
from tokenmill.corpus.fields import SURROGATE, CsvCell, Timestamp, as_text, field_values, is_text
from tokenmill.corpus.ledger import Drop, bad
from tokenmill.display import quoted
from tokenmill.settings import Section, Text, TextOrEmpty
from tokenmill.steps.step import Decision, Measures, Step, StepFile, drops_of

Finite = Annotated[float, Field(strict=True, allow_inf_nan=False)]
Value = StrictBool | StrictInt | Finite | TextOrEmpty

_LONGEST_ID = 8192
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
                f"the filter's value, {self.value!r}. Correct `where`, or fix the record."
            )
        return _OPERATORS[self.op](found, self.value)

    def describe_failure(self, found: Any) -> str:
        """Says in a sentence that a record's value fails this test."""
        wanted = json.dumps(self.value, ensure_ascii=False)
        return f"Its {self.field} is {_shown(found)}, which fails {self.op} {wanted}."


class Where(Step):
    name = "where"
    place = "source"

    where: list[Condition] = Field(default=[])
    """Keep only the records that pass all of these tests."""

    def reads(self) -> list[str]:
        return list(dict.fromkeys(column_of(condition.field) for condition in self.where))

    def reason_for(self, rule: str) -> str:
        return "filtered"

    def decide(self, measures: DocumentBatch) -> Decision:
        failed: dict[int, Condition] = {}
        bad_records: dict[int, Drop] = {}
        is_open = np.ones(len(measures), bool)
        for condition in self.where:
            values, numbers = _distinct_values(measures[column_of(condition.field)])
            passes, faults = np.zeros(len(values), bool), {}
            for number, value in enumerate(values):
                try:
                    passes[number] = condition.accepts(value)
                except _NotComparable as error:
                    faults[number] = bad("not_comparable", str(error))
            rows = np.flatnonzero(is_open & ~passes[numbers])
            is_open[rows] = False
            for row, number in zip(rows.tolist(), numbers[rows].tolist(), strict=True):
                if number in faults:
                    bad_records[row] = faults[number]
                else:
                    failed[row] = condition

        def explain(row: int) -> str:
            (value,) = field_values(measures[column_of(failed[row].field)].take([row]))
            return failed[row].describe_failure(value)

        return Decision(dict.fromkeys(failed, ""), explain, bad_records=bad_records)

    def drops_in(self, batch: DocumentBatch) -> dict[int, Drop]:
        """Tests the records of a batch that is still being read."""
        rows = np.flatnonzero(~flags(batch["is_unparsed"]))
        return drops_of(self, self.decide(batch.select(self.reads()).take(rows)), rows)


def _distinct_values(column: pa.Array) -> tuple[list[Any], NDArray[np.int64]]:
    """Returns the values that need a test, and which of them each row has."""
    if not (pa.types.is_primitive(column.type) or is_text(column.type)) or isinstance(
        column, pa.ExtensionArray
    ):
        return field_values(column), np.arange(len(column))
    encoded = column.dictionary_encode("encode")
    return field_values(encoded.dictionary), np.asarray(encoded.indices)


class Identify(Step):
    name = "id_field"
    place = "source"

    id_field: Text | None = None
    """A field, such as a URL, to keep with each document's origin."""

    def reads(self) -> list[str]:
        return [column_of(self.id_field or "")]

    def writes(self) -> list[str]:
        return [ID, "is_unfit"]

    def column_for(self, measure: str) -> str:
        return ID if measure == ID else super().column_for(measure)

    def measure(self, batch: DocumentBatch, file: StepFile | None) -> Measures:
        values = field_values(batch[self.reads()[0]])
        ids = [text and SURROGATE.sub("\ufffd", text) for text in map(as_text, values)]
        is_unfit = [
            value is not None and (text is None or len(text) > _LONGEST_ID)
            for value, text in zip(values, ids, strict=True)
        ]
        return {ID: pa.array(ids, pa.large_string()), "is_unfit": is_unfit}

    def decide(self, measures: DocumentBatch) -> Decision:
        why = f"its id is not one value of up to {_LONGEST_ID:,} characters. Correct `id_field`."
        rows = np.flatnonzero(flags(measures["is_unfit"])).tolist()
        return Decision(bad_records=dict.fromkeys(rows, bad("invalid_id", why)))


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
