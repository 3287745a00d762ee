"""Runs jobs as Prefect tasks: the largest first, a few at a time, until one fails."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from uuid import UUID

from prefect import Task, get_client, get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.exceptions import PrefectException
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Crashed

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import JobTask, Runner
from tokenmill.store.store import Store, blobs_in
from tokenmill.tasks.pools import Executor, WorkerPool, open_pool
from tokenmill.tasks.progress import ProgressMeter
from tokenmill.tasks.states import RunStopped

R = TypeVar("R")

_MOST_DEATHS_IN_A_ROW = 3
_MOST_EDGES_INTO_A_TASK = 50


class PrefectRunner(Runner):
    """Its pool opens with the first task, so a build with nothing to do never starts one."""

    def __init__(self, store: Store, executor: Executor, meter: ProgressMeter) -> None:
        super().__init__(store, executor.workers or 1)
        self._executor, self._meter = executor, meter
        self._pool: WorkerPool | None = None
        self._pool_stack = ExitStack()
        self._writers: dict[str, UUID] = {}  # This has the task run that wrote each blob.

    def close(self, error: BaseException | None = None) -> None:
        """Closes the pool. Given an error, it does not wait for the tasks that are running."""
        self._pool = None
        self._pool_stack.__exit__(type(error) if error else None, error, None)

    def execute(self, jobs: Sequence[Job[R]], task: JobTask | None) -> list[R]:
        assert isinstance(task, Task)
        results: dict[int, R] = {}
        deaths, stage = 0, jobs[0].stage
        with self._meter.stage(stage, [job.input_bytes() for job in jobs]):
            while len(results) < len(jobs):
                finished_before = len(results)
                try:
                    self._run_unfinished(task, jobs, results)
                except Exception as error:
                    if not _is_worker_death(error):
                        raise
                    deaths = 1 if len(results) > finished_before else deaths + 1
                    if deaths == _MOST_DEATHS_IN_A_ROW:
                        raise TokenmillError(
                            f"Workers keep dying in the {stage} stage, most likely for lack of "
                            "memory. Use fewer workers; finished work is reused."
                        ) from None
                    get_run_logger().warning("A worker died. Its unfinished tasks are run again.")
        return [results[number] for number in range(len(jobs))]

    def _run_unfinished(
        self, task: Task[..., Any], jobs: Sequence[Job[R]], results: dict[int, R]
    ) -> None:
        pool = self._pool = self._pool or self._pool_stack.enter_context(open_pool(self._executor))
        unfinished = [number for number in range(len(jobs)) if number not in results]
        waiting = deque(sorted(unfinished, key=lambda number: -jobs[number].input_bytes()))
        running: dict[PrefectFuture[R], int] = {}
        stopped = threading.Event()
        try:
            while waiting or running:
                while waiting and len(running) < pool.most_submitted:
                    number = waiting.popleft()
                    running[self._submit(pool, task, jobs[number], number, stopped)] = number
                finished = as_completed(list(running))
                for future in itertools.islice(finished, pool.refill_after if waiting else None):
                    result = future.result()
                    results[number := running.pop(future)] = result
                    self._writers |= {blob.path: future.task_run_id for blob in blobs_in(result)}
                    self._meter.advance(number, jobs[number].input_bytes())
                finished.close()
        except BaseException as error:
            stopped.set()
            self.close(error)
            if self._executor.kind != "threads":
                _mark_crashed(future.task_run_id for future in running)
            raise

    def _submit(
        self,
        pool: WorkerPool,
        task: Task[..., Any],
        job: Job[R],
        number: int,
        stopped: threading.Event,
    ) -> PrefectFuture[R]:
        def on_progress(size: int) -> None:
            if stopped.is_set():
                raise RunStopped("The run was stopped.")
            if size:
                self._meter.advance(number, size)

        upstream = {self._writers[path] for path in job.input_paths() if path in self._writers}
        shown = itertools.islice(upstream, _MOST_EDGES_INTO_A_TASK)
        edges: Any = {"job": {TaskRunResult(id=task_run) for task_run in shown}}
        # A thread inherits the watcher. A process reports only its end.
        with progress.watched(on_progress):
            parameters = {"job": job, "store": self.store}
            future: PrefectFuture[R] = pool.runner.submit(task, parameters, dependencies=edges)
        return future


def _is_worker_death(error: Exception) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _mark_crashed(task_runs: Iterable[UUID]) -> None:
    """Ends the task runs whose processes are gone, which would be shown as running for ever."""
    with get_client(sync_client=True) as client:
        for run in task_runs:
            with suppress(PrefectException):
                state = client.read_task_run(run).state
                if not (state and state.is_final()):
                    client.set_task_run_state(run, Crashed(message="Its worker ended."), force=True)
