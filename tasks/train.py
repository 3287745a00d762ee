"""The tasks of train. A dataset that keeps its tokenizer runs none of them."""

from collections.abc import Sequence
from typing import TypeVar

from prefect import task

from tokenmill.format.manifest import Manifest
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import JobTask
from tokenmill.pipeline import guards
from tokenmill.pipeline.build import Build
from tokenmill.recipe import TokenizerSettings
from tokenmill.selectors.selector import Selection
from tokenmill.stages.keeping import (
    kept_settings,
    require_same_ids,
    reuse_published,
    shares_documents,
)
from tokenmill.stages.rendering import rendering_warnings
from tokenmill.stages.review import review_loaded
from tokenmill.stages.tokenizer import BuildTokenizer, kept_templates, prepare_tokenizer
from tokenmill.stages.train import (
    CountWordsJob,
    LearnMergesJob,
    LoadTokenizerJob,
    TokenizerRef,
    TrainOnSampleJob,
    plan_training,
    plan_word_counts,
)
from tokenmill.store.store import Blob, Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs
from tokenmill.tokenizer.loading import extended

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
        settings, is_other = build.recipe.tokenizer_settings(), False
        if current and not build.options.retrain and (kept := kept_settings(settings, current)):
            settings = kept
            is_other = not (kept.load or shares_documents(build.store, selection, current))
            if is_other:
                guards.require_same_places(build, current)
            ref = _keep_tokenizer(build, selection, kept, current)
            templates = kept_templates(build.store, kept, current)
        else:
            ref, templates = _make_tokenizer(build, selection, settings), {}
            if current and current.tokenizer_sha256 != ref.file.sha256:
                build.warn(
                    "The tokenizer has changed: models trained on earlier versions have other ids."
                )
        review = review_loaded(build.runner, settings, ref, build.options.retrain)
        templates = templates or dict(review.templates)
        chosen = prepare_tokenizer(build.recipe, settings, ref, ref.open(build.store), templates)
        for warning in review.warnings:
            build.warn(warning)
        for rendering in filter(None, chosen.renderings):
            for warning in rendering_warnings(chosen.tokenizer, rendering):
                build.warn(warning)
        return chosen._replace(is_for_other_documents=is_other)


def _keep_tokenizer(
    build: Build, selection: Selection, settings: TokenizerSettings, current: Manifest
) -> TokenizerRef:
    if (ref := reuse_published(build.runner, build.recipe.name, current)) is None:
        extra = current.recipe["tokenizer"]["extra_special_tokens"]
        before = settings.model_copy(update={"extra_special_tokens": extra})
        ref = _make_tokenizer(build, selection, before)
        require_same_ids(build.folder, current, ref)
    kept = ref.open(build.store)
    if (tokenizer := extended(kept, settings)) is kept:
        return ref
    if tokenizer.vocab_size > kept.vocab_size:
        build.warn(
            f"The tokenizer has grown from {kept.vocab_size:,} to {tokenizer.vocab_size:,} tokens, "
            "and no id has changed. A model of an earlier version needs its embeddings resized."
        )
    ref = TokenizerRef.put(build.store, tokenizer)
    build.runner.roots.add(ref.file.path)
    return ref


def _make_tokenizer(
    build: Build, selection: Selection, settings: TokenizerSettings
) -> TokenizerRef:
    def fan_out(jobs: Sequence[Job[R]], job_task: JobTask) -> list[R]:
        return build.runner.map(jobs, job_task, rerun=jobs if build.options.retrain else ())

    if settings.load:
        return fan_out([LoadTokenizerJob(settings)], load_tokenizer)[0]
    whole = plan_training(selection, settings)
    if parts := plan_word_counts(whole):
        word_counts = fan_out(parts, count_words)
        return fan_out([LearnMergesJob(word_counts, whole.settings)], learn_merges)[0]
    return fan_out([whole], train_on_sample)[0]
