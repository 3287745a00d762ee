"""A recipe's mixture: the phases of the training run that the dataset is made for."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema

from tokenmill.display import quoted
from tokenmill.format.mixture import TOKEN_COUNT, token_count
from tokenmill.settings import Name, Section


def _count(value: Any) -> Any:
    if isinstance(count := token_count(value), str):
        raise ValueError(f"{quoted(count)} is not a count. Write one like 500M, 8B or 1.5T")
    return count


_TEXT_OR_NUMBER = [{"type": "string", "pattern": f"^{TOKEN_COUNT}$"}, {"type": "integer"}]


class Phase(Section):
    """One part of a training run."""

    tokens: Annotated[
        int,
        Field(strict=True, gt=0, le=10**16),
        BeforeValidator(_count),
        WithJsonSchema({"anyOf": _TEXT_OR_NUMBER}),
    ]
    """Its budget, such as 8B."""
    weights: Annotated[
        dict[Name, Annotated[float, Field(gt=0, allow_inf_nan=False)]], Field(min_length=1)
    ]
    """Each source's share of it. The weights need not add up to one."""


Phases = Annotated[
    list[Phase],
    Field(max_length=1000),
    BeforeValidator(
        lambda value: [value] if isinstance(value, dict | Phase) else value,
        json_schema_input_type=list[Phase] | Phase,
    ),
]
