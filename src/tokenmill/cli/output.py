"""Writes results to standard output and progress to standard error, with no control characters."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokenmill.display import byte_size, printable, redact
from tokenmill.progress import ProgressDisplay

if TYPE_CHECKING:
    from tokenmill.format.manifest import Manifest


def say(line: str = "") -> None:
    """Prints one line, without control characters. A location must come redacted."""
    print(printable(line).replace("\n", r"\n"), flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def say_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def say_table(header: list[str], rows: list[list[str]]) -> None:
    """Prints a table, with its columns of numbers aligned to the right."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    is_numeric = [all(re.fullmatch(r"[\d,.]+", cell) for cell in column[1:]) for column in columns]
    for row in (header, *rows):
        cells = zip(row, widths, is_numeric, strict=True)
        say(
            "  ".join(
                cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells
            ).rstrip()
        )


def say_summary(manifest: "Manifest") -> None:
    """Prints a version's splits, sources, overlaps and tokenizer."""
    from tokenmill.format import summary

    for table in summary.tables(manifest):
        say()
        say_table(*table)
    say()
    for overlap in manifest.overlaps:
        say(f"overlap    {overlap.documents:,} train documents with {redact(overlap.file)}")
    say(f"tokenizer  {manifest.tokenizer_sha256}")
    say(f"           {summary.tokenizer_line(manifest)}")


@contextmanager
def progress_bars() -> Iterator[ProgressDisplay]:
    """Gives a progress callback, which draws a bar for each stage if standard error is a terminal.

    Elsewhere it prints one line when a stage ends.
    """
    if not sys.stderr.isatty():
        yield _log_line
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description:<8}"),
        rich.BarColumn(),
        rich.DownloadColumn(),
        rich.TextColumn("{task.fields[speed]:>10}"),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bars:
        waiting = bars.add_task("starting", total=None, speed="")
        tasks: dict[str, Any] = {}
        earlier: dict[str, int] = {}  # A stage may run in several rounds, whose bytes add up.

        def display(stage: str, done: int, total: int, ended: bool) -> None:
            bars.update(waiting, visible=False)
            if stage not in tasks:
                tasks[stage], earlier[stage] = bars.add_task(stage, speed=""), 0
            task, done, size = tasks[stage], earlier[stage] + done, earlier[stage] + total
            speed = f"{byte_size(done / (bars.tasks[task].elapsed or 1))}/s" if done else ""
            bars.update(task, completed=done, total=size if total or ended else None, speed=speed)
            if ended:
                earlier[stage] = size

        yield display
        bars.update(waiting, visible=False)


def _log_line(stage: str, done: int, total: int, ended: bool) -> None:
    if ended and total:
        print(f"{stage}: {byte_size(total)}", file=sys.stderr)
