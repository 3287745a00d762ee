"""publish: makes a version the dataset's current one, if nothing stands in the way."""

from functools import partial
from typing import Literal, NamedTuple

from msgspec import Struct

from tokenmill import storage
from tokenmill.display import byte_size, quoted, redact
from tokenmill.errors import InputError, RestartBuild
from tokenmill.format.hashing import key
from tokenmill.format.manifest import Manifest, encode_manifest
from tokenmill.history import log, roots
from tokenmill.history.leases import Lease
from tokenmill.recipe import Source
from tokenmill.report.page import render
from tokenmill.stages import repair
from tokenmill.stages.assemble import Version
from tokenmill.stages.build import Build, timed
from tokenmill.stages.extract import Corpus
from tokenmill.stages.fetch import require_unchanged
from tokenmill.stages.jobs import Job
from tokenmill.storage import urls
from tokenmill.store.datasets import report_url, version_url

Status = Literal["published", "unchanged", "held"]


class Start(NamedTuple):
    """The dataset as it was before the sources were listed."""

    head: log.LogEntry | None
    manifest: Manifest | None


class Outcome(NamedTuple):
    status: Status
    manifest: Manifest  # of the version that is now current


class Written(Struct, frozen=True):
    files: int


def start(build: Build) -> Start:
    head = log.head(build.folder)
    return Start(head, log.current_manifest(build.folder, head))


@timed("publish")
def publish(build: Build, version: Version, corpus: Corpus, began: Start, lease: Lease) -> Outcome:
    manifest, head, folder = version.manifest, began.head, build.folder
    _require_same_head(build, head)
    for listing in corpus.listings:
        require_unchanged(listing, build.store)
    if build.repair:
        _mend(build, version)
    if head and head.held and began.manifest and head.version != manifest.version:
        build.warn(
            f"The dataset is held at version {head.version[:12]}, so this build was not published. "
            "Release it with `tokenmill rollback DATASET --release`."
        )
        log.sync_current_manifest(folder)
        return Outcome("held", began.manifest)
    if began.manifest and not build.allow_shrink:
        _require_no_shrinking(build, began.manifest, manifest)

    _write(build, version)
    places = {source.label: _place(source) for source in build.recipe.sources}
    used = sorted(path for path in build.used if not path.startswith("datasets/"))
    roots.write(build.store, manifest.name, manifest.version, roots.VersionRoots(used, places))
    lease.check()
    if head and head.version == manifest.version:
        log.sync_current_manifest(folder)
        return Outcome("unchanged", manifest)
    if not log.commit(
        folder, log.entry_for_version(folder, head, "publish", manifest, build.run_name)
    ):
        _require_same_head(build, head)
        raise RestartBuild(f"The next entry in {urls.join(folder, 'log')} could not be created.")
    return Outcome("published", manifest)


def _require_same_head(build: Build, head: log.LogEntry | None) -> None:
    if (now := log.head(build.folder)) != head and now:
        raise RestartBuild(
            f"During this build, {now.run or 'another run'} made version {now.version[:12]} "
            f"current ({now.action}). The sources were listed again after that."
        )


def _mend(build: Build, version: Version) -> None:
    """The version that a repair builds may be an earlier one, or share objects with one."""
    name = version.manifest.version
    unwritten = {*version.files, f"versions/{name}.json"}
    if found := repair.mark_damage(build, version.manifest, unwritten):
        raise RestartBuild(found)
    _write(build, version)  # also under a hold


def _write(build: Build, version: Version) -> None:
    """Writes what the version still lacks, and last the file that says that it exists."""
    manifest, folder = version.manifest, build.folder
    files = {urls.join(folder, path): data for path, data in version.files.items()}
    files[version_url(folder, manifest.version)] = encode_manifest(manifest)
    due = {url: data for url, data in files.items() if storage.read_if_present(url) != data}
    if due or not storage.stat(report_url(folder, manifest.version)):
        work = partial(write_version, folder, manifest, due)
        needs = sorted(build.stages["validate"].ran)
        build.run(
            "publish", [Job(f"version {manifest.version[:12]}", work, Written, None, 0, needs)]
        )
    else:
        build.stages["publish"].reused.add(manifest.version)


def write_version(folder: str, manifest: Manifest, files: dict[str, bytes]) -> Written:
    last = version_url(folder, manifest.version)
    for url in files.keys() - {last}:
        storage.write(url, files[url])
    wanted = {urls.join(folder, stored.path): stored.size for stored in manifest.objects()}
    for url, size in storage.sizes(wanted).items():
        if size is None or wanted[url] not in (None, size):
            raise RestartBuild(f"{url} went missing during the build, and is made again.")
    page = render(folder, manifest)
    storage.write(report_url(folder, manifest.version), page.encode())
    if last in files:
        storage.write(last, files[last])
    return Written(len(files))


def _place(source: Source) -> str:
    return key(redact(str(source.whereabouts())))


def _require_no_shrinking(build: Build, old: Manifest, new: Manifest) -> None:
    recorded = roots.read(build.store, old.name, old.version)
    before = {record.name: record for record in old.sources}
    for source, now in zip(build.recipe.sources, new.sources, strict=True):
        moved = recorded and recorded.places.get(source.label) != _place(source)
        if moved or source.settings() not in old.recipe["sources"]:
            continue
        was = before[source.label]
        if 2 * now.text_bytes_read < was.text_bytes_read or 2 * now.records_read < was.records_read:
            raise InputError(
                f"Source {quoted(source.label)} has lost more than half: it had "
                f"{was.records_read:,} records ({byte_size(was.text_bytes_read)}) and now has "
                f"{now.records_read:,} ({byte_size(now.text_bytes_read)}). Nothing was published. "
                "If it is complete, build with --allow-shrink."
            )
