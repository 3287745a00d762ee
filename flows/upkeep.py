"""The flows that look after published datasets."""

from prefect import flow

from tokenmill.dataset.log import LogEntry
from tokenmill.dataset.versions import locate, read_manifest, version_named_by
from tokenmill.manage import gc
from tokenmill.manage.verify import Verification
from tokenmill.manage.versions import ManageAction
from tokenmill.storage import access, urls
from tokenmill.tasks.artifacts import summarizing_failure
from tokenmill.tasks.outcome import tag_run
from tokenmill.tasks.parameters import failing_clearly, require_absolute
from tokenmill.tasks.upkeep import change_log, collect, verify_version


@flow(name="verify-dataset", persist_result=False)
@failing_clearly
def verify_dataset(dataset: str, quick: bool = False) -> Verification:
    """Checks a dataset's current version, and fails if any object is damaged.

    Args:
        dataset: The dataset's folder, or one of its manifests.
        quick: Check only that each object exists and has its size.
    """
    with summarizing_failure(""):
        access.require("STORES", urls.absolute(require_absolute("a dataset", dataset)))
        folder, url = locate(dataset)
        manifest = read_manifest(url)
        tag_run(manifest.name)
        return verify_version(folder, manifest, quick, return_state=True).result()


@flow(name="manage-dataset", persist_result=False)
@failing_clearly
def manage_dataset(
    dataset: str,
    action: ManageAction,
    version: str | None = None,
    hold: bool = False,
    allow_restore: bool = False,
) -> LogEntry:
    """Rolls a dataset back, holds or releases it, or pins a version.

    Args:
        dataset: The dataset's folder.
        action: A hold keeps builds from publishing until a release. A pin keeps a version from gc.
        version: A version, or its start. Default for a rollback: the one before.
        hold: After a rollback, keep builds from publishing until a release.
        allow_restore: Roll back even to a version from before a takedown.
    """
    with summarizing_failure(""):
        access.require("STORES", urls.absolute(require_absolute("a dataset", dataset)))
        folder, url = locate(dataset)
        tag_run(urls.split(folder)[1])
        version = version or version_named_by(url)
        state = change_log(folder, action, version, hold, allow_restore, return_state=True)
        return state.result()


@flow(name="collect-garbage", persist_result=False)
@failing_clearly
def collect_garbage(
    where: str, keep: int = gc.KEEP, grace_days: float = gc.GRACE_DAYS, delete: bool = False
) -> gc.GcResult:
    """Removes what no kept version needs.

    Args:
        where: A store, or one dataset's folder.
        keep: How many of each dataset's latest versions to keep.
        grace_days: For how many days a replaced version stays.
        delete: Remove the files. Otherwise the run only says how many it would remove.
    """
    with summarizing_failure(""):
        place = urls.absolute(require_absolute("a store or a dataset", where))
        access.require("STORES", place)
        tag_run(urls.split(place)[1])
        return collect(place, keep, grace_days, delete, return_state=True).result()
