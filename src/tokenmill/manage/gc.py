"""Decides which versions are kept, and removes the files that none of them needs."""

import itertools
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset import layout, log
from tokenmill.dataset.versions import (
    current_manifest_url,
    locate,
    read_manifest,
    version_named_by,
    version_url,
)
from tokenmill.errors import DatasetError, RestartBuild, UsageError
from tokenmill.manage import leases
from tokenmill.manage.versions import stored_versions
from tokenmill.manage.work_files import read_roots
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.local import DRAFT_NAME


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


# Finds the files that no kept version needs, and removes them. Only drafts, expired leases and
# files that match a collectable template of `layout` are ever removed, so other people's
# files in the same folders are safe.

KEEP = 3
GRACE_DAYS = 7.0
_SECONDS_IN_A_DAY = 86400

# An upload to S3 that was never completed is given by its URL and its id.
_Upload = tuple[str, str]


class GarbageFile(Struct, frozen=True):
    path: str  # The path starts at the store's root.
    size: int


class GcResult(Struct, frozen=True):
    """What gc kept and what it removed, which `tokenmill gc --json` prints."""

    store: str
    removed: bool  # This is False if gc only showed what it would remove.
    kept: dict[str, dict[str, str]]  # Each dataset has its kept versions, with the reasons.
    busy: list[str]  # These datasets have a writer, so they and the shared files were left alone.
    garbage: list[GarbageFile]
    uploads: list[str]


class _Scope(NamedTuple):
    """The datasets of one store, and which of them gc was asked to collect."""

    store: str
    folders: dict[str, str]  # Has the folder of every dataset, by its name.
    chosen: set[str]


class _SearchArea(NamedTuple):
    """A folder in which to look for garbage. Templates and needed paths start at `root`."""

    root: str
    folder: str
    collectable: tuple[layout.PathTemplate, ...]
    needed: set[str]

    @property
    def _url(self) -> str:
        return urls.join(self.root, self.folder) if self.folder else self.root

    def _is_collectable(self, path: str) -> bool:
        return any(template.parse(path) for template in self.collectable)

    def garbage(self, policy: RetentionPolicy) -> Iterator[storage.FileInfo]:
        """Yields drafts, and the files that are neither needed nor within the grace period.

        Young files stay, since they may be the finished work of a build that failed.
        """
        for name, file in storage.walk(self._url).items():
            path = f"{self.folder}/{name}" if self.folder else name
            is_unneeded = path not in self.needed and self._is_collectable(path)
            is_draft = DRAFT_NAME.fullmatch(name.rpartition("/")[2])
            if is_draft or (is_unneeded and policy.is_past_grace(file.modified)):
                yield file

    def open_uploads(self) -> Iterator[_Upload]:
        for url, upload_id in storage.open_uploads(self._url):
            if self._is_collectable(url.removeprefix(f"{self.root}/")):
                yield url, upload_id


def collect(
    where: urls.Location, keep: int = KEEP, grace_days: float = GRACE_DAYS, act: bool = False
) -> GcResult:
    """Finds the garbage of a store or of one dataset, and removes it if `act` is true."""
    if keep < 1 or not grace_days >= 0:
        raise UsageError("gc must keep at least one version, and its grace cannot be negative.")
    grace_seconds = grace_days * _SECONDS_IN_A_DAY
    scope = _find_scope(where)
    if not act:
        now = time.time()
        found = leases.leases_in(scope.store)
        writers = {name for name, file in found if now - file.modified <= leases.SECONDS}
        result, _ = _find_garbage(scope, writers, RetentionPolicy(keep, grace_seconds, now))
        return result
    with leases.lease(scope.store, None) as lease:
        writers = lease.others()
        scope = _find_scope(where)  # A dataset may have appeared before the lease was taken.
        policy = RetentionPolicy(keep, grace_seconds, lease.now())
        result, uploads = _find_garbage(scope, writers, policy)
        try:
            _remove(result, uploads, lease)
        except RestartBuild:
            raise DatasetError(
                f"gc lost its lease on {scope.store}, and stopped. Run it again."
            ) from None
        return msgspec.structs.replace(result, removed=True)


def _remove(result: GcResult, uploads: list[_Upload], lease: leases.Lease) -> None:
    def remove_file(path: str) -> None:
        lease.check()
        storage.remove(urls.join(result.store, path))

    # Manifests go first, so that a version which can be opened is always whole.
    manifests = [file.path for file in result.garbage if version_named_by(file.path)]
    others = {file.path for file in result.garbage} - set(manifests)
    for paths in (manifests, others):
        list(prefetch_map(remove_file, paths, storage.io_concurrency(result.store)))
    for url, upload_id in uploads:
        lease.check()
        storage.abort_upload(url, upload_id)


def _find_scope(where: urls.Location) -> _Scope:
    """Works out whether `where` is a store or a dataset, and lists the store's datasets."""
    folder, _ = locate(where)
    is_dataset = log.entry_files(folder) or storage.stat(current_manifest_url(folder))
    if not is_dataset:
        folders = dataset_folders(folder, folder)
        return _Scope(folder, folders, set(folders))
    folder = leases.path_in_store(folder)
    store, name = leases.store_containing(folder), urls.split(folder)[1]
    if store == folder:  # The dataset was copied out of its store.
        return _Scope(store, {name: folder}, {name})
    return _Scope(store, dataset_folders(store, folder), {name})


def dataset_folders(store: str, given: str) -> dict[str, str]:
    """Returns the folder of each dataset in a store, leaving out links that are only aliases."""
    files = storage.walk(urls.join(store, layout.DATASET.folder()))
    names = sorted({path.partition("/")[0] for path in files if "/" in path})
    if not (names or storage.walk(urls.join(store, layout.FETCH_ENTRY.folder()))):
        raise UsageError(f"{given} is neither a tokenmill store nor a dataset. Check the path.")
    folders = {name: urls.join(store, layout.DATASET.path(dataset=name)) for name in names}
    return {name: url for name, url in folders.items() if leases.path_in_store(url) == url}


def _find_garbage(
    scope: _Scope, writers: set[str | None], policy: RetentionPolicy
) -> tuple[GcResult, list[_Upload]]:
    busy = sorted(name for name in writers if name)
    idle = sorted(scope.chosen - set(busy))
    kept = {name: kept_versions(scope.folders[name], policy) for name in idle}
    areas = [_dataset_area(scope.folders[name], versions) for name, versions in kept.items()]
    if not busy and _was_built_in(scope.store):  # Any writer may be using the shared files.
        areas += _shared_areas(scope, kept)

    files = [file for area in areas for file in area.garbage(policy)]
    uploads = [upload for area in areas for upload in area.open_uploads()]
    for _, file in leases.leases_in(scope.store):
        if policy.now - file.modified > 2 * leases.SECONDS:
            files.append(file)

    prefix = f"{scope.store}/"
    garbage = [GarbageFile(file.url.removeprefix(prefix), file.size or 0) for file in files]
    garbage.sort(key=lambda file: file.path)
    upload_paths = [url.removeprefix(prefix) for url, _ in uploads]
    return GcResult(scope.store, False, kept, busy, garbage, upload_paths), uploads


def _dataset_area(folder: str, versions: Iterable[str]) -> _SearchArea:
    """Returns a dataset's folder with the files that its kept versions need.

    A kept manifest that cannot be read raises and so stops gc, since any file might belong to it.
    """
    needed = set()
    for version in versions:
        needed.add(layout.VERSION_MANIFEST.path(version=version))
        needed.add(layout.REPORT.path(version=version))
        needed.add(layout.REPORT_NOTES.path(version=version))
        manifest = read_manifest(version_url(folder, version))
        needed.update(stored.path for stored in manifest.objects())
    return _SearchArea(folder, "", layout.COLLECTABLE_IN_DATASET, needed)


def _shared_areas(scope: _Scope, kept: dict[str, dict[str, str]]) -> list[_SearchArea]:
    """Returns the folders that all datasets share, with the files that any version still needs."""
    needed: set[str] = set()
    for name, folder in scope.folders.items():
        # A dataset that is not being collected keeps all of its versions.
        versions = kept[name] if name in kept else stored_versions(folder)
        for version in versions:
            needed.update(t.path(dataset=name, version=version) for t in layout.ABOUT_A_VERSION)
            if recorded := read_roots(scope.store, name, version):
                needed.update(recorded.paths)
    return [
        _SearchArea(scope.store, folder, layout.COLLECTABLE_IN_STORE, needed)
        for folder in layout.top_folders(*layout.COLLECTABLE_IN_STORE)
    ]


def _was_built_in(store: str) -> bool:
    """Says whether a build has ever run in this folder.

    A dataset may have been copied into a folder that only looks like a store, and the files
    beside it are then someone else's.
    """
    return any(
        template.parse(f"{template.folder()}/{name}")
        for template in (layout.VERSION_ROOTS, layout.FETCH_ENTRY)
        for name in storage.walk(urls.join(store, template.folder()))
    )
