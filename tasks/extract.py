"""The tasks of extract: one for each group of small files, and one or more for a large file."""

from functools import partial
from typing import Any

from prefect import task

from tokenmill.jobs.job import Job
from tokenmill.pipeline.accounts import require_few_bad_records
from tokenmill.pipeline.build import Build
from tokenmill.sources.corpus import Corpus, SourceCursor
from tokenmill.sources.raw import RawFile
from tokenmill.stages.extract import extract_wave, reading_warnings
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def extract_files(jobs: list[Job[Any]], store: Store) -> list[Any]:
    """Reads raw files or their parts into blocks of documents, or finds a large file's parts."""
    return run_jobs(jobs, store)


def extract(build: Build, cursors: list[SourceCursor], fetched: list[list[RawFile]]) -> None:
    with build.runner.timed("extract"):
        extract_wave(build.recipe, cursors, fetched, partial(build.runner.map, task=extract_files))


def check_extracted(build: Build, corpus: Corpus) -> None:
    """Refuses what reading left in doubt and too many bad records, and says what it chose."""
    corpus.require_no_doubt(build.recipe.tolerated)
    for warning in reading_warnings(corpus):
        build.warn(warning)
    require_few_bad_records(build, corpus.sources())
