"""The build-dataset flow, and the two flows about tokenizers, which stop after train."""

from prefect import flow

from tokenmill import storage
from tokenmill.manage.leases import Lease
from tokenmill.pipeline.assemble import assemble
from tokenmill.pipeline.build import (
    Build,
    BuildOptions,
    BuildResult,
    Repair,
    TokenizerResult,
    build_result,
    run_with_restarts,
    tokenizer_result,
)
from tokenmill.pipeline.compare import (
    Comparison,
    compare,
    load_candidates,
    settings_of_candidates,
    train_candidates,
)
from tokenmill.pipeline.encode import encode
from tokenmill.pipeline.extract import read_corpus
from tokenmill.pipeline.publish import Outcome, publish, read_state
from tokenmill.pipeline.select import select
from tokenmill.pipeline.shard import shard
from tokenmill.pipeline.train import train
from tokenmill.pipeline.validate import validate
from tokenmill.recipe import Recipe
from tokenmill.storage import access, urls
from tokenmill.tasks.artifacts import announce_report_link, announce_tokenizer
from tokenmill.tasks.outcome import clearing_outcome, completed, mark_event_due, send_missed_event
from tokenmill.tasks.parameters import (
    failing_clearly,
    filling_nulls,
    local_caller,
    open_build,
    require_absolute,
)
from tokenmill.tokenizer.model import Tokenizer


def all_stages(build: Build, held: Lease, repair: Repair) -> Outcome:
    before = read_state(build)
    send_missed_event(build.folder, before.manifest)
    corpus = read_corpus(build)
    selection = select(build, corpus)
    tokenizer = train(build, selection, before.manifest)
    plans, buckets = shard(build, selection)
    shards = encode(build, plans, tokenizer)
    validated = validate(build, shards)
    version = assemble(build, selection, tokenizer, buckets, shards, validated)
    mark_event_due(build.folder, version.manifest, before.manifest)
    return publish(build, version, corpus, tokenizer, before, held, repair)


def _tell_local_caller(result: BuildResult) -> None:
    """This stands apart because a flow's globals are pickled, which a ContextVar cannot be."""
    if caller := local_caller.get():
        caller.finished.append(result)


def stages_up_to_train(build: Build, held: Lease, repair: Repair) -> Tokenizer:
    current = read_state(build).manifest
    return train(build, select(build, read_corpus(build)), current).tokenizer


# Parameters are checked inside, so that a wrong one fails with the command line's message.
@flow(name="build-dataset", validate_parameters=False, persist_result=False)
@failing_clearly
@clearing_outcome
@filling_nulls
def build_dataset(
    recipe: str | Recipe,
    store: str | None = None,
    executor: str = "auto",
    workers: int | None = None,
    retrain: bool = False,
    refresh: bool = False,
    allow_shrink: bool = False,
    repair: bool = False,
    allow_restore: bool = False,
) -> BuildResult:
    """Turns a recipe's sources into a validated token dataset, and publishes it.

    Args:
        recipe: The URL of a recipe file, or the recipe itself, as keys or as YAML or JSON text.
        store: A folder or an s3:// URL. Default: the recipe's, else the worker's TOKENMILL_STORE.
        executor: auto, threads, processes, slurm[:SETTINGS], or a Dask scheduler's address.
        workers: How many tasks run at once. Default: one for each core.
        retrain: Train or load the tokenizer again. This can change every id.
        refresh: Fetch every file again, even if it seems unchanged.
        allow_shrink: Publish even if a source has lost more than half of its data.
        repair: Verify the current version in full, and make again whatever is damaged.
        allow_restore: Publish even if lines were taken off the takedown list.
    """
    options = BuildOptions(retrain, refresh, allow_shrink, repair, allow_restore)
    with open_build(recipe, store, executor, workers, options) as build:
        announce_report_link()
        outcome = run_with_restarts(build, all_stages)
        result = build_result(build, outcome)
        _tell_local_caller(result)
    return completed(build.folder, result, outcome)


@flow(name="train-tokenizer", validate_parameters=False, persist_result=False)
@failing_clearly
@filling_nulls
def train_tokenizer(
    recipe: str | Recipe,
    output: str,
    store: str | None = None,
    executor: str = "auto",
    workers: int | None = None,
    retrain: bool = False,
    refresh: bool = False,
) -> TokenizerResult:
    """Trains or loads a recipe's tokenizer, and saves it. Nothing is published.

    Args:
        recipe: The URL of a recipe file, or the recipe itself, as keys or as YAML or JSON text.
        output: The folder or s3:// URL in which to save the tokenizer.
        store: A folder or an s3:// URL. Default: the recipe's, else the worker's TOKENMILL_STORE.
        executor: auto, threads, processes, slurm[:SETTINGS], or a Dask scheduler's address.
        workers: How many tasks run at once. Default: one for each core.
        retrain: Train again, even if the dataset has a tokenizer with these settings.
        refresh: Fetch every file again, even if it seems unchanged.
    """
    output = urls.absolute(require_absolute("an output folder", output))
    access.require("STORES", output)
    storage.require_writable(output)
    with open_build(recipe, store, executor, workers, BuildOptions(retrain, refresh)) as build:
        tokenizer = run_with_restarts(build, stages_up_to_train)
    tokenizer.save(output)
    result = tokenizer_result(build, tokenizer, output)
    announce_tokenizer(build.recipe.name, result)
    return result


@flow(name="compare-tokenizers", validate_parameters=False, persist_result=False)
@failing_clearly
def compare_tokenizers(
    recipe: str | Recipe,
    sample_bytes: int,
    store: str | None = None,
    executor: str = "auto",
    workers: int | None = None,
) -> Comparison:
    """Measures the tokenizers that the command line names. It has no deployment."""
    caller = local_caller.get()
    names = list(caller.locations if caller else ())

    def stages(build: Build, held: Lease, repair: Repair) -> Comparison:
        candidates = settings_of_candidates(build, names)
        refs = load_candidates(build, candidates)  # A wrong name fails before any long work.
        selection = select(build, read_corpus(build))
        refs = train_candidates(build, selection, candidates, refs)
        return compare(build, selection, refs, sample_bytes)

    with open_build(recipe, store, executor, workers, BuildOptions()) as build:
        return run_with_restarts(build, stages)
