"""The steps that a version was built with, as far as its manifest tells.

A manifest conceals patterns and locations, so these steps cannot run. Only `redact` can.
"""

from typing import Any

from tokenmill.dataset.manifest import Manifest
from tokenmill.steps.conditions import Condition
from tokenmill.steps.redact import Redact
from tokenmill.steps.registry import STEPS
from tokenmill.steps.step import Step, numbered
from tokenmill.steps.where import Where

LISTED_STEPS = {step.name: step for step in STEPS if step.place == "steps"}
_TESTS = ("when", "unless", "tests", "where")


def source_settings(manifest: Manifest, source: str) -> dict[str, Any]:
    return dict(next(own for own in manifest.recipe["sources"] if own["name"] == source))


def _unchecked(kind: type[Step], settings: dict[str, Any]) -> Step:
    tests = {key: [Condition.model_construct(**t) for t in settings.get(key, ())] for key in _TESTS}
    fields: dict[str, Any] = settings | {key: own for key, own in tests.items() if own}
    return kind.model_construct(**fields)


def _listed(settings: dict[str, Any]) -> list[Step]:
    entries = (pair for entry in settings.get("steps", ()) for pair in entry.items())
    return [_unchecked(LISTED_STEPS[name], own) for name, own in entries if name in LISTED_STEPS]


def recorded_steps(manifest: Manifest, source: str) -> list[Step]:
    """Returns a source's `where`, its own steps, and those of the recipe that ran on it."""
    own = source_settings(manifest, source)
    listed = (step.for_source(source) for step in (*_listed(own), *_listed(manifest.recipe)))
    return list(
        numbered([_unchecked(Where, {"where": own.get("where", ())}), *filter(None, listed)])
    )


def recorded_redactions(manifest: Manifest, source: str) -> list[Redact]:
    """Returns every `redact` that the source or the recipe lists, whatever it was limited to."""
    steps = *_listed(source_settings(manifest, source)), *_listed(manifest.recipe)
    return [step for step in steps if isinstance(step, Redact)]
