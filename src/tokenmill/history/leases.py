"""Leases keep gc and writers apart. Each side writes its own, then looks for the other's.

So at least one of the two sees the other. A writer then waits; gc leaves that dataset alone.
Ages are read off the store's clock, and a lease that is not renewed expires.
"""

import os
import re
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tokenmill import storage
from tokenmill.errors import RestartBuild, StorageError
from tokenmill.storage import urls

SECONDS = 120.0
_NAME = re.compile(r"(?:gc|write-(.+))-[0-9a-f]{32}\.lease")


def store_around(folder: str) -> str:
    """A dataset's store. A dataset that was copied out of one keeps its leases itself."""
    parent = urls.split(folder)[0]
    return urls.split(parent)[0] if urls.split(parent)[1] == "datasets" else folder


def as_builds_know(folder: str) -> str:
    """A dataset's path in its store, given a link to it. The folder there may be a link too."""
    if not urls.is_local(folder):
        return folder
    real, path = os.path.realpath(folder), folder
    while os.path.exists(path) and os.path.realpath(path) == real:
        parent = os.path.dirname(path)
        target = urls.absolute(os.readlink(path), parent) if os.path.islink(path) else None
        is_alias = target and os.path.dirname(target) == parent
        if store_around(path) != path and not is_alias:
            return path
        if target is None:
            break
        path = target
    return real


def leases_in(store: str) -> list[tuple[str | None, storage.FileInfo]]:
    """Each lease, with the dataset that it writes to; None for gc."""
    files = storage.walk(urls.join(store, "leases")).items()
    return [(found[1], file) for name, file in files if (found := _NAME.fullmatch(name))]


class Lease:
    def __init__(self, store: str, dataset: str | None) -> None:
        self._store = store
        kind = f"write-{dataset}" if dataset else "gc"
        self.url = urls.join(store, "leases", f"{kind}-{uuid.uuid4().hex}.lease")
        self._renewed = time.time()  # unlike the monotonic clock, it runs while a machine sleeps
        self._lapsed = False

    def renew(self) -> None:
        asked = time.time()
        storage.write(self.url, b"\n", durable=False)
        self._lapsed = self._lapsed or time.time() - self._renewed > SECONDS
        self._renewed = asked

    def now(self) -> float:
        """The time by the store's clock."""
        self.renew()
        own = storage.stat(self.url)
        return own.modified if own else time.time()

    def others(self) -> set[str | None]:
        now = self.now()
        found = [(name, file) for name, file in leases_in(self._store) if file.url != self.url]
        return {name for name, file in found if now - file.modified <= SECONDS + 2}

    def check(self) -> None:
        """Call this right before a step that needs the lease to have held all along."""
        if self._lapsed or time.time() - self._renewed > SECONDS / 2:
            raise RestartBuild(
                "The lease on the store could not be renewed in time, and was taken anew."
            )


@contextmanager
def lease(store: str, dataset: str | None) -> Iterator[Lease]:
    """A writer's lease on a dataset, or with None, gc's on the store."""
    leases_in(store)  # fails on a missing bucket, which a write to some servers would create
    held = Lease(store, dataset)
    held.renew()
    released = threading.Event()

    def keep() -> None:
        while not released.wait(SECONDS / 8):
            with suppress(StorageError):  # `check` tells whether it mattered
                held.renew()

    keeper = threading.Thread(target=keep, name="tokenmill-lease", daemon=True)
    keeper.start()
    try:
        storage.require_conditional_writes(held.url, b"\n")
        while dataset and None in held.others():
            time.sleep(min(1.0, SECONDS / 8))
        yield held
    finally:
        released.set()
        keeper.join()
        with suppress(StorageError):  # it expires anyway
            storage.remove(held.url)
