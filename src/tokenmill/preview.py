"""Reads a sample of each source through its steps, with no server and no store."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tokenmill import storage
from tokenmill.cleaning.running import ReadyStep, fields_wanted_by
from tokenmill.cleaning.step import StepFile
from tokenmill.display import record_location
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.fields import ID
from tokenmill.documents.ledger import EXAMPLES_PER_REASON, Ledger
from tokenmill.documents.texts import differing_rows
from tokenmill.recipe import Recipe
from tokenmill.sources.listing import Listing, list_source
from tokenmill.sources.sampling import sample_files
from tokenmill.storage import access
from tokenmill.store.store import DEFAULT_STORE, named_store
from tokenmill.tokenizer.files import tokenizer_files
from tokenmill.tokenizer.loading import load
from tokenmill.tokenizer.spec import spec_of

ASSUMED_BYTES_PER_TOKEN = 4
_EXCERPT_CHARACTERS = 160
_ENCODED_BYTES = 200_000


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


def preview(recipe: Recipe, documents: int) -> tuple[Preview, list[SampledDocument]]:
    """Returns what the steps make of up to `documents` documents of each source, and those."""
    steps = [source.ready_steps(_read_model) for source in recipe.sources]
    count_tokens, sampled, sources = _token_counter(recipe), list[SampledDocument](), []
    for source, ready in zip(recipe.sources, steps, strict=True):
        listing = list_source(
            source, named_store(recipe.store, DEFAULT_STORE) or DEFAULT_STORE
        )._replace(steps=ready)
        sources.append(_SourceRun(listing, sampled).run(documents, count_tokens))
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


class _SourceRun:
    def __init__(self, listing: Listing, sampled: list[SampledDocument]) -> None:
        self._listing, self._sampled, self._ledger = listing, sampled, Ledger()
        self._steps = [PreviewStep(ready.step.title) for ready in listing.steps]

    def run(self, documents: int, count_tokens: Callable[[list[str]], float]) -> SourcePreview:
        listing, source = self._listing, self._listing.source
        sample = sample_files(listing, documents, fields_wanted_by(listing.steps))
        kept: list[SampledDocument] = []
        estimated_bytes = 0.0
        for batch, weight in sample.batches:
            for ready, step in zip(listing.steps, self._steps, strict=True):
                batch = self._run_step(ready, step, batch) if len(batch) else batch
            batch.enter_into(self._ledger)
            for row, size in enumerate(np.diff(batch.buffers[1]).tolist()):
                document = self._document(batch, row)
                if size < (source.min_length or 0):
                    document = document._replace(reason="too_short")
                elif size > (source.max_length or size):
                    document = document._replace(reason="too_long")
                else:
                    kept.append(document)
                    estimated_bytes += size * (weight or 0)
                self._sampled.append(document)
        tokens = None
        if all(weight for _, weight in sample.batches):
            size = min(estimated_bytes, source.max_bytes or estimated_bytes)
            tokens = round(size * _tokens_per_byte(kept, count_tokens))
        return SourcePreview(
            source.label,
            len(listing.files),
            sample.files,
            sample.ledger.dropped,
            sum(len(batch) for batch, _ in sample.batches),
            len(kept),
            self._steps,
            self._ledger.counted,
            tokens,
            [*listing.warnings(), *sample.warnings],
        )

    def _run_step(self, ready: ReadyStep, step: PreviewStep, batch: DocumentBatch) -> DocumentBatch:
        judgement = ready.judge(batch)
        after = ready.carry_out(batch, judgement)
        for row, rule in sorted(judgement.drops.items()):
            reason, why = ready.reason_for(rule), judgement.explain(row)
            dropped = self._document(batch, row)._replace(reason=reason, why=why)
            self._sampled.append(dropped)
            step.dropped[reason] = step.dropped.get(reason, 0) + 1
            if step.dropped[reason] <= EXAMPLES_PER_REASON:
                excerpt = dropped.text[:_EXCERPT_CHARACTERS]
                step.examples.append(PreviewExample(reason, _origin(dropped), why, excerpt))
        texts = batch.texts if judgement.texts is None else judgement.texts
        for row in differing_rows(batch.texts, texts):
            if row not in judgement.drops:
                step.documents_changed += 1
                if step.documents_changed <= EXAMPLES_PER_REASON:
                    before, text = self._document(batch, row), texts[row].as_py().decode()
                    excerpts = _around_first_change(before.text, text)
                    step.examples.append(PreviewExample("", _origin(before), "", *excerpts))
        step.documents_before += len(batch)
        step.documents_after += len(after)
        step.bytes_before += batch.text_bytes
        step.bytes_after += after.text_bytes
        return after

    def _document(self, batch: DocumentBatch, row: int) -> SampledDocument:
        origin, ids = batch.origin(row), batch.fields.get(ID)
        where = origin.name, origin.member, int(batch.records[row]), ids[row] if ids else None
        return SampledDocument(
            self._listing.source.label, *where, batch.texts[row].as_py().decode()
        )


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
