"""publish: writes the files that a version lacks, and commits it unless a guard objects."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tokenmill import storage
from tokenmill.corpus.job import Job
from tokenmill.corpus.store import Store, in_dataset
from tokenmill.dataset import layout, log
from tokenmill.dataset.details import Examples
from tokenmill.dataset.manifest import Manifest, encode_manifest
from tokenmill.dataset.versions import report_url
from tokenmill.errors import RestartBuild
from tokenmill.manage.leases import Lease
from tokenmill.manage.work_files import DocumentTable, VersionRoots, published_examples, write_roots
from tokenmill.pipeline.build import Build, Repair, Status
from tokenmill.pipeline.guards import (
    check_kept_tokenizer,
    check_shrinking,
    location_hash,
    record_takedowns,
    require_documents,
    require_known_text,
    require_nothing_restored,
)
from tokenmill.pipeline.train import BuildTokenizer
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.listing import Listing, require_unchanged
from tokenmill.steps.exclude.takedowns import TakedownChange
from tokenmill.steps.redact import redacted
from tokenmill.storage import urls
from tokenmill.web.report import report_renderer


class NewVersion(NamedTuple):
    """A manifest, and the small files that no job has written, by their paths in the dataset."""

    manifest: Manifest
    files: dict[str, bytes]
    examples: Examples  # These go to the store's private side.
    takedowns: TakedownChange
    tables: list[DocumentTable]

    @property
    def manifest_path(self) -> str:
        return layout.VERSION_MANIFEST.path(version=self.manifest.version)


class WriteVersionJob(Job[None], frozen=True):
    stage = "publish"
    kind = "write version"
    activity = "Writing the manifest"
    cached = False  # The files themselves show whether it is needed.

    version: NewVersion

    def describe(self) -> str:
        return f"version {self.version.manifest.version[:12]}"

    def input_paths(self) -> Iterable[str]:
        manifest = self.version.manifest
        return (in_dataset(manifest.name, shard.chunks_path) for shard in manifest.shards())

    def run(self, store: Store) -> None:
        (manifest, files, examples, *_), manifest_path = self.version, self.version.manifest_path
        folder = store.dataset_folder(manifest.name)
        for path in files.keys() - {manifest_path}:
            storage.write(urls.join(folder, path), files[path])
        expected = {urls.join(folder, stored.path): stored.size for stored in manifest.objects()}
        for url, size in storage.sizes(expected).items():
            if size is None or expected[url] not in (None, size):
                raise RestartBuild(f"{url} went missing during the build.")
        render = report_renderer(folder, manifest)
        positions = Examples.without_notes(published_examples(folder, manifest))
        storage.write(report_url(folder, manifest.version), render(positions).encode())
        if examples.drops or examples.warnings:
            examples_url, private_report_url = _private_urls(store, manifest)
            storage.write(examples_url, msgspec.json.encode(examples))
            storage.write(private_report_url, render(examples).encode())
        if manifest_path in files:  # It comes last, since it says that the version is complete.
            storage.write(urls.join(folder, manifest_path), files[manifest_path])


def _private_urls(store: Store, manifest: Manifest) -> list[str]:
    templates = layout.PRIVATE_EXAMPLES, layout.PRIVATE_REPORT
    return [
        store.url_of(t.path(dataset=manifest.name, version=manifest.version)) for t in templates
    ]


def plan_writing(store: Store, version: NewVersion) -> WriteVersionJob | None:
    """Returns None if the store has the whole version already."""
    manifest, folder = version.manifest, store.dataset_folder(version.manifest.name)
    files = version.files | {version.manifest_path: encode_manifest(manifest)}
    lacking = {
        path: data
        for path, data in files.items()
        if storage.read_if_present(urls.join(folder, path)) != data
    }
    reports = [report_url(folder, manifest.version)]
    if version.examples.drops or version.examples.warnings:
        reports += _private_urls(store, manifest)
    if lacking or None in storage.sizes(reports).values():
        return WriteVersionJob(version._replace(files=lacking, tables=[]))
    return None


class DatasetState(NamedTuple):
    """The dataset as it was before the build listed its sources."""

    head: log.LogEntry | None
    manifest: Manifest | None


class Outcome(NamedTuple):
    status: Status
    manifest: Manifest  # The version that is now current.
    replaced: Manifest | None = None  # This was current until the build published.


def read_state(build: Build) -> DatasetState:
    head = log.head(build.folder)
    return DatasetState(head, log.current_manifest(build.folder, head))


def require_same_head(build: Build, before: DatasetState) -> None:
    """Restarts a build that another has overtaken, since it may have read older input."""
    head = log.head(build.folder)
    if head and head != before.head:
        raise RestartBuild(
            f"During this build, {head.run or 'another run'} made version {head.version[:12]} "
            f"current ({head.action})."
        )


def held_outcome(build: Build, before: DatasetState, new: Manifest) -> Outcome | None:
    """Returns the outcome if the dataset is held at another version, and otherwise None."""
    head, current = before
    if not (head and current and head.held and head.version != new.version):
        return None
    build.warn(
        f"The dataset is held at version {head.version[:12]}, so this build was not published. "
        "Release it with `tokenmill rollback DATASET --release`."
    )
    log.sync_current_manifest(build.folder)
    return Outcome("held", current)


def commit(
    build: Build, lease: Lease, listings: list[Listing], before: DatasetState, version: NewVersion
) -> Outcome:
    """Records what gc must keep for a version that is written, and adds it to the log."""
    new = version.manifest
    datasets = layout.DATASET.folder() + "/"  # The manifest itself names the files in there.
    paths = sorted(path for path in build.runner.roots if not path.startswith(datasets))
    locations = {source.label: location_hash(source) for source in build.recipe.sources}
    patterns = {found.source.label: found.pattern for found in listings if not found.is_evaluation}
    write_roots(
        build.store.url,
        new.name,
        new.version,
        VersionRoots(paths, locations, patterns, version.tables),
    )
    lease.check()
    if before.head and before.head.version == new.version:
        log.sync_current_manifest(build.folder)
        return Outcome("unchanged", new)
    entry = log.entry_for_version(build.folder, before.head, "publish", new, build.run_name)
    if not log.commit(build.folder, entry):
        require_same_head(build, before)
        raise RestartBuild(f"The next entry in the log of {build.folder} could not be created.")
    return Outcome("published", new, before.manifest)


def publish(
    build: Build,
    version: NewVersion,
    corpus: Corpus,
    tokenizer: BuildTokenizer,
    before: DatasetState,
    lease: Lease,
    repair: Repair,
) -> Outcome:
    with build.runner.stage("publish"):
        outcome = _publish(build, version, corpus, tokenizer, before, lease, repair)
    build.runner.end_stage("publish", f"{outcome.status}, version {outcome.manifest.version[:12]}")
    return outcome


def _publish(
    build: Build,
    version: NewVersion,
    corpus: Corpus,
    tokenizer: BuildTokenizer,
    before: DatasetState,
    lease: Lease,
    repair: Repair,
) -> Outcome:
    require_same_head(build, before)
    for listing in corpus.listings:
        require_unchanged(listing, build.store.url)
    if build.options.repair:
        repair.check_new_version(version)
        _write(build, corpus, version)  # A repair fixes its version even if the dataset is held.
    if held := held_outcome(build, before, version.manifest):
        return held
    require_nothing_restored(build, before.manifest, version)
    require_documents(build, version.manifest)
    require_known_text(build, version.manifest)
    if before.manifest:
        check_shrinking(build, corpus.listings, before.manifest, version.manifest)
        check_kept_tokenizer(build, tokenizer, before.manifest, version.manifest)
    _write(build, corpus, version)
    record_takedowns(build, before.head, version)
    return commit(build, lease, corpus.listings, before, version)


def _write(build: Build, corpus: Corpus, version: NewVersion) -> None:
    redactions = [step for listing in corpus.listings for step in listing.redactions()]
    warnings = [redacted(own, redactions) for own in build.warnings if own not in build.mishaps]
    examples = msgspec.structs.replace(version.examples, warnings=warnings)
    if job := plan_writing(build.store, version._replace(examples=examples)):
        build.runner.map([job])
    else:
        build.runner.record_reuse("publish", version.manifest.version)
