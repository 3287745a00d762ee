"""Shows each stage's progress: in the Prefect UI and its log, and to whoever started the run."""

import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any

from prefect import get_run_logger
from prefect.artifacts import create_progress_artifact, update_progress_artifact

from tokenmill.progress import ProgressDisplay, StageProgress

_SECONDS_BETWEEN_ARTIFACTS = 3.0
_SECONDS_BEFORE_AN_ESTIMATE = 1.0


class ProgressMeter:
    """Follows the round of jobs that is running. Any thread may advance it.

    Artifacts are written in the background, so that a busy server holds up no job.
    """

    def __init__(self, display: ProgressDisplay | None) -> None:
        self._display = display
        self._flow_context = copy_context()  # An artifact made in a task would belong to the task.
        self._lock = threading.Lock()
        self._writer = ThreadPoolExecutor(1)
        self._writes: list[Future[None]] = []
        self._artifacts: dict[str, Any] = {}  # Each stage's artifact id.
        self._has_worked: set[str] = set()
        self._stage = self._activity = ""
        self._started = self._artifact_time = 0.0
        self._done = self._total = 0

    def start_round(self, stage: str, activity: str, total: int) -> None:
        if stage not in self._has_worked:
            self._artifact_time = time.monotonic()
        self._has_worked.add(stage)
        self._stage, self._activity, self._started = stage, activity, time.monotonic()
        self._done, self._total = 0, total
        self.advance(0)

    def advance(self, size: int) -> None:
        with self._lock:
            self._done = min(self._total, self._done + size)
            share, seconds = self._done / self._total, time.monotonic() - self._started
            is_known = share > 0 and seconds > _SECONDS_BEFORE_AN_ESTIMATE
            left = seconds * (1 - share) / share if is_known else None
            self._show(StageProgress(self._stage, self._activity, share, left))

    def end_stage(self, stage: str, outcome: str, seconds: float) -> None:
        ended = StageProgress(stage, outcome, 1.0, seconds, is_done=True)
        get_run_logger().info("%s", ended.line())
        self._show(ended)

    def close(self) -> None:
        """Waits for the artifacts, and warns if one could not be written."""
        self._writer.shutdown()
        if error := next(filter(None, (write.exception() for write in self._writes)), None):
            get_run_logger().warning("The progress could not be shown: %s", error)

    def _show(self, progress: StageProgress) -> None:
        if self._display:
            self._display(progress)
        is_due = time.monotonic() - self._artifact_time > _SECONDS_BETWEEN_ARTIFACTS
        is_free = not self._writes or self._writes[-1].done()
        if progress.stage in self._has_worked and (progress.is_done or (is_due and is_free)):
            self._artifact_time = time.monotonic()
            write = partial(self._write_artifact, progress)
            self._writes.append(self._writer.submit(self._flow_context.run, write))

    def _write_artifact(self, progress: StageProgress) -> None:
        stage, percent = progress.stage, round(100 * progress.share, 1)
        description = stage if progress.is_done else progress.line()
        if stage in self._artifacts:
            update_progress_artifact(self._artifacts[stage], percent, description)
        else:
            self._artifacts[stage] = create_progress_artifact(percent, description=description)


class TaskProgress:
    """Passes one task's progress on to the meter, up to the size that was planned for it."""

    def __init__(self, meter: ProgressMeter, size: int) -> None:
        self._meter, self._left = meter, size

    def advance(self, size: int) -> None:
        if size := min(size, self._left):
            self._left -= size
            self._meter.advance(size)

    def finish(self) -> None:
        self.advance(self._left)
