"""Opens Prefect's task runner for an executor: threads, processes or a Dask cluster."""

import contextvars
import functools
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import psutil
from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner, ThreadPoolTaskRunner

from tokenmill.display import quoted
from tokenmill.errors import StorageError, UsageError
from tokenmill.parallel import available_cores, memory_limit
from tokenmill.storage import access, urls

_WORKER_MEMORY = 512 << 20
# Jobs hold the GIL for an eighth of their time, and Prefect needs it too. So threads fill about
# this many cores.
_MAX_THREADS = 6
_DASK_SECONDS = 60


class Executor(NamedTuple):
    """Where tasks run."""

    kind: str  # This is threads, processes, or the address of a Dask scheduler.
    workers: int | None  # With None, a Dask cluster is kept full.


class WorkerPool(NamedTuple):
    runner: TaskRunner[Any]
    max_submitted: int
    refill_after: int = 1  # More tasks are submitted once this many have finished.


def choose_executor(executor: str, workers: int | None) -> Executor:
    """Checks a run's `executor` and `workers`, and fills in their defaults."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"workers must be a whole number, at least 1. It is {workers!r}.")
    if executor == "auto":
        executor = "threads" if (workers or _default_workers()) <= _MAX_THREADS else "processes"
    if urls.scheme(str(executor)) in ("tcp", "tls"):
        access.require("EXECUTORS", executor)
        return Executor(executor, workers)
    if executor not in ("threads", "processes"):
        raise UsageError(
            f"{quoted(str(executor))} is not an executor. Use auto, threads, processes, "
            "or a Dask scheduler's address such as tcp://scheduler:8786."
        )
    return Executor(executor, workers or _default_workers())


def fitted(executor: Executor, model_memory: int) -> Executor:
    """Returns the executor with no more processes than can each hold some models.

    Threads share one copy. On a Dask cluster, so do those of one worker.
    """
    if executor.kind != "processes" or not model_memory:
        return executor
    memory = min(memory_limit() or math.inf, psutil.virtual_memory().total)
    count = (memory - _WORKER_MEMORY) // (model_memory + _WORKER_MEMORY)
    return executor._replace(workers=max(1, min(executor.workers or 1, int(count))))


def _default_workers() -> int:
    """Gives a worker to each core, as far as the memory goes. The flow itself takes one share."""
    if (memory := memory_limit()) is None:
        return available_cores()
    return max(1, min(available_cores(), memory // _WORKER_MEMORY - 1))


@contextmanager
def open_pool(executor: Executor) -> Iterator[WorkerPool]:
    workers = executor.workers or 1
    if executor.kind == "threads":
        with ThreadPoolTaskRunner[Any](max_workers=workers) as threads:
            yield WorkerPool(threads, workers)
    elif executor.kind == "processes":
        with process_pool(workers) as processes:
            yield WorkerPool(processes, workers)
    else:
        yield from _dask_pool(executor.kind, executor.workers)


def _dask_pool(address: str, workers: int | None) -> Iterator[WorkerPool]:
    try:
        from prefect_dask.task_runners import DaskTaskRunner
    except ImportError:
        raise UsageError(
            "A Dask executor needs the extra: install tokenmill with [dask]."
        ) from None
    with DaskTaskRunner(address=address, client_kwargs={"timeout": _DASK_SECONDS / 4}) as runner:
        try:
            runner.client.wait_for_workers(1, timeout=_DASK_SECONDS)
        except OSError as error:
            raise StorageError(
                f"Cannot use the Dask cluster at {address}: {error}. "
                "Check the address, and that the scheduler has workers."
            ) from None
        threads = sum(runner.client.nthreads().values())
        # Waiting costs a callback on every submitted task, so a whole cluster is refilled in bulk.
        yield WorkerPool(runner, workers) if workers else WorkerPool(runner, 2 * threads, threads)


_SECONDS_BETWEEN_CHECKS = 1.0


@contextmanager
def process_pool(workers: int) -> Iterator[ProcessPoolTaskRunner]:
    """Starts processes that hold one end of a pipe, and exit when the flow's end closes."""
    children_end, flow_end = multiprocessing.Pipe(duplex=False)
    runner = ProcessPoolTaskRunner(workers, initializer=_exit_when_closed, initargs=(children_end,))
    _forward_to_this_server(runner)
    with children_end, flow_end, runner:
        _outlast_dead_workers(runner)
        try:
            yield runner
        except BaseException:
            flow_end.close()
            raise


def _forward_to_this_server(runner: Any) -> None:
    """Gives this flow's settings to the thread that passes on the workers' logs and events.

    Without them it starts a server of its own, which has no password and outlives the build.
    """
    forward = runner._forward_subprocess_messages
    runner._forward_subprocess_messages = functools.partial(contextvars.copy_context().run, forward)


def _exit_when_closed(pipe: Connection) -> None:
    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The flow handles Ctrl-C.
    threading.Thread(target=watch, daemon=True).start()


def _outlast_dead_workers(runner: Any) -> None:
    """Guards against a worker that dies while it writes to one of the pool's two shared queues.

    Its lock is then never released, and its message never ends. Neither Prefect nor the standard
    library has a public way to deal with that.
    """
    # The flow's last message on the queue of logs would wait for the lock, and so would its exit.
    runner._subprocess_message_queue.cancel_join_thread()
    executor = runner._executor
    workers, results = executor._processes, executor._result_queue

    def watch_results() -> None:
        # The standard library notices a death at once, unless it is reading half of a result.
        had_death = False
        while runner._executor is executor and not had_death:
            had_death = any(worker.exitcode is not None for worker in list(workers.values()))
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        if had_death:
            for worker in list(workers.values()):
                worker.kill()
            results._writer.close()  # With no writer left, that read fails, and the pool breaks.

    threading.Thread(target=watch_results, daemon=True).start()
