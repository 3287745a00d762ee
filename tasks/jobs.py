"""One Prefect task for each stage. It runs a job, and turns a clear error into a clear state."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import State
from prefect.states import Cancelled, Failed

from tokenmill.display import printable
from tokenmill.errors import TokenmillError, TransientError
from tokenmill.stages.jobs import Job, perform
from tokenmill.storage.retry import patience

P = ParamSpec("P")
R = TypeVar("R")


class Stopped(TokenmillError):
    """Ends a task whose run has failed or was cancelled."""


def failing_clearly(function: Callable[P, R]) -> Callable[P, R]:
    """For a flow or a task: its run's message is then the error's own, with no traceback."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        try:
            return function(*args, **kwargs)
        except TokenmillError as error:
            get_run_logger().error("%s", error)
            return Failed(message=str(error), data=error)

    return wrapper


def run_job(store: str, job: Job[Any]) -> Any:
    try:
        return perform(store, job)
    except Stopped as error:
        return Cancelled(message=str(error))
    except TransientError:
        raise
    except TokenmillError as error:
        return Failed(message=str(error), data=error)


def _may_pass(task: Any, run: Any, state: State[Any]) -> bool:
    return isinstance(state.result(raise_on_failure=False), TransientError)


def stage_task(stage: str, label: str) -> Task[..., Any]:
    return task(
        name=stage,
        # Prefect formats the name, so braces in a file's name are doubled.
        task_run_name=printable(f"{stage}: {label}"[:200]).replace("{", "{{").replace("}", "}}"),
        retries=1,
        retry_delay_seconds=patience() / 4,
        retry_condition_fn=_may_pass,
        cache_policy=NO_CACHE,  # the store is the cache
        persist_result=False,
    )(run_job)
