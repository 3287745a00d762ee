"""What --repair adds to a build: it trusts no object of a version until it has read it.

A damaged object stays in place until its replacement is renamed over it.
"""

from collections.abc import Container

from tokenmill.checks.verify import verify
from tokenmill.display import counted
from tokenmill.errors import DatasetError, RestartBuild
from tokenmill.format.manifest import Manifest
from tokenmill.history import log
from tokenmill.pipeline.build import Build
from tokenmill.stages.publish import NewVersion
from tokenmill.store.store import in_dataset


class Repair:
    """Remembers, across restarts, the versions that it has read. Without --repair it is idle."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._verified: set[str] = set()
        self._damaged_versions: list[Manifest] = []

    def check_current_version(self) -> None:
        if not self._build.options.repair:
            return
        current = log.current_manifest(self._build.folder, log.head(self._build.folder))
        if current and (warning := self._mark_damage(current)):
            self._build.warn(warning)

    def check_new_version(self, version: NewVersion) -> None:
        """Restarts on damage. A build may give an earlier version, or share objects with one."""
        if warning := self._mark_damage(version.manifest, {*version.files, version.manifest_path}):
            raise RestartBuild(warning)

    def _mark_damage(self, manifest: Manifest, not_yet_written: Container[str] = ()) -> str | None:
        """Has the runner make a version's damaged objects again, and says if there are any."""
        if manifest.version in self._verified:
            return None
        self._verified.add(manifest.version)
        found = verify(self._build.folder, manifest).damaged
        paths = [damage.path for damage in found if damage.path not in not_yet_written]
        if not paths:
            return None
        self._damaged_versions.append(manifest)
        self._build.runner.mark_damaged(in_dataset(self._build.recipe.name, p) for p in paths)
        damage = counted(len(paths), "damaged object")
        return f"The repair found {damage} to make again in version {manifest.version[:12]}."

    def report_what_is_left(self) -> None:
        """Names the damage that this build could not mend, since its recipe gives other objects."""
        for manifest in self._damaged_versions:
            if left := verify(self._build.folder, manifest).damaged:
                message = (
                    f"Version {manifest.version[:12]} still has "
                    f"{counted(len(left), 'damaged object')}. Mending it takes the recipe and the "
                    "sources that it was built from."
                )
                head = log.head(self._build.folder)
                if head and head.version == manifest.version:
                    raise DatasetError(f"{message} It is the current version.")
                self._build.warn(message)
