"""Runs a stage's jobs as Prefect tasks: largest first, a few at a time, until one fails."""

import queue
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, suppress
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.exceptions import PrefectException
from prefect.futures import PrefectFuture
from prefect.states import Crashed

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.stages.jobs import Job
from tokenmill.tasks.jobs import Stopped, stage_task
from tokenmill.tasks.meter import Meter
from tokenmill.tasks.pools import Pool, open_pool

_MOST_DEATHS = 3  # in a row, with no task finished in between
_MOST_EDGES = 50  # into one task, in the UI's graph


class TaskExecutor(ExitStack):
    """The pool opens with the first job, so a build with nothing to do never starts one."""

    def __init__(self, executor: str, workers: int, meter: Meter) -> None:
        super().__init__()
        self._settings, self._meter = (executor, workers), meter
        self._pool: Pool | None = None
        self._task_runs: dict[str, UUID] = {}  # by receipt

    def __call__(self, stage: str, store: str, jobs: Sequence[Job[Any]]) -> list[Any]:
        results: dict[int, Any] = {}
        deaths = 0
        with self._meter.stage(stage, [job.size for job in jobs]):
            while len(results) < len(jobs):
                done = len(results)
                try:
                    self._drain(stage, store, jobs, results)
                except Exception as error:
                    if not _is_death(error):
                        raise
                    deaths = 1 if len(results) > done else deaths + 1
                    if deaths == _MOST_DEATHS:
                        raise TokenmillError(
                            f"Workers keep dying in the {stage} stage, most likely for lack of "
                            "memory. Use fewer workers; finished work is reused."
                        ) from None
                    get_run_logger().warning("A worker died. Its unfinished tasks are run again.")
        return [results[number] for number in range(len(jobs))]

    def _drain(
        self, stage: str, store: str, jobs: Sequence[Job[Any]], results: dict[int, Any]
    ) -> None:
        pool = self._pool = self._pool or self.enter_context(open_pool(*self._settings))
        waiting = deque(sorted(set(range(len(jobs))) - results.keys(), key=lambda n: -jobs[n].size))
        running: dict[int, PrefectFuture[Any]] = {}
        finished: queue.SimpleQueue[int] = queue.SimpleQueue()
        stop = threading.Event()

        def submit(number: int) -> None:
            def watch(size: int) -> None:
                if stop.is_set():
                    raise Stopped("The run was stopped.")
                self._meter.advance(number, size)

            job = jobs[number]
            earlier = [self._task_runs[need] for need in job.needs if need in self._task_runs]
            edges: Any = {"job": {TaskRunResult(id=run) for run in earlier[:_MOST_EDGES]}}
            with progress.watched(watch):  # a thread inherits this; a process reports only its end
                task = stage_task(stage, job.label)
                future = pool.runner.submit(task, {"store": store, "job": job}, dependencies=edges)
            running[number] = future
            self._task_runs[job.receipt or stage] = future.task_run_id
            future.add_done_callback(lambda _: finished.put(number))

        try:
            while waiting or running:
                while waiting and len(running) < pool.width:
                    submit(waiting.popleft())
                with suppress(queue.Empty):
                    number = finished.get(timeout=0.25)
                    results[number] = running[number].result()
                    del running[number]
                    self._meter.advance(number, jobs[number].size)
                self._meter.show()
        except BaseException as error:
            stop.set()
            self._pool = None
            self.__exit__(type(error), error, error.__traceback__)
            if self._settings[0] != "threads":
                _mark_crashed([future.task_run_id for future in running.values()])
            raise


def _is_death(error: Exception) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _mark_crashed(task_runs: list[UUID]) -> None:
    """A task whose process is gone would be shown as running for ever."""
    with get_client(sync_client=True) as client:
        for run in task_runs:
            with suppress(PrefectException):
                state = client.read_task_run(run).state
                if not (state and state.is_final()):
                    client.set_task_run_state(run, Crashed(message="Its worker ended."), force=True)
