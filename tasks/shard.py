"""The tasks of shard: one for each source in each split."""

from prefect import task

from tokenmill.pipeline.build import Build
from tokenmill.selectors.selector import Selection
from tokenmill.stages.shard import ShardJob, ShardPlan, plan_sharding
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_job


@task(**JOB_OPTIONS)
def plan_shards(job: ShardJob, store: Store) -> list[ShardPlan]:
    """Cuts one source's part of one split into shards."""
    return run_job(job, store)


def shard(build: Build, selection: Selection) -> list[ShardPlan]:
    with build.runner.timed("shard"):
        results = build.runner.map(plan_sharding(build.recipe, selection), plan_shards)
    return [plan for plans in results for plan in plans]
