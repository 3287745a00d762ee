"""Makes a new version the dataset's current one, unless a guard or a hold stands in the way."""

from typing import Literal, NamedTuple

from tokenmill.errors import RestartBuild
from tokenmill.format.manifest import Manifest
from tokenmill.history import log, roots
from tokenmill.history.leases import Lease
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.guards import location_hash
from tokenmill.sources.listing import Listing
from tokenmill.store import layout

Status = Literal["published", "unchanged", "held"]


class DatasetState(NamedTuple):
    """The dataset as it was before the build listed its sources."""

    head: log.LogEntry | None
    manifest: Manifest | None


class Outcome(NamedTuple):
    status: Status
    manifest: Manifest  # This is the version that is now current.
    replaced: Manifest | None = None  # This was current until the build published.


def read_state(build: Build) -> DatasetState:
    head = log.head(build.folder)
    return DatasetState(head, log.current_manifest(build.folder, head))


def require_same_head(build: Build, before: DatasetState) -> None:
    """Restarts a build that another has overtaken, since it may have read older input."""
    head = log.head(build.folder)
    if head and head != before.head:
        raise RestartBuild(
            f"During this build, {head.run or 'another run'} made version {head.version[:12]} "
            f"current ({head.action})."
        )


def held_outcome(build: Build, before: DatasetState, new: Manifest) -> Outcome | None:
    """Returns the outcome if the dataset is held at another version, and otherwise None."""
    head, current = before
    if not (head and current and head.held and head.version != new.version):
        return None
    build.warn(
        f"The dataset is held at version {head.version[:12]}, so this build was not published. "
        "Release it with `tokenmill rollback DATASET --release`."
    )
    log.sync_current_manifest(build.folder)
    return Outcome("held", current)


def commit(
    build: Build, lease: Lease, listings: list[Listing], before: DatasetState, new: Manifest
) -> Outcome:
    """Records what gc must keep for a version that is written, and adds it to the log."""
    datasets = layout.DATASET.folder() + "/"  # The manifest itself names the files in there.
    paths = sorted(path for path in build.runner.roots if not path.startswith(datasets))
    locations = {source.label: location_hash(source) for source in build.recipe.sources}
    patterns = {found.source.label: found.pattern for found in listings if not found.is_evaluation}
    roots.write(
        build.store.url, new.name, new.version, roots.VersionRoots(paths, locations, patterns)
    )
    lease.check()
    if before.head and before.head.version == new.version:
        log.sync_current_manifest(build.folder)
        return Outcome("unchanged", new)
    entry = log.entry_for_version(build.folder, before.head, "publish", new, build.run_name)
    if not log.commit(build.folder, entry):
        require_same_head(build, before)
        raise RestartBuild(f"The next entry in the log of {build.folder} could not be created.")
    return Outcome("published", new, before.manifest)
