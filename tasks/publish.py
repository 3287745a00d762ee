"""The task of publish, and the guards before and the commit after it."""

from prefect import task

from tokenmill.history.leases import Lease
from tokenmill.pipeline import commit, guards, takedowns
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.repair import Repair
from tokenmill.sources.corpus import Corpus
from tokenmill.sources.listing import require_unchanged
from tokenmill.stages.publish import NewVersion, WriteVersionJob, plan_writing
from tokenmill.stages.tokenizer import BuildTokenizer
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def write_version(jobs: list[WriteVersionJob], store: Store) -> list[None]:
    """Writes a version's tokenizer, details, report and manifest."""
    return run_jobs(jobs, store)


def publish(
    build: Build,
    version: NewVersion,
    corpus: Corpus,
    tokenizer: BuildTokenizer,
    before: commit.DatasetState,
    lease: Lease,
    repair: Repair,
) -> commit.Outcome:
    with build.runner.timed("publish"):
        commit.require_same_head(build, before)
        for listing in corpus.listings:
            require_unchanged(listing, build.store.url)
        if build.options.repair:
            repair.check_new_version(version)
            _write(build, version)  # A repair mends its version even if the dataset is held.
        if held := commit.held_outcome(build, before, version.manifest):
            return held
        takedowns.require_nothing_restored(build, before.manifest, version)
        guards.require_documents(build, version.manifest)
        guards.require_known_text(build, version.manifest)
        if before.manifest:
            guards.check_shrinking(build, corpus.listings, before.manifest, version.manifest)
            guards.check_kept_tokenizer(build, tokenizer, before.manifest, version.manifest)
        _write(build, version)
        takedowns.record_takedowns(build, before.head, version)
        return commit.commit(build, lease, corpus.listings, before, version.manifest)


def _write(build: Build, version: NewVersion) -> None:
    if job := plan_writing(build.store, version):
        build.runner.map([job], write_version)
    else:
        build.runner.record_reuse("publish", version.manifest.version)
