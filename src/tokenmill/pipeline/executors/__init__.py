"""Where jobs run: in threads, in processes, on a Dask cluster or on Slurm.

A worker gets jobs and the store's URL, and returns their results. It knows nothing of Prefect.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from typing import NamedTuple

from tokenmill.display import quoted
from tokenmill.errors import UsageError
from tokenmill.pipeline.executors.dask import connected_pool
from tokenmill.pipeline.executors.local import LocalPool, default_workers
from tokenmill.pipeline.executors.pool import Pool
from tokenmill.pipeline.executors.slurm import SlurmSettings, slurm_pool
from tokenmill.storage import access, urls

_LOCAL = ("auto", "threads", "processes")


class Executor(NamedTuple):
    kind: str  # auto, threads, processes, slurm, or the address of a Dask scheduler.
    workers: int | None  # With None, a cluster is kept full.
    slurm: SlurmSettings | None = None

    def open(self, warn: Callable[[str], None]) -> AbstractContextManager[Pool]:
        if self.slurm:
            return slurm_pool(self.slurm, self.workers, warn)
        if self.kind in _LOCAL:
            return closing(LocalPool(self.kind, self.workers or 1, warn))
        return connected_pool(self.kind, self.workers)


def choose_executor(executor: str, workers: int | None) -> Executor:
    """Checks a run's `executor` and `workers`, and fills in their defaults."""
    if workers is not None and (type(workers) is not int or workers < 1):
        raise UsageError(f"workers must be a whole number, at least 1. It is {workers!r}.")
    if executor in _LOCAL:
        return Executor(executor, workers or default_workers())
    kind, _, settings = str(executor).partition(":")
    if kind == "slurm":
        access.require("EXECUTORS", kind)
        return Executor(kind, workers, SlurmSettings.parse(settings))
    if urls.scheme(str(executor)) in ("tcp", "tls"):
        access.require("EXECUTORS", executor)
        return Executor(executor, workers)
    raise UsageError(
        f"{quoted(str(executor))} is not an executor. Use auto, threads, processes, slurm, "
        "or a Dask scheduler's address such as tcp://scheduler:8786."
    )
