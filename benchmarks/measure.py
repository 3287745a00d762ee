"""Times commands in processes of their own, and prints tables."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Run(NamedTuple):
    seconds: float
    peak: int  # resident bytes of the process and its children, sampled ten times a second
    result: Any  # the JSON that it printed
    cpu: float  # seconds, of the process and the children that it waited for


def run(command: Sequence[object], **options: Any) -> Run:
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        started, peak, cpu = time.perf_counter(), 0, sum(os.times()[2:4])
        process = psutil.Popen(list(map(str, command)), stdout=out, stderr=err, **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
                process.wait(0.1)
        seconds = time.perf_counter() - started
        cpu = sum(os.times()[2:4]) - cpu
        out.seek(0)
        err.seek(0)
        if process.returncode:
            sys.exit(f"{command} failed:\n{err.read().decode()[-3000:]}")
        _, brace, rest = (b"\n" + out.read()).partition(b"\n{")  # some peers print more before it
        return Run(seconds, peak, json.loads(brace + rest) if brace else None, cpu)


def contender(name: str, *arguments: object, python: str = sys.executable) -> Run:
    """Runs a function of contenders.py. A peer may have packages of its own in the environment."""
    own = {"tokenizers_1": "tokenizers-1", "train_gigabpe": "gigabpe"}.get(name)
    environment = os.environ | ({"PYTHONPATH": f"{sys.prefix}/{own}"} if own else {})
    script = Path(__file__).with_name("contenders.py")
    return run([python, script, name, *arguments], env=environment)


def medians(measures: Mapping[str, Callable[[], Run]], repeats: int) -> dict[str, Run]:
    """For each, the run with the median time. They take turns, so that they share the machine's
    moods. One that takes over a minute is not repeated."""
    runs: dict[str, list[Run]] = {name: [] for name in measures}
    for _ in range(repeats):
        for name, done in runs.items():
            if not done or done[0].seconds < 60:
                done.append(measures[name]())
    return {
        name: sorted(done, key=lambda one: one.seconds)[(len(done) - 1) // 2]
        for name, done in runs.items()
    }


def table(title: str, *header: str) -> None:
    print(f"\n{title}\n")
    row(*header)
    row(*["---"] * len(header))


def row(*cells: object) -> None:
    shown = (f"{cell:,.2f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(shown), "|", flush=True)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"
