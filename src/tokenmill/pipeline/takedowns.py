"""Refuses a build that would bring back what was taken down, and records what it took down."""

from msgspec.structs import replace

from tokenmill.display import counted, listed, quoted
from tokenmill.errors import InputError
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.pipeline.build import Build
from tokenmill.selectors.selector import Documents, Past
from tokenmill.stages.publish import NewVersion
from tokenmill.stages.work_files import WorkFiles
from tokenmill.store import layout
from tokenmill.store.takedowns import read_takedowns, write_takedowns

_FLAG = "build with --allow-restore"


def _url(build: Build) -> str:
    return build.store.url_of(layout.TAKEDOWNS.path(dataset=build.recipe.name))


def past_of(build: Build) -> Past:
    def published() -> Documents | None:
        current = log.current_manifest(build.folder, log.head(build.folder))
        return WorkFiles(build.folder, current).documents() if current else None

    return Past(read_takedowns(_url(build)), published)


def require_nothing_restored(build: Build, current: Manifest | None, new: NewVersion) -> None:
    before, after, lost = new.takedowns
    if build.options.allow_restore:
        return
    if gone := [line for line in before or () if line not in after]:
        raise InputError(
            f"The list under `exclude` has lost {counted(len(gone), 'line')}: {listed(gone, 3)}. "
            f"Nothing was published. Put back what is missing or, to end a takedown, {_FLAG}."
        )
    if lost:
        more = f", and {counted(len(lost) - 1, 'other')} likewise" * (len(lost) > 1)
        raise InputError(
            f"In the list under `exclude`, {lost[0]}{more}. The source is read with other "
            "settings, so that text may be in other documents. Nothing was published. Remove it "
            f"from the source, or list those documents by their ids or hashes. Then {_FLAG}."
        )
    # Where the store has no record, as of a dataset that was copied into it, the counts tell.
    if before is None and current and new.manifest.excluded < current.excluded:
        raise InputError(
            f"Version {current.version[:12]} of {quoted(current.name)} left out "
            f"{counted(current.excluded, 'document')} by `exclude`, and this build finds "
            f"{new.manifest.excluded:,}. Nothing was published. Build once with that version's "
            f"list, steps and sources or, if the documents are gone or may come back, {_FLAG}."
        )


def record_takedowns(build: Build, head: log.LogEntry | None, new: NewVersion) -> None:
    """Comes before the commit, so that no version is current whose takedowns could be forgotten."""
    entry = head.number + (head.version != new.manifest.version) if head else 1
    takedowns = {
        line: replace(found, since=entry) if found.documents and not found.since else found
        for line, found in new.takedowns.after.items()
    }
    if takedowns != (new.takedowns.before or {}):
        write_takedowns(_url(build), takedowns)
