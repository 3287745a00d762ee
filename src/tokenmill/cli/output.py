"""Writes results to standard output and progress to standard error, with no control characters."""

import json
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from tokenmill.display import printable, redact
from tokenmill.progress import ProgressDisplay, StageProgress

if TYPE_CHECKING:
    from tokenmill.dataset.manifest import Manifest


_SECONDS_BETWEEN_LINES = 60


def say(line: str = "") -> None:
    """Prints one line, without control characters. A location must come redacted."""
    print(printable(line).replace("\n", r"\n"), flush=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"Warning: {printable(warning)}", file=sys.stderr)


def say_json(value: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(value), indent=2))


def plain(value: Any) -> Any:
    """Returns a value as JSON can hold it. That has no NaN, and no times."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, bytes):
        return value.hex()
    is_plain = value is None or isinstance(value, int | str)
    return value if is_plain else getattr(value, "isoformat", value.__str__)()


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
    from tokenmill.dataset import summary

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
    """Gives each stage one line on standard error, which has a bar if that is a terminal."""
    if not sys.stderr.isatty():
        yield _ProgressLog()
        return
    from rich import progress as rich
    from rich.console import Console
    from rich.table import Column

    columns = (
        rich.TextColumn("{task.description:<8}"),
        rich.BarColumn(16),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.fields[time]:>12}"),
        rich.TextColumn(
            "{task.fields[text]}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        ),
    )
    console = Console(stderr=True)
    with rich.Progress(*columns, console=console, redirect_stdout=False, expand=True) as bars:
        waiting = bars.add_task("starting", total=None, time="", text="")
        lines: dict[str, rich.TaskID] = {}

        def display(now: StageProgress) -> None:
            bars.update(waiting, visible=False)
            if now.stage not in lines:
                lines[now.stage] = bars.add_task(now.stage, total=1, time="", text="")
            bars.update(lines[now.stage], completed=now.share, time=now.time(), text=now.text)

        yield display
        bars.update(waiting, visible=False)


class _ProgressLog:
    """Prints a stage's line when it ends and, if it takes long, now and then before."""

    def __init__(self) -> None:
        self._printed_at = time.monotonic()

    def __call__(self, now: StageProgress) -> None:
        if now.is_done or time.monotonic() - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = time.monotonic()
            print(printable(now.line()), file=sys.stderr, flush=True)
