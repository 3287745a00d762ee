"""Steps filter or change documents, batch by batch, between the reader and the block."""

from collections.abc import Iterable

from tokenmill.documents.batch import DocumentBatch
from tokenmill.readers.spec import ReadSettings
from tokenmill.steps import blank, chat, check_text, identify, join, strip, template, where
from tokenmill.steps.step import Step

# They run in this order. Each brings its own keys into a recipe's sources.
STEPS: tuple[type[Step], ...] = (
    where.WhereStep,
    template.TemplateStep,
    chat.ChatStep,
    identify.IdentifyStep,
    check_text.CheckTextStep,
    join.JoinStep,
    blank.BlankStep,
    strip.StripStep,
)


def steps_of(source: ReadSettings) -> list[Step]:
    """Returns the steps that a source's settings turn on."""
    return [found for step in STEPS if (found := step.for_source(source))]


def run_steps(steps: list[Step], batches: Iterable[DocumentBatch]) -> Iterable[DocumentBatch]:
    """Passes batches through the steps."""
    for step in steps:
        batches = step.run(batches)
    return batches
