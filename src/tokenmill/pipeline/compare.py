"""Measures tokenizers on a sample of each source's held-out text."""

import re
import time
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from tokenmill.corpus import texts
from tokenmill.corpus.selection import DROPPED, TRAIN, CorpusBlock
from tokenmill.corpus.store import Store
from tokenmill.display import quoted, redact
from tokenmill.errors import UsageError
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.keeping import TokenizerRef
from tokenmill.pipeline.train import LoadTokenizerJob, extended, trained
from tokenmill.recipe.files import validated
from tokenmill.steps.corpus_step import Selection
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.chat import without_heading_marks
from tokenmill.tokenizer.model import Tokenizer, dedicated_unk_id
from tokenmill.tokenizer.preparing import lost_bytes
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.spec import spec_of
from tokenmill.web.warnings import too_few_tokens

_MAX_BLOCKS = 256
_LONGEST_DOCUMENT = 64 << 10  # One long document must not decide a source's figure.


class TextSample(NamedTuple):
    texts: texts.Texts
    is_held_out: bool


class SampleSize(Struct, frozen=True):
    documents: int
    bytes: int
    held_out: bool  # Otherwise the source has no held-out text, and this is from train.


class TokenizerFigures(Struct, frozen=True):
    tokenizer: str  # The argument that named it.
    sha256: str
    vocab_size: int
    bytes_per_token: dict[str, float | None]  # It is None for a source that gives no token.
    vocabulary_used: float
    unknown_tokens: int
    lost_bytes: int
    megabytes_per_second: float
    fast_path: bool


class Comparison(Struct, frozen=True):
    """What `tokenmill compare-tokenizers --json` prints."""

    sources: dict[str, SampleSize]
    tokenizers: list[TokenizerFigures]
    warnings: list[str]


def draw_samples(store: Store, selection: Selection, size: int) -> dict[str, TextSample]:
    """Takes about `size` bytes of each source that has any documents."""
    samples = {}
    for number, source in enumerate(selection.sources):
        blocks = [b for b in selection.blocks if b.source == number and b.splits.documents]
        held_out = [block for block in blocks if block.splits.documents.keys() - {TRAIN}]
        if blocks:
            found = _sample_of(store, held_out or blocks, bool(held_out), size)
            if source.listing.source.chat:
                found = without_heading_marks(found)
            samples[source.name] = TextSample(texts.texts_of(found), bool(held_out))
    return samples


def _sample_of(store: Store, blocks: list[CorpusBlock], held_out: bool, size: int) -> list[bytes]:
    """Takes the documents with the lowest hashes in evenly spaced blocks, which is a fair draw."""
    blocks, found = blocks[:: -(-len(blocks) // _MAX_BLOCKS)], []
    for number, selected in enumerate(blocks):
        splits, table = selected.read_splits(store), selected.block.read_hashes(store)
        rows = np.flatnonzero((splits != DROPPED) & ((splits != TRAIN) == held_out))
        rows = rows[np.argsort(table.hashes[rows, 1])]
        ends = np.cumsum(table.lengths[rows].clip(max=_LONGEST_DOCUMENT))
        rows = rows[: 1 + ends.searchsorted(size / (len(blocks) - number))]
        size -= int(ends[len(rows) - 1])
        documents = selected.block.read_texts(store, np.sort(rows)).to_pylist()
        found += [text[:_LONGEST_DOCUMENT].decode(errors="ignore").encode() for text in documents]
    return found


def measure(name: str, tokenizer: Tokenizer, samples: dict[str, TextSample]) -> TokenizerFigures:
    spec, counts = spec_of(tokenizer.file), np.zeros(tokenizer.vocab_size, np.int64)
    is_fast = engines.fallback_reason(tokenizer.file) is None
    warm_up = texts.texts_of(["Caf\xe9 1".encode()])  # Loading the engine is not to be timed.
    engines.engine(tokenizer.file).encode(warm_up, False)
    bytes_per_token: dict[str, float | None] = {}
    seconds = size = lost = 0.0
    for source, sample in samples.items():
        before, own_size = int(counts.sum()), len(texts.buffers(sample.texts)[0])
        for batch in texts.batches(sample.texts, engines.ReferenceEngine.batch_bytes):
            engine, started = engines.engine(tokenizer.file), time.process_time()
            ids = engine.encode(batch, False).ids
            seconds += time.process_time() - started
            counts += np.bincount(ids, minlength=len(counts))
            lost += lost_bytes(spec, batch)
        tokens = int(counts.sum()) - before
        bytes_per_token[source], size = own_size / tokens if tokens else None, size + own_size
    unk = dedicated_unk_id(tokenizer)
    return TokenizerFigures(
        name,
        tokenizer.sha256,
        tokenizer.vocab_size,
        bytes_per_token,
        int(np.count_nonzero(counts)) / len(spec.vocabulary),
        0 if unk is None else int(counts[unk]),
        int(lost),
        size / 1e6 / max(seconds, 1e-6),
        is_fast,
    )


def settings_of_candidates(build: Build, names: list[str]) -> dict[str, TokenizerSettings]:
    """N is a size to train, with the recipe's other settings, and +N extends the one it loads.

    Anything else is loaded. With no names, the recipe's is compared before and after `extend`.
    """
    own = build.recipe.tokenizer_settings()
    shaping = {} if own.load else own.shaping().model_dump(exclude_none=True)

    def settings(name: str) -> TokenizerSettings:
        fields: dict[str, object] = {"load": name}
        if name.isascii() and name.isdigit():
            fields = shaping | {"train": own.training.model_dump() | {"vocab_size": int(name)}}
        elif re.fullmatch(r"\+[0-9]+", name):
            fields = own.model_dump(exclude_none=True) | {"extend": int(name) or None}
        return validated(TokenizerSettings, fields, f"The tokenizer {quoted(redact(name))}")

    if not (names or own.extend):
        raise UsageError("Name some tokenizers, or some vocabulary sizes to train.")
    return {name: settings(name) for name in names or ["+0", f"+{own.extend}"]}


def load_candidates(
    build: Build, candidates: dict[str, TokenizerSettings]
) -> dict[str, TokenizerRef]:
    jobs = {name: LoadTokenizerJob(found) for name, found in candidates.items() if found.load}
    made = build.runner.map(list(jobs.values()))
    return {name: found.ref for name, found in zip(jobs, made, strict=True)}


def train_candidates(
    build: Build,
    selection: Selection,
    candidates: dict[str, TokenizerSettings],
    loaded: dict[str, TokenizerRef],
) -> dict[str, TokenizerRef]:
    """Returns all candidates, in their order."""
    refs = dict(loaded)
    if wanted := {name: own for name, own in candidates.items() if not own.load}:
        refs.update(zip(wanted, trained(build, selection, list(wanted.values())), strict=True))
    return {
        name: extended(build, selection, refs[name], own.extend) if own.extend else refs[name]
        for name, own in candidates.items()
    }


def compare(
    build: Build, selection: Selection, refs: dict[str, TokenizerRef], sample_bytes: int
) -> Comparison:
    samples = draw_samples(build.store, selection, sample_bytes)
    figures = [measure(redact(name), ref.open(build.store), samples) for name, ref in refs.items()]
    for name, sample in samples.items():
        if not sample.is_held_out:
            build.warn(
                f"Source {quoted(name)} has no held-out text, so train text is measured. That "
                "favours a tokenizer which was trained on it. Raise the holdout."
            )
    for found in figures:
        if found.tokenizer.isdecimal() and found.vocab_size < int(found.tokenizer):
            build.warn(too_few_tokens(found.vocab_size, int(found.tokenizer)))
    sizes = {
        name: SampleSize(len(sample), len(texts.buffers(sample)[0]), is_held_out)
        for name, (sample, is_held_out) in samples.items()
    }
    return Comparison(sizes, figures, list(build.warnings))
