"""Turns the measures of a batch into drops, by the first limit that each document breaks."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tokenmill.cleaning.step import Judgement
from tokenmill.documents.texts import Texts, buffers, with_replaced
from tokenmill.settings import Section

# A limit of null turns its rule off.
ShareLimit = Annotated[float, Field(ge=0, le=1)] | None
NumberLimit = Annotated[float, Field(ge=0, allow_inf_nan=False)] | None
CountLimit = Annotated[int, Field(strict=True, ge=0)] | None

OTHER_LANGUAGE = "other_language"
_ENDS_A_BLANK = [c.encode()[-1] for c in map(chr, range(0x3001)) if c.isspace() and c != "\n"]


class Rule(NamedTuple):
    name: str
    key: str  # This setting holds its limit, and starts with min or max.
    measure: str  # It completes "Its ... is 0.3".
    values: NDArray[Any]
    limit: float | None
    is_default: bool

    @classmethod
    def of(cls, step: Section, name: str, key: str, measure: str, values: NDArray[Any]) -> "Rule":
        limit = getattr(step, key)
        return cls(name, key, measure, values, limit, limit == type(step).model_fields[key].default)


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


def noting_other_language(
    step: str, judgement: Judgement, texts: Texts, unsuited: Collection[str], english: str = ""
) -> Judgement:
    """Notes the drops that may say more of a document's language than of its quality.

    The `unsuited` rules misjudge scripts such as Chinese and Thai, which have no spaces and take
    three bytes for a character. The rule named by `english` misjudges every other language.
    """

    def is_wide(row: int) -> bool:
        text = texts[row].as_py()
        return not text.isascii() and len(text) > 2 * len(text.decode())

    rows = (
        row
        for row, rule in judgement.drops.items()
        if rule == english or (rule in unsuited and is_wide(row))
    )
    return judgement._replace(notices={row: [f"{step}:{OTHER_LANGUAGE}"] for row in rows})


def with_plain_line_ends(texts: Texts) -> Texts:
    """Takes all white space off the ends of lines, so that they decide no verdict."""
    data, offsets = buffers(texts)
    line_ends = np.flatnonzero(data[offsets[0] : offsets[-1]] == ord("\n")) + offsets[0]
    last_bytes = np.concatenate([line_ends, offsets[1:]]) - 1
    last_bytes = last_bytes[last_bytes >= offsets[0]]
    blanks = last_bytes[np.isin(data[last_bytes], _ENDS_A_BLANK)]
    changes = {
        row: "\n".join(map(str.rstrip, texts[row].as_py().decode().split("\n"))).encode()
        for row in np.unique(offsets.searchsorted(blanks, "right") - 1).tolist()
    }
    return with_replaced(texts, changes)
