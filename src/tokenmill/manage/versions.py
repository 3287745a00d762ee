"""Lists and compares a dataset's versions, and checks, moves, holds or pins them."""

import getpass
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Literal, get_args

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset import layout, log
from tokenmill.dataset.log import MIN_PREFIX
from tokenmill.dataset.manifest import Manifest
from tokenmill.dataset.versions import current_manifest_url, list_files, read_manifest, version_url
from tokenmill.display import listed, quoted
from tokenmill.errors import DatasetError, MissingError, UsageError
from tokenmill.manage.leases import lease, path_in_store, private_url, store_containing
from tokenmill.manage.verify import Damage, Verification, verify
from tokenmill.storage import urls


def history(folder: str) -> list[log.LogEntry]:
    """Returns a dataset's log, oldest first, or raises MissingError if it has none."""
    if not (entries := log.entries(folder)):
        raise MissingError(
            f"{folder} has no history. Give a dataset's folder, STORE/datasets/NAME."
        )
    return entries


def dataset_names(store: str) -> list[str]:
    folder = urls.join(store, layout.DATASET.folder())
    if urls.scheme(folder) == "s3":
        return storage.list_s3_folder(folder, storage.DEFAULT_LOGIN).folders
    return sorted(os.listdir(folder)) if os.path.isdir(folder) else []


def current_versions(store: urls.Location) -> list[tuple[str, Manifest]]:
    """Returns the folder and the current version of each dataset in a store."""
    url = urls.absolute(store).rstrip("/")
    folders = (urls.join(url, layout.DATASET.path(dataset=name)) for name in dataset_names(url))
    own = (f for f in folders if path_in_store(f) == f and storage.stat(current_manifest_url(f)))
    return [(folder, read_manifest(current_manifest_url(folder))) for folder in own]


def stored_versions(folder: str) -> set[str]:
    """Returns the versions whose manifests gc has not removed."""
    return set(list_files(folder, layout.VERSION_MANIFEST, "version"))


def find_version(entries: list[log.LogEntry], prefix: str | None) -> str:
    """Returns the version that starts with `prefix` or, given None, the previous version."""
    if prefix is None:
        return _previous_version(entries)
    found = {entry.version for entry in entries if entry.version.startswith(prefix)}
    if len(prefix) < MIN_PREFIX or len(found) != 1:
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
    by: str | None = None,
) -> log.LogEntry:
    """Verifies the version that starts with `name`, or the previous one, and makes it current.

    With `hold`, builds do not publish until the hold ends. The log names `by` or the user.
    """
    by = by or user_name()

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, manifest = entries[-1], manifest_of(folder, find_version(entries, name))
        verify(folder, manifest, quick).require_intact(folder)
        if manifest.version != last.version:
            if not allow_restore:
                _require_no_later_takedown(folder, entries, manifest)
            return log.entry_for_version(folder, last, "rollback", manifest, by, hold or last.held)
        if hold and not last.held:
            return log.entry_with_changes(last, "hold", by, held=True)
        return None

    return _commit_change(folder, decide)


def _require_no_later_takedown(folder: str, entries: list[log.LogEntry], target: Manifest) -> None:
    from tokenmill.steps.exclude.takedowns import read_takedowns  # Steps load pyarrow.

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


def set_hold(folder: str, held: bool, by: str | None = None) -> log.LogEntry:
    """Keeps builds from publishing, or lets them publish again."""

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        if entries[-1].held == held:
            return None
        action: log.Action = "hold" if held else "release"
        return log.entry_with_changes(entries[-1], action, by or user_name(), held=held)

    return _commit_change(folder, decide)


def pin(folder: str, name: str, remove: bool = False, by: str | None = None) -> log.LogEntry:
    """Protects the version that starts with `name` from gc or, with `remove`, ends that."""

    def decide(entries: list[log.LogEntry]) -> log.LogEntry | None:
        last, version = entries[-1], find_version(entries, name)
        pinned = set(last.pinned)
        if remove and version in pinned:
            pinned.remove(version)
            return log.entry_with_changes(last, "unpin", by or user_name(), pinned=sorted(pinned))
        if not remove and version not in pinned:
            manifest_of(folder, version)  # This raises if gc has already removed the version.
            pinned.add(version)
            return log.entry_with_changes(last, "pin", by or user_name(), pinned=sorted(pinned))
        return None

    return _commit_change(folder, decide)


ManageAction = Literal["rollback", "hold", "release", "pin", "unpin"]


def manage(
    folder: str,
    action: ManageAction,
    version: str | None,
    hold: bool,
    allow_restore: bool,
    by: str,
) -> log.LogEntry:
    """Carries out what the form of the deployment asks for."""
    if action not in get_args(ManageAction):
        raise UsageError(f"action must be one of {listed(get_args(ManageAction))}.")
    if action == "rollback":
        return rollback(folder, version, hold, allow_restore=allow_restore, by=by)
    if hold or allow_restore:
        raise UsageError(f"hold and allow_restore are for a rollback, and not for {action}.")
    if action in ("pin", "unpin"):
        if version is None:
            raise UsageError(f"Name the version to {action}.")
        return pin(folder, version, action == "unpin", by)
    entries = history(folder)
    if version and find_version(entries, version) != entries[-1].version:
        raise UsageError(
            f"The current version is {entries[-1].version[:12]}, and only that can be held or "
            "released. To hold another, roll back to it with hold."
        )
    return set_hold(folder, action == "hold", by)


class Change(Struct, frozen=True):
    old: Any
    new: Any


class SourceDiff(Struct, frozen=True):
    """The paths of a source's files that differ between two versions, and its token counts."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    tokens: Change


class VersionDiff(Struct, frozen=True, omit_defaults=True):
    """What differs between two versions, which `tokenmill diff --json` prints."""

    version: Change
    tokenizer: Change | None
    settings: dict[str, Change]
    sources: dict[str, SourceDiff]
    splits: dict[str, Change]  # These are token counts.
    shared_shards: int
    new_shards: int  # A shard with another mask is new too.
    trained_tokens: Change | None = None  # This is given if either version has masks.
    tokenizer_config: Change | None = None  # It holds the roles and the chat template.


def diff(old: Manifest, new: Manifest) -> VersionDiff:
    sources = {}
    for name in dict.fromkeys(source.name for source in (*new.sources, *old.sources)):
        before, after = _file_hashes(old, name), _file_hashes(new, name)
        sources[name] = SourceDiff(
            [path for path in after if path not in before],
            [path for path in before if path not in after],
            [path for path in after if path in before and before[path] != after[path]],
            Change(tokens_by_source(old)[name], tokens_by_source(new)[name]),
        )
    shards = {(shard.path, shard.mask) for shard in new.shards()}
    shared = shards & {(shard.path, shard.mask) for shard in old.shards()}
    trained = Change(*(sum(s.trained_token_count for s in m.shards()) for m in (old, new)))
    config = Change(old.tokenizer_config_sha256, new.tokenizer_config_sha256)
    tokenizer = Change(old.tokenizer_sha256, new.tokenizer_sha256)
    return VersionDiff(
        Change(old.version, new.version),
        tokenizer if tokenizer.old != tokenizer.new else None,
        changed_settings(old.recipe, new.recipe),
        sources,
        {
            name: Change(_split_tokens(old, name), _split_tokens(new, name))
            for name in new.splits | old.splits
        },
        len(shared),
        len(shards - shared),
        trained if old.has_masks() or new.has_masks() else None,
        config if config.old != config.new else None,
    )


def _file_hashes(manifest: Manifest, name: str) -> dict[str, str]:
    return {
        file.path: file.sha256
        for source in manifest.sources
        if source.name == name
        for file in source.files
    }


def _split_tokens(manifest: Manifest, split: str) -> int:
    return manifest.splits[split].token_count if split in manifest.splits else 0


def tokens_by_source(manifest: Manifest) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for shard in manifest.shards():
        tokens[shard.source] += shard.token_count
    return tokens


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Change]:
    """Returns the recipe settings that differ, under dotted names such as `tokenizer.load`."""
    before, after = dict(_flatten(old)), dict(_flatten(new))

    def has_changed(name: str) -> bool:
        # A manifest has every key of its release, so one that it lacks is only newer than it.
        is_new_key = name not in before and not name.startswith("sources.")
        return before.get(name) != after.get(name) and not (is_new_key and after[name] is False)

    names = filter(has_changed, after | before)
    return {name: Change(before.get(name), after.get(name)) for name in names}


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting with its dotted name. A source's settings go under the source's name."""
    for name, value in settings.items():
        if name == "sources":
            yield prefix + name, [source["name"] for source in value]
            for source in value:
                others = {key: setting for key, setting in source.items() if key != "name"}
                yield from _flatten(others, f"{prefix}{name}.{source['name']}.")
        elif isinstance(value, dict) and value and name != "holdout":
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
