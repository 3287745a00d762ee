"""The command that compares tokenizers."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tokenmill.cli.build import Executor, Verbose, Workers, configure_prefect, run
from tokenmill.cli.options import Json, Store
from tokenmill.cli.output import say, say_json, say_table
from tokenmill.display import byte_size

if TYPE_CHECKING:
    from tokenmill.stages.compare import Comparison


def compare_tokenizers(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A recipe file.")],
    tokenizers: Annotated[
        list[str],
        Argument(
            metavar="TOKENIZER",
            help="A file, folder, URL, Hub model or dataset, or a vocabulary size to train.",
        ),
    ],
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
    from tokenmill.recipe import load_recipe

    options = {"store": store, "workers": workers, "executor": executor}
    found = run(
        "compare_tokenizers",
        load_recipe(recipe),
        locations=tokenizers,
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
