"""The tasks of validate: one for each shard that has been written."""

from prefect import task

from tokenmill.pipeline.build import Build
from tokenmill.stages.encode import EncodedShard, ShardFiles
from tokenmill.stages.validate import ValidateJob, ValidateResult, plan_validation
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def validate_shard(jobs: list[ValidateJob], store: Store) -> list[ValidateResult]:
    """Reads one shard back from the store, and checks every token of it."""
    return run_jobs(jobs, store)


def validate(build: Build, shards: list[EncodedShard]) -> dict[ShardFiles, ValidateResult]:
    """Returns the result for each shard that has been written."""
    with build.runner.timed("validate"):
        jobs = plan_validation(shards)
        # An earlier validation says nothing about a file that has just been written again.
        rewritten = [job for job in jobs if build.runner.has_run(job.shard.job)]
        results = build.runner.map(jobs, validate_shard, rerun=rewritten)
    return {job.files: result for job, result in zip(jobs, results, strict=True)}
