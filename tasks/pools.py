"""Opens Prefect's task runner for an executor: threads, processes or a Dask cluster."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefect.task_runners import TaskRunner, ThreadPoolTaskRunner

from tokenmill.display import quoted
from tokenmill.errors import StorageError, UsageError
from tokenmill.machine import available_cores, memory_limit
from tokenmill.storage import access, urls
from tokenmill.tasks.processes import process_pool

_WORKER_MEMORY = 512 << 20
# Jobs hold the GIL for an eighth of their time, and Prefect needs it too. So threads fill about
# this many cores.
_MOST_THREADS = 6
_DASK_SECONDS = 60


class Executor(NamedTuple):
    """Where tasks run."""

    kind: str  # This is threads, processes, or the address of a Dask scheduler.
    workers: int | None  # With None, a Dask cluster is kept full.


class WorkerPool(NamedTuple):
    runner: TaskRunner[Any]
    most_submitted: int
    refill_after: int = 1  # More tasks are submitted once this many have finished.


def choose_executor(executor: str, workers: int | None) -> Executor:
    """Checks a run's `executor` and `workers`, and fills in their defaults."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"workers must be a whole number, at least 1. It is {workers!r}.")
    if executor == "auto":
        executor = "threads" if (workers or _default_workers()) <= _MOST_THREADS else "processes"
    if urls.scheme(str(executor)) in ("tcp", "tls"):
        access.require("EXECUTORS", executor)
        return Executor(executor, workers)
    if executor not in ("threads", "processes"):
        raise UsageError(
            f"{quoted(str(executor))} is not an executor. Use auto, threads, processes, "
            "or a Dask scheduler's address such as tcp://scheduler:8786."
        )
    return Executor(executor, workers or _default_workers())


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
