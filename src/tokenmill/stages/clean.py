"""The second half of extract: runs each source's cleaning steps on its blocks.

The steps run in rounds, each of which ends with a slow step and stores what is left. So a changed
step parses no file again, and repeats no slow step that comes before it.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from copy import deepcopy

import numpy as np
from msgspec import Struct, structs

from tokenmill import progress
from tokenmill.cleaning.running import ReadyStep, fields_wanted_by, run_cleaning
from tokenmill.display import counted
from tokenmill.documents import texts
from tokenmill.documents.batch import DocumentBatch, FileOrigin
from tokenmill.documents.fields import ID
from tokenmill.documents.ledger import Ledger
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import MapJobs
from tokenmill.readers.reader import BATCH_BYTES
from tokenmill.sources.corpus import ExtractedFiles, SourceCursor
from tokenmill.sources.model import DocumentSettings
from tokenmill.steps.identify import IdentifyStep
from tokenmill.store.blocks import Block, BlockWriter
from tokenmill.store.store import Store


class CleanResult(Struct, frozen=True):
    blocks: list[Block]
    ledger: Ledger


class CleanJob(Job[CleanResult], frozen=True):
    stage = "extract"
    revision = 2
    unkeyed = ("file_names",)

    block: Block
    steps: list[ReadyStep]
    kept_fields: list[str]
    file_names: list[str]  # An error names the file.

    def describe(self) -> str:
        steps = ", ".join(ready.step.title for ready in self.steps)
        return f"{steps} on {counted(self.block.count, 'document')}"

    def input_bytes(self) -> int:
        return self.block.size

    def run(self, store: Store) -> CleanResult:
        ledger = Ledger()
        with closing(BlockWriter(store, self.kept_fields)) as writer:
            for batch in run_cleaning(self.steps, self._batches(store)):
                batch.enter_into(ledger)
                writer.add(batch)
            return CleanResult(writer.finish(), ledger)

    def _batches(self, store: Store) -> Iterator[DocumentBatch]:
        table, fields = self.block.read_table(store), self.block.read_fields(store)
        members = self.block.read_members(store, table)
        originals = self.block.read_original_hashes(store)
        is_first = (np.diff(table.files, prepend=-1) != 0) | (
            np.diff(table.members, prepend=-2) != 0
        )
        origins = [
            FileOrigin(file, member, "record", name=self.file_names[file])
            for file, member in zip(table.files[is_first].tolist(), members[is_first], strict=True)
        ]
        numbers, start = np.cumsum(is_first, dtype=np.int32) - 1, 0
        for part in texts.batches(self.block.read_texts(store), BATCH_BYTES):
            rows = slice(start, start := start + len(part))
            yield DocumentBatch(
                origins,
                part,
                table.records[rows],
                np.arange(len(part)),
                {name: values[rows] for name, values in fields.items()},
                origin_numbers=numbers[rows],
                original_hashes=None if originals is None else originals[rows],
            )
            progress.advance(int(table.lengths[rows].sum()))


def stored_fields(settings: DocumentSettings, later_steps: Sequence[ReadyStep]) -> list[str]:
    """Names the fields that a block must hold, given the steps that have yet to see it."""
    return [ID] * bool(IdentifyStep.for_source(settings)) + fields_wanted_by(later_steps)


def clean_wave(
    cursors: list[SourceCursor], extracted: list[list[ExtractedFiles]], map_jobs: MapJobs
) -> list[list[ExtractedFiles]]:
    """Returns what the steps leave of each source's results. With max_bytes they have run."""
    waiting = [list(c.listing.steps) if c.budget is None else [] for c in cursors]
    while any(waiting):
        jobs: list[list[list[CleanJob]]] = []
        for number, cursor in enumerate(cursors):
            steps, waiting[number] = _next_round(waiting[number])
            fields = stored_fields(cursor.listing.document_settings(), waiting[number])
            jobs.append([_jobs_for(done, steps, fields) for done in extracted[number]])
        results = iter(map_jobs([job for source in jobs for own in source for job in own]))
        extracted = [
            [
                _with_cleaned(done, list(itertools.islice(results, len(own)))) if own else done
                for done, own in zip(*source, strict=True)
            ]
            for source in zip(extracted, jobs, strict=True)
        ]
    return extracted


def _next_round(steps: list[ReadyStep]) -> tuple[list[ReadyStep], list[ReadyStep]]:
    count = next((n for n, ready in enumerate(steps, 1) if ready.step.is_slow), len(steps))
    return steps[:count], steps[count:]


def _jobs_for(done: ExtractedFiles, steps: list[ReadyStep], fields: list[str]) -> list[CleanJob]:
    names = [file.name for file in done.files]
    return [CleanJob(block, steps, fields, names) for block in done.result.blocks if steps]


def _with_cleaned(done: ExtractedFiles, results: list[CleanResult]) -> ExtractedFiles:
    ledger = deepcopy(done.result.ledger)
    for result in results:
        ledger.merge(result.ledger)
    blocks = [block for result in results for block in result.blocks]
    return done._replace(result=structs.replace(done.result, blocks=blocks, ledger=ledger))
