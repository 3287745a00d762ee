"""Plans the jobs of select, and refuses a corpus that leaves a needed split empty."""

import unicodedata
from functools import partial
from typing import NamedTuple

from tokenmill.display import counted, quoted
from tokenmill.errors import InputError
from tokenmill.format.manifest import Overlap
from tokenmill.recipe import Decontaminate, Recipe
from tokenmill.recipe.model import DEFAULT_HOLDOUT, MOST_SPLITS
from tokenmill.stages.blobs import Blob
from tokenmill.stages.build import Build, timed
from tokenmill.stages.extract import Corpus, Part, SourceText
from tokenmill.stages.jobs import Job, by_content, receipt_path
from tokenmill.stages.select.job import Selection, judge
from tokenmill.stages.select.overlap import Evaluation, Screened, screen
from tokenmill.stages.select.verdicts import Rules

_SCREEN_BYTES = 32 << 20  # of compressed blocks


class Selected(NamedTuple):
    sources: list[SourceText]
    parts: list[Part]
    splits: list[str]
    selection: Selection
    overlaps: list[Overlap]
    receipt: str


@timed("select")
def select(build: Build, corpus: Corpus) -> Selected:
    sources = corpus.sources()
    parts = [part for source in sources for part in source.parts]
    if not parts:
        raise InputError(f"The corpus has no documents: {_fate(sources)}. Check the sources.")
    rules = _rules(build.recipe, corpus)
    evaluation = corpus.sources(evaluation=True)
    screening = build.recipe.decontaminate
    jobs = _screening_jobs(build, parts, evaluation, screening) if screening else []
    screened = build.run("select", [job for job, _ in jobs])
    found: dict[Blob, Blob | None] = {}
    for (_, group), result in zip(jobs, screened, strict=True):
        found |= zip((part.block.text for part in group), result.hits, strict=True)
    hits = [found.get(part.block.text) for part in parts]

    receipt = receipt_path("select", parts, hits, rules)
    needs = [done.receipt for source in sources for _, done in source.jobs]
    needs += [job.receipt or "" for job, _ in jobs]
    size = sum(part.block.size for part in parts)
    work = partial(judge, build.store, parts, hits, rules)
    label = counted(sum(part.block.count for part in parts), "document")
    (selection,) = build.run("select", [Job(label, work, Selection, receipt, size, needs)])
    for split, count in zip(rules.splits, selection.documents, strict=True):
        if not count and split in build.recipe.requested_splits:
            raise empty_split(split, _fate(sources, selection, rules.splits))

    short = screened[0].short_records if screened else {}
    files = [(text.listing.source.label, raw) for text in evaluation for raw in text.files]
    overlaps = [
        Overlap(source, raw.name, raw.blob.sha256, selection.overlaps.get(n, 0), short.get(n, 0))
        for n, (source, raw) in enumerate(files)
    ]
    return Selected(sources, parts, rules.splits, selection, overlaps, receipt)


def _rules(recipe: Recipe, corpus: Corpus) -> Rules:
    listings = [listing for listing in corpus.listings if not listing.evaluation]
    brought = {file.split or "train" for listing in listings for file in listing.files} - {"train"}
    holdout = recipe.holdout
    if holdout is None:
        holdout = {} if brought else DEFAULT_HOLDOUT
    # Validation comes first, so that it keeps its documents when another holdout is added.
    splits = ["train", *sorted({*brought, *holdout}, key=lambda name: (name != "validation", name))]
    if len(splits) > MOST_SPLITS:
        raise InputError(f"The sources bring over {MOST_SPLITS} splits, the limit. Set hub.split.")
    return Rules(
        splits,
        holdout,
        [(source.min_length, source.max_length) for source in recipe.sources],
        recipe.dedup,
        bool(recipe.decontaminate and recipe.decontaminate.action == "drop"),
    )


def _screening_jobs(
    build: Build, parts: list[Part], sources: list[SourceText], settings: Decontaminate
) -> list[tuple[Job[Screened], list[Part]]]:
    blocks, first_file = [], 0
    for source in sources:
        if not source.parts:
            raise InputError(
                f"The evaluation source {quoted(source.listing.source.label)} has no documents: "
                f"{_fate([source])}. Check it."
            )
        blocks += [(part.block, first_file + part.first_file) for part in source.parts]
        first_file += len(source.files)
    evaluation = Evaluation(blocks, settings.words)
    index = receipt_path("select", evaluation, unicodedata.unidata_version)
    in_train = [part for part in parts if part.split in (None, "train")]
    jobs = []
    for number, group in enumerate(by_content(in_train, lambda p: p.block.text, _SCREEN_BYTES), 1):
        texts = [part.block for part in group]
        work = partial(screen, build.store, texts, evaluation)
        receipt = receipt_path("select", index, [block.text for block in texts])
        size = sum(block.size for block in texts)
        jobs.append((Job(f"overlaps, part {number}", work, Screened, receipt, size), group))
    return jobs


def _fate(
    sources: list[SourceText], selection: Selection | None = None, splits: list[str] | None = None
) -> str:
    """Where the records went."""
    results = [done.result for source in sources for _, done in source.jobs]
    tallies = [result.dropped for result in results]
    if selection and splits:
        kept = zip((f"in {split}" for split in splits), selection.documents, strict=True)
        tallies += [*selection.dropped, {place: count for place, count in kept if count}]
    names = dict.fromkeys(name for tally in tallies for name in tally)
    totals = [f"{sum(tally.get(name, 0) for tally in tallies):,} {name}" for name in names]
    read = counted(sum(result.records for result in results), "record") + " read"
    return ", ".join([read + " within max_bytes" * any(r.full for r in results), *totals])


def empty_split(split: str, fate: str) -> InputError:
    remedy = (
        "Check the filters and splits of the sources; for a Hub dataset, set hub.split."
        if split == "train"
        else "Add data, raise its share under holdout, or remove it from the recipe."
    )
    return InputError(f"Split {quoted(split)} would be empty: {fate}. {remedy}")
