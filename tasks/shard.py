"""The tasks of shard: one for each source in each split, or several if that is large."""

from functools import partial
from typing import Any

from prefect import task

from tokenmill.jobs.job import Job
from tokenmill.pipeline.build import Build
from tokenmill.selectors.selector import Selection
from tokenmill.stages.shard import ShardPlan, cut_into_shards
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def plan_shards(jobs: list[Job[Any]], store: Store) -> list[Any]:
    """Cuts one source's part of one split into shards, or does a share of that."""
    return run_jobs(jobs, store)


def shard(build: Build, selection: Selection) -> list[ShardPlan]:
    with build.runner.timed("shard"):
        return cut_into_shards(build.recipe, selection, partial(build.runner.map, task=plan_shards))
