"""One run of the stages: its settings, who runs its jobs, and what it has run and reused."""

import functools
import os
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Concatenate, ParamSpec, TypeVar

from tokenmill import storage
from tokenmill.format.manifest import Manifest
from tokenmill.recipe import Recipe
from tokenmill.stages.jobs import STAGES, Job, blobs_in, perform, recall
from tokenmill.storage import access, urls

R = TypeVar("R")
P = ParamSpec("P")

# Runs one stage's jobs on a store, and returns their results in order.
Executor = Callable[[str, str, Sequence[Job[Any]]], list[Any]]

DEFAULT_STORE = "tokenmill-store"


def one_by_one(stage: str, store: str, jobs: Sequence[Job[Any]]) -> list[Any]:
    return [perform(store, job) for job in jobs]


def named_store(recipe: Recipe | None, given: urls.Location | None) -> str | None:
    named = given or (recipe.store if recipe else None) or os.environ.get("TOKENMILL_STORE")
    return urls.absolute(named) if named else None


def store_of(recipe: Recipe | None, given: urls.Location | None = None) -> str:
    store = named_store(recipe, given) or urls.absolute(DEFAULT_STORE)
    access.require("STORES", store)
    storage.require_writable(store)
    return store


@dataclass
class StageLog:
    seconds: float = 0.0
    ran: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)


@dataclass
class Build:
    recipe: Recipe
    store: str
    execute: Executor = one_by_one
    workers: int = 1
    run_name: str | None = None
    retrain: bool = False
    refresh: bool = False
    allow_shrink: bool = False
    repair: bool = False

    verified: set[str] = field(default_factory=set)  # the versions that a repair has read,
    mending: list[Manifest] = field(default_factory=list)  # those in which it found damage,
    damaged: set[str] = field(default_factory=set)  # and what it must write again
    stages: dict[str, StageLog] = field(default_factory=lambda: {s: StageLog() for s in STAGES})
    used: set[str] = field(default_factory=set)  # the receipts and blobs of this pass
    warnings: list[str] = field(default_factory=list)

    @property
    def dataset_path(self) -> str:
        return f"datasets/{self.recipe.name}"

    @property
    def folder(self) -> str:
        return urls.join(self.store, self.dataset_path)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def run(self, stage: str, jobs: Sequence[Job[R]], again: Container[object] = ()) -> list[R]:
        """Runs the jobs that have no receipt, and those whose receipts are in `again`."""
        results = [
            None if job.receipt in again or self._is_damaged(result) else result
            for job, result in zip(jobs, recall(self.store, jobs), strict=True)
        ]
        names = [job.receipt or job.label for job in jobs]
        # Copies of a file or of a shard are the same job.
        due = {
            name: job for name, job, known in zip(names, jobs, results, strict=True) if not known
        }
        done = self.execute(stage, self.store, list(due.values())) if due else []
        fresh = dict(zip(due, done, strict=True))
        self.stages[stage].ran.update(fresh)
        self.stages[stage].reused.update(set(names) - fresh.keys())
        found: list[R] = [known or fresh[name] for name, known in zip(names, results, strict=True)]
        self.used.update(job.receipt for job in jobs if job.receipt)
        self.used.update(blob.path for blob in blobs_in(found))
        return found

    def _is_damaged(self, result: object) -> bool:
        return bool(self.damaged) and any(blob.path in self.damaged for blob in blobs_in(result))


def timed(
    stage: str,
) -> Callable[[Callable[Concatenate[Build, P], R]], Callable[Concatenate[Build, P], R]]:
    """Adds a function's time to a stage's."""

    def decorate(function: Callable[Concatenate[Build, P], R]) -> Any:
        @functools.wraps(function)
        def wrapper(build: Build, /, *args: P.args, **kwargs: P.kwargs) -> R:
            started = time.monotonic()
            try:
                return function(build, *args, **kwargs)
            finally:
                build.stages[stage].seconds += time.monotonic() - started

        return wrapper

    return decorate
