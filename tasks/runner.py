"""Runs jobs as Prefect tasks: the largest first, a few at a time, until one fails."""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.exceptions import PrefectException
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Crashed

from tokenmill import progress
from tokenmill.corpus.job import Job, share_out
from tokenmill.corpus.runner import Runner, name_of
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.errors import TokenmillError
from tokenmill.tasks.pools import Executor, WorkerPool, fitted, open_pool
from tokenmill.tasks.progress import ProgressMeter, TaskProgress
from tokenmill.tasks.stages import RunStopped, task_for

R = TypeVar("R")

_MAX_DEATHS_IN_A_ROW = 3
_MAX_EDGES_INTO_A_TASK = 50


class PrefectRunner(Runner):
    """Its pool opens with the first task, so a build with nothing to do never starts one."""

    def __init__(self, store: Store, executor: Executor, meter: ProgressMeter) -> None:
        super().__init__(store, executor.workers or 1)
        self._asked, self._executor, self._meter = executor, executor, meter
        self._pool: WorkerPool | None = None
        self._pool_stack, self._stopped = ExitStack(), threading.Event()
        self._writers: dict[str, UUID] = {}  # Has the task run that wrote each blob.
        self._running: dict[PrefectFuture[list[Any]], Sequence[Job[Any]]] = {}

    def close(self, error: BaseException | None = None) -> None:
        """Closes the pool. Given an error, it does not wait for the tasks that are running."""
        running, self._running, self._pool = self._running, {}, None
        self._stopped.set()
        self._pool_stack.__exit__(type(error) if error else None, error, None)
        self._stopped = threading.Event()
        if running and self._executor.kind != "threads":
            _mark_crashed(future.task_run_id for future in running)

    def end_stage(self, name: str, outcome: str) -> None:
        found = self.statistics[name]
        is_reused = found.reused and not found.ran
        self._meter.end_stage(name, f"{outcome} (reused)" if is_reused else outcome, found.seconds)

    def execute(self, jobs: Sequence[Job[R]]) -> list[R]:
        results: dict[str, R] = {}
        deaths, stage = 0, jobs[0].stage
        self._resize(fitted(self._asked, max(job.model_memory() for job in jobs)))
        self._meter.start_round(stage, jobs[0].activity, sum(map(_weight, jobs)))
        while unfinished := [job for job in jobs if name_of(job) not in results]:
            try:
                self._run(unfinished, results)
            except BaseException as error:
                self.close(error)
                if not _is_worker_death(error):
                    raise
                deaths = 1 if len(results) > len(jobs) - len(unfinished) else deaths + 1
                if deaths == _MAX_DEATHS_IN_A_ROW:
                    raise TokenmillError(
                        f"Workers keep dying in the {stage} stage, most likely for lack of "
                        "memory. Use fewer workers; finished work is reused."
                    ) from None
                get_run_logger().warning("A worker died. Its unfinished tasks are run again.")
        return [results[name_of(job)] for job in jobs]

    def _resize(self, executor: Executor) -> None:
        if executor != self._executor:
            self.close()
            self._executor = executor

    def _run(self, jobs: Sequence[Job[R]], results: dict[str, R]) -> None:
        """Runs jobs, and puts each result into `results` as soon as it comes."""
        pool = self._pool = self._pool or self._pool_stack.enter_context(open_pool(self._executor))
        waiting = deque(share_out(jobs, pool.max_submitted))
        reporters: dict[PrefectFuture[list[Any]], TaskProgress] = {}
        while waiting or self._running:
            while waiting and len(self._running) < pool.max_submitted:
                reporter = TaskProgress(self._meter, sum(map(_weight, waiting[0])))
                reporters[self._submit(pool, waiting.popleft(), reporter)] = reporter
            with closing(as_completed(list(self._running))) as finished:
                for future in itertools.islice(finished, pool.refill_after if waiting else 1):
                    found = future.result()
                    results.update(zip(map(name_of, self._running.pop(future)), found, strict=True))
                    self._writers |= {blob.path: future.task_run_id for blob in blobs_in(found)}
                    reporters.pop(future).finish()

    def _submit(
        self, pool: WorkerPool, jobs: Sequence[Job[Any]], reporter: TaskProgress
    ) -> PrefectFuture[list[Any]]:
        task = task_for(jobs[0])
        stopped = self._stopped

        def on_progress(size: int) -> None:
            if stopped.is_set():
                raise RunStopped("The run was stopped.")
            if size:
                reporter.advance(size)

        paths = (path for job in jobs for path in job.input_paths())
        upstream = {self._writers[path] for path in paths if path in self._writers}
        shown = itertools.islice(upstream, _MAX_EDGES_INTO_A_TASK)
        edges: Any = {"jobs": {TaskRunResult(id=task_run) for task_run in shown}}
        # A thread inherits the watcher. A process reports only its end.
        with progress.watched(on_progress):
            parameters = {"jobs": list(jobs), "store": self.store}
            future: PrefectFuture[list[Any]] = pool.runner.submit(task, parameters, None, edges)
        self._running[future] = jobs
        return future


def _weight(job: Job[Any]) -> int:
    return max(1, job.input_bytes())


def _is_worker_death(error: BaseException) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


def _mark_crashed(task_runs: Iterable[UUID]) -> None:
    """Ends the task runs whose processes are gone, which would be shown as running for ever."""
    with get_client(sync_client=True) as client:
        for run in task_runs:
            with suppress(PrefectException):
                state = client.read_task_run(run).state
                if not (state and state.is_final()):
                    client.set_task_run_state(run, Crashed(message="Its worker ended."), force=True)
