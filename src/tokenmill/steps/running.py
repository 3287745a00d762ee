"""Runs a source's steps on a block, for a build and for `preview` alike.

Each step has one cache entry for a block, whose key leaves out its limits and all other steps.
The entry says of each row which text was measured. So a step measures only the documents that it
has not seen as they are now: none after a changed limit, unless that lets new ones through to it.
"""

import json
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from msgspec import Struct, structs
from numpy.typing import NDArray

from tokenmill import progress
from tokenmill.corpus.attributes import (
    ID,
    as_attribute,
    attribute_column,
    attributes_among,
    with_values,
)
from tokenmill.corpus.batch import (
    MAX_RECORD_BYTES,
    ORIGIN,
    OUTCOME,
    TEXT,
    DocumentBatch,
    batch_of,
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
    Hashes,
    Rows,
    TextLayer,
    hash_column,
    hashes_in,
    put_outcomes,
)
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.job import Job, load_cached, put_cached
from tokenmill.corpus.ledger import Drop, Ledger, StepTally
from tokenmill.corpus.store import Blob, Store, blobs_in, checksum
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
from tokenmill.display import counted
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
_MEASURED = "measured"  # The hash of the text and the attributes that were measured, or null.
_EMPTY = "empty"
PAST_MAX_BYTES = "past_max_bytes"  # Such a row counts as never read.


class ReadyStep(Struct, frozen=True):
    """A step with its model or code."""

    step: Step
    number: int | None = None  # Its place in a list of `steps`, if it stands in one.
    file: StepFile | None = None
    on_chats: bool = False
    after_dedup: bool = False  # It is one of the recipe's own steps.

    def fingerprint(self) -> object:
        limits = self.file and checksum(self.file.limits)
        place = self.number, self.after_dedup, self.step.title
        return place, self._identity(self.step.settings()), limits

    def _identity(self, settings: dict[str, Any]) -> object:
        file = self.file
        inputs = file and (file.sha256, file.listed_hashes(), file.imports, file.revision)
        versions = self.step.revision, unicodedata.unidata_version  # Unicode says what a letter is.
        # As text, since a function can tell the order of its arguments.
        return self.step.name, json.dumps(settings), inputs, versions, self.on_chats

    def measure_key(self) -> str:
        return key(self._identity(self.step.measuring_settings()))


def make_ready(owner: str, steps: Sequence[Step], fetch: FetchFile) -> list[ReadyStep]:
    """Finds each step's model or code, so that a mistake in either stops a build at its start."""
    ready = []
    for number, step in enumerate(steps):
        try:
            ready.append(ReadyStep(step, number, step.find_file(fetch)))
        except (UsageError, InputError) as error:
            raise UsageError(f"{owner}, steps[{number}].{step.name}: {error}") from None
    return ready


def for_source(steps: Sequence[ReadyStep], name: str, on_chats: bool) -> list[ReadyStep]:
    """Returns the steps that run on this source."""
    own = ((ready, ready.step.for_source(name)) for ready in steps)
    return [structs.replace(ready, step=step, on_chats=on_chats) for ready, step in own if step]


def model_memory(steps: Sequence[ReadyStep]) -> int:
    return sum({ready.file.sha256: ready.file.memory for ready in steps if ready.file}.values())


def fields_read_by(steps: Sequence[ReadyStep]) -> list[str]:
    return sorted({name for ready in steps for name in fields_among(ready.step.reads())})


def measurement_entry(block: Block, steps: Sequence[ReadyStep], number: int) -> str | None:
    """Returns where one of a block's steps caches its columns, or None for a filter."""
    ready = steps[number]
    if not ready.step.writes():
        return None
    keys = [earlier.measure_key() for earlier in steps[: number + 1]]
    holders = [block.holder_of(column_of(name)) for name in fields_among(ready.step.reads())]
    inputs = block.layers[0].blob.path, [holder and holder.blob.path for holder in holders]
    entry = key("measure", keys[-1], keys.count(keys[-1]), ready.after_dedup, inputs)
    return layout.CACHE_ENTRY.path(stage="extract", key=entry)


class Measurement(Struct, frozen=True):
    columns: Columns
    edits: TextLayer | None


class Measured(Struct, frozen=True):
    """The steps' own cache entries and their blobs, which gc must keep too."""

    entries: list[str]
    blobs: list[Blob]


class StepOutcome(NamedTuple):
    """What one step did to a block."""

    before: Block
    rows: Rows  # The documents that it saw. The decision's rows count among these.
    decision: Decision
    changed: Rows
    lost_bytes: NDArray[np.int64]  # For each row of the block.
    notices: Sequence[tuple[int, str]]
    reaching: Rows  # With `when` or `unless`, these include the documents that it spared.


class StepRun:
    """A block on its way through the steps.

    Given `among`, it works on those rows alone, and `table` has only the drops of these steps.
    """

    def __init__(
        self,
        store: Store,
        block: Block,
        steps: Sequence[ReadyStep],
        file_names: Sequence[str],
        damaged: Collection[str] = (),
        among: NDArray[np.bool_] | None = None,
    ) -> None:
        self._store, self._steps, self._file_names = store, steps, file_names
        self._damaged, self._at_first, self.block = damaged, block, block
        self._among = np.ones(block.rows, bool) if among is None else among
        self._now = deepcopy(block.read_hashes(store))
        self._texts: dict[TextLayer, Texts] = {}
        self._given: dict[str, pa.Array] = {}  # The columns of new attributes.
        self.measured = Measured([], [])
        self.outcomes: list[StepOutcome] = []
        found = block.read(store, *ORIGIN.names, *(OUTCOME.names if among is None else ()))
        self.table = batch_of(dict(zip(found.column_names, found.columns, strict=True)))
        strict = [ready for ready in steps if not ready.step.allows_missing_fields]
        if fields := list(map(column_of, fields_read_by(strict))):
            lacking = missing_fields(block.read(store, *fields))
            self.table = with_drops(
                self.table, {r: d for r, d in lacking.items() if self._among[r]}
            )
        for number in range(len(steps)):
            self.outcomes.append(self._apply(number))
            progress.advance(block.size // len(steps))

    def _read(self, *names: str) -> dict[str, pa.Array]:
        own = self._given | ({LENGTH: pa.array(self._now.lengths)} if LENGTH in names else {})
        stored = self.block.read(self._store, *(name for name in names if name not in own))
        return {name: own[name] if name in own else stored[name] for name in names}

    def attributes(self) -> dict[str, pa.Array]:
        names = sorted({*self.block.attribute_names(), *attributes_among(self._given)})
        return dict(zip(names, self._read(*map(attribute_column, names)).values(), strict=True))

    @contextmanager
    def _naming_failures(self, ready: ReadyStep, rows: Rows | None = None) -> Iterator[None]:
        """Says where the document lies on which a step fails. It counts among `rows`."""
        try:
            yield
        except StepFailure as failure:
            row = failure.row if rows is None else int(rows[failure.row])
            name = self._file_names[self.table["file"][row].as_py()]
            which = f"step {(ready.number or 0) + 1}, {ready.step.title}"
            whose = "the recipe's " if ready.after_dedup else ""
            where = location_of(self.table, row, name)
            raise InputError(f"{where}: {whose}{which}: {failure}") from None

    def texts(self, block: Block, rows: Rows) -> Texts:
        """Returns some rows' text as it was when this block was current."""
        for layer in set(block.layers) - self._texts.keys():
            self._texts[layer] = layer.read(self._store, np.arange(block.rows))
        is_wanted = np.isin(np.arange(block.rows), rows)
        layers = [filter_texts(self._texts[layer], is_wanted) for layer in reversed(block.layers)]
        return pc.coalesce(*layers) if len(layers) > 1 else layers[0]

    def _rows_for(self, ready: ReadyStep) -> tuple[Rows, Rows]:
        """Returns the rows that reach a step, and those of them that it runs on."""
        is_seen = is_kept(self.table)
        if isinstance(ready.step, Where):  # What it rules out need not give a document.
            is_lacking = flags(pc.equal(self.table["problem"], "missing_field"))
            is_seen = ~(flags(self.table["is_unparsed"]) | is_lacking)
        with self._naming_failures(ready):
            rows = np.flatnonzero(is_seen & self._among)
            return rows, ready.step.applies_to(rows, lambda name: self._read(name)[name])

    def _apply(self, number: int) -> StepOutcome:
        ready, before, step = self._steps[number], self.block, self._steps[number].step
        (reaching, rows), lengths = self._rows_for(ready), self._now.lengths.astype(np.int64)
        if step.place == "source":  # A record has its fields, whatever becomes of it.
            fields = pa.record_batch(self._read(*step.reads()))
            self._give(step.attributes_in(fields), np.arange(before.rows))
        if not len(rows):
            return StepOutcome(before, rows, Decision(), rows, 0 * lengths, (), reaching)
        if entry := measurement_entry(before, self._steps, number):
            measurement, measures = self._measurement(ready, entry, rows)
            self.measured.entries.append(entry)
            self.measured.blobs.extend(blobs_in(measurement))
            changed = self._take_edits(measurement, measures, rows)
            measures = step.with_limits(measures.take(rows), ready.file)
            with self._naming_failures(ready, rows):
                decision = _with_emptied(step.decide(measures), measures, ready.on_chats)
                self._give(step.attributes_in(measures), rows)
            notices = _notices_in(measures[NOTICES], rows)
        else:
            with self._naming_failures(ready, rows):
                decision = step.decide(pa.record_batch(self._read(*step.reads())).take(rows))
            changed, notices = rows[:0], []
        dropped = rows[sorted(decision.drops)]
        lost = lengths - self._now.lengths
        lost[dropped] = lengths[dropped]
        notices += [(int(rows[row]), notice) for row, notice in decision.notices.items()]
        self.table = with_drops(self.table, drops_of(step, decision, rows))
        changed = np.setdiff1d(changed, dropped)
        return StepOutcome(before, rows, decision, changed, lost, notices, reaching)

    def _give(self, attributes: Mapping[str, pa.Array], rows: Rows) -> None:
        for name, values in attributes.items():
            column = attribute_column(name)
            self._given[column] = with_values(
                self._read(column)[column], rows, as_attribute(values)
            )

    def _take_edits(self, found: Measurement, measures: DocumentBatch, rows: Rows) -> Rows:
        """Gives the block a step's edits of these rows, and returns the rows that it changed."""
        has_edit = flags(measures[HASH].is_valid())
        changed, layer = rows[has_edit[rows]], found.edits
        if not (layer and len(changed)):
            return changed
        if len(changed) < has_edit.sum():  # The others were measured for another recipe.
            every_row = np.arange(self.block.rows)
            edits = layer.read(self._store, every_row)
            edits = edits.take(pa.array(every_row, mask=~np.isin(every_row, changed)))
            self._texts[layer := TextLayer.put(self._store, edits)] = edits
        self._now.hashes[changed] = hashes_in(measures[HASH].take(changed))
        self._now.lengths[changed] = measures[LENGTH].take(changed)
        self.block = structs.replace(self.block, layers=(*self.block.layers, layer))
        return changed

    def _inputs_of(self, step: Step) -> tuple[dict[str, pa.Array], Hashes]:
        """Returns the columns that a step reads beside the text, and a hash of each row's input."""
        others = self._read(*(name for name in step.reads() if name != TEXT))
        if step.has_any_attributes:
            others |= {attribute_column(name): own for name, own in self.attributes().items()}
        if not (names := attributes_among(others)):
            return others, self._now.hashes
        rows = zip(*(plain_values(others[attribute_column(name)]) for name in names), strict=True)
        given = (
            [pair for pair in zip(names, row, strict=True) if pair[1] is not None] for row in rows
        )
        digests = b"".join(xxhash.xxh3_128_digest(msgspec.msgpack.encode(own)) for own in given)
        return others, self._now.hashes ^ np.frombuffer(digests, "<u8").reshape(-1, 2)

    def _measurement(
        self, ready: ReadyStep, entry: str, rows: Rows
    ) -> tuple[Measurement, DocumentBatch]:
        """Returns a step's columns, once it has measured those of the rows that it had not."""
        known, table = self._cached(entry) or (None, None)
        others, hashes = self._inputs_of(ready.step)
        if known and table:
            seen = table[_MEASURED].take(rows)
            is_known = flags(seen.is_valid())
            is_known[is_known] = (hashes_in(seen) == hashes[rows[is_known]]).all(axis=1)
            if not len(rows := rows[~is_known]):
                return known, table
        parts = list(self._measure(ready, rows, others, hashes))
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

    def _measure(
        self, ready: ReadyStep, rows: Rows, others: dict[str, pa.Array], hashes: Hashes
    ) -> Iterator[DocumentBatch]:
        """Yields a step's columns for some rows, with the hash and the length of each edit."""
        step, start = ready.step, 0
        for texts in batches(self.texts(self.block, rows), _BATCH_BYTES):
            own = rows[start : (start := start + len(texts))]
            given = {name: column.take(own) for name, column in others.items()}
            batch = pa.record_batch(given | {TEXT: texts})
            with self._naming_failures(ready, own):
                measure = partial(measure_chats, step) if ready.on_chats else step.measure
                found = measure(batch, ready.file)
                edits = _edits(texts, found.get(TEXT))
            columns = {name: pa.array(found[name]) for name in step.writes() if name != TEXT}
            columns[_MEASURED] = hash_column(hashes[own])
            columns[NOTICES] = pa.array(
                found.get(NOTICES, [None] * len(own)), pa.list_(pa.string())
            )
            if EMPTIED in found:
                edits[_EMPTY] = pa.array(flags(edits[_EMPTY]) | np.asarray(found[EMPTIED]))
            yield pa.record_batch(columns | edits)
            progress.advance(0)

    def changed_block(self) -> Block:
        """Returns the block with the steps' attributes and edits."""
        given = {
            name: column
            for name, column in sorted(self._given.items())
            if column.null_count < len(column)
            or name == attribute_column(ID)
            or self.block.holder_of(name)
        }
        block, edits = self._at_first, self.block.layers[len(self._at_first.layers) :]
        block = block.with_columns(Columns.put(self._store, given)) if given else block
        return block.with_edits(self._store, edits, self._now) if edits else block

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
        kept = is_kept(table)
        block = structs.replace(
            self.changed_block().with_columns(*put_outcomes(self._store, table)),
            documents=int(kept.sum()),
            size=int(self._now.lengths[kept].sum()),
        )
        last_file = table["file"][min(last, len(table) - 1)].as_py()
        return StepsResult(block, self.ledger(stop), last_file, self.measured)

    def ledger(self, stop: int) -> Ledger:
        """Counts what became of the rows up to `stop`."""

        def text_when_dropped(row: int) -> pa.Buffer:
            seen_by = (found.before for found in reversed(self.outcomes) if row in found.rows)
            return next(seen_by, self._at_first).read_text(self._store, row)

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
    measured: Measured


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

    def model_memory(self) -> int:
        return model_memory(self.steps)

    def holds_gil(self) -> bool:
        return any(ready.step.holds_gil or ready.on_chats for ready in self.steps)

    def run(self, store: Store) -> StepsResult:
        run = StepRun(store, self.block, self.steps, self.file_names, self.damaged)
        return run.result(self.budget)


def step_records(
    steps: Sequence[ReadyStep], ledger: Ledger, documents: int, size: int
) -> list[StepRecord]:
    """Returns a source's funnel, given the documents and the bytes that its last step left."""
    listed = [ready for ready in steps if ready.number is not None]
    tallies = [(own.step.title, ledger.steps.get(own.number or 0, StepTally())) for own in listed]
    return [
        structs.replace(
            record,
            sha256=ready.file.sha256 if ready.file else None,
            after_dedup=ready.after_dedup,
            revision=ready.file.revision if ready.file else None,
        )
        for ready, record in zip(listed, funnel_of(tallies, documents, size), strict=True)
    ]


def funnel_of(
    steps: Sequence[tuple[str, StepTally]], documents: int, size: int
) -> list[StepRecord]:
    records = []
    for name, tally in reversed(steps):
        record = StepRecord(
            name=name,
            sha256=None,
            documents_before=documents + tally.dropped,
            bytes_before=size + tally.lost_bytes,
            documents_after=documents,
            bytes_after=size,
            documents_changed=tally.changed,
        )
        documents, size = record.documents_before, record.bytes_before
        records.append(record)
    return records[::-1]
