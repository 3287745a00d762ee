"""Says what a build would fetch, read, measure, train and encode, and why.

It is a dry run of the stages, which ends at the first jobs that are not cached. What lies beyond
them depends on text that has not been read, and is estimated from the current version.
"""

import itertools
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from msgspec import Struct

from tokenmill import storage
from tokenmill.corpus.batch import fields_among
from tokenmill.corpus.job import Job
from tokenmill.corpus.runner import DryRunner, JobsPending
from tokenmill.corpus.selection import ShardPlan
from tokenmill.corpus.store import Store
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.summary import (
    BucketShare,
    PhaseShare,
    bucket_shares,
    phase_shares,
    phases_in,
    train_tokens,
)
from tokenmill.display import counted, listed
from tokenmill.manage.versions import changed_settings, dataset_names
from tokenmill.pipeline.build import Build, BuildOptions
from tokenmill.pipeline.encode import plan_encoding
from tokenmill.pipeline.extract import ExtractJob, ReadFieldsJob, SplitFileJob, extract
from tokenmill.pipeline.fetch import SourceFetch, fetch_model, list_corpus, plan_fetch
from tokenmill.pipeline.keeping import find_published, kept_settings, merges_to_gain
from tokenmill.pipeline.publish import read_state
from tokenmill.pipeline.select import select
from tokenmill.pipeline.shard import shard
from tokenmill.pipeline.sharing import shards_elsewhere
from tokenmill.pipeline.train import as_kept, prepare_tokenizer, train
from tokenmill.recipe import Recipe
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.listing import Listing
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.listed import in_rounds
from tokenmill.steps.running import StepsJob, measurement_entry
from tokenmill.steps.step import StepFile
from tokenmill.tokenizer.load import with_new_tokens
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.web.warnings import epoch_warnings

Action = Literal["measure", "decide", "reuse"]


class PlannedFetch(Struct, frozen=True):
    source: str
    file: str
    size: int | None
    reason: str


class PlannedExtraction(Struct, frozen=True):
    source: str
    files: int
    size: int
    fields: list[str]  # If there are any, only these are read.


class PlannedStep(Struct, frozen=True):
    source: str
    step: str
    # With `decide`, its measures are in the store. It measures only what a changed step lets by.
    action: Action


class PlannedTokenizer(Struct, frozen=True, omit_defaults=True):
    action: Literal["keep", "train", "load", "extend"]
    reason: str
    gains: list[str] = []


class PlannedEncoding(Struct, frozen=True):
    shards: int | None  # None stands for all of them, however many they will be.
    of: int | None
    exact: bool  # This is False while the count depends on text that has not been read.
    reason: str


class BuildPlan(Struct, frozen=True, omit_defaults=True):
    dataset: str
    version: str | None  # The current version.
    held: bool
    fetch: list[PlannedFetch]
    extract: list[PlannedExtraction]
    steps: list[PlannedStep]
    tokenizer: PlannedTokenizer
    encode: PlannedEncoding
    mixture: list[PhaseShare] = []  # Its epochs are by the sizes in the current version.
    buckets: list[BucketShare] = []
    warnings: list[str] = []


def plan(recipe: Recipe, store: Store, retrain: bool = False, refresh: bool = False) -> BuildPlan:
    build = Build(recipe, DryRunner(store), BuildOptions(retrain=retrain, refresh=refresh))
    head, current = read_state(build)
    corpus = list_corpus(build, partial(_stored_model, build))
    tokenizer = _plan_tokenizer(build, current)
    fetches, extractions, steps = _plan_reading(build, corpus, current)
    selection = counts = None
    with suppress(JobsPending):
        is_read = not (fetches or extractions or corpus.unfinished()) and all(
            step.action == "reuse" for step in steps
        )
        selection = select(build, corpus) if is_read else None
        if selection and not retrain:
            counts = _count_encode_jobs(build, selection, current, tokenizer)
    steps += _plan_later_steps(store, corpus, selection is not None, extractions)
    order = [listing.source.label for listing in corpus.listings]
    steps.sort(key=lambda step: order.index(step.source))
    encoding = _estimate_encoding(build, corpus, current, tokenizer, fetches)
    if counts:
        encoding = _exact_encoding(*counts, encoding)
    version, is_held = current.version if current else None, bool(head and head.held)
    sizes = train_tokens(current) if current and tokenizer.action == "keep" else Counter()
    shares = phase_shares(phases_in(recipe.settings()), sizes)
    buckets = _plan_buckets(build, current if tokenizer.action == "keep" else None)
    return BuildPlan(
        dataset=build.folder,
        version=version,
        held=is_held,
        fetch=fetches,
        extract=extractions,
        steps=steps,
        tokenizer=tokenizer,
        encode=encoding,
        mixture=shares,
        buckets=buckets,
        warnings=list(epoch_warnings(shares, buckets)),
    )


def _plan_reading(
    build: Build, corpus: Corpus, current: Manifest | None
) -> tuple[list[PlannedFetch], list[PlannedExtraction], list[PlannedStep]]:
    """Takes each source through fetch and extract, up to its first jobs that are not cached."""
    fetches: list[PlannedFetch] = []
    pending: dict[str, list[Job[Any]]] = defaultdict(list)
    for cursor in corpus.unfinished():
        try:
            while cursor.waiting:
                planned = plan_fetch(build, cursor)
                if new := _explain_fetch(build, current, planned):
                    fetches += new
                    break
                cursor.add_files(planned.raw_files([]))
                extract(build, [cursor])
        except JobsPending as stop:
            pending[cursor.listing.source.label] += stop.jobs
    extractions, steps = [], []
    for listing in corpus.listings:
        source = listing.source.label
        found = _explain_extraction(
            source, [f for f in fetches if f.source == source], pending[source]
        )
        extractions += found
        for number, ready in enumerate(listing.steps.in_extract):
            action = _action_of(build.store, listing, number, found, pending[source])
            steps.append(PlannedStep(source, ready.step.title, action))
    return fetches, extractions, steps


def _plan_later_steps(
    store: Store, corpus: Corpus, is_selected: bool, extractions: list[PlannedExtraction]
) -> Iterator[PlannedStep]:
    """Says what the steps in select will do, by the measures of the blocks that have been read."""
    for source in corpus.sources():
        is_new = any(found.source == source.name and not found.fields for found in extractions)
        blocks = [found.block for found in source.blocks] + corpus.unfiltered(source.listing)
        _, *later = source.listing.steps
        for steps in (own for some in later for own in in_rounds(some)):
            for number, ready in enumerate(steps):
                entries = (measurement_entry(b, steps, number) for b in blocks if b.documents)
                action: Action = "reuse" if is_selected else "decide"
                if ready.step.writes() and not is_selected:
                    sizes = storage.sizes(map(store.url_of, filter(None, entries))).values()
                    action = "measure" if is_new or None in sizes else "decide"
                yield PlannedStep(source.name, ready.step.title, action)


def _explain_extraction(
    source: str, fetches: list[PlannedFetch], jobs: list[Job[Any]]
) -> list[PlannedExtraction]:
    sizes = {fetch.file: fetch.size or 0 for fetch in fetches}
    fields: list[str] = []
    for job in jobs:
        if isinstance(job, ExtractJob | ReadFieldsJob):
            sizes |= {file.name: file.blob.size for file in job.reading.files}
            fields = job.fields if isinstance(job, ReadFieldsJob) and not fetches else []
        elif isinstance(job, SplitFileJob):
            sizes[job.file.name] = job.file.blob.size
    return [PlannedExtraction(source, len(sizes), sum(sizes.values()), fields)] if sizes else []


def _action_of(
    store: Store,
    listing: Listing,
    number: int,
    extractions: list[PlannedExtraction],
    jobs: list[Job[Any]],
) -> Action:
    steps = listing.steps.in_extract
    step = steps[number].step
    if not (extractions or jobs):
        return "reuse"
    if not step.writes():
        return "decide"
    for found in extractions:
        if not found.fields or set(found.fields) & set(fields_among(step.reads())):
            return "measure"
    blocks = (job.block for job in jobs if isinstance(job, StepsJob))
    entries = filter(None, (measurement_entry(block, steps, number) for block in blocks))
    return "measure" if None in storage.sizes(map(store.url_of, entries)).values() else "decide"


def _stored_model(build: Build, location: str) -> StepFile:
    try:
        return fetch_model(build, location)
    except JobsPending:  # No job is cached for a model that the store lacks.
        return StepFile.of(storage.read(location))


def _count_encode_jobs(
    build: Build, selection: Selection, current: Manifest | None, planned: PlannedTokenizer
) -> tuple[int, int] | None:
    """Returns how many shards would be encoded, and of how many, if the store has the tokenizer."""
    if not (current and planned.action == "keep"):
        chosen = train(build, selection, None)
    elif found := find_published(build.store, build.recipe.name, current):
        ref, file = found
        kept = Tokenizer(file, ref.special_tokens)
        settings = kept_settings(build.recipe.tokenizer_settings(), current)
        if settings is None or with_new_tokens(kept, settings) is not kept:
            return None
        if merges_to_gain(settings, current):
            return None
        templates = as_kept(build.store, ref, kept, settings, current).templates
        chosen = prepare_tokenizer(build.recipe, settings, ref, kept, templates)
    else:
        return None
    jobs = plan_encoding(
        build.recipe, _stored_plans(build, selection), chosen, build.runner.workers
    )
    try:
        build.runner.map(jobs)
    except JobsPending as stop:
        pending: Any = stop.jobs
        return len(pending) - len(list(shards_elsewhere(build.store, pending))), len(jobs)
    return 0, len(jobs)


def _stored_plans(build: Build, selection: Selection) -> list[ShardPlan]:
    """Returns the shards as this dataset has planned them, or as another one of the store has."""
    for name in dict.fromkeys([build.recipe.name, *dataset_names(build.store.url)]):
        with suppress(JobsPending):
            as_other = replace(build, recipe=build.recipe.model_copy(update={"name": name}))
            return shard(as_other, selection).plans
    return shard(build, selection).plans


def _plan_buckets(build: Build, current: Manifest | None) -> list[BucketShare]:
    """Puts the recipe's curves on the buckets of the current version, where they are the same."""
    settings = build.recipe.settings()
    if current is None:
        return []
    before = {source["name"]: source.get("buckets") for source in current.recipe["sources"]}
    same = {s["name"] for s in settings["sources"] if s.get("buckets") == before.get(s["name"])}
    return bucket_shares(current, phases_in(settings), same)


def _exact_encoding(pending: int, total: int, estimate: PlannedEncoding) -> PlannedEncoding:
    reason = estimate.reason
    if pending == 0:
        reason = "all are in the store"
    elif estimate.shards == 0:
        reason = "they or their cache entries are not in the store"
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
    loading: Literal["load", "extend"] = "extend" if settings.extend else "load"
    action: Literal["train", "load", "extend"] = loading if settings.load else "train"
    if current is None:
        return PlannedTokenizer(action, "the dataset has no version yet")
    if build.options.retrain:
        return PlannedTokenizer(action, "--retrain")
    if kept := kept_settings(settings, current):
        known = len(current.recipe["tokenizer"]["extra_special_tokens"])
        gained = kept.extra_special_tokens[known:]
        if more := merges_to_gain(kept, current):
            return PlannedTokenizer("extend", f"it gains {counted(more, 'merge')}", gained)
        return PlannedTokenizer(
            "keep", f"it gains {listed(gained)}" if gained else "its settings are unchanged", gained
        )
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
    if tokenizer.gains:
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
        shards, total, False, ", ".join(reasons) or "some work is not in the cache yet"
    )


def _shards_around(manifest: Manifest, source: str, positions: list[int]) -> int:
    """Counts the shards of a source that reach these positions in its list of files."""
    count = 0
    for split in manifest.splits.values():
        firsts = [shard.first_file for shard in split.shards if shard.source == source]
        for low, high in itertools.pairwise([0, *firsts[1:], 2**62] if firsts else []):
            count += bisect_left(positions, low) < bisect_left(positions, high + 1)
    return count
