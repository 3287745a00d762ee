"""What every executor offers."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from tokenmill.corpus.job import Job, run_and_cache
from tokenmill.corpus.store import Store
from tokenmill.errors import TokenmillError

Jobs = Sequence[Job[Any]]
MAX_DEATHS = 3  # Of the workers that take one batch.


class Batch(NamedTuple):
    """Jobs that one worker runs in turn."""

    jobs: Jobs
    store: Store

    def run(self) -> list[Any]:
        return [run_and_cache(job, self.store) for job in self.jobs]

    def deadly(self) -> TokenmillError:
        return TokenmillError(
            f"Workers keep dying in the {self.jobs[0].stage} stage, most likely for lack of "
            "memory, or on Slurm of time. Use fewer workers, or larger jobs; finished work is "
            "reused."
        )


class Pool(Protocol):
    def start_round(self, jobs: Jobs) -> int:
        """Prepares for these jobs, and returns how many of their batches it takes at once."""

    def submit(self, batch: Batch) -> Future[list[Any]]:
        """Runs a batch, and runs it again if its worker dies."""
