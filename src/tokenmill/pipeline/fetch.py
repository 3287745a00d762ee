"""fetch: lists the sources, and copies each file into the store under its hash.

Files are reused one by one rather than job by job, so that a new file is fetched alone.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

from msgspec import Struct

from tokenmill import progress, storage
from tokenmill.corpus.job import Job, describe_files
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.store import HELD_IN_MEMORY, Blob, Store
from tokenmill.dataset import layout
from tokenmill.dataset.hashing import key, sha256
from tokenmill.display import redact
from tokenmill.errors import InputError
from tokenmill.parallel import prefetch_map
from tokenmill.pipeline.build import Build
from tokenmill.sources.corpus import Corpus, SourceCursor
from tokenmill.sources.dolma import with_steps
from tokenmill.sources.listing import Listing, SourceFile, list_source, login_of
from tokenmill.sources.raw import ChunkTableWriter, Pack, PackedAt, RawFile, put_pack
from tokenmill.sources.settings import Source
from tokenmill.steps.listed import SourceSteps
from tokenmill.steps.step import FetchFile, StepFile
from tokenmill.storage import S3Login, access, pacing, urls

_JOB_BYTES = 8 << 20
_JOB_FILES = 2000
_MAX_DOWNLOADS = 8
_MIN_PACKED_FILES = 100
_LARGEST_PACKED_FILE = 256 << 10
_RAW_FOLDER = layout.RAW_FILE.folder()


def list_corpus(build: Build, fetch_file: FetchFile | None = None) -> Corpus:
    """Lists the sources. It first finds their steps' models and code, which may be mistaken."""
    recipe, fetch_file = build.recipe, fetch_file or partial(fetch_model, build)
    with build.runner.stage("fetch"):
        for step in recipe.corpus_steps():
            step.check_inputs()
        evaluation = [s for step in recipe.corpus_steps() for s in step.evaluation_sources()]
        sources = [*recipe.sources, *evaluation]
        steps = recipe.ready_steps(fetch_file)
        steps += [SourceSteps.of(source.ready_steps(fetch_file)) for source in evaluation]
        listings = [
            with_steps(list_source(source, build.store.url, number >= len(recipe.sources)), own)
            for number, (source, own) in enumerate(zip(sources, steps, strict=True))
        ]
    corpus = Corpus(listings)
    for warning in (warning for listing in listings for warning in listing.warnings()):
        build.warn(warning)
    return corpus


def fetch(build: Build, cursors: list[SourceCursor]) -> None:
    """Gives each cursor the stored copies of its next files."""
    with build.runner.stage("fetch"):
        wave = [plan_fetch(build, cursor) for cursor in cursors]
        for cursor, files in zip(cursors, _fetched(build, wave), strict=True):
            cursor.add_files(files)


def _fetched(build: Build, wave: list["SourceFetch"]) -> list[list[RawFile]]:
    jobs = [job for source in wave for job in source.jobs]
    results = iter(build.runner.map(jobs, rerun=jobs))  # No cache entry vouches for their files.
    return [source.raw_files(itertools.islice(results, len(source.jobs))) for source in wave]


def fetch_listed(build: Build, listing: Listing) -> list[RawFile]:
    """Fetches files that give no documents of their own."""
    return _fetched(build, [plan_fetch(build, SourceCursor(listing, None, listing.files, None))])[0]


def fetch_model(build: Build, location: str) -> StepFile:
    """Copies a step's model or file into the store as it would a source's, and reuses it so."""
    access.require("SOURCES", location)
    if storage.stat(location) is None:
        raise InputError(f"there is no file at {location}. Check the path.")
    listing = list_source(Source(name="model", path=location, format="code"), build.store.url)
    (file,) = fetch_listed(build, listing)
    return StepFile(file.blob.sha256, stored=(build.store, file.blob, file.chunks))


class StoredCopy(NamedTuple):
    blob: Blob
    chunks: Blob | None = None
    packed: PackedAt | None = None

    def stored_blobs(self) -> list[Blob]:
        return [self.packed.pack] if self.packed else list(filter(None, (self.blob, self.chunks)))


class FetchResult(Struct, frozen=True):
    blobs: dict[str, Blob]  # The keys are the files' identities.
    chunks: dict[str, Blob] = {}  # Each large file has a `ChunkTable`.
    packed: list[str] = []  # The identities of the files in the pack.
    pack: Pack | None = None

    def copies(self) -> dict[str, StoredCopy]:
        copies = {own: StoredCopy(blob, self.chunks.get(own)) for own, blob in self.blobs.items()}
        places = self.pack.files() if self.pack else ()
        for name, (blob, place) in zip(self.packed, places, strict=True):
            copies[name] = StoredCopy(blob, None, place)
        return copies


class FetchJob(Job[FetchResult], frozen=True):
    stage = "fetch"
    kind = "fetch"
    activity = "Copying files"

    files: list[SourceFile]
    login: S3Login
    location_key: str
    immutable: bool  # The files belong to a commit, so they cannot change while they are read.

    def describe(self) -> str:
        return describe_files([file.name for file in self.files])

    def input_bytes(self) -> int:
        return sum(file.info.size or 0 for file in self.files)

    @cached_property
    def cache_entry(self) -> str:
        return layout.FETCH_ENTRY.path(location=self.location_key, key=self.key())

    def run(self, store: Store) -> FetchResult:
        with pacing.shared(lambda server: store.url_of(layout.RATE_LIMIT.path(key=key(server)))):
            return self._fetch(store)

    def _fetch(self, store: Store) -> FetchResult:
        concurrency = max(store.io_concurrency, storage.io_concurrency(self.files[0].info.url))
        concurrency = min(concurrency, len(self.files), _MAX_DOWNLOADS)
        small = [file for file in self.files if _size_of(file) <= _LARGEST_PACKED_FILE]
        result, alone = FetchResult({}), self.files
        if len(small) >= _MIN_PACKED_FILES:
            contents, hashes = zip(*prefetch_map(self._read, small, concurrency), strict=True)
            pack = put_pack(store, contents, list(hashes))
            result = FetchResult({}, {}, [file.identity for file in small], pack)
            alone = [file for file in self.files if _size_of(file) > _LARGEST_PACKED_FILE]
        copies = prefetch_map(partial(self._copy, store), alone, concurrency)
        for file, copy in zip(alone, copies, strict=True):
            result.blobs[file.identity] = copy.blob
            if copy.chunks:
                result.chunks[file.identity] = copy.chunks
        return result

    def _read(self, file: SourceFile) -> tuple[bytes, str]:
        """Returns a small file's content and its hash."""
        if urls.is_local(file.info.url):  # One byte more shows if it has grown.
            content = storage.read(file.info.url, 0, int(_size_of(file)) + 1)
        else:
            content = b"".join(storage.stream(file.info, self.login))
        self._require_as_listed(file, len(content), digest := sha256(content))
        progress.advance(len(content))
        return content, digest

    def _copy(self, store: Store, file: SourceFile) -> StoredCopy:
        table = ChunkTableWriter()
        with storage.draft(store.url_of(_RAW_FOLDER)) as draft:
            for chunk in storage.stream(file.info, self.login):
                draft.write(chunk)
                table.add(chunk)
                progress.advance(len(chunk))
            self._require_as_listed(file, draft.size, draft.sha256)
            blob = Blob(layout.RAW_FILE.path(sha256=draft.sha256), draft.size)
            draft.commit(store.url_of(blob.path), durable=False)
        is_large = blob.size > HELD_IN_MEMORY
        return StoredCopy(blob, store.put_arrays(*table.table()) if is_large else None)

    def _require_as_listed(self, file: SourceFile, size: int, digest: str) -> None:
        listed = file.info
        now = listed if self.immutable else storage.stat(listed.url, self.login)
        if now is None or now.stamp != listed.stamp or listed.size not in (None, size):
            raise InputError(
                f"{listed.url} changed while it was read, or came with another size than it "
                "was listed with. Run again once it is complete."
            )
        if file.sha256 not in (None, digest):
            raise InputError(
                f"{listed.url} has the SHA-256 {digest}, not {file.sha256} as it should. "
                "Get the file again, or correct the hash."
            )


def _size_of(file: SourceFile) -> float:
    return math.inf if file.info.size is None else file.info.size


class SourceFetch(NamedTuple):
    """One source's part of a wave: its files, the copies that the store has, and the jobs."""

    cursor: SourceCursor
    files: list[SourceFile]
    stored: dict[str, StoredCopy]
    jobs: list[FetchJob]

    def raw_files(self, results: Iterable[FetchResult]) -> list[RawFile]:
        """Returns the copy of each file, given the results of these jobs."""
        copies = {name: copy for result in results for name, copy in result.copies().items()}
        copies |= self.stored
        return [
            RawFile(file.name, redact(file.info.url), *copies[file.identity]) for file in self.files
        ]


def plan_fetch(build: Build, cursor: SourceCursor) -> SourceFetch:
    listing, files = cursor.listing, cursor.next_files()
    stored = {} if build.options.refresh else _reuse_stored_copies(build.runner, listing, files)
    jobs = [
        FetchJob(group, login_of(listing.source), listing.location_key, bool(listing.revision))
        for group in _groups([file for file in files if file.identity not in stored])
    ]
    return SourceFetch(cursor, files, stored, jobs)


def _reuse_stored_copies(
    runner: Runner, listing: Listing, files: list[SourceFile]
) -> dict[str, StoredCopy]:
    """Returns, by identity, the copies that a pinned hash or an unchanged stamp vouches for."""
    folder = layout.FETCH_ENTRY.folder(location=listing.location_key)
    latest: dict[str, tuple[StoredCopy, str]] = {}
    for entry, result in runner.cache_folders.load(folder, FetchResult).items():
        latest |= {identity: (copy, entry) for identity, copy in result.copies().items()}
    vouched = {}
    for file in files:
        copy, entry = latest.get(file.identity, (None, ""))
        if copy and (file.sha256 == copy.blob.sha256 if file.sha256 else file.info.stamp):
            vouched[file.identity] = copy, entry
    intact = runner.intact({blob for copy, _ in vouched.values() for blob in copy.stored_blobs()})
    copies = {}
    for identity, (copy, entry) in vouched.items():
        if intact.issuperset(blobs := copy.stored_blobs()):
            runner.record_reuse("fetch", entry, [entry, *(blob.path for blob in blobs)])
            copies[identity] = copy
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
