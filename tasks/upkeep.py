"""The tasks that look after published datasets."""

from prefect import get_run_logger, runtime, task
from prefect.cache_policies import NO_CACHE

from tokenmill.dataset.log import LogEntry
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import byte_size, counted
from tokenmill.manage import gc, versions
from tokenmill.manage.verify import Verification
from tokenmill.tasks.artifacts import announce_log_entry, announce_verification
from tokenmill.tasks.parameters import failing_clearly


@task(name="verify", cache_policy=NO_CACHE, persist_result=False)
@failing_clearly
def verify_version(folder: str, manifest: Manifest, quick: bool) -> Verification:
    found = versions.audit(folder, manifest, quick)
    announce_verification(manifest.name, found)
    found.require_intact(folder)
    return found


@task(name="change_log", cache_policy=NO_CACHE, persist_result=False)
@failing_clearly
def change_log(
    folder: str, action: versions.ManageAction, version: str | None, hold: bool, allow_restore: bool
) -> LogEntry:
    by = f"run {runtime.flow_run.id}"
    entry = versions.manage(folder, action, version, hold, allow_restore, by)
    announce_log_entry(folder, action, entry, is_new=entry.run == by)
    return entry


@task(name="gc", cache_policy=NO_CACHE, persist_result=False)
@failing_clearly
def collect(where: str, keep: int, grace_days: float, delete: bool) -> gc.GcResult:
    sweep = gc.collect(where, keep, grace_days, delete)
    log, size = get_run_logger(), byte_size(sum(item.size for item in sweep.garbage))
    verb = "Removed" if sweep.removed else "Would remove"
    log.info("%s %s (%s).", verb, counted(len(sweep.garbage), "file"), size)
    for name in sweep.busy:
        log.warning("%s is being written, so it, raw/ and work/ were left alone.", name)
    return sweep
