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
    allow_restore: bool = False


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


class Restarts:
    """The reasons for which a build has started over."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._reasons: list[str] = []

    def prepare(self, reason: RestartBuild) -> None:
        """Readies the build for another pass over its stages, unless that cannot help."""
        if str(reason) in self._reasons:
            raise StorageError(
                f"The build started over, and met the same fault again: {reason} Check the "
                "store's disks or server, and that nothing else changes its files."
            )
        self._reasons.append(str(reason))
        if len(self._reasons) == MOST_ATTEMPTS:
            raise StorageError(
                f"The build started over {MOST_ATTEMPTS} times, and gave up. {reason}"
            )
        self._build.warn(f"{reason} The build started over.")
        if isinstance(reason, DamagedBlobError):
            self._build.runner.mark_damaged([reason.path])
        self._build.runner.restart()
        time.sleep(random.uniform(0, 0.05 * len(self._reasons)))  # Racing builds fall out of step.
