"""The command line. Each command imports what it needs, so that --help answers at once."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

from tokenmill.cli import build, history, inspect, preview, scores, serve, sharing
from tokenmill.cli.build import compare_tokenizers
from tokenmill.errors import TokenmillError

app = typer.Typer(
    help="Turns raw text corpora into versioned, verified token datasets.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    build.init,
    preview.preview,
    build.plan,
    build.build,
    build.train_tokenizer,
    compare_tokenizers,
    scores.train_classifier,
    inspect.verify,
    inspect.inspect,
    inspect.report,
    serve.explore,
    scores.query,
    sharing.find,
    sharing.export,
    sharing.copy,
    sharing.card,
    history.versions,
    history.diff,
    history.rollback,
    history.pin,
    history.gc,
    history.remove,
    serve.serve,
    serve.deploy,
):
    # Left to itself, Click would cut the summary off at the end of its line.
    app.command(short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tokenmill {version('tokenmill')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print tokenmill's version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # Imports make a million objects that stay, and the default would search them many times.
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        app(prog_name="tokenmill")
    except TokenmillError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
