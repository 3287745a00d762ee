"""Runs jobs on this machine: in threads, or in processes where the GIL would idle the cores."""

import math
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

import psutil

from tokenmill import progress
from tokenmill.parallel import available_cores, memory_limit
from tokenmill.pipeline.executors.pool import MAX_DEATHS, Batch, Jobs

_WORKER_MEMORY = 512 << 20
_MAX_THREADS = 6  # Most jobs hold the GIL for an eighth of their time, and Prefect needs it too.
_WORTH_A_PROCESS = 2 << 20  # Jobs with less input than this end before a process has started.
_WORKER = "tokenmill.pipeline.executors.worker"


def default_workers() -> int:
    """Gives a worker to each core, as far as the memory goes. The flow itself takes one share."""
    if (memory := memory_limit()) is None:
        return available_cores()
    return max(1, min(available_cores(), memory // _WORKER_MEMORY - 1))


class _WorkerDied(Exception):
    pass


class _Process:
    """A worker with a pipe of its own, so that its death can leave nothing shared half written.

    `multiprocessing` would import the caller's script again, and its pools hang on such a death.
    """

    def __init__(self) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                process_group=0,  # The flow handles Ctrl-C.
            )

    def run(self, batch: Batch) -> list[Any] | Exception:
        try:
            self._pipe.send(batch)
            while isinstance(message := self._pipe.recv(), int):
                progress.advance(message)
        except (EOFError, OSError):
            raise _WorkerDied from None
        outcome: list[Any] | Exception = message
        return outcome

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class LocalPool:
    def __init__(self, kind: str, workers: int, warn: Callable[[str], None]) -> None:
        self._kind, self._workers, self._warn = kind, workers, warn
        self._threads, self._lock = ThreadPoolExecutor(workers), threading.Lock()
        self._processes: list[_Process] = []
        self._idle: list[_Process] = []
        self._uses_processes = self._is_closed = False

    def start_round(self, jobs: Jobs) -> int:
        self._uses_processes = self._wants_processes(jobs)
        models = max(job.model_memory() for job in jobs)
        if not (self._uses_processes and models):  # Threads share one copy of a model.
            return self._workers + 1  # The next batch waits, so no worker waits for Prefect.
        memory = min(memory_limit() or math.inf, psutil.virtual_memory().total)
        count = (memory - _WORKER_MEMORY) // (models + _WORKER_MEMORY)
        return max(1, min(self._workers, int(count)))

    def _wants_processes(self, jobs: Jobs) -> bool:
        if self._kind != "auto":
            return self._kind == "processes"
        if min(self._workers, len(jobs)) == 1:
            return False
        size = sum(job.input_bytes() for job in jobs if job.holds_gil())
        return min(self._workers, len(jobs)) > _MAX_THREADS or size >= _WORTH_A_PROCESS

    def submit(self, batch: Batch) -> Future[list[Any]]:
        run = self._run_in_process if self._uses_processes else Batch.run
        return self._threads.submit(copy_context().run, run, batch)

    def _run_in_process(self, batch: Batch) -> list[Any]:
        for deaths in range(MAX_DEATHS):
            process = self._take_process()
            if deaths:
                self._warn("A worker died. Its unfinished jobs are run again.")
            try:
                outcome = process.run(batch)
            except BaseException as error:
                process.kill()
                if not isinstance(error, _WorkerDied):
                    raise
            else:
                self._idle.append(process)
                if isinstance(outcome, Exception):
                    raise outcome
                return outcome
        raise batch.deadly()

    def _take_process(self) -> _Process:
        """Prefers the one that was used last, which has the models."""
        with self._lock:
            if self._is_closed:
                raise CancelledError
            if self._idle:
                return self._idle.pop()
            self._processes.append(process := _Process())
            return process

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        for process in self._processes:
            process.kill()
        self._threads.shutdown(cancel_futures=True)
