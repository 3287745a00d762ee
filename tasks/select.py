"""The tasks of select: each selector plans its own jobs, and this task runs any of them."""

from functools import partial
from typing import Any

from prefect import task

from tokenmill.jobs.job import Job
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.takedowns import past_of
from tokenmill.selectors.selector import Selection
from tokenmill.sources.corpus import Corpus
from tokenmill.stages.select import select_documents
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def run_selector(jobs: list[Job[Any]], store: Store) -> list[Any]:
    """Runs one job of a selector, such as the holdout or dedup."""
    return run_jobs(jobs, store)


def select(build: Build, corpus: Corpus) -> Selection:
    with build.runner.timed("select"):
        map_jobs = partial(build.runner.map, task=run_selector)
        selection = select_documents(build.recipe, corpus, map_jobs, past_of(build))
    for warning in selection.warnings:
        build.warn(warning)
    return selection
