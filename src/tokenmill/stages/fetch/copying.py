"""Copies listed files into raw/, unless a receipt shows that they are there."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from tokenmill import progress, storage
from tokenmill.display import counted
from tokenmill.errors import InputError
from tokenmill.stages.blobs import Blob
from tokenmill.stages.build import Build, timed
from tokenmill.stages.fetch.listing import Listed, Listing, login_of
from tokenmill.stages.jobs import Job, intact, read_receipt, receipt_path
from tokenmill.storage import S3Login, urls
from tokenmill.threads import prefetch_map

_JOB_BYTES = 8 << 20
_JOB_FILES = 2000


class Fetched(Struct, frozen=True):
    blobs: dict[str, Blob]  # by each file's identity


class Raw(NamedTuple):
    name: str
    blob: Blob
    receipt: str


def files_label(names: list[str]) -> str:
    return names[0] + (f" and {counted(len(names) - 1, 'more file')}" if names[1:] else "")


@timed("fetch")
def fetch(build: Build, wanted: list[tuple[Listing, list[Listed]]]) -> list[list[Raw]]:
    """The copy of each wanted file."""
    known: dict[str, Raw] = {}
    jobs: list[Job[Fetched]] = []
    for listing, files in wanted:
        login = login_of(listing.source)
        known |= {} if build.refresh else fetched_before(build.store, listing, files)
        for group in _groups([file for file in files if file.identity not in known]):
            identities = [file.identity for file in group]
            receipt = receipt_path("fetch", identities, folder=f"{listing.root}/")
            work = partial(copy_files, build.store, group, login, bool(listing.revision))
            size = sum(file.entry.size or 0 for file in group)
            jobs.append(Job(files_label([f.name for f in group]), work, Fetched, receipt, size))
    build.stages["fetch"].reused.update(raw.receipt for raw in known.values())
    build.used.update(path for raw in known.values() for path in (raw.receipt, raw.blob.path))
    results = build.run("fetch", jobs, again={job.receipt for job in jobs})
    for job, fetched in zip(jobs, results, strict=True):
        known |= {i: Raw("", blob, job.receipt or "") for i, blob in fetched.blobs.items()}
    return [[known[f.identity]._replace(name=f.name) for f in files] for _, files in wanted]


def fetched_before(store: str, listing: Listing, files: list[Listed]) -> dict[str, Raw]:
    """By identity, the files whose copies can be trusted."""
    folder = f"work/fetch/{listing.root}"
    entries = storage.walk(urls.join(store, folder))
    paths = [f"{folder}/{name}" for name in sorted(entries, key=lambda n: entries[n].modified)]
    receipts = prefetch_map(
        partial(read_receipt, store, kind=Fetched), paths, storage.io_concurrency(store)
    )
    latest = {
        identity: (blob, path)
        for path, receipt in zip(paths, receipts, strict=True)
        for identity, blob in (receipt.blobs if receipt else {}).items()
    }
    known = {}
    for file in files:
        blob, path = latest.get(file.identity, (None, ""))
        if blob and (file.sha256 == blob.sha256 or (file.entry.stamp and not file.sha256)):
            known[file.identity] = Raw(file.name, blob, path)
    whole = intact(store, [raw.blob for raw in known.values()])
    return {identity: raw for identity, raw in known.items() if raw.blob in whole}


def _groups(files: list[Listed]) -> Iterator[list[Listed]]:
    group: list[Listed] = []
    size = 0
    for file in files:
        group.append(file)
        size += _JOB_BYTES if file.entry.size is None else file.entry.size
        if size >= _JOB_BYTES or len(group) == _JOB_FILES:
            yield group
            group, size = [], 0
    if group:
        yield group


def copy_files(store: str, files: list[Listed], login: S3Login, pinned: bool) -> Fetched:
    """Files that are `pinned` to a commit cannot change."""
    width = min(
        len(files),
        8,
        max(storage.io_concurrency(store), storage.io_concurrency(files[0].entry.url)),
    )
    blobs = prefetch_map(partial(_copy, store, login, pinned), files, width)
    return Fetched({file.identity: blob for file, blob in zip(files, blobs, strict=True)})


def _copy(store: str, login: S3Login, pinned: bool, file: Listed) -> Blob:
    entry = file.entry
    with storage.draft(urls.join(store, "raw")) as draft:
        for chunk in storage.stream(entry, login):
            draft.write(chunk)
            progress.advance(len(chunk))
        now = entry if pinned else storage.stat(entry.url, login)
        if now is None or now.stamp != entry.stamp or entry.size not in (None, draft.size):
            raise InputError(
                f"{entry.url} changed while it was read, or came with another size than it was "
                "listed with. Run again once it is complete."
            )
        if file.sha256 not in (None, draft.sha256):
            raise InputError(
                f"{entry.url} has the SHA-256 {draft.sha256}, not {file.sha256} as it should. "
                "Get the file again, or correct the hash."
            )
        draft.commit(draft.sha256, durable=False)
    return Blob(f"raw/{draft.sha256}", draft.size)
