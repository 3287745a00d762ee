"""`where`, which tests fields as a source's key, and attributes as a step."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from tokenmill.corpus.attributes import attribute_column
from tokenmill.corpus.batch import DocumentBatch, column_of, flags
from tokenmill.corpus.fields import field_values
from tokenmill.corpus.ledger import Drop, bad
from tokenmill.steps.conditions import Condition, Conditions, failures
from tokenmill.steps.step import Decision, Step, StepFailure, Threshold, drops_of


def _decision(
    conditions: list[Condition], column_for: Callable[[str], pa.Array], count: int
) -> Decision:
    failed, faults = failures(conditions, column_for, count)

    def explain(row: int) -> str:
        (value,) = field_values(column_for(failed[row].field).take([row]))
        return failed[row].describe_failure(value)

    bad_records = {row: bad("not_comparable", why) for row, why in faults.items()}
    return Decision(dict.fromkeys(failed, ""), explain, bad_records=bad_records)


def _thresholds(tests: list[Condition], reason: str) -> list[Threshold]:
    return [
        Threshold(
            test.field, test.op, test.value, reason, besides=[t for t in tests if t is not test]
        )
        for test in tests
        if test.op[0] in "<>" and isinstance(test.value, int | float)
    ]


class Where(Step):
    name = "where"
    place = "source"

    where: list[Condition] = Field(default=[])
    """Keep only the records that pass all of these tests."""

    def reads(self) -> list[str]:
        return list(dict.fromkeys(column_of(condition.field) for condition in self.where))

    def reason_for(self, rule: str) -> str:
        return "filtered"

    def thresholds(self) -> list[Threshold]:
        return _thresholds(self.where, self.reason_for(""))

    def decide(self, measures: DocumentBatch) -> Decision:
        return _decision(self.where, lambda name: measures[column_of(name)], len(measures))

    def drops_in(self, batch: DocumentBatch) -> dict[int, Drop]:
        """Tests the records of a batch that is still being read."""
        rows = np.flatnonzero(~flags(batch["is_unparsed"]))
        return drops_of(self, self.decide(batch.select(self.reads()).take(rows)), rows)


class WhereStep(Step):
    """Keeps the documents whose attributes pass all of some tests. Give the list of tests."""

    name = "where"
    meaning = "The document fails a test on one of its attributes."
    short_form = list[Condition]

    tests: Annotated[Conditions, Field(min_length=1)]
    """The tests, if the step also has `when` or `unless`."""

    @model_validator(mode="before")
    @classmethod
    def _from_tests(cls, value: Any) -> Any:
        is_one_test = isinstance(value, dict) and "field" in value
        return {"tests": value} if isinstance(value, list) or is_one_test else value

    def conditions(self) -> list[Condition]:
        return [*super().conditions(), *self.tests]

    def thresholds(self) -> list[Threshold]:
        return _thresholds(self.tests, self.title)

    def reads(self) -> list[str]:
        return list(dict.fromkeys(attribute_column(test.field) for test in self.tests))

    def decide(self, measures: DocumentBatch) -> Decision:
        found = _decision(self.tests, lambda name: measures[attribute_column(name)], len(measures))
        for row, drop in sorted(found.bad_records.items()):
            raise StepFailure(row, drop.why)
        return found
