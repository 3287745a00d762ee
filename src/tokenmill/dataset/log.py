"""Reads and appends to a dataset's log, whose last entry says which version is current.

Creating the next entry is the commit. manifest.json is only a copy for readers, which is brought up
to date afterwards.
"""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset import details, layout
from tokenmill.dataset.manifest import Hash, Manifest
from tokenmill.dataset.versions import (
    current_manifest_url,
    list_files,
    read_manifest,
    read_manifest_file,
    version_url,
)
from tokenmill.display import quoted, redact
from tokenmill.errors import DatasetError, MissingError, StorageError, TransientError, UsageError
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.urls import DEFAULT_LOGIN, S3Login

Action = Literal["publish", "rollback", "hold", "release", "pin", "unpin"]
UNREADABLE = (
    "is damaged. Restore it, or delete it: the history then lacks that entry, and if it is the "
    "last, what it did is undone"
)


class LogEntry(Struct, frozen=True, kw_only=True):
    """One change to a dataset. It holds the whole state, so a build needs only the last entry."""

    number: int
    action: Action
    version: Hash
    time: str
    run: str | None
    tokens: int
    tokenizer_sha256: Hash
    held: bool
    pinned: list[Hash]
    returns: int  # Counts how often the version was replaced and then made current again.


def entry_files(folder: str) -> dict[int, storage.FileInfo]:
    """Lists the log's files by their numbers, in order."""
    files = list_files(folder, layout.LOG_ENTRY, "number")
    return {int(number): files[number] for number in sorted(files, key=int)}


def _entry_url(folder: str, number: int) -> str:
    return urls.join(folder, layout.LOG_ENTRY.path(number=number))


def _read_entry(url: str, login: S3Login = DEFAULT_LOGIN) -> LogEntry | None:
    """Returns the entry in a file, or None if the file is damaged."""
    try:
        return details.decode(storage.read(url, login=login), LogEntry, url)
    except DatasetError:
        return None


def _read_all(folder: str) -> dict[int, LogEntry | None]:
    files = entry_files(folder)
    found = prefetch_map(
        _read_entry, (f.url for f in files.values()), storage.io_concurrency(folder)
    )
    return dict(zip(files, found, strict=True))


def _damage_error(folder: str, number: int) -> DatasetError:
    return DatasetError(f"{_entry_url(folder, number)} {UNREADABLE}.")


def damaged_entries(folder: str) -> list[str]:
    """Returns the paths, within the dataset's folder, of the entries that cannot be read."""
    numbers = [number for number, entry in _read_all(folder).items() if entry is None]
    return [layout.LOG_ENTRY.path(number=number) for number in numbers]


def entries(folder: str) -> list[LogEntry]:
    """Returns the whole log, oldest first, or raises DatasetError if any entry is damaged."""
    found = []
    for number, entry in _read_all(folder).items():
        if entry is None:
            raise _damage_error(folder, number)
        found.append(entry)
    return found


def head(folder: str) -> LogEntry | None:
    """Returns the last entry, or None if the dataset has no log."""
    if not (files := entry_files(folder)):
        return None
    if (last := _read_entry(files[max(files)].url)) is None:
        raise _damage_error(folder, max(files))
    return last


def current_manifest(folder: str, last: LogEntry | None) -> Manifest | None:
    """Returns the manifest that the last entry names or, without a log, any manifest.json."""
    if last:
        return _manifest_file(folder, last)[0]
    copy = current_manifest_url(folder)
    return read_manifest(copy) if storage.stat(copy) else None


def _manifest_file(folder: str, last: LogEntry) -> tuple[Manifest, bytes]:
    """Returns the current manifest and its bytes, from whichever of its two copies is intact."""
    for url in (version_url(folder, last.version), current_manifest_url(folder)):
        with suppress(DatasetError, MissingError):
            manifest, data = read_manifest_file(url)
            if manifest.version == last.version:
                return manifest, data
    raise DatasetError(
        f"The current version of {folder}, {last.version[:12]}, has no readable manifest. "
        f"Restore {version_url(folder, last.version)}, or use `tokenmill rollback`."
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def entry_for_version(
    folder: str,
    last: LogEntry | None,
    action: Action,
    manifest: Manifest,
    run: str | None,
    held: bool = False,
) -> LogEntry:
    """Returns the entry to follow `last` that makes the version of `manifest` current."""
    earlier = [e.returns for e in _read_all(folder).values() if e and e.version == manifest.version]
    return LogEntry(
        number=last.number + 1 if last else 1,
        action=action,
        version=manifest.version,
        time=_now(),
        run=run,
        tokens=sum(split.token_count for split in manifest.splits.values()),
        tokenizer_sha256=manifest.tokenizer_sha256,
        held=held,
        pinned=last.pinned if last else [],
        returns=max(earlier, default=-1) + 1,
    )


def entry_with_changes(
    last: LogEntry, action: Action, run: str | None, **changes: object
) -> LogEntry:
    """Returns the entry to follow `last` that changes only the hold or the pins."""
    fields = {"number": last.number + 1, "action": action, "time": _now(), "run": run}
    return msgspec.structs.replace(last, **fields, **changes)


def commit(folder: str, entry: LogEntry) -> bool:
    """Appends an entry to the log. Returns False if another run took its number first."""
    data = msgspec.json.format(msgspec.json.encode(entry)) + b"\n"
    if not storage.compare_and_swap(_entry_url(folder, entry.number), data, None):
        return False
    sync_current_manifest(folder, touch=entry.action in ("publish", "rollback"))
    return True


def sync_current_manifest(folder: str, touch: bool = False) -> None:
    """Makes manifest.json a copy of the manifest that the log's last entry names.

    The file's stamp is read before the log, so a writer that was overtaken in between loses the
    swap. For that to work, the stamp must change even when an old version returns. On disk, writing
    the file again (`touch`) changes it. On S3 the stamp is a hash of the content, so each return
    adds a newline.
    """
    url = current_manifest_url(folder)
    for _ in range(100):
        found, last = storage.stat(url), head(folder)
        if last is None:
            return
        newlines = 1 if urls.is_local(url) else 1 + last.returns
        data = _manifest_file(folder, last)[1].rstrip(b"\n") + b"\n" * newlines
        if not touch and storage.read_if_present(url) == data:
            return
        if storage.compare_and_swap(url, data, found.stamp if found else None):
            return
    raise DatasetError(f"{url} keeps changing, and could not be brought up to date. Run again.")


MIN_PREFIX = 4


_START_OF_A_JOB = timedelta(hours=1)  # All ranks are taken to open a dataset within this time.


class DatasetFolder(NamedTuple):
    url: str
    login: S3Login = DEFAULT_LOGIN

    def manifest(self, version: object) -> Manifest:
        """Reads the manifest of the version that starts with these characters."""
        if not (isinstance(version, str) and re.fullmatch(r"[0-9a-f]{1,64}", version)):
            raise UsageError(f"{version!r} is not a version. `tokenmill versions` lists them.")
        whole = version if len(version) == 64 else self._completed(version)
        try:
            return read_manifest(version_url(self.url, whole), self.login)
        except TransientError:
            raise
        except StorageError as error:
            raise DatasetError(
                f"{redact(self.url)} does not give the version {whole[:12]}. Either gc has removed "
                "it, or it belongs to another dataset. Open a copy that has it, and next time keep "
                f"a run's version with `tokenmill pin`. ({error})"
            ) from None

    def _completed(self, prefix: str) -> str:
        known = {entry.version for entry in self._entries_from_the_last(all_at_once=True)}
        if not any(version.startswith(prefix) for version in known):  # A copy may have no log.
            known.add(read_manifest(current_manifest_url(self.url), self.login).version)
            with suppress(StorageError, UsageError):
                known.update(list_files(self.url, layout.VERSION_MANIFEST, "version"))
        found = [version for version in known if version.startswith(prefix)]
        if len(prefix) < MIN_PREFIX or len(found) != 1:
            problem = "is too short to name a version" if found else "is not a version"
            raise UsageError(
                f"{quoted(prefix)} {problem} of {redact(self.url)}. See `tokenmill versions`."
            )
        return found[0]

    def _entries_from_the_last(self, all_at_once: bool = False) -> Iterator[LogEntry]:
        """Finds entries by their numbers, since a reader may be unable to list them."""

        @functools.cache
        def entry(number: int) -> LogEntry | None:
            try:
                if found := _read_entry(_entry_url(self.url, number), self.login):
                    return found
            except TransientError:
                raise
            except StorageError:
                return None
            raise _damage_error(self.url, number)

        last, step = 0, 1
        while entry(last + step):
            last, step = last + step, 2 * step
        while step := step // 2:
            last += step * bool(entry(last + step))
        numbers, threads = range(last, 0, -1), storage.io_concurrency(self.url)
        found = prefetch_map(entry, numbers, threads) if all_at_once else map(entry, numbers)
        return filter(None, found)

    def require_one_version_ever(self, version: str) -> None:
        """Refuses a bare position, unless it can only belong to this version."""
        has_log = False
        for entry in self._entries_from_the_last():
            has_log = True
            if entry.version != version:
                others = f"has had other versions, such as {entry.version[:12]}"
                break
        else:
            if has_log:
                return
            others = "has no log to show that it never had another"
        raise UsageError(
            f"A position means nothing without its version, and {redact(self.url)} {others}. Save "
            "`batch.state`, and resume with `loader.load_state_dict(state)`. Or name the version "
            f"that the position belongs to. For the current one: {self._opening(version)}"
        )

    def require_settled(self, version: str, opened: datetime) -> None:
        """Refuses a version that had just become current, which other ranks may have missed."""
        for entry in self._entries_from_the_last():
            time = datetime.fromisoformat(entry.time)
            if time <= opened and entry.version != version:
                raise UsageError(
                    f"{redact(self.url)} got a new version within the last hour, so another rank "
                    "may have opened the old one. Give every rank the same version, as in "
                    f"{self._opening(version)}"
                )
            if time < opened - _START_OF_A_JOB:
                return

    def _opening(self, version: str) -> str:
        return f'tokenmill.open_dataset({json.dumps(redact(self.url))}, version="{version[:12]}")'
