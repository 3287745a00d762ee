"""Shows a build in a notebook, as progress bars and then a summary, in place of Prefect's log."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from tokenmill.display import byte_size, redact
from tokenmill.loader.notebook import as_text, summary_html
from tokenmill.pipeline.result import BuildResult
from tokenmill.store.datasets import locate, read_manifest, version_url

_SECONDS_BETWEEN_UPDATES = 0.2
_HEADLINES = {"published": "Published", "unchanged": "Nothing new in", "held": "Held:"}


@contextmanager
def without_prefect_log() -> Iterator[None]:
    """Keeps Prefect's log out of the cell. The server still gets it."""
    from prefect.logging.handlers import PrefectConsoleHandler

    import_module("prefect.main")  # Its first import makes the handlers, and sets their levels.
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {h for logger in loggers for h in getattr(logger, "handlers", ())}
    levels = {h: h.level for h in handlers if isinstance(h, PrefectConsoleHandler)}
    for handler in levels:
        handler.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)


class NotebookDisplay:
    """One output of a cell, which is drawn anew as the build goes on. It needs no widgets."""

    def __init__(self) -> None:
        self._stages: dict[str, tuple[int, int]] = {}
        self._earlier: dict[str, int] = {}  # A stage may run in several rounds, whose bytes add up.
        self._drawn_at = 0.0
        display: Any = sys.modules["IPython.display"].display
        self._output = display({"text/plain": "Starting"}, raw=True, display_id=True)

    def __call__(self, stage: str, done: int, total: int, ended: bool) -> None:
        earlier = self._earlier.get(stage, 0)
        self._stages[stage] = earlier + (total if ended else done), earlier + total
        if ended:
            self._earlier[stage] = earlier + total
        if ended or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_UPDATES:
            self._draw(f"{stage}: {byte_size(earlier + done)}", "")

    def _draw(self, plain: str, below: str) -> None:
        self._drawn_at = time.monotonic()
        bars = "".join(
            f'<div><progress value="{done if total else 1}" max="{total or 1}"></progress> '
            f"{stage}{f', {byte_size(total)}' if total else ''}</div>"
            for stage, (done, total) in self._stages.items()
        )
        self._output.update({"text/plain": plain, "text/html": bars + below}, raw=True)

    def show_result(self, result: BuildResult) -> None:
        manifest = read_manifest(version_url(locate(result.manifest)[0], result.version))
        headline = f"{_HEADLINES[result.status]} {manifest.name}, version {result.version[:12]}"
        notes = [
            *(f"Warning: {text}" for text in result.warnings),
            f"Report: {redact(result.report)}",
        ]
        paragraphs = "".join(f"<p>{as_text(note)}</p>" for note in notes)
        self._draw(
            headline, f"<p><b>{as_text(headline)}</b></p>{summary_html(manifest)}{paragraphs}"
        )
