"""Lists a dataset's versions, and checks, moves, holds or pins them."""

import getpass
import itertools
from collections.abc import Callable

import msgspec

from tokenmill import storage
from tokenmill.checks.verify import Damage, Verification, verify
from tokenmill.display import quoted
from tokenmill.errors import DatasetError, MissingError, UsageError
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.history.leases import as_builds_know, lease, store_around
from tokenmill.storage import urls
from tokenmill.store.datasets import read_manifest, version_url

_LEAST_PREFIX = 4


def history(folder: str) -> list[log.LogEntry]:
    if not (entries := log.entries(folder)):
        raise MissingError(
            f"{folder} has no history. Give a dataset's folder, STORE/datasets/NAME."
        )
    return entries


def stored_versions(folder: str) -> set[str]:
    return {name.removesuffix(".json") for name in storage.walk(urls.join(folder, "versions"))}


def find(entries: list[log.LogEntry], name: str | None) -> str:
    """The version with this prefix. With none, the one that publishing the current replaced."""
    if name is None:
        replaced = [
            old.version
            for old, new in itertools.pairwise(entries)
            if new.action == "publish" and old.version != new.version == entries[-1].version
        ]
        if not replaced:
            raise UsageError("No version was published before the current one.")
        return replaced[-1]
    found = {entry.version for entry in entries if entry.version.startswith(name)}
    if len(name) < _LEAST_PREFIX or len(found) != 1:
        problem = "is not a version of this dataset" if not found else "is too short"
        raise UsageError(f"{quoted(name)} {problem}. `tokenmill versions` lists them.")
    return found.pop()


def manifest_of(folder: str, version: str) -> Manifest:
    try:
        return read_manifest(version_url(folder, version))
    except MissingError:
        raise DatasetError(
            f"Version {version[:12]} has been removed. `tokenmill versions` shows which are kept."
        ) from None


def audit(folder: str, manifest: Manifest, quick: bool) -> Verification:
    """Verifies a version, and with it the log, where the folder can be listed."""
    found = verify(folder, manifest, quick)
    entries = [] if urls.is_web(folder) else log.damaged_entries(folder)
    damaged = [*found.damaged, *(Damage(path, log.UNREADABLE) for path in entries)]
    return msgspec.structs.replace(found, damaged=damaged)


def _change(
    folder: str, decide: Callable[[list[log.LogEntry]], log.LogEntry | None]
) -> log.LogEntry:
    """Commits the entry that `decide` gives, if any. It does not retry over another's commit."""
    history(folder)
    known = as_builds_know(folder)
    with lease(store_around(known), urls.split(known)[1]) as held:
        entries = history(folder)
        entry = decide(entries)
        held.check()
        if entry is None:
            log.follow(folder)
        elif not log.commit(folder, entry):
            raise DatasetError(
                f"Another run changed {folder} in the meantime, so nothing was done. "
                "Look at `tokenmill versions`, then try again."
            )
        return entry or entries[-1]


def _who() -> str | None:
    try:
        return getpass.getuser()
    except (OSError, KeyError):
        return None


def rollback(
    folder: str, name: str | None, hold: bool = False, quick: bool = False
) -> log.LogEntry:
    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, manifest = entries[-1], manifest_of(folder, find(entries, name))
        verify(folder, manifest, quick).require_whole(folder)
        if manifest.version != last.version:
            return log.moved(folder, last, "rollback", manifest, _who(), hold or last.held)
        return log.amended(last, "hold", _who(), held=True) if hold and not last.held else None

    return _change(folder, decide)


def release(folder: str) -> log.LogEntry:
    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        return log.amended(entries[-1], "release", _who(), held=False) if entries[-1].held else None

    return _change(folder, decide)


def pin(folder: str, name: str, remove: bool = False) -> log.LogEntry:
    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, version = entries[-1], find(entries, name)
        if (version in last.pinned) != remove:
            return None
        if not remove:
            manifest_of(folder, version)
        pinned = sorted({*last.pinned} ^ {version})
        return log.amended(last, "unpin" if remove else "pin", _who(), pinned=pinned)

    return _change(folder, decide)
