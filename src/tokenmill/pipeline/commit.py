"""Makes a new version the dataset's current one, unless a guard or a hold stands in the way."""

from typing import Literal, NamedTuple

from tokenmill.display import byte_size, quoted, redact
from tokenmill.errors import InputError, RestartBuild
from tokenmill.format.hashing import key
from tokenmill.format.manifest import Manifest
from tokenmill.history import log, roots
from tokenmill.history.leases import Lease
from tokenmill.pipeline.build import Build
from tokenmill.sources.model import Source
from tokenmill.store import layout

Status = Literal["published", "unchanged", "held"]


class DatasetState(NamedTuple):
    """The dataset as it was before the build listed its sources."""

    head: log.LogEntry | None
    manifest: Manifest | None


class Outcome(NamedTuple):
    status: Status
    manifest: Manifest  # This is the version that is now current.


def read_state(build: Build) -> DatasetState:
    head = log.head(build.folder)
    return DatasetState(head, log.current_manifest(build.folder, head))


def require_same_head(build: Build, before: DatasetState) -> None:
    """Restarts a build that another has overtaken, since it may have read older input."""
    head = log.head(build.folder)
    if head and head != before.head:
        raise RestartBuild(
            f"During this build, {head.run or 'another run'} made version {head.version[:12]} "
            f"current ({head.action}). The sources were listed again after that."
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


def require_no_shrinking(build: Build, old: Manifest, new: Manifest) -> None:
    """Refuses a source that has lost over half of its data while its settings stayed the same."""
    recorded = roots.read(build.store.url, old.name, old.version)
    before = {record.name: record for record in old.sources}
    for source, now in zip(build.recipe.sources, new.sources, strict=True):
        has_moved = recorded and recorded.places.get(source.label) != _location_hash(source)
        if has_moved or source.settings() not in old.recipe["sources"]:
            continue
        was = before[source.label]
        if 2 * now.text_bytes_read < was.text_bytes_read or 2 * now.records_read < was.records_read:
            raise InputError(
                f"Source {quoted(source.label)} has lost more than half: it had "
                f"{was.records_read:,} records ({byte_size(was.text_bytes_read)}) and now has "
                f"{now.records_read:,} ({byte_size(now.text_bytes_read)}). Nothing was published. "
                "If it is complete, build with --allow-shrink."
            )


def _location_hash(source: Source) -> str:
    return key(redact(str(source.whereabouts())))


def commit(build: Build, lease: Lease, before: DatasetState, new: Manifest) -> Outcome:
    """Records what gc must keep for a version that is written, and adds it to the log."""
    datasets = layout.DATASET.folder() + "/"  # The manifest itself names the files in there.
    paths = sorted(path for path in build.runner.roots if not path.startswith(datasets))
    locations = {source.label: _location_hash(source) for source in build.recipe.sources}
    roots.write(build.store.url, new.name, new.version, roots.VersionRoots(paths, locations))
    lease.check()
    if before.head and before.head.version == new.version:
        log.sync_current_manifest(build.folder)
        return Outcome("unchanged", new)
    entry = log.entry_for_version(build.folder, before.head, "publish", new, build.run_name)
    if not log.commit(build.folder, entry):
        require_same_head(build, before)
        raise RestartBuild(f"The next entry in the log of {build.folder} could not be created.")
    return Outcome("published", new)
