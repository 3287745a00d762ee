"""The steps that a recipe lists for a source, from its own first one to the recipe's last.

Those before any corpus step run in extract. The others run in select: the source's own before the
holdout, and the recipe's after dedup.
"""

import difflib
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct, structs

from tokenmill.corpus.batch import count_values, rows_dropped_as
from tokenmill.corpus.blocks import Block
from tokenmill.corpus.ledger import Ledger, StepTally
from tokenmill.corpus.selection import DROPPED, BlockChanges, OpenBlock
from tokenmill.corpus.store import Store
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError
from tokenmill.steps.corpus_step import BlocksJob, Selection
from tokenmill.steps.running import Measured, ReadyStep, StepRun, model_memory, step_records
from tokenmill.steps.step import SOURCE, AttributeTypes, CorpusStep, Step, numbered

_TYPE_NAMES = {float: "a number", str: "text"}


class SourceSteps(NamedTuple):
    in_extract: Sequence[ReadyStep] = ()
    before_holdout: Sequence[ReadyStep] = ()
    after_dedup: Sequence[ReadyStep] = ()

    @classmethod
    def of(cls, steps: Sequence[ReadyStep]) -> "SourceSteps":
        titled = zip(steps, numbered(ready.step for ready in steps), strict=True)
        steps = [structs.replace(ready, step=step) for ready, step in titled]
        own = [ready for ready in steps if not ready.after_dedup]
        first = list(itertools.takewhile(lambda r: not isinstance(r.step, CorpusStep), own))
        return cls(first, own[len(first) :], [ready for ready in steps if ready.after_dedup])

    def in_order(self) -> list[ReadyStep]:
        return [ready for some in self for ready in some]


def check_attributes(source: str, steps: Iterable[Step]) -> None:
    """Raises ValueError if a step needs an attribute that the steps before it cannot give."""
    known: AttributeTypes = {}
    is_open = False
    for step in numbered(steps):
        place = f"in source {quoted(source)}, {step.title}"
        for name in _needed_by(step):
            if name not in known and not is_open:
                raise ValueError(f"{place} needs {unknown_attribute(name, known)}")
        for test in step.conditions():
            if (kind := known.get(test.field)) and not test.suits(kind):
                raise ValueError(
                    f"{place} compares {quoted(test.field)}, which is {_TYPE_NAMES[kind]}, with "
                    f"{test.value!r}. Correct the value"
                )
        for name in (name for name in step.ranks_by() if known.get(name) is str):
            raise ValueError(f"{place} needs numbers, and {quoted(name)} is text. Name another")
        for name in step.gives():
            for twin in (own for own in known if own != name and own.lower() == name.lower()):
                raise ValueError(f"{place} gives {quoted(name)} beside {quoted(twin)}. Rename one")
        if step.has_any_attributes:
            known, is_open = dict.fromkeys(known), True
        known |= step.gives()


def _needed_by(step: Step) -> list[str]:
    return [*(test.field for test in step.conditions()), *step.needs()]


def unknown_attribute(name: str, known: Iterable[str]) -> str:
    near = difflib.get_close_matches(name, list(known), 1)
    hint = f"Did you mean {quoted(near[0])}? " if near else ""
    hint = hint or (f"It has {listed(known)}. " if known else "")
    if name == SOURCE:
        hint = "Only `when` and `unless` can test the source's name. "
    return (
        f"the attribute {quoted(name)}, which no earlier step gives. {hint}List a field under "
        "`attributes`, or limit the step to other sources with `when`"
    )


def require_attributes(source: str, steps: Iterable[Step], blocks: Iterable[Block]) -> None:
    """Refuses a name that only the data could show to be wrong, once these steps have run."""
    present = {name for block in blocks for name in block.attribute_names()}
    promised: set[str] = set()
    for step in steps:
        for name in step.gives() if step.allows_missing_fields else ():
            if name not in present and step.gives()[name] is None:
                raise InputError(
                    f"No record of source {quoted(source)} has a value for {quoted(name)}. "
                    "Correct it under `attributes`."
                )
        for name in (name for name in _needed_by(step) if name not in present | promised):
            raise InputError(
                f"In source {quoted(source)}, {step.title} needs "
                f"{unknown_attribute(name, sorted(present))}."
            )
        promised |= step.gives().keys()


class ListedStepsResult(Struct, frozen=True):
    changes: BlockChanges
    measured: Measured


class ListedStepsJob(BlocksJob[ListedStepsResult], frozen=True):
    """Runs steps on the documents that are left of one block."""

    kind = "listed steps"
    activity = "Running steps"
    unkeyed = ("file_names", "damaged")

    steps: list[ReadyStep]
    file_names: list[str]
    damaged: frozenset[str]

    def model_memory(self) -> int:
        return model_memory(self.steps)

    def holds_gil(self) -> bool:
        return any(ready.step.holds_gil or ready.on_chats for ready in self.steps)

    def run(self, store: Store) -> ListedStepsResult:
        (selected,), changes = self.blocks, BlockChanges()
        block = OpenBlock(store, 0, selected, Ledger())
        is_left = block.splits != DROPPED
        run = StepRun(store, block.block, self.steps, self.file_names, self.damaged, is_left)
        block.block = run.changed_block()
        block.hashes, block.lengths = block.block.read_hashes(store)
        rows = np.arange(block.block.rows)
        for reason in sorted(count_values(run.table["dropped"])):
            block.drop(np.isin(rows, rows_dropped_as(run.table, reason)), reason, examples=False)
        block.save(changes)
        changes.ledger_of(selected.source).merge(run.ledger(len(rows)), selected.first_file)
        return ListedStepsResult(changes, run.measured)


def run_listed(selection: Selection, steps: Sequence[Sequence[ReadyStep]]) -> None:
    """Runs some steps of each source, and adds them to its funnel."""
    rounds = [in_rounds(own) for own in steps]
    for some in itertools.zip_longest(*rounds, fillvalue=[]):
        by_document = {n: own for n, own in enumerate(some) if own and not _is_corpus_step(own[0])}
        _run_on_blocks(selection, by_document)
        for source, own in enumerate(some):
            if own and isinstance(step := own[0].step, CorpusStep):
                _require_attributes_up_to(selection, source, own[0])
                documents, size = selection.left_of(source)
                step.run_on(selection, source)
                left, size_left = selection.left_of(source)
                tally = StepTally(documents - left, 0, size - size_left)
                _add_to_funnel(selection, source, own, Ledger(steps={own[0].number or 0: tally}))


def _is_corpus_step(ready: ReadyStep) -> bool:
    return isinstance(ready.step, CorpusStep)


def in_rounds(steps: Sequence[ReadyStep]) -> list[list[ReadyStep]]:
    """Puts each corpus step in a list of its own, and the steps between those together."""
    rounds = []
    for is_alone, found in itertools.groupby(steps, _is_corpus_step):
        some = list(found)
        rounds += [[ready] for ready in some] if is_alone else [some]
    return rounds


def _run_on_blocks(selection: Selection, steps: dict[int, list[ReadyStep]]) -> None:
    jobs, damaged = {}, frozenset(selection.runner.damaged)
    names = {source: selection.sources[source].names_by_first_file() for source in steps}
    for number, selected in enumerate(selection.blocks):
        if selected.source in steps and selected.splits.documents:
            files = names[selected.source][selected.first_file]
            jobs[number] = ListedStepsJob([selected], steps[selected.source], files, damaged)
    ledgers = {source: Ledger() for source in steps}
    for number, found in zip(jobs, selection.runner.map(list(jobs.values())), strict=True):
        selection.take(number, found.changes)
        selection.runner.roots.update(found.measured.entries)
        for source, ledger in found.changes.ledgers.items():
            ledgers[source].merge(ledger)
    for source, own in steps.items():
        _require_attributes_up_to(selection, source, own[-1])
        _add_to_funnel(selection, source, own, ledgers[source])


def _require_attributes_up_to(selection: Selection, source: int, last: ReadyStep) -> None:
    extracted = selection.sources[source]
    steps = extracted.listing.steps.in_order()
    count = next(n for n, ready in enumerate(steps, 1) if ready is last)
    if extracted.documents:
        blocks = selection.all_blocks_of(source)
        so_far = [ready.step for ready in steps[:count]]
        require_attributes(extracted.name, so_far, (selected.block for selected in blocks))


def _add_to_funnel(selection: Selection, source: int, steps: list[ReadyStep], done: Ledger) -> None:
    selection.funnels[source] += step_records(steps, done, *selection.left_of(source))
