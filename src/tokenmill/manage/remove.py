"""Deletes a dataset. Like gc, it removes only the names that tokenmill gives."""

import os
import time
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from tokenmill import storage
from tokenmill.dataset import layout, log
from tokenmill.dataset.versions import current_manifest_url, locate, version_named_by
from tokenmill.display import listed
from tokenmill.errors import DatasetError, RestartBuild, UsageError
from tokenmill.manage import leases
from tokenmill.manage.gc import GarbageFile
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.local import DRAFT_NAME


class Removal(Struct, frozen=True):
    """What `tokenmill remove --json` prints. Paths start at the store's root."""

    store: str
    dataset: str
    removed: bool  # This is False if it only showed what it would remove.
    files: list[GarbageFile]
    foreign: list[str]  # These files in its folder are not tokenmill's, and stay.


def remove(where: urls.Location, act: bool = False) -> Removal:
    folder, url = locate(where)
    if version_named_by(url):
        raise UsageError("remove deletes a whole dataset. Give its folder, or use gc for versions.")
    path = leases.path_in_store(folder)
    if not (log.entry_files(path) or storage.stat(current_manifest_url(path))):
        raise UsageError(f"{folder} is not a dataset. Give its folder, STORE/datasets/NAME.")
    store, name = leases.store_containing(path), urls.split(path)[1]
    if not act:
        found = leases.leases_in(store)
        writers = {own for own, file in found if time.time() - file.modified <= leases.SECONDS}
        return _planned(store, path, name in writers)
    with leases.lease(store, None) as lease:
        planned = _planned(store, path, name in lease.others())
        try:
            _delete(planned, path, lease)
        except RestartBuild:
            raise DatasetError(f"remove lost its lease on {store}. Run it again.") from None
    for empty, _, _ in os.walk(path, topdown=False) if urls.is_local(path) else ():
        with suppress(OSError):
            os.rmdir(empty)
    return replace(planned, removed=True)


def _planned(store: str, folder: str, is_busy: bool) -> Removal:
    if is_busy:
        raise DatasetError(f"{folder} is being written. Wait for that run to end, or stop it.")
    if (head := log.head(folder)) and head.pinned:
        raise DatasetError(
            f"{folder} has pinned versions, on which a job may depend: "
            f"{listed(version[:12] for version in head.pinned)}. Take the pins away with "
            "`tokenmill pin --remove`."
        )
    if head and head.held:
        raise DatasetError(f"{folder} is held. Release it with `tokenmill rollback --release`.")
    name, files, foreign = urls.split(folder)[1], list[storage.FileInfo](), list[str]()
    own = (*layout.COLLECTABLE_IN_DATASET, layout.LOG_ENTRY)
    for path, file in storage.walk(folder).items():
        is_draft = DRAFT_NAME.fullmatch(path.rpartition("/")[2])
        if is_draft or path == layout.CURRENT_MANIFEST or any(kind.parse(path) for kind in own):
            files.append(file)
        elif not layout.GC_LEASE.parse(path):
            foreign.append(path)
    for kind in layout.ABOUT_A_VERSION if store != folder else ():
        below = kind.folder(dataset=name)
        found = storage.walk(urls.join(store, below))
        files += [file for path, file in found.items() if kind.parse(f"{below}/{path}")]
    garbage = [GarbageFile(file.url.removeprefix(f"{store}/"), file.size or 0) for file in files]
    return Removal(store, name, False, sorted(garbage, key=lambda file: file.path), sorted(foreign))


def _delete(planned: Removal, folder: str, lease: leases.Lease) -> None:
    """Manifests go first, so that a version which opens is whole.

    The log goes last, from its end, so that a run which was cut off can be repeated.
    """

    def remove_file(url: str) -> None:
        lease.check()
        storage.remove(url)

    entries = [file.url for _, file in sorted(log.entry_files(folder).items(), reverse=True)]
    every = {urls.join(planned.store, file.path) for file in planned.files} - set(entries)
    manifests = {url for url in every if version_named_by(url)} | {current_manifest_url(folder)}
    for some in (manifests, every - manifests):
        list(prefetch_map(remove_file, some, storage.io_concurrency(planned.store)))
    for url, upload in storage.open_uploads(folder):
        if any(
            kind.parse(url.removeprefix(f"{folder}/")) for kind in layout.COLLECTABLE_IN_DATASET
        ):
            storage.abort_upload(url, upload)
    for url in entries:
        remove_file(url)
