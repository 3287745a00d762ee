"""Says what a build would fetch, train and encode, and why.

It is a dry run of the stages, which ends at the first jobs that have no receipts. What lies beyond
them depends on text that has not been read, and is estimated from the current version.
"""

import itertools
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Literal

from msgspec import Struct

from tokenmill import storage
from tokenmill.cleaning.step import StepFile
from tokenmill.display import counted, listed
from tokenmill.format.manifest import Manifest
from tokenmill.format.mixture import PhaseShare, phase_shares, phases_in, train_tokens
from tokenmill.history.diff import changed_settings
from tokenmill.jobs.runner import DryRunner, JobsPending
from tokenmill.pipeline.build import Build, BuildOptions
from tokenmill.pipeline.commit import read_state
from tokenmill.pipeline.takedowns import past_of
from tokenmill.recipe import Recipe
from tokenmill.report.warnings import epoch_warnings
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.listing import Listing
from tokenmill.stages.encode import plan_encoding
from tokenmill.stages.extract import extract_wave
from tokenmill.stages.fetch import SourceFetch, fetch_model, list_corpus, plan_fetch
from tokenmill.stages.keeping import find_published, kept_settings
from tokenmill.stages.select import select_documents
from tokenmill.stages.shard import cut_into_shards
from tokenmill.stages.tokenizer import kept_templates, prepare_tokenizer
from tokenmill.store.store import Store
from tokenmill.tokenizer.loading import extended
from tokenmill.tokenizer.model import Tokenizer

_UNCHANGED = "its settings are unchanged"


class PlannedFetch(Struct, frozen=True):
    source: str
    file: str
    size: int | None
    reason: str


class PlannedTokenizer(Struct, frozen=True):
    action: Literal["keep", "train", "load"]
    reason: str


class PlannedEncoding(Struct, frozen=True):
    shards: int | None  # None stands for all of them, however many they will be.
    of: int | None
    exact: bool  # This is False while the count depends on text that has not been read.
    reason: str


class BuildPlan(Struct, frozen=True, omit_defaults=True):
    dataset: str
    version: str | None  # This is the current version.
    held: bool
    fetch: list[PlannedFetch]
    tokenizer: PlannedTokenizer
    encode: PlannedEncoding
    mixture: list[PhaseShare] = []  # Its epochs are by the sizes in the current version.
    warnings: list[str] = []


def plan(recipe: Recipe, store: Store, retrain: bool = False, refresh: bool = False) -> BuildPlan:
    build = Build(recipe, DryRunner(store), BuildOptions(retrain=retrain, refresh=refresh))
    head, current = read_state(build)
    corpus = list_corpus(recipe, store, partial(_stored_model, build))
    tokenizer = _plan_tokenizer(build, current)
    fetches: list[PlannedFetch] = []
    counts = None
    with suppress(JobsPending):
        while cursors := corpus.unfinished():
            wave = [plan_fetch(build.runner, cursor, refresh) for cursor in cursors]
            fetches = [found for source in wave for found in _explain_fetch(build, current, source)]
            if fetches:
                break
            extract_wave(recipe, cursors, [s.raw_files([]) for s in wave], build.runner.map)
        if current and tokenizer.action == "keep" and not fetches:
            counts = _count_encode_jobs(build, corpus, current)

    encoding = _estimate_encoding(build, corpus, current, tokenizer, fetches)
    if counts:
        encoding = _exact_encoding(*counts, encoding)
    version, is_held = current.version if current else None, bool(head and head.held)
    sizes = train_tokens(current) if current and tokenizer.action == "keep" else Counter()
    shares = phase_shares(phases_in(recipe.settings()), sizes)
    warnings = list(epoch_warnings(shares))
    return BuildPlan(build.folder, version, is_held, fetches, tokenizer, encoding, shares, warnings)


def _stored_model(build: Build, location: str) -> StepFile:
    try:
        return fetch_model(build.runner, None, build.options.refresh, location)
    except JobsPending:  # No job has a receipt for a model that the store lacks.
        return StepFile.of(storage.read(location))


def _count_encode_jobs(build: Build, corpus: Corpus, current: Manifest) -> tuple[int, int] | None:
    """Returns how many shards would be encoded with the current tokenizer, and of how many."""
    if (found := find_published(build.store, build.recipe.name, current)) is None:
        return None
    ref, file = found
    kept = Tokenizer(file, ref.special_tokens)
    settings = kept_settings(build.recipe.tokenizer_settings(), current)
    if settings is None or extended(kept, settings) is not kept:
        return None
    selection = select_documents(build.recipe, corpus, build.runner.map, past_of(build))
    plans = cut_into_shards(build.recipe, selection, build.runner.map)
    templates = kept_templates(build.store, settings, current)
    chosen = prepare_tokenizer(build.recipe, settings, ref, kept, templates)
    jobs = plan_encoding(build.recipe, plans, chosen, build.runner.workers)
    try:
        build.runner.map(jobs)
    except JobsPending as pending:
        return len(pending.jobs), len(jobs)
    return 0, len(jobs)


def _exact_encoding(pending: int, total: int, estimate: PlannedEncoding) -> PlannedEncoding:
    reason = estimate.reason
    if pending == 0:
        reason = "all are in the store"
    elif estimate.shards == 0:
        reason = "they or their receipts are not in the store"
    return PlannedEncoding(pending, total, True, reason)


def _explain_fetch(
    build: Build, current: Manifest | None, fetch: SourceFetch
) -> list[PlannedFetch]:
    listing = fetch.cursor.listing
    known, explained = set(_files_in(current, listing)), []
    for file in (file for job in fetch.jobs for file in job.files):
        if file.name not in known:
            reason = "new"
        elif build.options.refresh:
            reason = "--refresh"
        elif file.info.stamp:
            reason = "changed or moved, or its copy is gone"
        else:
            reason = "no ETag to tell by"
        explained.append(PlannedFetch(listing.source.label, file.name, file.info.size, reason))
    return explained


def _files_in(current: Manifest | None, listing: Listing) -> list[str]:
    """Returns the names of the files that the current version has from a source."""
    if current is None:
        return []
    name = listing.source.label
    if listing.is_evaluation:
        return [overlap.file for overlap in current.overlaps if overlap.source == name]
    return [file.path for source in current.sources if source.name == name for file in source.files]


def _plan_tokenizer(build: Build, current: Manifest | None) -> PlannedTokenizer:
    settings = build.recipe.tokenizer_settings()
    action: Literal["train", "load"] = "load" if settings.load else "train"
    if current is None:
        return PlannedTokenizer(action, "the dataset has no version yet")
    if build.options.retrain:
        return PlannedTokenizer(action, "--retrain")
    if kept := kept_settings(settings, current):
        known = len(current.recipe["tokenizer"]["extra_special_tokens"])
        gained = kept.extra_special_tokens[known:]
        return PlannedTokenizer("keep", f"it gains {listed(gained)}" if gained else _UNCHANGED)
    changes = changed_settings(current.recipe, build.recipe.settings())
    names = [name for name in changes if name.startswith("tokenizer.")]
    return PlannedTokenizer(action, f"{listed(names)} changed" if names else "its file changed")


def _estimate_encoding(
    build: Build,
    corpus: Corpus,
    current: Manifest | None,
    tokenizer: PlannedTokenizer,
    fetches: list[PlannedFetch],
) -> PlannedEncoding:
    if current is None or tokenizer.action != "keep":
        return PlannedEncoding(None, None, False, "the tokenizer is new")
    changes = list(changed_settings(current.recipe, build.recipe.settings()))
    total = len(current.shards())
    if tokenizer.reason != _UNCHANGED:
        return PlannedEncoding(None, total, False, "the tokenizer gains tokens")
    # A source's settings change only its own shards. Most others can change any shard.
    local = ("name", "sources", "tokenizer", "max_bad_records", "mixture")
    if shared := [name for name in changes if name.partition(".")[0] not in local]:
        return PlannedEncoding(None, total, False, f"{listed(shared)} changed")
    shards, causes = 0, Counter[str]()
    for listing in corpus.listings:
        source, before = listing.source.label, _files_in(current, listing)
        touched = {fetch.file for fetch in fetches if fetch.source == source}
        removed = set(before) - {file.name for file in listing.files}
        causes.update({"new or changed file": len(touched), "removed file": len(removed)})
        if settings := [name for name in changes if name.startswith(f"sources.{source}.")]:
            causes["changed source setting"] += len(settings)
            touched |= set(before)
        if touched | removed:
            positions = {bisect_left(before, name) for name in touched | removed}
            shards += max(1, _shards_around(current, source, sorted(positions)))
    reasons = [counted(count, cause) for cause, count in causes.items() if count]
    return PlannedEncoding(
        shards, total, False, ", ".join(reasons) or "some work has no receipt yet"
    )


def _shards_around(manifest: Manifest, source: str, positions: list[int]) -> int:
    """Counts the shards of a source that reach these positions in its list of files."""
    count = 0
    for split in manifest.splits.values():
        firsts = [shard.first_file for shard in split.shards if shard.source == source]
        for low, high in itertools.pairwise([0, *firsts[1:], 2**62] if firsts else []):
            count += bisect_left(positions, low) < bisect_left(positions, high + 1)
    return count
