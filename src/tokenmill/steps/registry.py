"""The list of all steps, and the entries of a recipe's `steps` that follow from it."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from tokenmill.settings import Section
from tokenmill.steps import (
    buckets,
    decontaminate,
    dedup,
    exclude,
    fields,
    fim,
    group,
    holdout,
    length,
    mojibake,
    patterns,
    python,
    quality,
    redact,
    top,
    urls,
    where,
)
from tokenmill.steps.models import classify, language
from tokenmill.steps.quality import code
from tokenmill.steps.step import Step

# Steps that are keys of a source or of the recipe run in this order. The others run as listed.
STEPS: tuple[type[Step], ...] = (
    where.Where,
    fields.Identify,
    fields.KeepFields,
    group.Group,
    urls.BlockUrls,
    mojibake.FixMojibake,
    language.Language,
    quality.GopherRepetition,
    quality.GopherQuality,
    quality.C4,
    quality.FineWebQuality,
    quality.CleanLines,
    code.CodeQuality,
    classify.Classify,
    where.WhereStep,
    top.Top,
    patterns.DropMatching,
    patterns.Replace,
    redact.Redact,
    python.Python,
    fim.Fim,
    holdout.Holdout,
    exclude.Exclude,
    length.Length,
    decontaminate.DecontaminateStep,
    dedup.Dedup,
    buckets.Buckets,
)


def _key_of(step: type[Step]) -> Any:
    written = step | None | step.short_form
    in_the_schema = BeforeValidator(lambda value: value, json_schema_input_type=written)
    return Annotated[step | None, in_the_schema, Field(None, description=step.__doc__)]


_KEYS: dict[str, Any] = {step.name: _key_of(step) for step in STEPS if step.place == "steps"}


StepEntry: type[Section] = create_model(
    "StepEntry", __base__=Section, __doc__="Exactly one step.", __module__=__name__, **_KEYS
)


def _with_settings(entry: Any) -> Any:
    if isinstance(entry, str):
        return {entry: {}}
    if not isinstance(entry, dict):
        return entry
    if len(entry) > 1:  # Prefect's form sends null for each step that was not chosen.
        entry = {name: settings for name, settings in entry.items() if settings is not None}
    if len(entry) != 1:
        raise ValueError(
            "give one step in each entry, with its settings indented below its name or in braces"
        )
    return {name: {} if settings is None else settings for name, settings in entry.items()}


ListedStep = Annotated[
    StepEntry,  # type: ignore[valid-type]
    BeforeValidator(_with_settings, json_schema_input_type=StepEntry | str),
]


StepList = Annotated[list[ListedStep], Field(max_length=100)]


def step_in(entry: Any) -> Step:
    (step,) = (step for _, step in entry if step is not None)
    assert isinstance(step, Step)
    return step
