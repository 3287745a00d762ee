"""The tasks of a build. Each runs the jobs that `pipeline/` has planned, and decides nothing."""

from typing import Any, Protocol

from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.states import Cancelled, Failed

from tokenmill.corpus.job import Job
from tokenmill.display import counted, printable
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.storage.faults import retry_seconds


class Jobs(Protocol):
    """A task's share of a round."""

    jobs: list[Job[Any]]

    def run(self) -> None: ...


class RunStopped(TokenmillError):
    """Ends a task whose flow run has failed or was cancelled."""

    def __init__(self) -> None:
        super().__init__("The run was stopped.")


def run_jobs(jobs: Jobs) -> Any:
    """Prefect takes a returned state for the task's own."""
    try:
        return jobs.run()
    except RunStopped as error:
        return Cancelled(message=str(error))
    except TransientError:
        raise  # Prefect retries the task.
    except TokenmillError as error:
        return Failed(message=str(error), data=error)


def _task_run_name(parameters: dict[str, Any]) -> str:
    first, *others = parameters["jobs"].jobs
    name = printable(f"{first.stage}: {first.describe()}"[:200])
    return f"{name} (and {counted(len(others), 'more job')})" if others else name


def _failed_transiently(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


JOB_OPTIONS: dict[str, Any] = {
    "task_run_name": _task_run_name,
    "retries": 1,
    "retry_delay_seconds": retry_seconds() / 4,
    "retry_condition_fn": _failed_transiently,
    "cache_policy": NO_CACHE,  # The store has the cache.
    "persist_result": False,
}


@task(**JOB_OPTIONS)
def fetch_files(jobs: Jobs) -> Any:
    """Copies some files of a source into the store."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def extract_files(jobs: Jobs) -> Any:
    """Reads raw files or their parts into blocks of documents, or finds a large file's parts."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def run_steps(jobs: Jobs) -> Any:
    """Runs a source's steps, or the recipe's, on one block."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def run_selector(jobs: Jobs) -> Any:
    """Runs one job of a step that sees the whole corpus, such as the holdout or dedup."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def load_tokenizer(jobs: Jobs) -> Any:
    """Loads a tokenizer from a file, a URL, the Hub or another dataset."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def count_words(jobs: Jobs) -> Any:
    """Counts the words in one part of the sample."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def learn_merges(jobs: Jobs) -> Any:
    """Learns a tokenizer's merges from the counted words."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def plan_shards(jobs: Jobs) -> Any:
    """Cuts one source's part of one split into shards, or does a share of that."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def encode_shard(jobs: Jobs) -> Any:
    """Encodes the documents of one shard, and writes its tokens and its index."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def validate_shard(jobs: Jobs) -> Any:
    """Reads one shard back from the store, and checks every token of it."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def list_documents(jobs: Jobs) -> Any:
    """Writes the tables of some shards' documents, or of some that were dropped."""
    return run_jobs(jobs)


@task(**JOB_OPTIONS)
def write_version(jobs: Jobs) -> Any:
    """Writes a version's tokenizer, details, report and manifest."""
    return run_jobs(jobs)


_BY_KIND = {
    "steps": run_steps,
    "listed steps": run_steps,
    "shard tables": list_documents,
    "dropped table": list_documents,
    "load tokenizer": load_tokenizer,
    "count words": count_words,
}
_BY_STAGE = {
    "fetch": fetch_files,
    "extract": extract_files,
    "select": run_selector,
    "train": learn_merges,
    "shard": plan_shards,
    "encode": encode_shard,
    "validate": validate_shard,
    "publish": write_version,
}


def task_for(job: Job[Any]) -> Task[..., Any]:
    return _BY_KIND.get(job.kind) or _BY_STAGE[job.stage]
