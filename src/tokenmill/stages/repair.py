"""What --repair adds to a build: it trusts no stored object of a version that it has not read.

Damaged objects stay in place until their replacements are renamed over them.
"""

from collections.abc import Container

from tokenmill.checks.verify import verify
from tokenmill.display import counted
from tokenmill.errors import DatasetError
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.stages.build import Build


def mark_damage(build: Build, manifest: Manifest, unwritten: Container[str] = ()) -> str | None:
    """Has the next pass make a version's damaged objects again. Says so if there are any."""
    if manifest.version in build.verified:
        return None
    build.verified.add(manifest.version)
    damaged = [d.path for d in verify(build.folder, manifest).damaged if d.path not in unwritten]
    if not damaged:
        return None
    build.mending.append(manifest)
    build.damaged.update(f"{build.dataset_path}/{path}" for path in damaged)
    return f"The repair found {counted(len(damaged), 'damaged object')} to make again."


def report_what_is_left(build: Build) -> None:
    """A build can only make the objects that its own recipe and sources give."""
    head = log.head(build.folder)
    for manifest in build.mending:
        if left := verify(build.folder, manifest).damaged:
            message = (
                f"Version {manifest.version[:12]} still has {counted(len(left), 'damaged object')}"
                ". Mending it takes the recipe and the sources that it was built from."
            )
            if head and head.version == manifest.version:
                raise DatasetError(f"{message} It is the current version.")
            build.warn(message)
