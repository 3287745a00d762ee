"""Runs jobs as Prefect tasks: the largest first, a few at a time, until one fails.

A task runs in the flow's process. It hands its batches of jobs to the executor, and waits.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, as_completed
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Any, TypeVar
from uuid import UUID

from prefect import get_run_logger
from prefect.client.schemas.objects import TaskRunResult
from prefect.futures import PrefectFuture
from prefect.task_runners import ThreadPoolTaskRunner

from tokenmill import progress
from tokenmill.corpus.job import Job, share_out
from tokenmill.corpus.runner import Runner, name_of
from tokenmill.corpus.store import Store, blobs_in
from tokenmill.pipeline.executors import Executor
from tokenmill.pipeline.executors.pool import Batch, Pool
from tokenmill.tasks.progress import ProgressMeter, TaskProgress
from tokenmill.tasks.stages import RunStopped, task_for

R = TypeVar("R")

_MAX_TASKS_IN_A_ROUND = 128  # Prefect's cost then stays the same, however large the corpus.
_MAX_EDGES_INTO_A_TASK = 50
_MAX_WRITERS = 50_000


class _Round:
    """The jobs of one `execute`, and their results so far.

    Attributes:
        events: Gets None for each batch that has ended, and the future of each task.
    """

    def __init__(self, pool: Pool, store: Store, meter: ProgressMeter) -> None:
        self._pool, self._store, self._meter = pool, store, meter
        self.results: dict[str, Any] = {}
        self.events = SimpleQueue[PrefectFuture[None] | None]()
        self.stopped = threading.Event()

    def submit(self, jobs: Sequence[Job[Any]]) -> Future[list[Any]]:
        reporter = TaskProgress(self._meter, _weight(jobs))

        def on_progress(size: int) -> None:
            if self.stopped.is_set():
                raise RunStopped
            reporter.advance(size)

        on_progress(0)
        with progress.watched(on_progress):
            future = self._pool.submit(Batch(jobs, self._store))
        future.add_done_callback(lambda _: reporter.finish())
        return future


class Assignment:
    """The batches of one task. If the task is retried, only the unfinished ones run again."""

    def __init__(self, round_: _Round, batches: list[list[Job[Any]]]) -> None:
        self._round, self.batches = round_, batches
        self.jobs = list(itertools.chain.from_iterable(batches))
        self._running: dict[Future[list[Any]], list[Job[Any]]] = {}
        self._to_submit = deque(batches)

    def run(self) -> None:
        try:
            while self._to_submit:
                jobs = self._to_submit.popleft()
                self._running[self._round.submit(jobs)] = jobs
            for future in as_completed(list(self._running)):
                jobs = self._running.pop(future)
                if future.exception():
                    self._to_submit.append(jobs)
                self._round.results.update(zip(map(name_of, jobs), future.result(), strict=True))
                self._round.events.put(None)
        except BaseException:
            if self._round.stopped.is_set():
                raise RunStopped from None
            raise


class PrefectRunner(Runner):
    """Its pool opens with the first task, so a build with nothing to do never starts one."""

    def __init__(self, store: Store, executor: Executor, meter: ProgressMeter) -> None:
        super().__init__(store, executor.workers or 1)
        self._executor, self._meter, self._stack = executor, meter, ExitStack()
        self._open: tuple[ThreadPoolTaskRunner[Any], Pool] | None = None
        self._writers: dict[str, UUID] = {}  # The task run that wrote each of the latest blobs.

    def close(self) -> None:
        self._open = None
        self._stack.close()

    def end_stage(self, name: str, outcome: str) -> None:
        found = self.statistics[name]
        is_reused = found.reused and not found.ran
        self._meter.end_stage(name, f"{outcome} (reused)" if is_reused else outcome, found.seconds)

    def execute(self, jobs: Sequence[Job[R]]) -> list[R]:
        self._meter.start_round(jobs[0].stage, jobs[0].activity, _weight(jobs))
        if not self._open:  # The pool closes first, which ends the tasks that wait for it.
            self._open = (
                self._stack.enter_context(ThreadPoolTaskRunner[Any](_MAX_TASKS_IN_A_ROUND)),
                self._stack.enter_context(self._executor.open(get_run_logger().warning)),
            )
        tasks, pool = self._open
        round_ = _Round(pool, self.store, self._meter)
        try:
            self._run(tasks, round_, jobs, pool.start_round(jobs))
        except BaseException:
            round_.stopped.set()
            self.close()
            raise
        return [round_.results[name_of(job)] for job in jobs]

    def _run(
        self, tasks: ThreadPoolTaskRunner[Any], round_: _Round, jobs: Sequence[Job[Any]], room: int
    ) -> None:
        batches = share_out(jobs, room)
        size = min(room, -(-len(batches) // _MAX_TASKS_IN_A_ROUND))
        starts = range(0, len(batches), size)
        waiting = deque(Assignment(round_, batches[start : start + size]) for start in starts)
        running: dict[PrefectFuture[None], Assignment] = {}
        while waiting or running:
            while waiting and len(waiting[0].batches) <= room:
                room -= len((work := waiting.popleft()).batches)
                future = tasks.submit(
                    task_for(work.jobs[0]), {"jobs": work}, None, self._edges(work)
                )
                running[future] = work
                future.add_done_callback(round_.events.put)
            if (ended := round_.events.get()) is None:
                room += 1
            else:
                ended.result()
                results = (round_.results[name_of(job)] for job in running.pop(ended).jobs)
                self._note_writer(ended.task_run_id, results)

    def _edges(self, work: Assignment) -> Any:
        jobs = work.jobs[:_MAX_EDGES_INTO_A_TASK]
        paths = (path for job in jobs for path in job.input_paths())
        upstream = {self._writers[path] for path in paths if path in self._writers}
        shown = itertools.islice(upstream, _MAX_EDGES_INTO_A_TASK)
        return {"jobs": {TaskRunResult(id=task_run) for task_run in shown}}

    def _note_writer(self, task_run: UUID, results: Iterable[Any]) -> None:
        """A graph with more edges than these give could not be read anyway."""
        if len(self._writers) > _MAX_WRITERS:
            self._writers.clear()
        first = list(itertools.islice(results, _MAX_EDGES_INTO_A_TASK))
        self._writers |= {blob.path: task_run for blob in blobs_in(first)}


def _weight(jobs: Sequence[Job[Any]]) -> int:
    return sum(max(1, job.input_bytes()) for job in jobs)
