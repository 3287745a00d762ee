"""The tasks of fetch: one for each large file, or for each group of small ones."""

import itertools
from functools import partial

from prefect import task

from tokenmill.pipeline.build import Build
from tokenmill.sources.corpus import Corpus, SourceCursor
from tokenmill.sources.raw import RawFile
from tokenmill.stages.fetch import FetchJob, FetchResult, fetch_model, list_corpus, plan_fetch
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_jobs


@task(**JOB_OPTIONS)
def fetch_files(jobs: list[FetchJob], store: Store) -> list[FetchResult]:
    """Copies some files of a source into the store."""
    return run_jobs(jobs, store)


def list_sources(build: Build) -> Corpus:
    with build.runner.timed("fetch"):
        fetch_file = partial(fetch_model, build.runner, fetch_files, build.options.refresh)
        corpus = list_corpus(build.recipe, build.store, fetch_file)
    for listing in corpus.listings:
        for warning in listing.warnings():
            build.warn(warning)
    return corpus


def fetch(build: Build, cursors: list[SourceCursor]) -> list[list[RawFile]]:
    """Returns the stored copies of the next files of each source."""
    with build.runner.timed("fetch"):
        wave = [plan_fetch(build.runner, cursor, build.options.refresh) for cursor in cursors]
        jobs = [job for source in wave for job in source.jobs]
        # These jobs hold only the files that no receipt vouches for.
        results = iter(build.runner.map(jobs, fetch_files, rerun=jobs))
        return [source.raw_files(itertools.islice(results, len(source.jobs))) for source in wave]
