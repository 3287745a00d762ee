"""The tasks of train. A dataset that keeps its tokenizer runs none of them."""

from collections.abc import Sequence
from typing import TypeVar

from prefect import task

from tokenmill.format.manifest import Manifest
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import JobTask
from tokenmill.pipeline.build import Build
from tokenmill.selectors.selector import Selection
from tokenmill.stages.rendering import rendering_warnings
from tokenmill.stages.tokenizer import BuildTokenizer, prepare_tokenizer
from tokenmill.stages.train import (
    CountWordsJob,
    LearnMergesJob,
    LoadTokenizerJob,
    TokenizerRef,
    TrainOnSampleJob,
    plan_training,
    plan_word_counts,
    require_same_ids,
    reuse_published,
    review_loaded,
    tokenizer_key,
)
from tokenmill.store.store import Blob, Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs

R = TypeVar("R")


@task(**JOB_OPTIONS)
def load_tokenizer(jobs: list[LoadTokenizerJob], store: Store) -> list[TokenizerRef]:
    """Loads a tokenizer from a file, a URL, the Hub or another dataset."""
    return run_jobs(jobs, store)


@task(**JOB_OPTIONS)
def train_on_sample(jobs: list[TrainOnSampleJob], store: Store) -> list[TokenizerRef]:
    """Trains a tokenizer on a small sample, or with a split pattern of the user's own."""
    return run_jobs(jobs, store)


@task(**JOB_OPTIONS)
def count_words(jobs: list[CountWordsJob], store: Store) -> list[Blob]:
    """Counts the words in one part of a large sample."""
    return run_jobs(jobs, store)


@task(**JOB_OPTIONS)
def learn_merges(jobs: list[LearnMergesJob], store: Store) -> list[TokenizerRef]:
    """Learns a tokenizer's merges from the counted words."""
    return run_jobs(jobs, store)


def train(build: Build, selection: Selection, current: Manifest | None) -> BuildTokenizer:
    """Keeps the current version's tokenizer if its settings stand, and otherwise makes one."""
    with build.runner.timed("train"):
        settings, kept_from = build.recipe.tokenizer_settings(), None
        if (
            current
            and current.tokenizer_key == tokenizer_key(settings)
            and not build.options.retrain
        ):
            kept_from = current
        ref = reuse_published(build.runner, build.recipe.name, kept_from) if kept_from else None
        if ref is None:
            ref = _make_tokenizer(build, selection)
            if kept_from:
                require_same_ids(build.folder, kept_from, ref)
        warnings = review_loaded(build.runner, settings, ref, build.options.retrain)
        if current and current.tokenizer_sha256 != ref.file.sha256:
            warnings = [
                *warnings,
                "The tokenizer has changed: models trained on earlier versions have other ids.",
            ]
        chosen = prepare_tokenizer(build.store, build.recipe, ref, ref.open(build.store), kept_from)
        for rendering in filter(None, chosen.renderings):
            warnings = warnings + rendering_warnings(chosen.tokenizer, rendering)
        for warning in warnings:
            build.warn(warning)
        return chosen


def _make_tokenizer(build: Build, selection: Selection) -> TokenizerRef:
    def fan_out(jobs: Sequence[Job[R]], job_task: JobTask) -> list[R]:
        return build.runner.map(jobs, job_task, rerun=jobs if build.options.retrain else ())

    settings = build.recipe.tokenizer_settings()
    if settings.load:
        return fan_out([LoadTokenizerJob(settings)], load_tokenizer)[0]
    whole = plan_training(selection, settings)
    if parts := plan_word_counts(whole):
        word_counts = fan_out(parts, count_words)
        return fan_out([LearnMergesJob(word_counts, whole.settings)], learn_merges)[0]
    return fan_out([whole], train_on_sample)[0]
