"""Finds what no kept version needs, and removes it."""

import itertools
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from tokenmill import storage
from tokenmill.errors import DatasetError, RestartBuild, UsageError
from tokenmill.history import leases, log, uses
from tokenmill.history.versions import stored_versions
from tokenmill.storage import urls
from tokenmill.storage.local import DRAFT_NAME
from tokenmill.store.datasets import locate, read_manifest, version_url
from tokenmill.threads import prefetch_map

KEEP = 3
GRACE_DAYS = 7.0

# Only names like these are ever removed.
_H = "[0-9a-f]{64}"
_IN_DATASET = re.compile(
    rf"versions/{_H}\.json|reports/{_H}\.html|shards/{_H}\.(bin|idx)"
    rf"|details/{_H}\.(chunks|(statistics|origins|examples)\.json|rejects\.jsonl)"
    rf"|tokenizers/{_H}/([0-9a-f]{{16}}/)?tokenizer(_config)?\.json"
)
_IN_STORE = re.compile(
    rf"raw/{_H}|work/blobs/{_H}|work/(fetch/{_H}|uses/[\w.-]+|extract|select|train|shard|encode"
    rf"|validate)/{_H}\.json"
)


class Garbage(Struct, frozen=True):
    path: str  # from the store's root
    size: int


class Sweep(Struct, frozen=True):
    store: str
    removed: bool  # False if this only shows what would go
    kept: dict[str, dict[str, str]]  # by dataset, why each version stays
    busy: list[str]  # datasets with a writer. They, raw/ and work/ were left alone.
    garbage: list[Garbage]
    uploads: list[str]


class _Policy(NamedTuple):
    keep: int
    grace: float  # seconds
    now: float

    def is_old(self, moment: float) -> bool:
        return self.now - moment >= self.grace or not self.grace


def collect(
    where: urls.Location, keep: int = KEEP, grace_days: float = GRACE_DAYS, act: bool = False
) -> Sweep:
    """`where` is a store, or one dataset."""
    if keep < 1 or not grace_days >= 0:
        raise UsageError("gc must keep at least one version, and its grace cannot be negative.")
    store, folders, chosen = _datasets(locate(where)[0])
    if not act:
        now = time.time()
        live = {n for n, file in leases.leases_in(store) if now - file.modified <= leases.SECONDS}
        return _find(store, folders, chosen, live, _Policy(keep, grace_days * 86400, now))[0]
    with leases.lease(store, None) as lease:
        writers = lease.others()
        store, folders, chosen = _datasets(locate(where)[0])  # now that no writer can start
        policy = _Policy(keep, grace_days * 86400, lease.now())
        sweep, uploads = _find(store, folders, chosen, writers, policy)

        def remove(item: Garbage) -> None:
            lease.check()
            storage.remove(urls.join(store, item.path))

        # Manifests go first, so that a version which can be opened is always whole.
        manifests = [item for item in sweep.garbage if re.search(rf"versions/{_H}", item.path)]
        try:
            for items in (manifests, set(sweep.garbage) - set(manifests)):
                list(prefetch_map(remove, items, storage.io_concurrency(store)))
            for url, upload in uploads:
                lease.check()
                storage.abort_upload(url, upload)
        except RestartBuild:
            raise DatasetError(
                f"gc lost its lease on {store}, and stopped. Run it again."
            ) from None
        return Sweep(store, True, sweep.kept, sweep.busy, sweep.garbage, sweep.uploads)


def _datasets(place: str) -> tuple[str, dict[str, str], set[str]]:
    """The store, the folders of all its datasets, and the ones that were asked for."""
    is_dataset = bool(log.entry_files(place) or storage.stat(urls.join(place, "manifest.json")))
    place = leases.as_builds_know(place) if is_dataset else place
    store = leases.store_around(place) if is_dataset else place
    if is_dataset and store == place:
        return store, {urls.split(place)[1]: place}, {urls.split(place)[1]}
    files = storage.walk(urls.join(store, "datasets"))
    names = sorted({path.partition("/")[0] for path in files if "/" in path})
    if not (names or storage.walk(urls.join(store, "work", "fetch"))):
        raise UsageError(f"{place} is neither a tokenmill store nor a dataset. Check the path.")
    folders = {name: urls.join(store, "datasets", name) for name in names}
    folders = {name: url for name, url in folders.items() if leases.as_builds_know(url) == url}
    return store, folders, {urls.split(place)[1]} if is_dataset else set(folders)


def _find(
    store: str, folders: dict[str, str], chosen: set[str], writers: set[str | None], policy: _Policy
) -> tuple[Sweep, list[tuple[str, str]]]:
    busy = sorted(name for name in writers if name)
    kept = {name: _kept(folders[name], policy) for name in sorted(chosen) if name not in busy}
    files: list[storage.FileInfo] = []
    uploads: list[tuple[str, str]] = []
    for name, versions in kept.items():
        files += _unneeded(folders[name], "", _IN_DATASET, _needs(folders[name], versions), policy)
        uploads += _open_uploads(folders[name], "", _IN_DATASET)
    if not busy and _was_built_in(store):
        needed: set[str] = set()
        for name, folder in folders.items():
            for version in kept[name] if name in kept else stored_versions(folder):
                recorded = uses.read(store, name, version)
                needed.update([uses.path(name, version), *(recorded.paths if recorded else ())])
        for part in ("raw", "work"):
            files += _unneeded(store, part, _IN_STORE, needed, policy)
            uploads += _open_uploads(store, part, _IN_STORE)
    files += [f for _, f in leases.leases_in(store) if policy.now - f.modified > 2 * leases.SECONDS]
    garbage = [Garbage(file.url.removeprefix(f"{store}/"), file.size or 0) for file in files]
    paths = [url.removeprefix(f"{store}/") for url, _ in uploads]
    return Sweep(store, False, kept, busy, sorted(garbage, key=lambda g: g.path), paths), uploads


def _was_built_in(store: str) -> bool:
    """A dataset may have been copied into someone's own datasets/, beside their own raw/."""
    return any(
        _IN_STORE.fullmatch(f"work/{part}/{name}")
        for part in ("uses", "fetch")
        for name in storage.walk(urls.join(store, "work", part))
    )


def _kept(folder: str, policy: _Policy) -> dict[str, str]:
    entries, stored = log.entries(folder), stored_versions(folder)
    copy = storage.stat(urls.join(folder, "manifest.json"))
    if not entries:
        versions = [*stored, read_manifest(copy.url).version] if copy else []
        return dict.fromkeys(versions, "there is no log to tell its age")
    times = {number: file.modified for number, file in log.entry_files(folder).items()}
    moves = [(a, b) for a, b in itertools.pairwise(entries) if a.version != b.version]
    replaced = {old.version: times[new.number] for old, new in moves}
    if copy and moves:  # readers see the change only once manifest.json has followed
        last = moves[-1][0].version
        replaced[last] = max(replaced[last], copy.modified)
    latest = [v for v in dict.fromkeys(e.version for e in reversed(entries)) if v in stored]
    # A version that the log lacks, as in a copy without it, was replaced by the next entry.
    unlogged = sorted(stored - set(latest))
    for version in unlogged:
        written = file.modified if (file := storage.stat(version_url(folder, version))) else 0
        replaced[version] = min((at for at in times.values() if at >= written), default=0)
    reasons = [
        ("current", [entries[-1].version, *([read_manifest(copy.url).version] if copy else [])]),
        ("pinned", entries[-1].pinned),
        (f"among the last {policy.keep}", latest[: policy.keep]),
        (
            "replaced within the grace period",
            [v for v in latest[1:] + unlogged if not policy.is_old(replaced.get(v, 0))],
        ),
    ]
    kept: dict[str, str] = {}
    for reason, versions in reasons:
        kept |= {version: reason for version in versions if version not in kept}
    return kept


def _needs(folder: str, versions: dict[str, str]) -> set[str]:
    """A kept version whose manifest cannot be read stops gc, since anything might be its."""
    needed = set()
    for version in versions:
        needed |= {f"versions/{version}.json", f"reports/{version}.html"}
        needed |= {stored.path for stored in read_manifest(version_url(folder, version)).objects()}
    return needed


def _unneeded(
    root: str, part: str, ours: re.Pattern[str], needed: set[str], policy: _Policy
) -> Iterator[storage.FileInfo]:
    """Young files stay too: they are the finished work of a build that failed."""
    for name, file in storage.walk(urls.join(root, part) if part else root).items():
        path = f"{part}/{name}" if part else name
        is_draft = DRAFT_NAME.fullmatch(name.rpartition("/")[2])
        if is_draft or (
            ours.fullmatch(path) and path not in needed and policy.is_old(file.modified)
        ):
            yield file


def _open_uploads(root: str, part: str, ours: re.Pattern[str]) -> list[tuple[str, str]]:
    found = storage.open_uploads(urls.join(root, part) if part else root)
    return [(url, upload) for url, upload in found if ours.fullmatch(url.removeprefix(f"{root}/"))]
