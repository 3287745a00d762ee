"""publish: writes the files that a version still lacks, and last its manifest."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from tokenmill import storage
from tokenmill.errors import RestartBuild
from tokenmill.format.details import DropNote
from tokenmill.format.manifest import Manifest, encode_manifest
from tokenmill.jobs.job import Job
from tokenmill.report.page import render
from tokenmill.storage import urls
from tokenmill.store import layout
from tokenmill.store.datasets import report_url
from tokenmill.store.store import Store, in_dataset


class NewVersion(NamedTuple):
    """A manifest, and the small files that no job has written, by their paths in the dataset."""

    manifest: Manifest
    files: dict[str, bytes]
    notes: list[DropNote]  # There is one for each example of a drop. They go with the report.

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
        (manifest, files, notes), manifest_path = self.version, self.version.manifest_path
        folder = store.dataset_folder(manifest.name)
        for path in files.keys() - {manifest_path}:
            storage.write(urls.join(folder, path), files[path])
        expected = {urls.join(folder, stored.path): stored.size for stored in manifest.objects()}
        for url, size in storage.sizes(expected).items():
            if size is None or expected[url] not in (None, size):
                raise RestartBuild(f"{url} went missing during the build.")
        if any(note != DropNote() for note in notes):
            notes_path = layout.REPORT_NOTES.path(version=manifest.version)
            storage.write(urls.join(folder, notes_path), msgspec.json.encode(notes))
        storage.write(report_url(folder, manifest.version), render(folder, manifest).encode())
        if manifest_path in files:  # It comes last, since it says that the version is whole.
            storage.write(urls.join(folder, manifest_path), files[manifest_path])


def plan_writing(store: Store, version: NewVersion) -> WriteVersionJob | None:
    """Returns None if the store has the whole version already."""
    manifest, folder = version.manifest, store.dataset_folder(version.manifest.name)
    files = version.files | {version.manifest_path: encode_manifest(manifest)}
    lacking = {
        path: data
        for path, data in files.items()
        if storage.read_if_present(urls.join(folder, path)) != data
    }
    if lacking or not storage.stat(report_url(folder, manifest.version)):
        return WriteVersionJob(version._replace(files=lacking))
    return None
