"""Writes results to standard output and progress to standard error, with no control characters."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tokenmill.display import byte_size, printable, redact

if TYPE_CHECKING:
    from tokenmill.format.manifest import Manifest

Display = Callable[[str, int, int, bool], None]


def say(line: str = "") -> None:
    print(printable(redact(line)).replace("\n", r"\n"), flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def say_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def say_table(header: list[str], rows: list[list[str]]) -> None:
    """Columns of figures are set to the right."""
    columns = list(zip(header, *rows, strict=True))
    widths = [max(map(len, column)) for column in columns]
    figures = [all(cell.replace(",", "").isdigit() for cell in column[1:]) for column in columns]
    for row in (header, *rows):
        cells = zip(row, widths, figures, strict=True)
        say("  ".join(c.rjust(w) if right else c.ljust(w) for c, w, right in cells).rstrip())


def say_summary(manifest: "Manifest") -> None:
    from tokenmill.report import summary

    for table in (summary.split_table(manifest), summary.source_table(manifest)):
        say()
        say_table(*table)
    say()
    for overlap in manifest.overlaps:
        say(f"overlap    {overlap.documents:,} train documents with {overlap.file}")
    say(f"tokenizer  {manifest.tokenizer_sha256}")
    say(f"           {summary.tokenizer_line(manifest)}")


@contextmanager
def progress_bars() -> Iterator[Display]:
    """A bar for each stage on a terminal; elsewhere, a line when it ends."""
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
        earlier: dict[str, int] = {}  # a stage may run in several rounds

        def display(stage: str, done: int, total: int, ended: bool) -> None:
            bars.update(waiting, visible=False)
            if stage not in tasks:
                tasks[stage], earlier[stage] = bars.add_task(stage, speed=""), 0
            task, done, size = tasks[stage], earlier[stage] + done, earlier[stage] + total
            speed = f"{byte_size(done / (bars.tasks[task].elapsed or 1))}/s" if done else ""
            bars.update(task, completed=done, total=size if total or ended else None, speed=speed)
            earlier[stage] = size if ended else earlier[stage]

        yield display
        bars.update(waiting, visible=False)


def _log_line(stage: str, done: int, total: int, ended: bool) -> None:
    if ended and total:
        print(f"{stage}: {byte_size(total)}", file=sys.stderr)
