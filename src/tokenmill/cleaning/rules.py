"""Turns the measures of a batch into drops, by the first limit that each document breaks."""

from collections.abc import Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tokenmill.cleaning.step import Judgement
from tokenmill.settings import Section

# A limit of null turns its rule off.
ShareLimit = Annotated[float, Field(ge=0, le=1)] | None
NumberLimit = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
CountLimit = Annotated[int, Field(strict=True, ge=0)] | None


class Rule(NamedTuple):
    name: str
    key: str  # This setting holds its limit, and starts with min or max.
    measure: str  # It completes "Its ... is 0.3".
    values: NDArray[Any]
    limit: float | None

    @classmethod
    def of(cls, step: Section, name: str, key: str, measure: str, values: NDArray[Any]) -> "Rule":
        return cls(name, key, measure, values, getattr(step, key))


def first_broken(rules: Iterable[Rule]) -> Judgement:
    broken: dict[int, Rule] = {}
    for rule in rules:
        if rule.limit is not None:
            is_least = rule.key.startswith("min")
            fails = rule.values < rule.limit if is_least else rule.values > rule.limit
            broken = dict.fromkeys(np.flatnonzero(fails).tolist(), rule) | broken

    def explain(row: int) -> str:
        rule = broken[row]
        found, limit = (
            f"{round(number, 3):,.10g}" for number in (rule.values[row], rule.limit or 0)
        )
        return f"Its {rule.measure} is {found}, and {rule.key} is {limit}."

    return Judgement({row: rule.name for row, rule in broken.items()}, explain=explain)
