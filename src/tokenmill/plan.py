"""Says what a build would fetch, train and encode, and why. It writes nothing."""

import itertools
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

from msgspec import Struct

from tokenmill.display import counted, listed
from tokenmill.format.manifest import Manifest
from tokenmill.history.diff import changed_settings
from tokenmill.recipe import Recipe
from tokenmill.stages.build import Build
from tokenmill.stages.encode import encode_jobs
from tokenmill.stages.extract import Corpus, extract
from tokenmill.stages.fetch import Listed, Listing, fetched_before, list_sources
from tokenmill.stages.jobs import Job, recall
from tokenmill.stages.publish import start
from tokenmill.stages.select import select
from tokenmill.stages.shard import shard
from tokenmill.stages.train import published, tokenizer_key

# These can change any shard. A source's own settings change only that source's.
_SHARED_SETTINGS = ("framing", "shard_size", "holdout", "dedup", "decontaminate")


class ToFetch(Struct, frozen=True):
    source: str
    file: str
    size: int | None
    reason: str


class TokenizerPlan(Struct, frozen=True):
    action: Literal["keep", "train", "load"]
    reason: str


class ToEncode(Struct, frozen=True):
    shards: int | None  # None for all, before it is known how many there are
    of: int | None
    exact: bool  # False while the count depends on text that has not been read
    reason: str


class Plan(Struct, frozen=True):
    dataset: str
    version: str | None  # the current one
    held: bool
    fetch: list[ToFetch]
    tokenizer: TokenizerPlan
    encode: ToEncode


class _Undone(Exception):
    """The receipts end here."""


def _refuse(stage: str, store: str, jobs: Sequence[Job[Any]]) -> list[Any]:
    raise _Undone


def plan(recipe: Recipe, store: str, retrain: bool = False, refresh: bool = False) -> Plan:
    build = Build(recipe, store, _refuse, retrain=retrain, refresh=refresh)
    head, current = start(build)
    corpus = Corpus(list_sources(build))
    tokenizer = _tokenizer_plan(build, current)
    fetches: list[ToFetch] = []
    exact = None
    with suppress(_Undone):
        _replay_reading(build, corpus, current, fetches)
        if found := current and tokenizer.action == "keep" and published(build, current):
            jobs = encode_jobs(build, shard(build, select(build, corpus)), found[0])
            exact = sum(result is None for result in recall(store, jobs)), len(jobs)
    estimate = _estimate(build, corpus, current, tokenizer, fetches)
    if exact:
        lost = "they or their receipts are not in the store" if exact[0] else "all are in the store"
        estimate = ToEncode(
            *exact, True, estimate.reason if exact[0] and estimate.shards != 0 else lost
        )
    held = bool(head and head.held)
    return Plan(
        build.folder, current.version if current else None, held, fetches, tokenizer, estimate
    )


def _replay_reading(
    build: Build, corpus: Corpus, current: Manifest | None, fetches: list[ToFetch]
) -> None:
    while wanted := corpus.wanted():
        copies = []
        for listing, files in wanted:
            known = {} if build.refresh else fetched_before(build.store, listing, files)
            before = set(_names(current, listing))
            fetches += [
                ToFetch(listing.source.label, file.name, file.entry.size, _why(build, file, before))
                for file in files
                if file.identity not in known
            ]
            copies.append([known[file.identity] for file in files if file.identity in known])
        if fetches:
            raise _Undone
        extract(build, corpus, copies)


def _names(current: Manifest | None, listing: Listing) -> list[str]:
    """The files that the current version has from a source."""
    label = listing.source.label
    if current and listing.evaluation:
        return [overlap.file for overlap in current.overlaps if overlap.source == label]
    records = [record for record in (current.sources if current else ()) if record.name == label]
    return [file.path for record in records for file in record.files]


def _why(build: Build, file: Listed, before: set[str]) -> str:
    if file.name not in before:
        return "new"
    if build.refresh:
        return "--refresh"
    return "changed or moved, or its copy is gone" if file.entry.stamp else "no ETag to tell by"


def _tokenizer_plan(build: Build, current: Manifest | None) -> TokenizerPlan:
    settings = build.recipe.tokenizer
    action: Literal["train", "load"] = "load" if settings.load else "train"
    if current is None:
        return TokenizerPlan(action, "the dataset has no version yet")
    if build.retrain:
        return TokenizerPlan(action, "--retrain")
    if current.tokenizer_key == tokenizer_key(settings):
        return TokenizerPlan("keep", "its settings are unchanged")
    changes = changed_settings(current.recipe, build.recipe.settings())
    names = [name for name in changes if name.startswith("tokenizer.")]
    return TokenizerPlan(action, f"{listed(names)} changed" if names else "its file changed")


def _estimate(
    build: Build,
    corpus: Corpus,
    current: Manifest | None,
    tokenizer: TokenizerPlan,
    fetches: list[ToFetch],
) -> ToEncode:
    if current is None or tokenizer.action != "keep":
        return ToEncode(None, None, False, "the tokenizer is new")
    changes = list(changed_settings(current.recipe, build.recipe.settings()))
    total = len(current.shards())
    if shared := [name for name in changes if name.startswith(_SHARED_SETTINGS)]:
        return ToEncode(None, total, False, f"{listed(shared)} changed")
    shards, causes = 0, Counter[str]()
    for listing in corpus.listings:
        label, before = listing.source.label, _names(current, listing)
        touched = {item.file for item in fetches if item.source == label}
        removed = set(before) - {file.name for file in listing.files}
        causes.update({"new or changed file": len(touched), "removed file": len(removed)})
        if settings := [name for name in changes if name.startswith(f"sources.{label}.")]:
            causes["changed source setting"] += len(settings)
            touched |= set(before)
        if touched | removed:
            places = {bisect_left(before, name) for name in touched | removed}
            shards += max(1, _shards_around(current, label, sorted(places)))
    reasons = [counted(count, cause) for cause, count in (+causes).items()]
    return ToEncode(shards, total, False, ", ".join(reasons) or "some work has no receipt yet")


def _shards_around(manifest: Manifest, source: str, places: list[int]) -> int:
    """How many of a source's shards reach these places in its list of files."""
    count = 0
    for split in manifest.splits.values():
        firsts = [shard.first_file for shard in split.shards if shard.source == source]
        for low, high in itertools.pairwise([0, *firsts[1:], 2**62] if firsts else []):
            count += bisect_left(places, low) < bisect_left(places, high + 1)
    return count
