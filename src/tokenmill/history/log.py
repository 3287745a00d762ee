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
from tokenmill.format.folder import read_manifest, version_url
from tokenmill.format.manifest import Hash, Manifest, encode_manifest
from tokenmill.storage import urls
from tokenmill.threads import ahead

Action = Literal["publish", "rollback", "hold", "release", "pin", "unpin"]


class Entry(Struct, frozen=True, kw_only=True):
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


def entry_files(folder: str) -> dict[int, storage.Entry]:
    found = storage.walk(urls.join(folder, "log")).items()
    named = {int(name[:-5]): file for name, file in found if re.fullmatch(r"[1-9]\d*\.json", name)}
    return dict(sorted(named.items()))


def _read(file: storage.Entry) -> Entry:
    return details.decode(storage.read(file.url), Entry, file.url)


def entries(folder: str) -> list[Entry]:
    return list(ahead(_read, entry_files(folder).values(), storage.width(folder)))


def head(folder: str) -> Entry | None:
    files = entry_files(folder)
    return _read(files[max(files)]) if files else None


def current_manifest(folder: str, last: Entry | None) -> Manifest | None:
    """Either of its two copies will do."""
    copy = urls.join(folder, "manifest.json")
    if last is None:
        return read_manifest(copy) if storage.stat(copy) else None
    for url in (version_url(folder, last.version), copy):
        with suppress(DatasetError, MissingError):
            if (manifest := read_manifest(url)).version == last.version:
                return manifest
    raise DatasetError(
        f"The current version of {folder}, {last.version[:12]}, has no readable manifest. "
        f"Restore {version_url(folder, last.version)}, or use `tokenmill rollback`."
    )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def moved(
    folder: str,
    last: Entry | None,
    action: Action,
    to: Manifest,
    run: str | None,
    held: bool = False,
) -> Entry:
    """The entry that makes another version current."""
    earlier = [entry.returns for entry in entries(folder) if entry.version == to.version]
    return Entry(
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


def amended(last: Entry, action: Action, run: str | None, **changes: object) -> Entry:
    """The entry that changes only the hold or the pins."""
    fields = {"number": last.number + 1, "action": action, "time": _now(), "run": run}
    return msgspec.structs.replace(last, **fields, **changes)


def commit(folder: str, entry: Entry) -> bool:
    """False if another run took this entry's number first."""
    data = msgspec.json.format(msgspec.json.encode(entry)) + b"\n"
    if won := storage.swap(urls.join(folder, "log", f"{entry.number}.json"), data, None):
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
        manifest = last and current_manifest(folder, last)
        if not (last and manifest):
            return
        data = encode_manifest(manifest) + b"\n" * (0 if urls.is_local(url) else last.returns)
        if not touch and storage.read_if_present(url) == data:
            return
        if storage.swap(url, data, found.stamp if found else None):
            return
    raise DatasetError(f"{url} keeps changing, and could not be brought up to date. Run again.")
