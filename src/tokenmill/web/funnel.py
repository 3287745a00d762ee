"""A source's way from the records that were read to the documents that were published."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from tokenmill.corpus.ledger import JOINED
from tokenmill.dataset.manifest import Manifest, SourceRecord, StepRecord
from tokenmill.manage.recorded import source_settings

_AFTER_STEPS = ("excluded", "too_short", "too_long", "contaminated", "duplicate", "near_duplicate")
_REFERENCE, _NO_TOKENS = "reference", "no_tokens"


class FunnelRow(NamedTuple):
    name: str  # A step's title, or else a reason.
    dropped: int
    changed: int
    left: int
    reasons: dict[str, int]


def step_of(reason: str) -> str:
    """Returns a reason without its rule."""
    return reason if reason.startswith("python:") else reason.partition(":")[0]


def funnel_rows(manifest: Manifest, source: SourceRecord) -> list[FunnelRow]:
    """Has a row for all that drops or edits, in order, even if it did neither."""
    others: Counter[str] = Counter()  # The drops that no step accounts for.
    for reason, count in source.dropped.items():
        others[step_of(reason)] += count
    for step in source.steps:
        others[_dropped_as(step)] -= step.documents_before - step.documents_after
    asked, rows, left = set(_asked_for(manifest, source.name)), [], source.records_read
    in_reading = [n for n in {*others, *asked} if n not in (*_AFTER_STEPS, _REFERENCE, _NO_TOKENS)]
    cuts = [step for step in source.steps if step.name.startswith("dedup.")]
    later = [s for s in source.steps if s not in cuts and (s.after_dedup or s.name == "group")]
    own = [step for step in source.steps if step not in (*cuts, *later)]
    order: list[str | StepRecord] = [*sorted(in_reading), *own, *_AFTER_STEPS, *cuts]
    for stage in [*order, _REFERENCE, *later, _NO_TOKENS]:
        if isinstance(stage, StepRecord):
            name, changed = stage.name, stage.documents_changed
            dropped, cause = stage.documents_before - stage.documents_after, _dropped_as(stage)
        elif others[stage] or stage in asked:
            name, changed, dropped, cause = stage, 0, others[stage], stage
        else:
            continue
        reasons = {r: count for r, count in source.dropped.items() if step_of(r) == cause}
        rows.append(FunnelRow(name, dropped, changed, left := left - dropped, reasons))
    return rows


def _dropped_as(step: StepRecord) -> str:
    return JOINED if step.name == "group" else step.name


def _asked_for(manifest: Manifest, source: str) -> Iterator[str]:
    own, dedup = source_settings(manifest, source), manifest.recipe.get("dedup")
    keys = {"filtered": "where", "too_short": "min_length", "too_long": "max_length"}
    yield from (reason for reason, key in keys.items() if own.get(key))
    if dedup or dedup == {}:
        yield "duplicate"
    if isinstance(dedup, dict) and dedup.get("near"):
        yield "near_duplicate"
