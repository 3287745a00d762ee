"""Runs a source's steps on a block, for a build and for `preview` alike.

Each step has one cache entry for a block, whose key leaves out its limits and all other steps.
The entry says of each row which text was measured. So a step measures only the documents that it
has not seen as they are now: none after a changed limit, unless that lets new ones through to it.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, structs
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.batch import (
    MAX_RECORD_BYTES,
    ORIGIN,
    OUTCOME,
    TEXT,
    DocumentBatch,
    column_of,
    concat_batches,
    fields_among,
    flags,
    is_kept,
    ledger_of,
    location_of,
    missing_fields,
    with_columns,
    with_drops,
)
from tokenmill.corpus.blocks import (
    HASH,
    LENGTH,
    Block,
    Columns,
    Rows,
    TextLayer,
    hash_column,
    hashes_in,
    put_outcomes,
)
from tokenmill.corpus.job import Job, load_cached, put_cached
from tokenmill.corpus.ledger import Drop, Ledger, StepTally
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.corpus.texts import (
    Texts,
    batches,
    blank_rows,
    differing_rows,
    filter_texts,
    hash_prefixes,
    lengths_of,
    texts_of,
)
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import key
from tokenmill.dataset.manifest import StepRecord
from tokenmill.display import counted, quoted
from tokenmill.errors import DamagedBlobError, InputError, UsageError
from tokenmill.steps.chats import EMPTIED, measure_chats
from tokenmill.steps.step import (
    NOTICES,
    Decision,
    FetchFile,
    Step,
    StepFailure,
    StepFile,
    drops_of,
    require_utf8,
)
from tokenmill.steps.where import Where

_BATCH_BYTES = 1 << 20
_MEASURED = "measured"  # The hash of the text that was measured, or null.
_EMPTY = "empty"
PAST_MAX_BYTES = "past_max_bytes"  # Such a row counts as never read.


class ReadyStep(Struct, frozen=True):
    """A step with its model or code."""

    step: Step
    number: int | None = None  # Its place in the source's list `steps`, if it stands there.
    file: StepFile | None = None
    on_chats: bool = False

    def fingerprint(self) -> object:
        return self.number, self._identity(self.step.settings())

    def _identity(self, settings: dict[str, Any]) -> object:
        file = self.file
        inputs = file and (file.sha256, file.listed_hashes(), file.imports)
        versions = self.step.revision, unicodedata.unidata_version  # Unicode says what a letter is.
        # As text, since a function can tell the order of its arguments.
        return self.step.name, json.dumps(settings), inputs, versions, self.on_chats

    def measure_key(self) -> str:
        return key(self._identity(self.step.measuring_settings()))


def make_ready(
    source: str, steps: Sequence[Step], fetch: FetchFile, on_chats: bool = False
) -> list[ReadyStep]:
    """Finds each step's model or code, so that a mistake in either stops a build at its start."""
    ready = []
    for number, step in enumerate(steps):
        try:
            ready.append(ReadyStep(step, number, step.find_file(fetch), on_chats))
        except (UsageError, InputError) as error:
            place = f"Source {quoted(source)}, steps[{number}].{step.name}"
            raise UsageError(f"{place}: {error}") from None
    return ready


def fields_read_by(steps: Sequence[ReadyStep]) -> list[str]:
    return sorted({name for ready in steps for name in fields_among(ready.step.reads())})


def measurement_entry(block: Block, steps: Sequence[ReadyStep], number: int) -> str | None:
    """Returns where one of a block's steps caches its columns, or None for a filter."""
    ready = steps[number]
    if not ready.step.writes():
        return None
    keys = [earlier.measure_key() for earlier in steps[: number + 1]]
    holders = [block.holder_of(name) for name in ready.step.reads() if name != TEXT]
    inputs = block.layers[0].blob.path, [holder and holder.blob.path for holder in holders]
    entry = key("measure", keys[-1], keys.count(keys[-1]), inputs)
    return layout.CACHE_ENTRY.path(stage="extract", key=entry)


class Measurement(Struct, frozen=True):
    columns: Columns
    edits: TextLayer | None


class StepOutcome(NamedTuple):
    """What one step did to a block."""

    before: Block
    rows: Rows  # The documents that it saw. The decision's rows count among these.
    decision: Decision
    changed: Rows
    lost_bytes: NDArray[np.int64]  # For each row of the block.
    notices: Sequence[tuple[int, str]]


class StepRun:
    """A block on its way through the steps."""

    def __init__(
        self,
        store: Store,
        block: Block,
        steps: Sequence[ReadyStep],
        file_names: Sequence[str],
        damaged: Collection[str] = (),
    ) -> None:
        self._store, self._steps, self._file_names = store, steps, file_names
        self._damaged, self._as_read, self.block = damaged, block, block
        self._now = deepcopy(block.read_hashes(store))
        self._texts: dict[TextLayer, Texts] = {}
        self.entries: list[str] = []
        self.outcomes: list[StepOutcome] = []
        self.table = block.read(store, *ORIGIN.names, *OUTCOME.names)
        if fields := list(map(column_of, fields_read_by(steps))):
            self.table = with_drops(self.table, missing_fields(block.read(store, *fields)))
        for number in range(len(steps)):
            self.outcomes.append(self._apply(number))
            progress.advance(block.size // len(steps))

    def texts(self, block: Block, rows: Rows) -> Texts:
        """Returns some rows' text as it was when this block was current."""
        for layer in set(block.layers) - self._texts.keys():
            self._texts[layer] = layer.read(self._store, np.arange(block.rows))
        is_wanted = np.isin(np.arange(block.rows), rows)
        layers = [filter_texts(self._texts[layer], is_wanted) for layer in reversed(block.layers)]
        return pc.coalesce(*layers) if len(layers) > 1 else layers[0]

    def _apply(self, number: int) -> StepOutcome:
        ready, before, step = self._steps[number], self.block, self._steps[number].step
        is_seen = is_kept(self.table)
        if isinstance(step, Where):  # What it rules out need not give a document.
            is_lacking = flags(pc.equal(self.table["problem"], "missing_field"))
            is_seen = ~(flags(self.table["is_unparsed"]) | is_lacking)
        rows, lengths = np.flatnonzero(is_seen), self._now.lengths.astype(np.int64)
        if not len(rows):
            return StepOutcome(before, rows, Decision(), rows, 0 * lengths, ())
        if entry := measurement_entry(before, self._steps, number):
            self.entries.append(entry)
            measurement, measures = self._measurement(ready, entry, rows)
            measures = measures.take(rows)
            decision = _with_emptied(step.decide(measures), measures, ready.on_chats)
            changed = self._take_over(step, measurement, measures, rows)
            notices = _notices_in(measures[NOTICES], rows)
        else:
            decision = step.decide(before.read(self._store, *step.reads()).take(rows))
            changed, notices = rows[:0], []
        dropped = rows[sorted(decision.drops)]
        lost = lengths - self._now.lengths
        lost[dropped] = lengths[dropped]
        notices += [(int(rows[row]), notice) for row, notice in decision.notices.items()]
        self.table = with_drops(self.table, drops_of(step, decision, rows))
        return StepOutcome(before, rows, decision, np.setdiff1d(changed, dropped), lost, notices)

    def _take_over(
        self, step: Step, found: Measurement, measures: DocumentBatch, rows: Rows
    ) -> Rows:
        """Gives the block a step's columns and edits, and returns the rows that it changed."""
        names = tuple(map(step.column_for, found.columns.names))
        self.block = self.block.with_columns(Columns(names, found.columns.blob))
        is_changed = flags(measures[HASH].is_valid())
        if found.edits and is_changed.any():
            self._now.hashes[rows[is_changed]] = hashes_in(measures[HASH].filter(is_changed))
            self._now.lengths[rows[is_changed]] = measures[LENGTH].filter(is_changed)
            self.block = structs.replace(self.block, layers=(*self.block.layers, found.edits))
        return rows[is_changed]

    def _measurement(
        self, ready: ReadyStep, entry: str, rows: Rows
    ) -> tuple[Measurement, DocumentBatch]:
        """Returns a step's columns, once it has measured those of the rows that it had not."""
        known, table = self._cached(entry) or (None, None)
        if known and table:
            seen = table[_MEASURED].take(rows)
            is_known = flags(seen.is_valid())
            is_known[is_known] = (hashes_in(seen) == self._now.hashes[rows[is_known]]).all(axis=1)
            if not len(rows := rows[~is_known]):
                return known, table
        parts = list(self._measure(ready, rows))
        places = np.full(self.block.rows, -1)
        if known and table:
            places = np.arange(self.block.rows) + len(rows)
            edits = known.edits.read(self._store, np.arange(len(table))) if known.edits else None
            parts.append(with_columns(table, {TEXT: edits or pa.nulls(len(table))}))
        places[rows] = np.arange(len(rows))
        table = concat_batches(parts).take(pa.array(places, mask=places < 0))
        parts.clear()
        edits, table = table[TEXT], table.drop_columns([TEXT])
        layer = TextLayer.put(self._store, edits) if edits.null_count < len(edits) else None
        if layer:
            self._texts[layer] = edits
        columns = dict(zip(table.column_names, table.columns, strict=True))
        put_cached(
            self._store, entry, made := Measurement(Columns.put(self._store, columns), layer)
        )
        return made, table

    def _cached(self, entry: str) -> tuple[Measurement, DocumentBatch] | None:
        known = load_cached(self._store, entry, Measurement)
        blobs = set(blobs_in(known))
        if not known or any(blob.path in self._damaged for blob in blobs):
            return None
        if self._store.present(blobs) != blobs:
            return None
        with suppress(DamagedBlobError):
            return known, pa.record_batch(known.columns.read(self._store))
        return None

    def _measure(self, ready: ReadyStep, rows: Rows) -> Iterator[DocumentBatch]:
        """Yields a step's columns for some rows, with the hash and the length of each edit."""
        step, start = ready.step, 0
        others = self.block.read(self._store, *(name for name in step.reads() if name != TEXT))
        for texts in batches(self.texts(self.block, rows), _BATCH_BYTES):
            own = rows[start : (start := start + len(texts))]
            given = {name: others[name].take(own) for name in others.column_names}
            batch = pa.record_batch(given | {TEXT: texts})
            try:
                measure = partial(measure_chats, step) if ready.on_chats else step.measure
                found = measure(batch, ready.file)
                edits = _edits(texts, found.get(TEXT))
            except StepFailure as failure:
                row = int(own[failure.row])
                name = self._file_names[self.table["file"][row].as_py()]
                which = f"step {(ready.number or 0) + 1}, {step.title}"
                raise InputError(
                    f"{location_of(self.table, row, name)}: {which}: {failure}"
                ) from None
            columns = {name: pa.array(found[name]) for name in step.writes() if name != TEXT}
            columns[_MEASURED] = hash_column(self._now.hashes[own])
            columns[NOTICES] = pa.array(
                found.get(NOTICES, [None] * len(own)), pa.list_(pa.string())
            )
            if EMPTIED in found:
                edits[_EMPTY] = pa.array(flags(edits[_EMPTY]) | np.asarray(found[EMPTIED]))
            yield pa.record_batch(columns | edits)
            progress.advance(0)

    def result(self, budget: int | None = None) -> "StepsResult":
        """Returns the block as the steps leave it, up to the last document that fits a budget."""
        stop = last = self.block.rows
        if budget is not None:
            ends = np.cumsum(np.where(is_kept(self.table), self._now.lengths, 0))
            last = int(ends.searchsorted(budget))
            stop = last + int(ends[last] == budget)
        table = with_drops(
            self.table, dict.fromkeys(range(stop, self.block.rows), Drop(PAST_MAX_BYTES))
        )
        kept, edits = is_kept(table), self.block.layers[1:]
        block = structs.replace(
            self.block.with_columns(*put_outcomes(self._store, table)),
            documents=int(kept.sum()),
            size=int(self._now.lengths[kept].sum()),
            layers=self.block.layers[:1],
        )
        return StepsResult(
            block=block.with_edits(self._store, edits, self._now) if edits else block,
            ledger=self._ledger(stop),
            last_file=table["file"][min(last, len(table) - 1)].as_py(),
            entries=self.entries,
        )

    def _ledger(self, stop: int) -> Ledger:
        def text_when_dropped(row: int) -> pa.Buffer:
            seen_by = (found.before for found in reversed(self.outcomes) if row in found.rows)
            return next(seen_by, self._as_read).read_text(self._store, row)

        ledger = ledger_of(self.table[:stop], text_when_dropped)
        for ready, outcome in zip(self._steps, self.outcomes, strict=True):
            for notice, count in Counter(n for row, n in outcome.notices if row < stop).items():
                ledger.notice(notice, count)
            if ready.number is not None:
                ledger.steps[ready.number] = StepTally(
                    dropped=int((outcome.rows[sorted(outcome.decision.drops)] < stop).sum()),
                    changed=int((outcome.changed < stop).sum()),
                    lost_bytes=int(outcome.lost_bytes[:stop].sum()),
                )
        return ledger


def _edits(before: Texts, after: Texts | None) -> dict[str, pa.Array]:
    """Returns the columns that describe a step's edits, which are null where it made none."""
    rows = [] if after is None else differing_rows(before, after)
    texts = texts_of([]) if after is None else after.take(pa.array(rows, pa.int64()))
    lengths = lengths_of(texts)
    if len(rows) and lengths.max() > MAX_RECORD_BYTES:
        limit = f"{MAX_RECORD_BYTES >> 20} MiB"
        cause = f"it makes the text larger than {limit}, the limit. Correct it."
        raise StepFailure(rows[lengths.argmax()], cause)
    require_utf8(texts, rows)
    columns = {
        TEXT: texts,
        HASH: hash_column(hash_prefixes(texts)),
        LENGTH: pa.array(lengths),
        _EMPTY: pa.array(np.isin(np.arange(len(rows)), blank_rows(texts))),
    }
    places = np.full(len(before), -1)
    places[rows] = np.arange(len(rows))
    return {name: own.take(pa.array(places, mask=places < 0)) for name, own in columns.items()}


def _with_emptied(decision: Decision, measures: DocumentBatch, on_chats: bool) -> Decision:
    """Drops the documents of which a step has left nothing, unless a rule has dropped them."""
    emptied = np.flatnonzero(flags(measures[_EMPTY])).tolist()
    why = "It left no reply." if on_chats else "The step left no text."
    return decision._replace(
        drops=dict.fromkeys(emptied, "" if on_chats else _EMPTY) | dict(decision.drops),
        explain=lambda row: decision.explain(row) if row in decision.drops else why,
    )


def _notices_in(column: pa.Array, rows: Rows) -> list[tuple[int, str]]:
    owners = rows[np.asarray(pc.list_parent_indices(column))].tolist()
    return list(zip(owners, column.flatten().to_pylist(), strict=True))


class StepsResult(Struct, frozen=True):
    block: Block
    ledger: Ledger  # Of reading and of the steps.
    last_file: int  # The file in which the block, or the budget, ends.
    entries: list[str]  # The steps' own cache entries, which gc must keep too.


class StepsJob(Job[StepsResult], frozen=True):
    stage = "extract"
    kind = "steps"
    activity = "Running steps"
    unkeyed = ("file_names", "damaged")

    block: Block
    steps: list[ReadyStep]
    budget: int | None  # What is left of max_bytes, if that ends in this block.
    file_names: list[str]  # An error names the file.
    damaged: frozenset[str]  # A cached measurement that has one of these blobs is made again.

    def describe(self) -> str:
        steps = ", ".join(ready.step.title for ready in self.steps) or "max_bytes"
        return f"{steps} on {counted(self.block.documents, 'document')}"

    def input_bytes(self) -> int:
        return self.block.size

    def run(self, store: Store) -> StepsResult:
        run = StepRun(store, self.block, self.steps, self.file_names, self.damaged)
        return run.result(self.budget)


def step_records(
    steps: Sequence[ReadyStep], ledger: Ledger, documents: int, size: int
) -> list[StepRecord]:
    """Returns a source's funnel, given the documents and the bytes that its last step left."""
    records = []
    for ready in reversed(steps):
        if ready.number is not None:
            tally = ledger.steps.get(ready.number, StepTally())
            record = StepRecord(
                name=ready.step.title,
                sha256=ready.file.sha256 if ready.file else None,
                documents_before=documents + tally.dropped,
                bytes_before=size + tally.lost_bytes,
                documents_after=documents,
                bytes_after=size,
                documents_changed=tally.changed,
            )
            documents, size = record.documents_before, record.bytes_before
            records.append(record)
    return records[::-1]
