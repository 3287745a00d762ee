"""The runner reuses the jobs that have cache entries, runs the rest, and keeps account of both."""

import itertools
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tokenmill.corpus.job import CacheFolders, Job, load_cached, run_and_cache
from tokenmill.corpus.store import Blob, Store, blobs_in
from tokenmill.dataset.layout import STAGES
from tokenmill.parallel import prefetch_map

R = TypeVar("R")


@dataclass
class StageStatistics:
    """A stage's time, and the names of the jobs that it ran and reused, over all restarts."""

    seconds: float = 0.0
    ran: set[str] = field(default_factory=set)
    reused: set[str] = field(default_factory=set)


class Runner:
    """Runs jobs one after another in this thread. Subclasses replace `execute`."""

    def __init__(self, store: Store, workers: int = 1) -> None:
        self.store, self.workers = store, workers
        self.statistics = {stage: StageStatistics() for stage in STAGES}
        self.roots: set[str] = set()  # gc must keep these cache entries and blobs for this version.
        self.cache_folders = CacheFolders(store)
        self.damaged: set[str] = set()

    def map(
        self,
        jobs: Sequence[Job[R]],
        rerun: Iterable[Job[R]] = (),
        is_current: Callable[[R], bool] = lambda result: True,
        supply: Callable[[list[Any]], None] | None = None,
    ) -> list[R]:
        """Returns the results of one stage's jobs, in order.

        Those in `rerun` are never reused, and neither is a result that fails `is_current`. The
        jobs that are left go to `supply`, which may give some of them cache entries.
        """
        # Identical files or shards give identical jobs, which run once.
        by_name = {name_of(job): job for job in jobs}
        not_reusable = {name_of(job) for job in rerun}
        results = self._cached_results(
            [job for name, job in by_name.items() if job.cached and name not in not_reusable]
        )
        results = {name: result for name, result in results.items() if is_current(result)}
        if supply and (lacking := [job for name, job in by_name.items() if name not in results]):
            supply(lacking)
            results |= self._cached_results(lacking)
        for name in results:
            self.statistics[by_name[name].stage].reused.add(name)
        if pending := [job for name, job in by_name.items() if name not in results]:
            for job, result in zip(pending, self.execute(pending), strict=True):
                results[name_of(job)] = result
                self.statistics[job.stage].ran.add(name_of(job))
                self.damaged.difference_update(blob.path for blob in blobs_in(result))
        self.roots.update(job.cache_entry for job in jobs if job.cached)
        self.roots.update(blob.path for blob in blobs_in(results))
        return [results[name_of(job)] for job in jobs]

    def map_groups(self, groups: Sequence[Sequence[Job[R]]]) -> list[list[R]]:
        """Maps the jobs of several groups together, and returns each group's results."""
        results = iter(self.map([job for group in groups for job in group]))
        return [list(itertools.islice(results, len(group))) for group in groups]

    def execute(self, jobs: Sequence[Job[R]]) -> list[R]:
        """Runs jobs that could not be reused, and returns their results in order."""
        return [run_and_cache(job, self.store) for job in jobs]

    def _cached_results(self, jobs: Sequence[Job[R]]) -> dict[str, R]:
        """Returns, by entry, the results whose blobs are all still in the store."""

        def load(job: Job[R]) -> R | None:
            return load_cached(self.store, job.cache_entry, job.result_type())

        loaded = zip(jobs, prefetch_map(load, jobs, self.store.io_concurrency), strict=True)
        results = {job.cache_entry: result for job, result in loaded if result is not None}
        intact = self.intact(set(blobs_in(results)))
        return {
            name: found for name, found in results.items() if intact.issuperset(blobs_in(found))
        }

    def intact(self, blobs: Collection[Blob]) -> set[Blob]:
        """Returns the blobs that have their size, and in which no damage has been found."""
        return {blob for blob in self.store.present(blobs) if blob.path not in self.damaged}

    def mark_damaged(self, paths: Iterable[str]) -> None:
        """Has the jobs that wrote these files run again. The files stay until they are replaced."""
        self.damaged.update(paths)

    def record_reuse(self, stage: str, name: str, paths: Iterable[str] = ()) -> None:
        """Accounts for work that was reused without planning a job, such as a kept tokenizer."""
        self.statistics[stage].reused.add(name)
        self.roots.update(paths)

    def has_run(self, job: Job[Any]) -> bool:
        return name_of(job) in self.statistics[job.stage].ran

    def restart(self) -> None:
        """Begins another pass over the stages, which may lead to another version."""
        self.roots.clear()

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Counts the time of a stage, or of one of its waves."""
        started = time.monotonic()
        try:
            yield
        finally:
            self.statistics[name].seconds += time.monotonic() - started

    def end_stage(self, name: str, outcome: str) -> None:
        """Tells whoever watches what a stage has come to."""

    def stage_figures(self) -> dict[str, dict[str, float]]:
        """Returns each stage's seconds, and how many jobs it ran and reused."""
        return {
            stage: {
                "seconds": round(found.seconds, 3),
                "ran": len(found.ran),
                "reused": len(found.reused - found.ran),
            }
            for stage, found in self.statistics.items()
        }


def name_of(job: Job[Any]) -> str:
    return job.cache_entry if job.cached else job.describe()


class JobsPending(Exception):
    """A dry run has reached jobs that it cannot reuse."""

    def __init__(self, jobs: Sequence[Job[Any]]) -> None:
        self.jobs = jobs


class DryRunner(Runner):
    """Follows the cache as far as it goes, and writes nothing."""

    def execute(self, jobs: Sequence[Job[R]]) -> list[R]:
        raise JobsPending(jobs)
