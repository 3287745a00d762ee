"""Lists a dataset's versions, and checks, moves, holds or pins them."""

import getpass
import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec

from tokenmill.checks.verify import Damage, Verification, verify
from tokenmill.display import quoted
from tokenmill.errors import DatasetError, MissingError, UsageError
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.history.leases import lease, path_in_store, private_url, store_containing
from tokenmill.loader.versions import LEAST_PREFIX
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import list_files, read_manifest, version_url
from tokenmill.store.takedowns import read_takedowns


def history(folder: str) -> list[log.LogEntry]:
    """Returns a dataset's log, oldest first, or raises MissingError if it has none."""
    if not (entries := log.entries(folder)):
        raise MissingError(
            f"{folder} has no history. Give a dataset's folder, STORE/datasets/NAME."
        )
    return entries


def stored_versions(folder: str) -> set[str]:
    """Returns the versions whose manifests gc has not removed."""
    return set(list_files(folder, layout.VERSION_MANIFEST, "version"))


def find_version(entries: list[log.LogEntry], prefix: str | None) -> str:
    """Returns the version that starts with `prefix` or, given None, the previous version."""
    if prefix is None:
        return _previous_version(entries)
    found = {entry.version for entry in entries if entry.version.startswith(prefix)}
    if len(prefix) < LEAST_PREFIX or len(found) != 1:
        problem = "is too short to name a version" if found else "is not a version of this dataset"
        raise UsageError(f"{quoted(prefix)} {problem}. `tokenmill versions` lists them.")
    return found.pop()


def _previous_version(entries: list[log.LogEntry]) -> str:
    """Returns the version that was replaced when the current one was last published.

    Rollbacks do not count, so that rolling back twice goes back two versions.
    """
    current = entries[-1].version
    replaced = [
        old.version
        for old, new in itertools.pairwise(entries)
        if new.action == "publish" and new.version == current and old.version != current
    ]
    if not replaced:
        raise UsageError(
            "No version was published before the current one. "
            "Name one of those that `tokenmill versions` lists."
        )
    return replaced[-1]


def manifest_of(folder: str, version: str) -> Manifest:
    try:
        return read_manifest(version_url(folder, version))
    except MissingError:
        raise DatasetError(
            f"Version {version[:12]} has been removed. `tokenmill versions` shows which are kept."
        ) from None


def find_manifest(folder: str, prefix: str) -> Manifest:
    """A whole version needs no log, which a web server or a reader's keys may not list."""
    if re.fullmatch(r"[0-9a-f]{64}", prefix):
        return read_manifest(version_url(folder, prefix))
    return manifest_of(folder, find_version(history(folder), prefix))


def all_manifests(folder: str, first: Manifest) -> Iterator[Manifest]:
    """Yields this manifest, and then that of each other version which gc has not removed."""
    if urls.is_web(folder):
        raise UsageError("A web server does not list a dataset's versions. Name one at a time.")
    yield first
    for version in sorted(stored_versions(folder) - {first.version}):
        yield manifest_of(folder, version)


def audit(folder: str, manifest: Manifest, quick: bool) -> Verification:
    """Verifies a version and the log. A web server cannot list the log, so there it is skipped."""
    found = verify(folder, manifest, quick)
    entries = [] if urls.is_web(folder) else log.damaged_entries(folder)
    damaged = [*found.damaged, *(Damage(path, log.UNREADABLE) for path in entries)]
    return msgspec.structs.replace(found, damaged=damaged)


def _commit_change(
    folder: str, decide: Callable[[list[log.LogEntry]], log.LogEntry | None]
) -> log.LogEntry:
    """Commits the entry that `decide` makes from the log, if any, and returns the last entry.

    If another run commits first, it raises rather than retry, since the decision may be stale.
    """
    history(folder)  # This fails before a lease is written into a folder that is no dataset.
    path = path_in_store(folder)
    with lease(store_containing(path), urls.split(path)[1]) as held:
        entries = history(folder)
        entry = decide(entries)
        held.check()
        if entry is None:
            log.sync_current_manifest(folder)
        elif not log.commit(folder, entry):
            raise DatasetError(
                f"Another run changed {folder} in the meantime, so nothing was done. "
                "Look at `tokenmill versions`, then try again."
            )
        return entry or entries[-1]


def user_name() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


def rollback(
    folder: str,
    name: str | None,
    hold: bool = False,
    quick: bool = False,
    allow_restore: bool = False,
) -> log.LogEntry:
    """Verifies the version that starts with `name`, or the previous one, and makes it current.

    With `hold`, builds do not publish until `release` is called.
    """

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, manifest = entries[-1], manifest_of(folder, find_version(entries, name))
        verify(folder, manifest, quick).require_whole(folder)
        if manifest.version != last.version:
            if not allow_restore:
                _require_no_later_takedown(folder, entries, manifest)
            return log.entry_for_version(
                folder, last, "rollback", manifest, user_name(), hold or last.held
            )
        if hold and not last.held:
            return log.entry_with_changes(last, "hold", user_name(), held=True)
        return None

    return _commit_change(folder, decide)


def _require_no_later_takedown(folder: str, entries: list[log.LogEntry], target: Manifest) -> None:
    takedowns = read_takedowns(private_url(folder, layout.TAKEDOWNS))
    if takedowns is None:  # Only the counts can tell.
        is_older = False
        with suppress(DatasetError):  # A rollback is the remedy for a damaged current version.
            is_older = target.excluded < manifest_of(folder, entries[-1].version).excluded
    else:
        latest = max(entry.number for entry in entries if entry.version == target.version)
        is_older = any(takedown.since > latest for takedown in takedowns.values())
    if is_older:
        raise DatasetError(
            f"Version {target.version[:12]} is older than a takedown, and may hold documents that "
            "`exclude` lists. Build its recipe again with the list, or pass --allow-restore."
        )


def release(folder: str) -> log.LogEntry:
    """Ends a hold, so that builds publish again."""

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        if not entries[-1].held:
            return None
        return log.entry_with_changes(entries[-1], "release", user_name(), held=False)

    return _commit_change(folder, decide)


def pin(folder: str, name: str, remove: bool = False) -> log.LogEntry:
    """Protects the version that starts with `name` from gc or, with `remove`, ends that."""

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, version = entries[-1], find_version(entries, name)
        pinned = set(last.pinned)
        if remove and version in pinned:
            pinned.remove(version)
            return log.entry_with_changes(last, "unpin", user_name(), pinned=sorted(pinned))
        if not remove and version not in pinned:
            manifest_of(folder, version)  # This raises if gc has already removed the version.
            pinned.add(version)
            return log.entry_with_changes(last, "pin", user_name(), pinned=sorted(pinned))
        return None

    return _commit_change(folder, decide)
