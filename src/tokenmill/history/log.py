"""The log. Creating its next entry is the one commit; manifest.json only follows."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from tokenmill import storage
from tokenmill.errors import DatasetError, MissingError
from tokenmill.format import details
from tokenmill.format.manifest import Hash, Manifest
from tokenmill.storage import urls
from tokenmill.store.datasets import read_manifest, read_manifest_file, version_url
from tokenmill.threads import prefetch_map

Action = Literal["publish", "rollback", "hold", "release", "pin", "unpin"]
UNREADABLE = (
    "is damaged. Restore it, or delete it: the history then lacks that entry, and if it is the "
    "last, what it did is undone"
)


class LogEntry(Struct, frozen=True, kw_only=True):
    """Each entry holds the whole state, so the last one is all that a build needs."""

    number: int
    action: Action
    version: Hash
    time: str
    run: str | None
    tokens: int
    tokenizer_sha256: Hash
    held: bool
    pinned: list[Hash]
    returns: int  # how often this version was replaced and made current again


def entry_files(folder: str) -> dict[int, storage.FileInfo]:
    found = storage.walk(urls.join(folder, "log")).items()
    named = {int(name[:-5]): file for name, file in found if re.fullmatch(r"[1-9]\d*\.json", name)}
    return dict(sorted(named.items()))


def _read(file: storage.FileInfo) -> LogEntry | None:
    """None if it is damaged."""
    try:
        return details.decode(storage.read(file.url), LogEntry, file.url)
    except DatasetError:
        return None


def _all(folder: str) -> dict[int, LogEntry | None]:
    files = entry_files(folder)
    return dict(
        zip(files, prefetch_map(_read, files.values(), storage.io_concurrency(folder)), strict=True)
    )


def _damaged(folder: str, number: int) -> DatasetError:
    return DatasetError(f"{urls.join(folder, 'log', f'{number}.json')} {UNREADABLE}.")


def damaged_entries(folder: str) -> list[str]:
    return [f"log/{number}.json" for number, entry in _all(folder).items() if entry is None]


def entries(folder: str) -> list[LogEntry]:
    found = []
    for number, entry in _all(folder).items():
        if entry is None:
            raise _damaged(folder, number)
        found.append(entry)
    return found


def head(folder: str) -> LogEntry | None:
    if not (files := entry_files(folder)):
        return None
    if (last := _read(files[max(files)])) is None:
        raise _damaged(folder, max(files))
    return last


def current_manifest(folder: str, last: LogEntry | None) -> Manifest | None:
    if last:
        return _manifest_file(folder, last)[0]
    copy = urls.join(folder, "manifest.json")
    return read_manifest(copy) if storage.stat(copy) else None


def _manifest_file(folder: str, last: LogEntry) -> tuple[Manifest, bytes]:
    """Either of its two copies will do."""
    for url in (version_url(folder, last.version), urls.join(folder, "manifest.json")):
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


def moved(
    folder: str,
    last: LogEntry | None,
    action: Action,
    to: Manifest,
    run: str | None,
    held: bool = False,
) -> LogEntry:
    """The entry that makes another version current."""
    earlier = [e.returns for e in _all(folder).values() if e and e.version == to.version]
    return LogEntry(
        number=last.number + 1 if last else 1,
        action=action,
        version=to.version,
        time=_now(),
        run=run,
        tokens=sum(split.token_count for split in to.splits.values()),
        tokenizer_sha256=to.tokenizer_sha256,
        held=held,
        pinned=last.pinned if last else [],
        returns=max(earlier, default=-1) + 1,
    )


def amended(last: LogEntry, action: Action, run: str | None, **changes: object) -> LogEntry:
    """The entry that changes only the hold or the pins."""
    fields = {"number": last.number + 1, "action": action, "time": _now(), "run": run}
    return msgspec.structs.replace(last, **fields, **changes)


def commit(folder: str, entry: LogEntry) -> bool:
    """False if another run took this entry's number first."""
    data = msgspec.json.format(msgspec.json.encode(entry)) + b"\n"
    if won := storage.compare_and_swap(
        urls.join(folder, "log", f"{entry.number}.json"), data, None
    ):
        follow(folder, touch=entry.action in ("publish", "rollback"))
    return won


def follow(folder: str, touch: bool = False) -> None:
    """Brings manifest.json up to the last entry.

    Its stamp is read before the log, so a writer that was overtaken in between loses the swap.
    For that, the stamp must change even when an old version returns. On disk, writing the file
    again (`touch`) does it. On S3 the stamp is a hash, so each return adds a newline.
    """
    url = urls.join(folder, "manifest.json")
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
