"""Shows a build in a notebook, as progress bars and then a summary, in place of Prefect's log."""

import sys
import time
from typing import TYPE_CHECKING, Any

from tokenmill.dataset.summary import escaped, summary_html
from tokenmill.dataset.versions import locate, read_manifest, version_url
from tokenmill.display import redact
from tokenmill.progress import StageProgress

if TYPE_CHECKING:
    from tokenmill.pipeline.build import BuildResult

_SECONDS_BETWEEN_UPDATES = 0.2
_HEADLINES = {"published": "Published", "unchanged": "Nothing new in", "held": "Held:"}


class NotebookDisplay:
    """One output of a cell, which is drawn anew as the build goes on. It needs no widgets."""

    def __init__(self) -> None:
        self._stages: dict[str, StageProgress] = {}
        self._drawn_at = 0.0
        display: Any = sys.modules["IPython.display"].display
        self._output = display({"text/plain": "Starting"}, raw=True, display_id=True)

    def __call__(self, now: StageProgress) -> None:
        self._stages[now.stage] = now
        if now.is_done or time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_UPDATES:
            self._draw(now.line(), "")

    def _draw(self, plain: str, below: str) -> None:
        self._drawn_at = time.monotonic()
        bars = "".join(
            f'<div><progress value="{now.share:.3f}"></progress> {escaped(now.line())}</div>'
            for now in self._stages.values()
        )
        self._output.update({"text/plain": plain, "text/html": bars + below}, raw=True)

    def show_result(self, result: "BuildResult") -> None:
        manifest = read_manifest(version_url(locate(result.manifest)[0], result.version))
        headline = f"{_HEADLINES[result.status]} {manifest.name}, version {result.version[:12]}"
        notes = [
            *(f"Warning: {text}" for text in result.warnings),
            f"Report: {redact(result.report)}",
        ]
        paragraphs = "".join(f"<p>{escaped(note)}</p>" for note in notes)
        self._draw(
            headline, f"<p><b>{escaped(headline)}</b></p>{summary_html(manifest)}{paragraphs}"
        )
