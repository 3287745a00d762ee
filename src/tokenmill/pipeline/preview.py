"""Reads a sample of each source through its steps, as a build would, but with no server."""

import itertools
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, structs

from tokenmill import storage
from tokenmill.corpus.attributes import ID
from tokenmill.corpus.batch import DocumentBatch, concat_batches, is_kept, with_columns
from tokenmill.corpus.blocks import Block, BlockWriter, Rows
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.ledger import BAD, EXAMPLES_PER_REASON, Ledger
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import TRAIN, CorpusBlock, SplitColumn
from tokenmill.corpus.store import DEFAULT_STORE, Store, named_store
from tokenmill.display import record_location
from tokenmill.recipe import Recipe
from tokenmill.sources.corpus import ExtractedSource
from tokenmill.sources.dolma import SideFile, columns_beside, own_fields, side_file, with_steps
from tokenmill.sources.listing import Listing, SourceFile, list_source
from tokenmill.sources.reading import describe_bad_record
from tokenmill.sources.sampling import sample_files
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.dedup import Dedup
from tokenmill.steps.dedup.repeats import cut_repeats
from tokenmill.steps.group import join_groups
from tokenmill.steps.redact import redacted_column
from tokenmill.steps.running import ReadyStep, StepOutcome, StepRun
from tokenmill.steps.step import StepFile
from tokenmill.steps.where import Where
from tokenmill.storage import access
from tokenmill.tokenizer.load import load
from tokenmill.tokenizer.load.files import tokenizer_files
from tokenmill.tokenizer.spec import spec_of

ASSUMED_BYTES_PER_TOKEN = 4
_EXCERPT_CHARACTERS = 160
_ENCODED_BYTES = 200_000
_FIGURES = [
    "documents_before",
    "documents_after",
    "bytes_before",
    "bytes_after",
    "documents_changed",
]


class PreviewExample(Struct, frozen=True):
    reason: str  # For a changed document, this is empty.
    origin: str
    why: str
    text: str
    changed_to: str | None = None


class PreviewStep(Struct):
    name: str
    documents_before: int = 0
    documents_after: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    documents_changed: int = 0
    dropped: dict[str, int] = {}
    examples: list[PreviewExample] = []


class SourcePreview(Struct, frozen=True):
    name: str
    files: int
    files_sampled: int
    dropped_in_reading: dict[str, int]  # These count all records that were read for the sample.
    documents: int
    kept: int
    steps: list[PreviewStep]
    counted: dict[str, int]
    estimated_tokens: int | None  # This is None if a file's size is unknown.
    warnings: list[str]


class Preview(Struct, frozen=True):
    sources: list[SourcePreview]
    estimated_tokens: int | None
    has_tokenizer: bool  # Otherwise the estimate assumes how many bytes a token holds.


class SampledDocument(NamedTuple):
    """A document as the steps left it, or as it was when `reason` dropped it."""

    source: str
    file: str
    member: str | None
    record: int
    id: str | None
    text: str
    reason: str = ""
    why: str = ""
    attributes: dict[str, Any] = {}  # noqa: RUF012


def preview(recipe: Recipe, documents: int) -> tuple[Preview, list[SampledDocument]]:
    """Returns what the steps make of up to `documents` documents of each source, and those."""
    steps = recipe.ready_steps(_read_model)
    count_tokens, sampled, sources = _token_counter(recipe), list[SampledDocument](), []
    for source, ready in zip(recipe.sources, steps, strict=True):
        store = named_store(recipe.store, DEFAULT_STORE) or DEFAULT_STORE
        listing = with_steps(list_source(source, store), ready)
        sources.append(
            _preview_source(listing, Dedup.taken_from(recipe), documents, count_tokens, sampled)
        )
    estimates = [source.estimated_tokens for source in sources]
    total = None if None in estimates else sum(filter(None, estimates))
    return Preview(sources, total, bool(recipe.tokenizer.load)), sampled


def _read_model(location: str) -> StepFile:
    access.require("SOURCES", location)
    return StepFile.of(storage.read(location))


def _token_counter(recipe: Recipe) -> Callable[[list[str]], float]:
    if not recipe.tokenizer.load:
        return lambda texts: sum(len(text.encode()) for text in texts) / ASSUMED_BYTES_PER_TOKEN
    spec = spec_of(load(tokenizer_files(recipe.tokenizer), recipe.tokenizer).tokenizer.file)
    return lambda texts: sum(map(len, spec.encode(texts)))


def _preview_source(
    listing: Listing,
    dedup: Dedup,
    documents: int,
    count_tokens: Callable[[list[str]], float],
    sampled: list[SampledDocument],
) -> SourcePreview:
    source = listing.source
    # Sampling has applied `where`. One numbering serves the source's steps and the recipe's.
    own = (ready for ready in listing.steps.in_order() if not isinstance(ready.step, Where))
    steps, numbers = list(own), itertools.count()
    steps = [r if r.number is None else structs.replace(r, number=next(numbers)) for r in steps]
    sample = sample_files(listing, documents, own_fields(listing))
    weights = (weight or 0 for batch, weight in sample.batches for _ in range(len(batch)))
    shown = {r.number: PreviewStep(r.step.title) for r in steps if r.number is not None}
    ledger, kept, estimated_bytes = Ledger(), list[SampledDocument](), 0.0
    with tempfile.TemporaryDirectory() as folder, closing(BlockWriter(Store(folder))) as writer:
        for batch in _with_attribute_files(listing, [batch for batch, _ in sample.batches]):
            writer.add(batch)
        runs = [_SampleRun(Store(folder), read.block, steps, listing) for read in writer.finish()]
        for run in runs:
            ledger.merge(run.result.ledger)
            for ready, outcome, after in run.each_step():
                if ready.number is not None:
                    sampled += run.describe(ready, outcome, after, shown[ready.number])
        later = _run_corpus_steps(Store(folder), listing, dedup, runs)
        for run in runs:
            weight_of = list(itertools.islice(weights, run.left.block.rows))
            for row, document in run.documents_left().items():
                sampled.append(document)
                if not document.reason:
                    kept.append(document)
                    estimated_bytes += len(document.text.encode()) * weight_of[row]
    tokens = None
    if all(weight for _, weight in sample.batches):
        size = min(estimated_bytes, source.max_bytes or estimated_bytes)
        tokens = 0 if source.reference else round(size * _tokens_per_byte(kept, count_tokens))
    sample.ledger.count_drops(BAD, ledger.dropped.get(BAD, 0))
    for drop in [drop for drop in ledger.examples if drop.reason == BAD][:1]:
        file = listing.files[drop.file]
        why = describe_bad_record(source.label, file.name, file.info.url, drop)
        sample.warnings.append(f"Bad records count against max_bad_records. {why}")
    return SourcePreview(
        name=source.label,
        files=len(listing.files),
        files_sampled=sample.files,
        dropped_in_reading=sample.ledger.dropped,
        documents=sum(len(batch) for batch, _ in sample.batches),
        kept=len(kept),
        steps=[*shown.values(), *later],
        counted=ledger.counted,
        estimated_tokens=tokens,
        warnings=[*listing.warnings(), *sample.warnings],
    )


def _run_corpus_steps(
    store: Store, listing: Listing, dedup: Dedup, runs: "list[_SampleRun]"
) -> list[PreviewStep]:
    """Cuts what repeats within the sample, and groups its files."""
    runs = [run for run in runs if run.left.block.documents]
    selection = Selection(
        runner=Runner(store),
        sources=[ExtractedSource(listing)],
        evaluation_sources=[],
        splits=["train"],
        blocks=[run.left for run in runs],
        ledgers=[Ledger()],
        funnels=[[]],
        emptied=[],
    )
    if runs and dedup.repeats:
        cut_repeats(selection, dedup.repeats, dedup.precedence([]))
    examples = []
    for run, selected in zip(runs, selection.blocks, strict=True):
        examples += run.take_cuts(selected)
    join_groups(selection, 0)
    steps = []
    for record in selection.funnels[0]:
        figures = {name: getattr(record, name) for name in _FIGURES}
        dropped = {
            n: count for n, count in selection.ledgers[0].dropped.items() if n == record.name
        }
        own = [example for example in examples if example.reason == record.name]
        steps.append(
            PreviewStep(record.name, **figures, dropped=dropped, examples=own[:EXAMPLES_PER_REASON])
        )
    changes = [example for example in examples if not example.reason][:EXAMPLES_PER_REASON]
    for step in [step for step in steps if step.documents_changed][-1:]:
        step.examples += changes
    return steps


def _with_attribute_files(listing: Listing, batches: list[DocumentBatch]) -> list[DocumentBatch]:
    for names, files in listing.attribute_sets if batches else ():

        def open_file(number: int, files: dict[str, SourceFile] = files) -> nullcontext[SideFile]:
            return nullcontext(side_file(listing, files[listing.files[number].name]))

        records = concat_batches(batches)
        found = columns_beside(listing.source.label, records, names, open_file)
        batches = [with_columns(records, found)]
    return batches


class _SampleRun:
    """A block of the sample once the steps have run on it."""

    def __init__(
        self, store: Store, block: Block, steps: list[ReadyStep], listing: Listing
    ) -> None:
        self._listing, self._ready = listing, steps
        self.steps = StepRun(store, block, steps, [file.name for file in listing.files])
        self._store, self.result = store, self.steps.result()
        left = self.result.block
        self.left = CorpusBlock(
            left, 0, 0, None, SplitColumn({TRAIN: left.documents}, {TRAIN: left.size})
        )
        self._origins = block.read_origins(store)
        redactions, found = listing.redactions(), self.steps.attributes().items()
        self._attributes = {n: plain_values(redacted_column(own, redactions)) for n, own in found}
        self._ids = self._attributes.pop(ID, None)

    def each_step(self) -> Iterator[tuple[ReadyStep, StepOutcome, Block]]:
        """Yields each step with what it did, and with the block that it left."""
        afters = [*(outcome.before for outcome in self.steps.outcomes[1:]), self.steps.block]
        return zip(self._ready, self.steps.outcomes, afters, strict=False)

    def describe(
        self, ready: ReadyStep, outcome: StepOutcome, after: Block, step: PreviewStep
    ) -> list[SampledDocument]:
        """Adds what a step did to its figures and examples, and returns what it dropped."""
        seen, dropped = self._documents(outcome.before, outcome.reaching), []
        for number, rule in sorted(outcome.decision.drops.items()):
            reason, why = ready.step.reason_for(rule), outcome.decision.explain(number)
            dropped.append(document := seen[outcome.rows[number]]._replace(reason=reason, why=why))
            step.dropped[reason] = step.dropped.get(reason, 0) + 1
            if step.dropped[reason] <= EXAMPLES_PER_REASON:
                excerpt = document.text[:_EXCERPT_CHARACTERS]
                step.examples.append(PreviewExample(reason, _origin(document), why, excerpt))
        examples = outcome.changed[: max(0, EXAMPLES_PER_REASON - step.documents_changed)]
        for row, document in self._documents(after, examples).items():
            excerpts = _around_first_change(seen[row].text, document.text)
            step.examples.append(PreviewExample("", _origin(document), "", *excerpts))
        size = sum(len(document.text.encode()) for document in seen.values())
        step.documents_changed += len(outcome.changed)
        step.documents_before += len(seen)
        step.documents_after += len(seen) - len(dropped)
        step.bytes_before += size
        step.bytes_after += size - int(outcome.lost_bytes.sum())
        return dropped

    def take_cuts(self, selected: CorpusBlock) -> list[PreviewExample]:
        """Goes on with the block as dedup has left it, and returns what that did."""
        if selected is self.left:
            return []
        before, self.left, examples = self.documents_left(), selected, []
        for row, now in self.documents_left().items():
            if now.text != before[row].text:
                examples.append(
                    PreviewExample(
                        "", _origin(now), "", *_around_first_change(before[row].text, now.text)
                    )
                )
            elif now.reason != before[row].reason:
                examples.append(
                    PreviewExample(now.reason, _origin(now), "", now.text[:_EXCERPT_CHARACTERS])
                )
        return examples

    def documents_left(self) -> dict[int, SampledDocument]:
        """Returns what the steps kept. One that dedup or its length drops has that reason."""
        rows = np.flatnonzero(is_kept(self.steps.table))
        left = self._documents(self.left.block, rows)
        lengths = np.array([len(document.text.encode()) for document in left.values()], np.int64)
        for reason, is_dropped in self._listing.source.length_limits().drops(lengths).items():
            left |= {row: left[row]._replace(reason=reason) for row in rows[is_dropped].tolist()}
        reasons = zip(
            rows.tolist(), self.left.read_reasons(self._store).take(rows).to_pylist(), strict=True
        )
        return left | {row: left[row]._replace(reason=reason) for row, reason in reasons if reason}

    def _documents(self, block: Block, rows: Rows) -> dict[int, SampledDocument]:
        files, members, records = self._origins
        return {
            row: SampledDocument(
                source=self._listing.source.label,
                file=self._listing.files[files[row]].name,
                member=members[row],
                record=int(records[row]),
                id=self._ids[row] if self._ids else None,
                text=text.decode(),
                attributes={n: v[row] for n, v in self._attributes.items() if v[row] is not None},
            )
            for row, text in zip(
                rows.tolist(), self.steps.texts(block, rows).to_pylist(), strict=True
            )
        }


def _origin(document: SampledDocument) -> str:
    return record_location(document.file, document.member, document.record)


def _around_first_change(before: str, after: str) -> tuple[str, str]:
    pairs = enumerate(zip(before, after, strict=False))
    same = next((at for at, (old, new) in pairs if old != new), min(len(before), len(after)))
    start = max(0, same - _EXCERPT_CHARACTERS // 4)
    lead, stop = "…" if start else "", start + _EXCERPT_CHARACTERS
    return lead + before[start:stop], lead + after[start:stop]


def _tokens_per_byte(kept: list[SampledDocument], count: Callable[[list[str]], float]) -> float:
    """Encodes the same share of each document, which keeps long ones their weight."""
    share = _ENCODED_BYTES / max(_ENCODED_BYTES, sum(len(document.text) for document in kept))
    texts = [document.text[: math.ceil(share * len(document.text))] for document in kept]
    return count(texts) / max(1, sum(len(text.encode()) for text in texts))
