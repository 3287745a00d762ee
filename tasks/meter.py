"""Shows each stage's progress: in the Prefect UI, and to whoever started the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from tokenmill.display import byte_size, counted

# Is told a stage, its bytes done and its bytes in all, and whether it has ended.
Display = Callable[[str, int, int, bool], None]

_UI_SECONDS = 3.0


class Meter:
    def __init__(self, display: Display | None) -> None:
        self._display = display
        self._artifacts: dict[str, Any] = {}
        self._stage, self._shown_at = "", 0.0
        self._sizes: list[int] = []
        self._done: list[int] = []

    @contextmanager
    def stage(self, stage: str, sizes: list[int]) -> Iterator[None]:
        self._stage, self._sizes, self._done = stage, sizes, [0] * len(sizes)
        self._shown_at = time.monotonic()
        get_run_logger().info(
            "%s: %s, %s", stage, counted(len(sizes), "task"), byte_size(sum(sizes))
        )
        self.show()
        yield
        self.show(ended=True)

    def advance(self, job: int, size: int) -> None:
        """Any thread may call this."""
        self._done[job] = min(self._sizes[job], self._done[job] + size)

    def show(self, ended: bool = False) -> None:
        done, total = sum(self._done), sum(self._sizes)
        if self._display:
            self._display(self._stage, done, total, ended)
        if ended or time.monotonic() - self._shown_at > _UI_SECONDS:
            self._shown_at = time.monotonic()
            percent = 100.0 if ended else round(100 * done / max(1, total), 1)
            if self._stage in self._artifacts:
                update_progress_artifact(self._artifacts[self._stage], percent, self._stage)
            else:
                self._artifacts[self._stage] = create_progress_artifact(
                    percent, description=self._stage
                )
