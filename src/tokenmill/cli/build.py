"""The commands that take a recipe: init, plan, build, train-tokenizer and compare-tokenizers."""

import os
import sys
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tokenmill.cli.options import Json, Settings, Store
from tokenmill.cli.output import progress_bars, say, say_json, say_summary, say_table, warn
from tokenmill.deployments import NO_TELEMETRY
from tokenmill.display import byte_size, counted, listed, redact
from tokenmill.errors import UsageError

if TYPE_CHECKING:
    from tokenmill.pipeline.compare import Comparison
    from tokenmill.pipeline.plan import BuildPlan
    from tokenmill.recipe import Recipe

Inputs = Annotated[
    list[str],
    Argument(metavar="RECIPE", help="A recipe file; or files, folders and globs to read."),
]
Name = Annotated[str | None, Option(help="The dataset's name. Default: from the first path.")]
Load = Annotated[
    str | None, Option(help="Load this tokenizer: a file, folder, URL, Hub model or dataset.")
]
VocabSize = Annotated[int | None, Option(help="How many tokens to train. Default: 32768.")]
MinFrequency = Annotated[int | None, Option(help="How often a pair must occur. Default: 2.")]
MaxTokenLength = Annotated[int | None, Option(help="The most bytes in a token. Default: 64.")]
Workers = Annotated[
    int | None, Option(help="How many tasks run at once. Default: one for each core.")
]
Executor = Annotated[
    str, Option(help="auto, threads, processes, slurm[:SETTINGS], or a Dask scheduler's address.")
]
Retrain = Annotated[
    bool, Option("--retrain", help="Train or load the tokenizer again. Ids can change.")
]
Refresh = Annotated[bool, Option("--refresh", help="Fetch every file again.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show Prefect's log.")]


def init(
    paths: Annotated[list[str], Argument(metavar="PATH", help="Files, folders or globs.")],
    output: Annotated[
        str, Option(help="Where to write it; - for standard output.")
    ] = "recipe.yaml",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A key for every source, as in encoding=cp1252."),
    ] = None,
) -> None:
    """Look at some data, and write a commented recipe for it."""
    from tokenmill import storage
    from tokenmill.pipeline.init import draft_recipe
    from tokenmill.recipe.files import parse_setting
    from tokenmill.storage import urls

    given = dict(map(parse_setting, settings or ()))
    url = None if output == "-" else urls.absolute(output)
    if url and storage.stat(url):
        raise UsageError(f"{output} exists. Remove it, or give another --output.")
    recipe = draft_recipe(paths, url, given)
    if url is None:
        print(recipe.text, end="")
        print(*recipe.report, sep="\n", file=sys.stderr)
        return
    storage.write(url, recipe.text.encode())
    for line in recipe.report:
        say(redact(line))
    say(redact(f"Wrote {output}. Read it, then run: tokenmill build {output}"))


def plan(
    inputs: Inputs,
    store: Store = None,
    retrain: Retrain = False,
    refresh: Refresh = False,
    settings: Settings = None,
    name: Name = None,
    tokenizer: Load = None,
    vocab_size: VocabSize = None,
    min_frequency: MinFrequency = None,
    max_token_length: MaxTokenLength = None,
    json: Json = False,
) -> None:
    """Say what a build would fetch, read, measure, train and encode, and why."""
    from tokenmill.corpus.store import open_store
    from tokenmill.pipeline.plan import plan

    recipe = _recipe(inputs, settings, name, tokenizer, vocab_size, min_frequency, max_token_length)
    found = plan(recipe, open_store(store, recipe.store), retrain, refresh)
    warn(found.warnings)
    if json:
        say_json(found)
    else:
        _say_plan(found)


def _say_plan(plan: "BuildPlan") -> None:
    from tokenmill.dataset.summary import bucket_table, share_table

    if plan.version:
        say(f"dataset    {redact(plan.dataset)}, at version {plan.version[:12]}")
    else:
        say(f"dataset    {redact(plan.dataset)}")
    for source, reason in dict.fromkeys((item.source, item.reason) for item in plan.fetch):
        files = [item for item in plan.fetch if (item.source, item.reason) == (source, reason)]
        amount = f"{counted(len(files), 'file')}, {byte_size(sum(f.size or 0 for f in files))}"
        say(f"fetch      {amount} of {source} ({reason}): {listed((f.file for f in files), 3)}")
    if not plan.fetch:
        say("fetch      nothing")
    for read in plan.extract:
        amount = f"{counted(read.files, 'file')}, {byte_size(read.size)}"
        what = f"only {listed(read.fields)} of " if read.fields else ""
        say(f"extract    {what}{amount} of {read.source}")
    if not plan.extract:
        say("extract    nothing")
    actions = {
        "measure": "run {}",
        "decide": "apply the limits of {} to stored measures",
        "reuse": "reuse {}",
    }
    for (source, action), steps in groupby(plan.steps, lambda step: (step.source, step.action)):
        say(f"steps      {source}: {actions[action].format(', '.join(s.step for s in steps))}")
    say(f"tokenizer  {plan.tokenizer.action}: {plan.tokenizer.reason}")
    amount = "all shards"
    if plan.encode.shards is not None:
        amount = f"{plan.encode.shards:,} of {counted(plan.encode.of or 0, 'shard')}"
        if not plan.encode.exact:
            amount = f"about {amount}"
    say(f"encode     {amount}: {plan.encode.reason}")
    if plan.held:
        say("publish    nothing: the dataset is held")
    for table in (share_table(plan.mixture), bucket_table(plan.buckets)):
        if table.rows:
            say()
            say_table(*table)


def build(
    inputs: Inputs,
    store: Store = None,
    workers: Workers = None,
    executor: Executor = "auto",
    retrain: Retrain = False,
    refresh: Refresh = False,
    allow_shrink: Annotated[
        bool, Option("--allow-shrink", help="Publish even if a source is empty or has halved.")
    ] = False,
    allow_restore: Annotated[
        bool, Option("--allow-restore", help="Publish even if lines were taken off `exclude`.")
    ] = False,
    repair: Annotated[
        bool, Option("--repair", help="Verify the current version, and make again what is damaged.")
    ] = False,
    settings: Settings = None,
    name: Name = None,
    tokenizer: Load = None,
    vocab_size: VocabSize = None,
    min_frequency: MinFrequency = None,
    max_token_length: MaxTokenLength = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build a dataset and publish it."""
    configure_prefect(verbose)
    from tokenmill.dataset.versions import locate, read_manifest, version_url

    recipe = _recipe(inputs, settings, name, tokenizer, vocab_size, min_frequency, max_token_length)
    switches = {
        "retrain": retrain,
        "refresh": refresh,
        "allow_shrink": allow_shrink,
        "allow_restore": allow_restore,
        "repair": repair,
    }
    result = run(
        "build_dataset", recipe, store=store, workers=workers, executor=executor, **switches
    )
    if json:
        say_json(result)
        return
    headlines = {"published": "Published", "unchanged": "Nothing new in", "held": "Held:"}
    say(f"{headlines[result.status]} {recipe.name}, version {result.version}")
    say_summary(read_manifest(version_url(locate(result.manifest)[0], result.version)))
    say(f"manifest   {redact(result.manifest)}")
    say(f"report     {redact(result.report)}")


def train_tokenizer(
    inputs: Inputs,
    output: Annotated[str, Option(help="The folder in which to save it.")],
    store: Store = None,
    workers: Workers = None,
    executor: Executor = "auto",
    retrain: Retrain = False,
    refresh: Refresh = False,
    settings: Settings = None,
    name: Name = None,
    tokenizer: Load = None,
    vocab_size: VocabSize = None,
    min_frequency: MinFrequency = None,
    max_token_length: MaxTokenLength = None,
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Train a recipe's tokenizer and save it, without building the dataset."""
    configure_prefect(verbose)
    recipe = _recipe(inputs, settings, name, tokenizer, vocab_size, min_frequency, max_token_length)
    options = {"store": store, "workers": workers, "executor": executor}
    result = run(
        "train_tokenizer", recipe, output=output, retrain=retrain, refresh=refresh, **options
    )
    if json:
        say_json(result)
    else:
        say(f"Saved a tokenizer of {result.vocab_size:,} ids in {redact(result.output)}")
        say(f"SHA-256 {result.sha256}")


def configure_prefect(verbose: bool) -> None:
    """Sets Prefect up through the environment, before it is imported."""
    from tokenmill.deployments import embedded

    quiet = {} if verbose else {"PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL"}
    for variable, value in (NO_TELEMETRY | quiet).items():
        os.environ.setdefault(variable, value)
    embedded.start_early()


def run(flow: str, recipe: "Recipe", **parameters: Any) -> Any:
    from tokenmill.api import run_flow

    with progress_bars() as display:
        result = run_flow(flow, recipe, display, **parameters)
    warn(result.warnings)
    return result


def _recipe(
    inputs: list[str],
    changes: list[str] | None,
    name: str | None,
    load: str | None,
    vocab_size: int | None,
    min_frequency: int | None,
    max_token_length: int | None,
) -> "Recipe":
    """Makes the recipe from a file or from paths. The flags override a file's settings."""
    from tokenmill.recipe import Recipe
    from tokenmill.recipe.files import (
        checked_recipe,
        is_recipe_file,
        load_recipe,
        name_for,
        validated,
    )

    if len(inputs) == 1 and is_recipe_file(inputs[0]):
        fields = load_recipe(inputs[0], changes or ()).model_dump(exclude_defaults=True)
    else:
        fields = {"name": name_for(inputs[0]), "sources": [{"path": inputs}]}
        if changes:
            fields = checked_recipe(fields, "The arguments", None, changes).model_dump(
                exclude_defaults=True
            )
    flags = {
        "vocab_size": vocab_size,
        "min_frequency": min_frequency,
        "max_token_length": max_token_length,
    }
    training = {flag: value for flag, value in flags.items() if value is not None}
    if training and load:
        raise UsageError(
            "--tokenizer loads a tokenizer, so it cannot go with flags for training one."
        )
    if training or load:
        settings = fields.setdefault("tokenizer", {})
        trained = settings.pop("train", {}) | training
        settings |= {"load": load} if load else {"train": trained, "load": None}
    return validated(Recipe, fields | ({} if name is None else {"name": name}), "The arguments")


def compare_tokenizers(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A recipe file.")],
    tokenizers: Annotated[
        list[str] | None,
        Argument(
            metavar="TOKENIZER",
            help="A file, folder, URL, Hub model or dataset; a vocabulary size to train; or +N, "
            "for the recipe's with N more merges. Default: before and after its `extend`.",
        ),
    ] = None,
    sample_bytes: Annotated[
        int, Option(min=1, max=10**9, help="About how much text to take from each source.")
    ] = 2 * 10**6,
    store: Store = None,
    workers: Workers = None,
    executor: Executor = "auto",
    json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Measure tokenizers on a sample of a recipe's held-out text. Nothing is published."""
    configure_prefect(verbose)
    from tokenmill.recipe.files import load_recipe

    options = {"store": store, "workers": workers, "executor": executor}
    found = run(
        "compare_tokenizers",
        load_recipe(recipe),
        locations=tokenizers or [],
        sample_bytes=sample_bytes,
        **options,
    )
    if json:
        say_json(found)
    else:
        _say_comparison(found)


def _say_comparison(found: "Comparison") -> None:
    sizes = (f"{byte_size(sample.bytes)} of {name}" for name, sample in found.sources.items())
    say(f"Bytes per token, of which more is better, on {', '.join(sizes)}:")
    say()
    rows = [
        [
            figures.tokenizer,
            f"{figures.vocab_size:,}",
            *(f"{ratio:.2f}" if ratio else "-" for ratio in figures.bytes_per_token.values()),
            f"{figures.vocabulary_used:.0%}",
            f"{figures.unknown_tokens:,}",
            f"{figures.lost_bytes:,}",
            f"{figures.megabytes_per_second:.1f}{'' if figures.fast_path else ', slow path'}",
        ]
        for figures in found.tokenizers
    ]
    say_table(
        ["tokenizer", "ids", *found.sources, "ids used", "unknown", "lost bytes", "MB/s"], rows
    )
