"""Runs jobs as Prefect tasks: the largest first, a few at a time, until one fails."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any, TypeVar
from uuid import UUID

from prefect import Task, get_client, get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.exceptions import PrefectException
from prefect.futures import PrefectFuture, as_completed
from prefect.states import Crashed

from tokenmill import progress
from tokenmill.errors import TokenmillError
from tokenmill.jobs.job import Job, share_out
from tokenmill.jobs.runner import Jobs, JobTask, Runner, name_of
from tokenmill.store.store import Store, blobs_in
from tokenmill.tasks.pools import Executor, WorkerPool, open_pool
from tokenmill.tasks.progress import ProgressMeter, TaskProgress
from tokenmill.tasks.states import RunStopped

R = TypeVar("R")

_MOST_DEATHS_IN_A_ROW = 3
_MOST_EDGES_INTO_A_TASK = 50
_FOLLOWERS_KEPT_BACK = 2  # This many for each worker.


class PrefectRunner(Runner):
    """Its pool opens with the first task, so a build with nothing to do never starts one."""

    def __init__(self, store: Store, executor: Executor, meter: ProgressMeter) -> None:
        super().__init__(store, executor.workers or 1)
        self._executor, self._meter = executor, meter
        self._pool: WorkerPool | None = None
        self._pool_stack, self._stopped = ExitStack(), threading.Event()
        self._writers: dict[str, UUID] = {}  # This has the task run that wrote each blob.
        self._followers: dict[str, tuple[Callable[[Any, Any], Jobs], JobTask]] = {}
        # Jobs that start early may outlast the call in which they did, so these are kept here.
        self._running: dict[PrefectFuture[list[Any]], Jobs] = {}
        self._results: dict[str, Any] = {}

    def close(self, error: BaseException | None = None) -> None:
        """Closes the pool. Given an error, it does not wait for the tasks that are running."""
        running, self._running, self._pool = self._running, {}, None
        self._stopped.set()
        self._pool_stack.__exit__(type(error) if error else None, error, None)
        self._stopped = threading.Event()
        if running and self._executor.kind != "threads":
            _mark_crashed(future.task_run_id for future in running)

    def restart(self) -> None:
        super().restart()
        self._results.clear()

    def follow_with(self, stage: str, plan: Callable[[Any, Any], Jobs], task: JobTask) -> None:
        self._followers[stage] = plan, task

    def execute(self, jobs: Sequence[Job[R]], task: JobTask | None) -> list[R]:
        assert task
        unfinished = {name_of(job): job for job in jobs}
        deaths, stage = 0, jobs[0].stage
        with self._meter.stage(stage, sum(job.input_bytes() for job in jobs), len(jobs)):
            for name in unfinished.keys() & self._results.keys():
                self._meter.advance(unfinished.pop(name).input_bytes())
            while unfinished:
                unfinished_before = len(unfinished)
                try:
                    self._run(task, unfinished)
                except BaseException as error:
                    self.close(error)
                    if not _is_worker_death(error):
                        raise
                    deaths = 1 if len(unfinished) < unfinished_before else deaths + 1
                    if deaths == _MOST_DEATHS_IN_A_ROW:
                        raise TokenmillError(
                            f"Workers keep dying in the {stage} stage, most likely for lack of "
                            "memory. Use fewer workers; finished work is reused."
                        ) from None
                    get_run_logger().warning("A worker died. Its unfinished tasks are run again.")
        return [self._results.pop(name_of(job)) for job in jobs]

    def _run(self, task: JobTask, unfinished: dict[str, Job[Any]]) -> None:
        """Runs jobs until `unfinished` is empty, and their followers as workers are free."""
        pool = self._pool = self._pool or self._pool_stack.enter_context(open_pool(self._executor))
        started = {name_of(job) for jobs in self._running.values() for job in jobs}
        to_start = [job for name, job in unfinished.items() if name not in started]
        waiting = deque(share_out(to_start, pool.most_submitted))
        followers: deque[tuple[JobTask, Jobs]] = deque()
        reporters: dict[PrefectFuture[list[Any]], TaskProgress] = {}
        while unfinished:
            while (waiting or followers) and len(self._running) < pool.most_submitted:
                # Some followers are kept back, to fill the workers that the last jobs leave idle.
                if waiting and len(followers) <= _FOLLOWERS_KEPT_BACK * pool.most_submitted:
                    jobs = waiting.popleft()
                    reporter = TaskProgress(self._meter, sum(job.input_bytes() for job in jobs))
                    reporters[self._submit(pool, task, jobs, reporter)] = reporter
                else:
                    self._submit(pool, *followers.popleft(), TaskProgress(self._meter, 0))
            with closing(as_completed(list(self._running))) as finished:
                for future in itertools.islice(finished, pool.refill_after if waiting else 1):
                    done = self._running[future]
                    followers.extend(self._collect(future))
                    size = sum(
                        job.input_bytes() for job in done if unfinished.pop(name_of(job), None)
                    )
                    reporters.pop(future, TaskProgress(self._meter, size)).advance(size)

    def _collect(self, future: PrefectFuture[list[Any]]) -> list[tuple[JobTask, Jobs]]:
        """Keeps a finished task's results, and returns the task that may now follow it."""
        results = future.result()
        jobs = self._running.pop(future)
        self._results.update(zip(map(name_of, jobs), results, strict=True))
        self._writers |= {blob.path: future.task_run_id for blob in blobs_in(results)}
        if jobs[0].stage not in self._followers:
            return []
        plan, task = self._followers[jobs[0].stage]
        following = [job for pair in zip(jobs, results, strict=True) for job in plan(*pair)]
        return [(task, following)] if following else []

    def _submit(
        self, pool: WorkerPool, task: JobTask, jobs: Jobs, reporter: TaskProgress
    ) -> PrefectFuture[list[Any]]:
        assert isinstance(task, Task)
        stopped = self._stopped

        def on_progress(size: int) -> None:
            if stopped.is_set():
                raise RunStopped("The run was stopped.")
            if size:
                reporter.advance(size)

        paths = (path for job in jobs for path in job.input_paths())
        upstream = {self._writers[path] for path in paths if path in self._writers}
        shown = itertools.islice(upstream, _MOST_EDGES_INTO_A_TASK)
        edges: Any = {"jobs": {TaskRunResult(id=task_run) for task_run in shown}}
        # A thread inherits the watcher. A process reports only its end.
        with progress.watched(on_progress):
            parameters = {"jobs": list(jobs), "store": self.store}
            future: PrefectFuture[list[Any]] = pool.runner.submit(task, parameters, None, edges)
        self._running[future] = jobs
        return future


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
