"""One build: its recipe, its options, and the runner of its jobs."""

import random
import time
from dataclasses import dataclass, field

from tokenmill.errors import DamagedBlobError, RestartBuild, StorageError
from tokenmill.jobs.runner import Runner
from tokenmill.recipe import Recipe
from tokenmill.store.store import Store

MOST_ATTEMPTS = 25


@dataclass(frozen=True)
class BuildOptions:
    """The flags of `tokenmill build` that change what is reused or published."""

    retrain: bool = False
    refresh: bool = False
    allow_shrink: bool = False
    repair: bool = False


@dataclass(frozen=True)
class Build:
    recipe: Recipe
    runner: Runner
    options: BuildOptions = field(default_factory=BuildOptions)
    run_name: str | None = None  # The dataset's log names this as the author of a version.
    warnings: list[str] = field(default_factory=list)

    @property
    def store(self) -> Store:
        return self.runner.store

    @property
    def folder(self) -> str:
        return self.store.dataset_folder(self.recipe.name)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def prepare_restart(build: Build, reason: RestartBuild, attempt: int) -> None:
    """Readies a build for another pass over its stages, or gives up after too many."""
    if attempt == MOST_ATTEMPTS:
        raise StorageError(f"The build had to start over {attempt} times, and gave up. {reason}")
    build.warn(str(reason))
    if isinstance(reason, DamagedBlobError):
        build.runner.mark_damaged([reason.path])
    build.runner.restart()
    time.sleep(random.uniform(0, 0.05 * (attempt - 1)))  # Racing builds so fall out of step.
