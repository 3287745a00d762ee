"""Keeps gc and writers apart with leases, which are files that expire unless they are renewed.

Each side writes its own lease and then looks for the other's, so at least one of the two sees the
other. A writer that sees gc waits, and gc leaves a dataset alone if it sees its writer. The age of
a lease is measured by the store's clock.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill import storage
from tokenmill.dataset import layout
from tokenmill.errors import RestartBuild, StorageError
from tokenmill.storage import urls

SECONDS = 120.0


def store_containing(folder: str) -> str:
    """Returns a dataset's store. A dataset that was copied out of one counts as its own store."""
    parent = urls.split(folder)[0]
    store, parent_name = urls.split(parent)
    return store if parent_name == layout.DATASET.folder() else folder


def path_in_store(folder: str) -> str:
    """Returns the path under which builds know a dataset, given any symbolic link to it.

    That path decides the name and the place of its leases. It may itself be a link to another disk,
    so links are followed one at a time, up to the first path in a store that is not just an alias
    of a dataset beside it.
    """
    if not urls.is_local(folder):
        return folder
    real, path = os.path.realpath(folder), folder
    while os.path.exists(path) and os.path.realpath(path) == real:
        parent = os.path.dirname(path)
        target = urls.absolute(os.readlink(path), parent) if os.path.islink(path) else None
        is_alias = target and os.path.dirname(target) == parent
        if store_containing(path) != path and not is_alias:
            return path
        if target is None:
            break
        path = target
    return real


def private_url(folder: str, template: layout.PathTemplate, **parts: object) -> str | None:
    """Returns where a dataset's store keeps a file about it, or None if it lies in no store."""
    path = path_in_store(folder)
    if urls.is_web(path) or (store := store_containing(path)) == path:
        return None
    return urls.join(store, template.path(dataset=urls.split(path)[1], **parts))


def leases_in(store: str) -> list[tuple[str | None, storage.FileInfo]]:
    """Lists each lease's file with the name of the dataset being written, or with None for gc."""
    found: list[tuple[str | None, storage.FileInfo]] = []
    folder = layout.WRITER_LEASE.folder()
    for name, file in storage.walk(urls.join(store, folder)).items():
        if parts := layout.WRITER_LEASE.parse(f"{folder}/{name}"):
            found.append((parts["dataset"], file))
        elif layout.GC_LEASE.parse(f"{folder}/{name}"):
            found.append((None, file))
    return found


class Lease:
    """The lease that this process holds, as a dataset's writer or as gc. `lease` takes one."""

    def __init__(self, store: str, dataset: str | None) -> None:
        self._store = store
        template = layout.WRITER_LEASE if dataset else layout.GC_LEASE
        self.url = urls.join(store, template.path(dataset=dataset, token=uuid.uuid4().hex))
        self._renewed = time.time()  # The monotonic clock would stop while a machine sleeps.
        self._lapsed = False

    def renew(self) -> None:
        started = time.time()
        storage.write(self.url, b"\n", durable=False)
        if time.time() - self._renewed > SECONDS:
            self._lapsed = True
        self._renewed = started

    def now(self) -> float:
        """Returns the time by the store's clock, which it reads by renewing the lease."""
        self.renew()
        own = storage.stat(self.url)
        return own.modified if own else time.time()

    def others(self) -> set[str | None]:
        """Returns the datasets of all other live leases, with None standing for gc."""
        now = self.now()
        found = [(name, file) for name, file in leases_in(self._store) if file.url != self.url]
        return {name for name, file in found if now - file.modified <= SECONDS + 2}

    def check(self) -> None:
        """Raises RestartBuild if the lease has lapsed or is about to.

        Call it right before any action that needs the lease to have held all along.
        """
        if self._lapsed or time.time() - self._renewed > SECONDS / 2:
            raise RestartBuild(
                "The lease on the store could not be renewed in time, and was taken anew."
            )


@contextmanager
def lease(store: str, dataset: str | None) -> Iterator[Lease]:
    """Holds and renews a writer's lease on a dataset, or gc's on the store if `dataset` is None.

    A writer first waits for any running gc to end.
    """
    leases_in(store)  # This fails on a missing bucket, which some servers would create on a write.
    held = Lease(store, dataset)
    held.renew()
    released = threading.Event()

    def keep_renewing() -> None:
        while not released.wait(SECONDS / 8):
            with suppress(StorageError):  # `Lease.check` raises later if this mattered.
                held.renew()

    renewer = threading.Thread(target=keep_renewing, name="tokenmill-lease", daemon=True)
    renewer.start()
    try:
        storage.require_conditional_writes(held.url, b"\n")
        while dataset and None in held.others():
            time.sleep(min(1.0, SECONDS / 8))
        yield held
    finally:
        released.set()
        renewer.join()
        with suppress(StorageError):  # The lease will expire anyway.
            storage.remove(held.url)
