"""The tasks of extract: one for each large file, or for each group of small ones."""

from prefect import task

from tokenmill.pipeline.accounts import require_few_bad_records
from tokenmill.pipeline.build import Build
from tokenmill.sources.corpus import Corpus, ExtractResult, RawFile, SourceCursor
from tokenmill.stages.extract import ExtractJob, collect_extracted, plan_extract, reading_warnings
from tokenmill.store.store import Store
from tokenmill.tasks.states import JOB_OPTIONS, run_job


@task(**JOB_OPTIONS)
def extract_files(job: ExtractJob, store: Store) -> ExtractResult:
    """Reads some raw files into blocks of documents."""
    return run_job(job, store)


def extract(build: Build, cursors: list[SourceCursor], fetched: list[list[RawFile]]) -> None:
    """Reads the files that were fetched for each source, and moves its cursor past them."""
    with build.runner.timed("extract"):
        wave = [plan_extract(build.recipe, *pair) for pair in zip(cursors, fetched, strict=True)]
        results = build.runner.map([job for source in wave for job in source.jobs], extract_files)
        collect_extracted(wave, results)


def check_extracted(build: Build, corpus: Corpus) -> None:
    """Warns of the guesses that reading took, and refuses too many bad records."""
    for warning in reading_warnings(corpus):
        build.warn(warning)
    require_few_bad_records(build, corpus.sources())
