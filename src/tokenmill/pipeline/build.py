"""One build: its recipe, options and runner, its restarts, `--repair`, and its result."""

import random
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeVar

from tokenmill.corpus.runner import Runner
from tokenmill.corpus.store import Store, in_dataset
from tokenmill.dataset import log
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.versions import current_manifest_url
from tokenmill.display import counted
from tokenmill.errors import DamagedBlobError, DatasetError, RestartBuild, StorageError
from tokenmill.manage.leases import Lease, lease
from tokenmill.manage.verify import verify
from tokenmill.manage.work_files import operator_report_url
from tokenmill.recipe import Recipe
from tokenmill.tokenizer.model import Tokenizer
from tokenmill.web.warnings import too_few_tokens, warnings_of

if TYPE_CHECKING:
    from tokenmill.pipeline.publish import NewVersion, Outcome

Status = Literal["published", "unchanged", "held"]
R = TypeVar("R")
MAX_ATTEMPTS = 25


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
    mishaps: set[str] = field(default_factory=set)  # These warnings say nothing of the version.

    @property
    def store(self) -> Store:
        return self.runner.store

    @property
    def folder(self) -> str:
        return self.store.dataset_folder(self.recipe.name)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def report_mishap(self, message: str) -> None:
        self.warn(message)
        self.mishaps.add(message)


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
        if len(self._reasons) == MAX_ATTEMPTS:
            raise StorageError(
                f"The build started over {MAX_ATTEMPTS} times, and gave up. {reason}"
            )
        self._build.report_mishap(f"{reason} The build started over.")
        if isinstance(reason, DamagedBlobError):
            self._build.runner.mark_damaged([reason.path])
        self._build.runner.restart()
        time.sleep(random.uniform(0, 0.05 * len(self._reasons)))  # Racing builds fall out of step.


# What --repair adds to a build: it trusts no object of a version until it has read it. A damaged
# object stays in place until its replacement is renamed over it.


class Repair:
    """Remembers, across restarts, the versions that it has read. Without --repair it is idle."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._verified: set[str] = set()
        self._damaged_versions: list[Manifest] = []

    def check_current_version(self) -> None:
        if not self._build.options.repair:
            return
        current = log.current_manifest(self._build.folder, log.head(self._build.folder))
        if current and (warning := self._mark_damage(current)):
            self._build.report_mishap(warning)

    def check_new_version(self, version: "NewVersion") -> None:
        """Restarts on damage. A build may give an earlier version, or share objects with one."""
        if warning := self._mark_damage(version.manifest, {*version.files, version.manifest_path}):
            raise RestartBuild(warning)

    def _mark_damage(self, manifest: Manifest, not_yet_written: Container[str] = ()) -> str | None:
        """Has the runner make a version's damaged objects again, and says if there are any."""
        if manifest.version in self._verified:
            return None
        self._verified.add(manifest.version)
        found = verify(self._build.folder, manifest).damaged
        paths = [damage.path for damage in found if damage.path not in not_yet_written]
        if not paths:
            return None
        self._damaged_versions.append(manifest)
        self._build.runner.mark_damaged(in_dataset(self._build.recipe.name, p) for p in paths)
        damage = counted(len(paths), "damaged object")
        return f"The repair found {damage} to make again in version {manifest.version[:12]}."

    def report_what_is_left(self) -> None:
        """Names the damage that this build could not fix, since its recipe gives other objects."""
        for manifest in self._damaged_versions:
            if left := verify(self._build.folder, manifest).damaged:
                message = (
                    f"Version {manifest.version[:12]} still has "
                    f"{counted(len(left), 'damaged object')}. Fixing it takes the recipe and the "
                    "sources that it was built from."
                )
                head = log.head(self._build.folder)
                if head and head.version == manifest.version:
                    raise DatasetError(f"{message} It is the current version.")
                self._build.report_mishap(message)


def run_with_restarts(build: Build, stages: Callable[[Build, Lease, Repair], R]) -> R:
    """Runs the stages under a lease, and again whenever the store changes beneath them."""
    repair, restarts = Repair(build), Restarts(build)
    while True:
        try:
            with lease(build.store.url, build.recipe.name) as held:
                repair.check_current_version()
                result = stages(build, held, repair)
                repair.report_what_is_left()
                return result
        except RestartBuild as reason:
            restarts.prepare(reason)


@dataclass(frozen=True)
class BuildResult:
    """The result of `tokenmill.build`, with the fields of `tokenmill build --json`."""

    manifest: str  # The URL of manifest.json.
    version: str  # This version is now current.
    status: Status
    report: str
    stages: dict[str, dict[str, float]]  # Each has its seconds, and the jobs it ran and reused.
    warnings: list[str]


@dataclass(frozen=True)
class TokenizerResult:
    """The result of the train-tokenizer flow."""

    output: str
    sha256: str
    vocab_size: int
    special_token_ids: dict[str, int]
    stages: dict[str, dict[str, float]]
    warnings: list[str]


def build_result(build: Build, outcome: "Outcome") -> BuildResult:
    version = outcome.manifest.version
    return BuildResult(
        current_manifest_url(build.folder),
        version,
        outcome.status,
        operator_report_url(build.folder, version),
        build.runner.stage_figures(),
        [*build.warnings, *warnings_of(outcome.manifest)],
    )


def tokenizer_result(build: Build, tokenizer: Tokenizer, output: str) -> TokenizerResult:
    settings, warnings = build.recipe.tokenizer, list(build.warnings)
    if not settings.load and tokenizer.vocab_size < settings.training.vocab_size:
        warnings.append(too_few_tokens(tokenizer.vocab_size, settings.training.vocab_size))
    ids, figures = dict(tokenizer.special_tokens.ids), build.runner.stage_figures()
    return TokenizerResult(output, tokenizer.sha256, tokenizer.vocab_size, ids, figures, warnings)
