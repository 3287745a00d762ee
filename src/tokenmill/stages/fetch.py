"""fetch: lists the sources, and copies each file into the store under its hash.

Files are reused one by one rather than job by job, so that a new file is fetched alone.
"""

from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from msgspec import Struct

from tokenmill import progress, storage
from tokenmill.display import redact
from tokenmill.errors import InputError
from tokenmill.jobs.job import Job, describe_files
from tokenmill.jobs.runner import Runner
from tokenmill.recipe import Recipe
from tokenmill.sources.corpus import Corpus, RawFile, SourceCursor
from tokenmill.sources.listing import Listing, SourceFile, list_source, login_of
from tokenmill.storage import S3Login
from tokenmill.store import layout
from tokenmill.store.store import Blob, Store
from tokenmill.threads import prefetch_map

_JOB_BYTES = 8 << 20
_JOB_FILES = 2000
_MOST_DOWNLOADS = 8
_RAW_FOLDER = layout.RAW_FILE.folder()


def list_corpus(recipe: Recipe, store: Store) -> Corpus:
    listings = [list_source(source, store.url) for source in recipe.sources]
    for selector in recipe.selectors():
        sources = selector.evaluation_sources()
        listings += [list_source(source, store.url, is_evaluation=True) for source in sources]
    return Corpus(listings)


class FetchResult(Struct, frozen=True):
    blobs: dict[str, Blob]  # The keys are the files' identities.


class FetchJob(Job[FetchResult], frozen=True):
    stage = "fetch"

    files: list[SourceFile]
    login: S3Login
    location_key: str
    immutable: bool  # The files belong to a commit, so they cannot change while they are read.

    def describe(self) -> str:
        return describe_files([file.name for file in self.files])

    def input_bytes(self) -> int:
        return sum(file.info.size or 0 for file in self.files)

    @cached_property
    def receipt(self) -> str:
        return layout.FETCH_RECEIPT.path(location=self.location_key, key=self.key())

    def run(self, store: Store) -> FetchResult:
        concurrency = max(store.io_concurrency, storage.io_concurrency(self.files[0].info.url))
        concurrency = min(concurrency, len(self.files), _MOST_DOWNLOADS)
        blobs = prefetch_map(partial(self._copy, store), self.files, concurrency)
        return FetchResult({f.identity: blob for f, blob in zip(self.files, blobs, strict=True)})

    def _copy(self, store: Store, file: SourceFile) -> Blob:
        listed = file.info
        with storage.draft(store.url_of(_RAW_FOLDER)) as draft:
            for chunk in storage.stream(listed, self.login):
                draft.write(chunk)
                progress.advance(len(chunk))
            now = listed if self.immutable else storage.stat(listed.url, self.login)
            if now is None or now.stamp != listed.stamp or listed.size not in (None, draft.size):
                raise InputError(
                    f"{listed.url} changed while it was read, or came with another size than it "
                    "was listed with. Run again once it is complete."
                )
            if file.sha256 not in (None, draft.sha256):
                raise InputError(
                    f"{listed.url} has the SHA-256 {draft.sha256}, not {file.sha256} as it should. "
                    "Get the file again, or correct the hash."
                )
            blob = Blob(layout.RAW_FILE.path(sha256=draft.sha256), draft.size)
            draft.commit(store.url_of(blob.path), durable=False)
        return blob


class SourceFetch(NamedTuple):
    """One source's part of a wave: its files, the copies that the store has, and the jobs."""

    cursor: SourceCursor
    files: list[SourceFile]
    stored: dict[str, Blob]
    jobs: list[FetchJob]

    def raw_files(self, results: Iterable[FetchResult]) -> list[RawFile]:
        """Returns the copy of each file, given the results of these jobs."""
        blobs = {identity: blob for result in results for identity, blob in result.blobs.items()}
        blobs |= self.stored
        return [
            RawFile(file.name, blobs[file.identity], redact(file.info.url)) for file in self.files
        ]


def plan_fetch(runner: Runner, cursor: SourceCursor, refresh: bool) -> SourceFetch:
    listing, files = cursor.listing, cursor.next_files()
    stored = {} if refresh else _reuse_stored_copies(runner, listing, files)
    jobs = [
        FetchJob(group, login_of(listing.source), listing.location_key, bool(listing.revision))
        for group in _groups([file for file in files if file.identity not in stored])
    ]
    return SourceFetch(cursor, files, stored, jobs)


def _reuse_stored_copies(
    runner: Runner, listing: Listing, files: list[SourceFile]
) -> dict[str, Blob]:
    """Returns, by identity, the copies that a pinned hash or an unchanged stamp vouches for."""
    folder = layout.FETCH_RECEIPT.folder(location=listing.location_key)
    latest: dict[str, tuple[Blob, str]] = {}
    for receipt, result in runner.receipt_folders.load(folder, FetchResult).items():
        latest |= {identity: (blob, receipt) for identity, blob in result.blobs.items()}
    vouched = {}
    for file in files:
        blob, receipt = latest.get(file.identity, (None, ""))
        if blob and (file.sha256 == blob.sha256 if file.sha256 else file.info.stamp):
            vouched[file.identity] = blob, receipt
    intact = runner.intact([blob for blob, _ in vouched.values()])
    copies = {}
    for identity, (blob, receipt) in vouched.items():
        if blob in intact:
            runner.record_reuse("fetch", receipt, [receipt, blob.path])
            copies[identity] = blob
    return copies


def _groups(files: list[SourceFile]) -> Iterator[list[SourceFile]]:
    group: list[SourceFile] = []
    size = 0
    for file in files:
        group.append(file)
        size += _JOB_BYTES if file.info.size is None else file.info.size
        if size >= _JOB_BYTES or len(group) == _JOB_FILES:
            yield group
            group, size = [], 0
    if group:
        yield group
