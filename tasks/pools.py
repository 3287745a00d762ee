"""Opens Prefect's task runner for an executor: threads, processes or a Dask cluster."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from prefect.task_runners import ProcessPoolTaskRunner, TaskRunner, ThreadPoolTaskRunner

from tokenmill.display import quoted
from tokenmill.errors import StorageError, UsageError
from tokenmill.storage import access, urls
from tokenmill.threads import available_cores

# Tasks hold the GIL for about a sixth of their work, so threads fill about this many cores.
_MOST_THREADS = 6
_DASK_SECONDS = 60


class Pool(NamedTuple):
    runner: TaskRunner[Any]
    width: int  # how many tasks to have submitted at once


def choose(executor: str, workers: int | None) -> tuple[str, int]:
    """The executor and its number of workers, checked."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"workers must be a whole number, at least 1. It is {workers!r}.")
    if executor == "auto":
        executor = "threads" if (workers or available_cores()) <= _MOST_THREADS else "processes"
    if urls.scheme(str(executor)) in ("tcp", "tls"):
        access.require("EXECUTORS", executor)
        return executor, workers or 0
    if executor not in ("threads", "processes"):
        raise UsageError(
            f"{quoted(str(executor))} is not an executor. Use auto, threads, processes, "
            "or a Dask scheduler's address such as tcp://scheduler:8786."
        )
    return executor, workers or available_cores()


@contextmanager
def open_pool(executor: str, workers: int) -> Iterator[Pool]:
    if executor == "threads":
        with ThreadPoolTaskRunner[Any](max_workers=workers) as threads:
            yield Pool(threads, workers)
    elif executor == "processes":
        yield from _processes(workers)
    else:
        yield from _dask(executor, workers)


def _processes(workers: int) -> Iterator[Pool]:
    """The children hold one end of a pipe, and end when the flow closes the other, or dies."""
    theirs, ours = multiprocessing.Pipe(duplex=False)
    runner = ProcessPoolTaskRunner(workers, initializer=_end_with, initargs=(theirs,))
    with theirs, ours, runner:
        try:
            yield Pool(runner, workers)
        except BaseException:
            ours.close()
            raise


def _end_with(pipe: Connection) -> None:
    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the flow's to handle
    threading.Thread(target=watch, daemon=True).start()


def _dask(address: str, workers: int) -> Iterator[Pool]:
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
        yield Pool(runner, workers or 2 * sum(runner.client.nthreads().values()))
