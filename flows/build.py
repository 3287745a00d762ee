"""The build-dataset flow, and train-tokenizer, which stops after train."""

from prefect import flow

from tokenmill import storage
from tokenmill.history.leases import Lease
from tokenmill.recipe import Recipe
from tokenmill.stages.accounts import require_few_bad
from tokenmill.stages.assemble import assemble
from tokenmill.stages.build import Build
from tokenmill.stages.encode import encode
from tokenmill.stages.extract import Corpus, extract
from tokenmill.stages.fetch import fetch, list_sources
from tokenmill.stages.passes import until_done
from tokenmill.stages.publish import Outcome, publish, start
from tokenmill.stages.result import BuildResult, TokenizerResult, result_of, saved
from tokenmill.stages.select import select
from tokenmill.stages.shard import shard
from tokenmill.stages.train import Trained, train
from tokenmill.stages.validate import validate
from tokenmill.storage import access, urls
from tokenmill.tasks.artifacts import announce, announce_tokenizer
from tokenmill.tasks.jobs import failing_clearly
from tokenmill.tasks.runs import open_build, require_absolute


def read_corpus(build: Build) -> Corpus:
    corpus = Corpus(list_sources(build))
    while files := corpus.wanted():
        raw = fetch(build, files)
        extract(build, corpus, raw)
    require_few_bad(build, corpus.sources())
    return corpus


def all_stages(build: Build, lease: Lease) -> Outcome:
    began = start(build)
    corpus = read_corpus(build)
    selected = select(build, corpus)
    trained = train(build, selected, began.manifest)
    plans = shard(build, selected)
    shards = encode(build, plans, trained)
    validated = validate(build, shards, trained)
    version = assemble(build, selected, trained, shards, validated)
    return publish(build, version, corpus, began, lease)


def up_to_train(build: Build, lease: Lease) -> Trained:
    began = start(build)
    return train(build, select(build, read_corpus(build)), began.manifest)


# Parameters are checked inside, so that a wrong one fails with the command line's message.
@flow(name="build-dataset", validate_parameters=False, persist_result=False)
@failing_clearly
def build_dataset(
    recipe: str | Recipe,
    store: str | None = None,
    executor: str = "auto",
    workers: int | None = None,
    retrain: bool = False,
    refresh: bool = False,
    allow_shrink: bool = False,
    repair: bool = False,
) -> BuildResult:
    """Turns a recipe's sources into a validated token dataset, and publishes it.

    Args:
        recipe: The URL of a recipe file, or the recipe itself.
        store: A folder or an s3:// URL. Default: the recipe's, else the worker's TOKENMILL_STORE.
        executor: auto, threads, processes, or a Dask scheduler's address.
        workers: How many tasks run at once. Default: one for each core.
        retrain: Train or load the tokenizer again. This can change every id.
        refresh: Fetch every file again, even if it seems unchanged.
        allow_shrink: Publish even if a source has lost more than half of its data.
        repair: Verify the current version in full, and make again whatever is damaged.
    """
    switches = {"retrain": retrain, "refresh": refresh, "allow_shrink": allow_shrink}
    with open_build(recipe, store, executor, workers, repair=repair, **switches) as build:
        outcome = until_done(build, all_stages)
    result = result_of(build, outcome)
    announce(result, outcome.manifest)
    return result


@flow(name="train-tokenizer", validate_parameters=False, persist_result=False)
@failing_clearly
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
        recipe: The URL of a recipe file, or the recipe itself.
        output: The folder or s3:// URL in which to save the tokenizer.
        store: A folder or an s3:// URL. Default: the recipe's, else the worker's TOKENMILL_STORE.
        executor: auto, threads, processes, or a Dask scheduler's address.
        workers: How many tasks run at once. Default: one for each core.
        retrain: Train again, even if the dataset has a tokenizer with these settings.
        refresh: Fetch every file again, even if it seems unchanged.
    """
    output = urls.absolute(require_absolute("an output folder", output))
    access.require("STORES", output)
    storage.require_writable(output)
    with open_build(recipe, store, executor, workers, retrain=retrain, refresh=refresh) as build:
        result = saved(build, until_done(build, up_to_train), output)
    announce_tokenizer(build.recipe.name, result)
    return result
