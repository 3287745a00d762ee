"""An attribute's distribution in one source, and what another limit on it would keep."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenmill.dataset.hashing import is_concealed
from tokenmill.manage.query import identifier
from tokenmill.manage.recorded import recorded_steps, source_settings
from tokenmill.steps.conditions import Condition
from tokenmill.steps.step import Step, Threshold
from tokenmill.steps.top import Top
from tokenmill.web.explorer.table import (
    KEY,
    NOT_EXCLUDED,
    Filter,
    Sql,
    VersionTable,
    all_of,
    as_number,
    comparison,
)

BARS, STOPS = 60, 240
_NEIGHBOURS, _COMMONEST = 4, 50
_OWN_KEYS = ("min_length", "max_length")


class Limit(NamedTuple):
    """A threshold of the recipe, or one that it could have."""

    threshold: Threshold
    step: Step | None = None

    @property
    def keeps_high(self) -> bool:
        return self.threshold.op[0] == ">"

    @property
    def name(self) -> str:
        """Tells it from the other limits on its attribute."""
        own = self.threshold
        if own.setting in _OWN_KEYS:
            return own.setting
        if self.step:
            return f"{self.step.title}: {own.setting or own.op}"
        return "a new least value" if self.keeps_high else "a new greatest value"

    def line(self, value: float) -> str:
        """Returns what the recipe must say for this value."""
        own, number = self.threshold, typed(value)
        if own.setting in _OWN_KEYS:
            return f"{own.setting}: {number}"
        if own.setting and self.step:
            return f"- {self.step.name}: {{{own.setting}: {number}}}"
        field = own.attribute
        if not re.fullmatch(r"(?ai)(?!(true|false|null)$)[a-z_][\w.]*", field):
            field = json.dumps(field, ensure_ascii=False)
        item = "" if self.step and self.step.place == "source" else "- "
        return f'{item}where: [{{field: {field}, op: "{own.op}", value: {number}}}]'


def typed(value: float) -> str:
    """Spells a number so that YAML reads the same one."""
    return np.format_float_positional(value, trim="-")


def recipe_limits(table: VersionTable, source: str) -> list[Limit]:
    """Returns a source's limits, set or not, in the order of its steps."""
    own = source_settings(table.manifest, source)
    steps = recorded_steps(table.manifest, source)
    lengths = zip((">=", "<="), _OWN_KEYS, ("too_short", "too_long"), strict=True)
    return [
        *(Limit(threshold, step) for step in steps for threshold in step.thresholds()),
        *(
            Limit(Threshold("bytes", op, own.get(key), reason, key, "length in bytes"))
            for op, key, reason in lengths
        ),
    ]


def limits_on(table: VersionTable, source: str, attribute: str) -> list[Limit]:
    """Returns the recipe's limits, those that are set first, and a new one for a side with none."""
    found = [own for own in recipe_limits(table, source) if own.threshold.attribute == attribute]
    found.sort(key=lambda own: own.threshold.limit is None and not isinstance(own.step, Top))
    sides = {own.threshold.op[0] for own in found}
    new = (op for op in (">=", "<=") if op[0] not in sides)
    return [*found, *(Limit(Threshold(attribute, op, None, "")) for op in new)]


def number_of(table: VersionTable, source: str, limit: Limit) -> int:
    return limits_on(table, source, limit.threshold.attribute).index(limit)


class Distribution(NamedTuple):
    least: float
    most: float
    is_whole: bool  # Its values are counts.
    is_logarithmic: bool
    published: Sequence[int] = ()  # The documents in each bar.
    dropped: Sequence[int] = ()

    def _scaled(self, value: float) -> float:
        return math.log1p(max(0, value)) if self.is_logarithmic else value

    @property
    def span(self) -> tuple[float, float]:
        """Returns the ends of the axis. A few counts each get a bar that is centred on them."""
        low, high = self._scaled(self.least), self._scaled(self.most)
        return (low - 0.5, high + 0.5) if self.bars < BARS or low == high else (low, high)

    @property
    def bars(self) -> int:
        has_few = self.is_whole and not self.is_logarithmic
        return min(BARS, int(self.most - self.least) + 1) if has_few else BARS

    @property
    def tallest(self) -> int:
        return max(map(sum, zip(self.published, self.dropped, strict=True)))

    def position(self, value: float) -> float:
        low, high = self.span
        return min(1, max(0, (self._scaled(value) - low) / (high - low)))

    def value_at(self, position: float, parts: int = STOPS) -> float:
        """Returns a round number, which is about as exact as one of so many parts of the axis."""
        low, high = self.span
        value, step = low + position * (high - low), (high - low) / parts
        if self.is_logarithmic:
            value, step = math.expm1(value), math.exp(value) * step
        digits = -math.floor(math.log10(step))
        return round(value, min(0, digits) if self.is_whole else digits) + 0.0


def _in_source(table: VersionTable, source: str, *conditions: Sql) -> Sql:
    return all_of([table.matching(Filter(source)), *conditions])


def distribution(table: VersionTable, source: str, attribute: str) -> Distribution | None:
    """Returns None if no document has a number."""
    x = as_number(attribute)
    where = _in_source(table, source, Sql(f"abs({x}) < 1e300"))
    figures = table.select(f"min({x}), max({x}), avg({x}), bool_and({x} = floor({x}))", where)
    least, most, mean, is_whole = (column[0].as_py() for column in figures.columns)
    if least is None:
        return None
    is_skewed = least >= 0 and most > BARS and most - least > 10 * (mean - least)
    axis = Distribution(least, most, is_whole and most > 1, is_skewed)
    (low, high), scaled = axis.span, f"ln(1 + {x})" if is_skewed else x
    bar = f"least(floor(({scaled} - ?) * ?)::INTEGER, {axis.bars - 1}) AS bar"
    found = table.select(
        f"{bar}, count(*) AS every, count(dropped) AS dropped",
        where,
        "GROUP BY bar",
        [low, axis.bars / (high - low)],
    )
    bars = found["bar"].to_numpy().clip(0)
    every, dropped = (
        np.bincount(bars, found[name].to_numpy(), axis.bars).astype(int)
        for name in ("every", "dropped")
    )
    return axis._replace(published=(every - dropped).tolist(), dropped=dropped.tolist())


class Outcome(NamedTuple):
    """What a limit would leave of a source."""

    documents: int  # The published documents that stay, and their tokens.
    tokens: int
    returning: int  # The documents that only this limit has dropped, and that would pass.
    returning_tokens: int  # An estimate, since those were never encoded.
    inside: list[int]  # The keys of the documents nearest the limit.
    outside: list[int]


def is_testable(test: Condition, attributes: list[str]) -> bool:
    return test.field in attributes and not is_concealed(test.value)


def _passing(tests: list[Condition], attributes: list[str]) -> Sql:
    known = (test for test in tests if is_testable(test, attributes))
    text, values = all_of(comparison(test.field, test.op, test.value) for test in known)
    return Sql(f"coalesce({text}, false)", values)


def _is_subject(limit: Limit, attributes: list[str]) -> Sql:
    """Picks out the documents that a limit applies to. A step measures no other."""
    if limit.threshold.setting:
        return Sql(f"{as_number(limit.threshold.attribute)} IS NOT NULL")
    when, unless = (limit.step.when, limit.step.unless) if limit.step else ([], [])
    spared = _passing(unless, attributes)
    may_spare = unless and all(is_testable(test, attributes) for test in unless)
    others = [Sql(f"NOT {spared.text}", spared.values)] if may_spare else []
    return all_of([_passing(when, attributes), *others])


def has_hidden_tests(limit: Limit, attributes: list[str]) -> bool:
    """Says whether the counts must leave aside which documents its step spares."""
    step = None if limit.threshold.setting else limit.step
    return bool(step and not all(is_testable(t, attributes) for t in (*step.when, *step.unless)))


def recipe_value(table: VersionTable, source: str, limit: Limit) -> float | None:
    """`top` has a share for its limit, which amounts to the least value that it has kept."""
    if not isinstance(limit.step, Top):
        return limit.threshold.limit
    subject = _is_subject(limit, table.attributes(source))
    where = _in_source(table, source, subject, Sql("dropped IS NULL"))
    least: float | None = table.select(f"min({as_number(limit.step.by)})", where)[0][0].as_py()
    return least


def outcome(table: VersionTable, source: str, limit: Limit, value: float) -> Outcome:
    own, attributes = limit.threshold, table.attributes(source)
    others = _passing(list(own.besides), attributes)
    candidates = Sql(
        f"dropped IS NULL OR (dropped = ? AND {others.text})", (own.reason, *others.values)
    )
    where = _in_source(table, source, candidates, _is_subject(limit, attributes))
    x, number = as_number(own.attribute), f"{value!r}::DOUBLE"
    distance = f"abs({x} - {number})"
    groups = table.select(
        f"""coalesce({x} {own.op} {number}, false) AS passes, count(tokens) AS published,
        coalesce(sum(tokens), 0)::BIGINT AS tokens, count(dropped) AS dropped,
        coalesce(sum(bytes) FILTER (dropped IS NOT NULL), 0)::BIGINT AS bytes,
        min_by({KEY}, {distance}, {_NEIGHBOURS}) AS nearest""",
        where,
        "GROUP BY passes",
    )
    empty: Any = {"published": 0, "tokens": 0, "dropped": 0, "bytes": 0, "nearest": []}
    sides = {False: empty, True: empty} | {row["passes"]: row for row in groups.to_pylist()}
    shards = [shard for shard in table.manifest.shards() if shard.source == source]
    tokens = sum(shard.token_count for shard in shards)
    every = shards or table.manifest.shards()
    rate = sum(s.token_count for s in every) / max(1, sum(s.text_bytes for s in every))
    return Outcome(
        documents=table.manifest.source(source).documents_published - sides[False]["published"],
        tokens=tokens - sides[False]["tokens"],
        returning=sides[True]["dropped"],
        returning_tokens=round(rate * sides[True]["bytes"]),
        inside=sides[True]["nearest"] or [],
        outside=sides[False]["nearest"] or [],
    )


class CommonValue(NamedTuple):
    value: str | None
    documents: int
    published: int
    tokens: int


def commonest_values(table: VersionTable, source: str, attribute: str) -> list[CommonValue]:
    found = table.select(
        f"""{identifier(attribute)}::VARCHAR AS v, count(*) AS n, count(tokens) AS kept,
        coalesce(sum(tokens), 0)::BIGINT AS total""",
        _in_source(table, source, NOT_EXCLUDED),
        f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {_COMMONEST}",
    )
    return [CommonValue(*row.values()) for row in found.to_pylist()]
