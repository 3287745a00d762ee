"""Copies one version into another folder or bucket, where it appears only once complete."""

from collections.abc import Iterable

from msgspec import Struct

from tokenmill import storage
from tokenmill.dataset import layout, log
from tokenmill.dataset.manifest import Manifest, StoredObject
from tokenmill.dataset.versions import REPAIR, read_manifest_file, report_url, version_url
from tokenmill.display import listed, quoted, redact
from tokenmill.errors import DatasetError, RestartBuild, StorageError, UsageError
from tokenmill.manage.leases import lease, path_in_store, store_containing
from tokenmill.manage.verify import verify
from tokenmill.manage.versions import user_name
from tokenmill.manage.work_files import published_examples
from tokenmill.parallel import prefetch_map
from tokenmill.storage import urls
from tokenmill.storage.objects import copy_file

_FILES_AT_ONCE = 4


class CopyResult(Struct, frozen=True):
    """What `tokenmill copy --json` prints."""

    version: str
    manifest: str  # The URL of the version in its new place.
    copied: int  # These two count objects.
    reused: int


def copy_version(folder: str, manifest_url: str, destination: urls.Location) -> CopyResult:
    """Makes a version the current one of the dataset at `destination`, which may be new."""
    manifest, data = read_manifest_file(manifest_url)
    target = urls.absolute(destination).rstrip("/")
    storage.require_writable(target)
    path = path_in_store(target)
    _require_room(folder, target, manifest)
    _require_nothing_private(folder, manifest)
    with lease(store_containing(path), urls.split(path)[1]) as held:
        head = log.head(target)
        objects = {stored.path: stored for stored in manifest.objects()}
        copied = _copy_until_intact(folder, target, manifest, objects)
        _copy_report(folder, target, manifest)
        try:
            held.check()
        except RestartBuild:
            raise StorageError(f"The copy lost its lease on {target}. Run it again.") from None
        storage.write(version_url(target, manifest.version), data)
        if head and head.version == manifest.version:
            log.sync_current_manifest(target)
        elif not log.commit(
            target, log.entry_for_version(target, head, "publish", manifest, user_name())
        ):
            raise DatasetError(f"Another run changed {target} during the copy. Run it again.")
    location = redact(version_url(target, manifest.version))
    return CopyResult(manifest.version, location, len(copied), len(objects) - len(copied))


def _require_room(folder: str, target: str, manifest: Manifest) -> None:
    if path_in_store(target) == path_in_store(folder):
        raise UsageError(f"The dataset is at {target} already. Name another place.")
    if storage.stat(target):
        raise UsageError(f"{target} is a file. Name a folder for the dataset.")
    if storage.walk(urls.join(target, layout.VERSION_ROOTS.folder())):
        inside = urls.join(target, layout.DATASET.path(dataset=manifest.name))
        raise UsageError(f"{target} is a store. To copy the dataset into it, give {inside}.")
    head = log.head(target)
    if (current := log.current_manifest(target, head)) and current.name != manifest.name:
        raise UsageError(f"{target} holds the dataset {quoted(current.name)}. Name another place.")
    if head and head.held and head.version != manifest.version:
        raise UsageError(f"{target} is held. Release it with `tokenmill rollback --release`.")


def _require_nothing_private(folder: str, manifest: Manifest) -> None:
    """A stored version may hold excerpts of what steps dropped, and their `args`."""
    cleaned = {source.name for source in manifest.sources if source.steps}
    examples = published_examples(folder, manifest) if cleaned else []
    steps = [step for source in manifest.recipe["sources"] for step in source.get("steps", ())]
    if any(example.text and example.source in cleaned for example in examples):
        held = f"excerpts of documents that its steps dropped, in {manifest.examples_path}"
    elif any(isinstance(step.get("python", {}).get("args"), dict) for step in steps):
        held = "the args of a python step, in its manifest"
    else:
        return
    raise DatasetError(
        f"Version {manifest.version[:12]} holds {held}. Build the dataset again, and copy the new "
        "version. To hand on this one as it is, copy its folder with a tool such as cp or rclone."
    )


def _copy_report(folder: str, target: str, manifest: Manifest) -> None:
    """A report that has notes beside it quotes them, and so stays behind."""
    notes = urls.join(folder, layout.REPORT_NOTES.path(version=manifest.version))
    report = storage.read_if_present(report_url(folder, manifest.version))
    if report and storage.read_if_present(notes) is None:
        storage.write(report_url(target, manifest.version), report)


def _copy_until_intact(
    folder: str, target: str, manifest: Manifest, objects: dict[str, StoredObject]
) -> set[str]:
    """Returns the paths that it copied. What an earlier attempt left is checked, and kept."""

    def copy(path: str) -> None:
        if not copy_file(urls.join(folder, path), urls.join(target, path), objects[path].sha256):
            raise DatasetError(f"{urls.join(folder, path)} is missing or damaged. {REPAIR}")

    def copy_and_verify(paths: Iterable[str]) -> set[str]:
        list(prefetch_map(copy, sorted(paths), _FILES_AT_ONCE))
        return {damage.path for damage in verify(target, manifest).damaged} & objects.keys()

    sizes = storage.sizes(urls.join(target, path) for path in objects)
    lacking = {path for path in objects if sizes[urls.join(target, path)] is None}
    if (damaged := copy_and_verify(lacking)) and (left := copy_and_verify(damaged)):
        raise StorageError(
            f"The copies of {listed(sorted(left), 3)} in {target} fail their checks, so the "
            "version was not published there. Run `tokenmill verify` on the original."
        )
    return lacking | damaged
