"""publish: writes the files that a version still lacks, and last its manifest."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tokenmill import storage
from tokenmill.errors import RestartBuild
from tokenmill.format.details import Examples
from tokenmill.format.manifest import Manifest, encode_manifest
from tokenmill.history.examples import published_examples
from tokenmill.jobs.job import Job
from tokenmill.report.page import report_renderer
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import report_url
from tokenmill.store.store import Store, in_dataset
from tokenmill.store.takedowns import TakedownChange


class NewVersion(NamedTuple):
    """A manifest, and the small files that no job has written, by their paths in the dataset."""

    manifest: Manifest
    files: dict[str, bytes]
    examples: Examples  # These go to the store's private side.
    takedowns: TakedownChange

    @property
    def manifest_path(self) -> str:
        return layout.VERSION_MANIFEST.path(version=self.manifest.version)


class WriteVersionJob(Job[None], frozen=True):
    stage = "publish"
    cached = False  # The files themselves show whether it is needed.

    version: NewVersion

    def describe(self) -> str:
        return f"version {self.version.manifest.version[:12]}"

    def input_paths(self) -> Iterable[str]:
        manifest = self.version.manifest
        return (in_dataset(manifest.name, shard.chunks_path) for shard in manifest.shards())

    def run(self, store: Store) -> None:
        (manifest, files, examples, _), manifest_path = self.version, self.version.manifest_path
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
        if examples.drops:
            examples_url, private_report_url = _private_urls(store, manifest)
            storage.write(examples_url, msgspec.json.encode(examples))
            storage.write(private_report_url, render(examples).encode())
        if manifest_path in files:  # It comes last, since it says that the version is whole.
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
    if version.examples.drops:
        reports += _private_urls(store, manifest)
    if lacking or None in storage.sizes(reports).values():
        return WriteVersionJob(version._replace(files=lacking))
    return None
