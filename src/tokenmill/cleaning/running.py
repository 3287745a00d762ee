"""Runs a cleaning step on a batch, and keeps the accounts of what it drops and changes."""

import json
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from msgspec import Struct

from tokenmill.cleaning.chats import judge_chats
from tokenmill.cleaning.step import CleaningStep, FetchFile, Judgement, StepFailure, StepFile
from tokenmill.display import quoted, record_location
from tokenmill.documents.batch import MAX_RECORD_BYTES, DocumentBatch, StepEffect
from tokenmill.documents.ledger import EXAMPLES_PER_REASON, Ledger, StepTally
from tokenmill.documents.texts import blank_rows, buffers, differing_rows, filter_texts, is_utf8
from tokenmill.errors import InputError, UsageError
from tokenmill.format.manifest import StepRecord


class ReadyStep(Struct, frozen=True):
    """A step with its place in a source's list, and with its model or code."""

    number: int
    step: CleaningStep
    file: StepFile | None
    on_chats: bool = False

    def fingerprint(self) -> object:
        step, file = self.step, self.file
        settings = json.dumps(step.settings())  # A function can tell the order of its arguments.
        inputs = file and (file.sha256, file.listed_hashes(), file.imports)
        # Python's version of Unicode decides what a letter is.
        versions = step.revision, unicodedata.unidata_version
        return self.number, step.name, settings, inputs, versions, self.on_chats

    def judge(self, batch: DocumentBatch) -> Judgement:
        """Asks the step, and makes sure that the texts it leaves are fit to be documents."""
        try:
            if self.on_chats:
                judgement = judge_chats(self.step, batch, self.file)
            else:
                judgement = self.step.judge(batch, self.file)
            return judgement if judgement.texts is None else _with_checked_texts(judgement)
        except StepFailure as failure:
            origin, record = batch.origin(failure.row), int(batch.records[failure.row])
            where = record_location(origin.name, origin.member, record, origin.unit)
            step = f"step {self.number + 1}, {self.step.title}"
            raise InputError(f"{where}: {step}: {failure}") from None

    def reason_for(self, rule: str) -> str:
        is_plain = not rule or self.step.title != self.step.name
        return self.step.title if is_plain else f"{self.step.title}:{rule}"

    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        return self.carry_out(batch, self.judge(batch)) if len(batch) else batch

    def carry_out(self, batch: DocumentBatch, judgement: Judgement) -> DocumentBatch:
        sizes, dropped = np.diff(batch.buffers[1]), np.array(sorted(judgement.drops), np.int64)
        effects = [StepEffect(self.number, True, batch.positions[dropped], sizes[dropped])]
        reasons = {row: self.reason_for(judgement.drops[row]) for row in dropped.tolist()}
        seen: Counter[str] = Counter()
        explanations = {}
        for row, reason in reasons.items():
            seen[reason] += 1
            if seen[reason] <= EXAMPLES_PER_REASON:
                explanations[row] = judgement.explain(row)
        notices = [
            (int(batch.positions[row]), notice)
            for row, found in judgement.notices.items()
            for notice in found
        ]
        if judgement.texts is not None:
            changed = np.array(differing_rows(batch.texts, judgement.texts), np.int64)
            rows = changed[~np.isin(changed, dropped)]
            shrinking = sizes - np.diff(buffers(judgement.texts)[1])
            effects.append(StepEffect(self.number, False, batch.positions[rows], shrinking[rows]))
            batch = batch.before_editing(rows)
        kept = batch.drop(reasons, failed_tests=explanations, with_excerpts=True)
        if judgement.texts is not None:
            is_kept = ~np.isin(np.arange(len(batch)), dropped)
            kept = kept.replace(texts=filter_texts(judgement.texts, is_kept))
        return kept.replace(effects=[*batch.effects, *effects], notices=[*batch.notices, *notices])


def _with_checked_texts(judgement: Judgement) -> Judgement:
    texts = judgement.texts
    assert texts is not None
    sizes = np.diff(buffers(texts)[1])
    if sizes.max() > MAX_RECORD_BYTES:
        cause = (
            f"it makes the text larger than {MAX_RECORD_BYTES >> 20} MiB, the limit. Correct it."
        )
        raise StepFailure(int(sizes.argmax()), cause)
    if not is_utf8(texts):
        row = next(row for row in range(len(texts)) if not is_utf8(texts[row : row + 1]))
        raise StepFailure(row, "it leaves text that is not valid UTF-8. Correct it.")
    drops, explain = judgement.drops, judgement.explain
    return judgement._replace(
        drops=dict.fromkeys(blank_rows(texts), "empty") | dict(drops),
        explain=lambda row: explain(row) if row in drops else "The step left no text.",
    )


def make_ready(
    source: str, steps: Sequence[CleaningStep], fetch: FetchFile, on_chats: bool = False
) -> list[ReadyStep]:
    """Finds each step's model or code, so that a mistake in either stops a build at its start."""
    ready = []
    for number, step in enumerate(steps):
        try:
            ready.append(ReadyStep(number, step, step.find_file(fetch), on_chats))
        except (UsageError, InputError) as error:
            place = f"Source {quoted(source)}, steps[{number}].{step.name}"
            raise UsageError(f"{place}: {error}") from None
    return ready


def run_cleaning(
    steps: Sequence[ReadyStep], batches: Iterable[DocumentBatch]
) -> Iterable[DocumentBatch]:
    for step in steps:
        batches = map(step.apply, batches)
    return batches


def step_records(
    steps: Sequence[ReadyStep], ledger: Ledger, documents: int, size: int
) -> list[StepRecord]:
    """Returns a source's funnel, given the documents and the bytes that its last step left."""
    records = []
    for ready in reversed(steps):
        tally, after = ledger.steps.get(ready.number, StepTally()), (documents, size)
        documents, size = documents + tally.dropped, size + tally.lost_bytes
        file_hash = ready.file.sha256 if ready.file else None
        records.append(
            StepRecord(ready.step.title, file_hash, documents, size, *after, tally.changed)
        )
    return records[::-1]


def fields_wanted_by(steps: Sequence[ReadyStep]) -> list[str]:
    return sorted({name for ready in steps for name in ready.step.wanted_fields()})
