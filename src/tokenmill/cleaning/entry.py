"""An entry of a source's `steps`: a step's name, alone or with its settings."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from tokenmill.cleaning import CLEANING_STEPS
from tokenmill.cleaning.step import CleaningStep
from tokenmill.settings import Section


def _key_of(step: type[CleaningStep]) -> Any:
    written = step | None | step.short_form
    in_the_schema = BeforeValidator(lambda value: value, json_schema_input_type=written)
    return Annotated[step | None, in_the_schema, Field(None, description=step.__doc__)]


_KEYS: dict[str, Any] = {step.name: _key_of(step) for step in CLEANING_STEPS}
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


def step_in(entry: Any) -> CleaningStep:
    (step,) = (step for _, step in entry if step is not None)
    assert isinstance(step, CleaningStep)
    return step
