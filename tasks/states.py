"""What all tasks and flows share: their options, and the states that errors turn into."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from prefect import get_run_logger
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Failed

from tokenmill.display import counted, printable
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.jobs.job import Job
from tokenmill.jobs.receipts import run_and_cache
from tokenmill.storage.retry import retry_seconds
from tokenmill.store.store import Store

P = ParamSpec("P")
R = TypeVar("R")


class RunStopped(TokenmillError):
    """Ends a task whose flow run has failed or was cancelled."""


def failing_clearly(function: Callable[P, R]) -> Callable[P, R]:
    """Makes a flow or a task fail with the error's own message, and without a traceback."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except TokenmillError as error:
            get_run_logger().error("%s", error)
            return Failed(message=str(error), data=error)

    return wrapper


def run_jobs(jobs: Sequence[Job[R]], store: Store) -> list[R]:
    """Runs a task's job, or its several small ones. Prefect takes a returned state for its own."""
    try:
        return [run_and_cache(job, store) for job in jobs]
    except RunStopped as error:
        return cast(list[R], Cancelled(message=str(error)))
    except TransientError:
        raise  # Prefect retries the task.
    except TokenmillError as error:
        return cast(list[R], Failed(message=str(error), data=error))


def _task_run_name(parameters: dict[str, Any]) -> str:
    first, *others = parameters["jobs"]
    name = printable(f"{first.stage}: {first.describe()}"[:200])
    return f"{name} (and {counted(len(others), 'more job')})" if others else name


def _failed_transiently(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


JOB_OPTIONS: dict[str, Any] = {
    "task_run_name": _task_run_name,
    "retries": 1,
    "retry_delay_seconds": retry_seconds() / 4,
    "retry_condition_fn": _failed_transiently,
    "cache_policy": NO_CACHE,  # The receipts in the store are the cache.
    "persist_result": False,
}
