"""Shows each stage's progress: in the Prefect UI, and to whoever started the run."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from tokenmill.display import byte_size, counted
from tokenmill.progress import ProgressDisplay
from tokenmill.tasks.artifact_order import create_in_order

_SECONDS_BETWEEN_ARTIFACTS = 3.0


class ProgressMeter:
    """Counts the bytes that the jobs of one stage have done. Any thread may advance it.

    Artifacts are written in the background, so that a busy server holds up no job.
    """

    def __init__(self, display: ProgressDisplay | None) -> None:
        self._display = display
        self._flow_context = copy_context()  # An artifact made in a task would belong to the task.
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._artifacts: dict[str, Any] = {}  # This has each stage's artifact id.
        self._stage, self._artifact_time = "", 0.0
        self._done = self._total = 0

    @contextmanager
    def stage(self, stage: str, total_bytes: int, jobs: int) -> Iterator[None]:
        self._stage, self._artifact_time = stage, time.monotonic()
        self._done, self._total = 0, total_bytes
        get_run_logger().info("%s: %s, %s", stage, counted(jobs, "job"), byte_size(self._total))
        self._show(ended=False)
        yield
        self._show(ended=True)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done = min(self._total, self._done + size)
            self._show(ended=False)

    def close(self) -> None:
        """Waits for the artifacts, and warns if one could not be written."""
        self._writer.shutdown()
        if error := next(filter(None, (write.exception() for write in self._writes)), None):
            get_run_logger().warning("The progress could not be shown: %s", error)

    def _show(self, ended: bool) -> None:
        if self._display:
            self._display(self._stage, self._done, self._total, ended)
        if ended or time.monotonic() - self._artifact_time > _SECONDS_BETWEEN_ARTIFACTS:
            self._artifact_time = time.monotonic()
            percent = 100.0 if ended else round(100 * self._done / max(1, self._total), 1)
            if ended or not self._writes or self._writes[-1].done():
                write = partial(self._write_artifact, self._stage, percent)
                self._writes.append(self._writer.submit(self._flow_context.run, write))

    def _write_artifact(self, stage: str, percent: float) -> None:
        if stage in self._artifacts:
            update_progress_artifact(self._artifacts[stage], percent, stage)
        else:
            self._artifacts[stage] = create_in_order(
                lambda: create_progress_artifact(percent, description=stage)
            )


class TaskProgress:
    """Passes one task's progress on to the meter, up to the size that was planned for it."""

    def __init__(self, meter: ProgressMeter, size: int) -> None:
        self._meter, self._left = meter, size

    def advance(self, size: int) -> None:
        if size := min(size, self._left):
            self._left -= size
            self._meter.advance(size)
