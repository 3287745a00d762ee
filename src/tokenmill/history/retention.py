"""Decides which versions of a dataset gc keeps."""

import itertools
from typing import NamedTuple

from tokenmill import storage
from tokenmill.history import log
from tokenmill.history.versions import stored_versions
from tokenmill.store.datasets import current_manifest_url, read_manifest, version_url


class RetentionPolicy(NamedTuple):
    """How many of the latest versions to keep, and for how long to keep everything else."""

    keep: int
    grace_seconds: float
    now: float

    def is_past_grace(self, moment: float) -> bool:
        # With no grace, even a time from a clock that runs ahead counts as past.
        return self.grace_seconds == 0 or self.now - moment >= self.grace_seconds


def kept_versions(folder: str, policy: RetentionPolicy) -> dict[str, str]:
    """Returns each version of a dataset that must stay, with the first reason that applies."""
    entries, stored = log.entries(folder), stored_versions(folder)
    manifest_file = storage.stat(current_manifest_url(folder))
    # manifest.json may lag behind the log, and readers still open the version in it.
    visible = [read_manifest(manifest_file.url).version] if manifest_file else []
    if not entries:
        versions = [*stored, *visible] if manifest_file else []
        return dict.fromkeys(versions, "there is no log to tell its age")

    newest_first = dict.fromkeys(entry.version for entry in reversed(entries))
    latest = [version for version in newest_first if version in stored]
    unlogged = sorted(stored - set(latest))
    replaced_at = _replacement_times(folder, entries, unlogged, manifest_file)
    in_grace = [
        version
        for version in latest[1:] + unlogged
        if not policy.is_past_grace(replaced_at.get(version, 0))
    ]
    reasons = {
        "current": [entries[-1].version, *visible],
        "pinned": entries[-1].pinned,
        f"among the last {policy.keep}": latest[: policy.keep],
        "replaced within the grace period": in_grace,
    }
    kept: dict[str, str] = {}
    for reason, versions in reasons.items():
        for version in versions:
            kept.setdefault(version, reason)
    return kept


def _replacement_times(
    folder: str,
    entries: list[log.LogEntry],
    unlogged: list[str],
    manifest_file: storage.FileInfo | None,
) -> dict[str, float]:
    """Returns when each version last stopped being the current one, by the store's clock."""
    entry_times = {number: file.modified for number, file in log.entry_files(folder).items()}
    replaced_at = {}
    last_replaced = None
    for old, new in itertools.pairwise(entries):
        if old.version != new.version:
            replaced_at[old.version] = entry_times[new.number]
            last_replaced = old.version
    if manifest_file and last_replaced:
        # Readers see the latest change only once manifest.json has been brought up to date.
        replaced_at[last_replaced] = max(replaced_at[last_replaced], manifest_file.modified)
    # A dataset that was copied without its log has versions that no entry names. Each of them
    # was replaced by the first entry that was written after it.
    for version in unlogged:
        file = storage.stat(version_url(folder, version))
        written = file.modified if file else 0
        replaced_at[version] = min((at for at in entry_times.values() if at >= written), default=0)
    return replaced_at
