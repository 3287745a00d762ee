"""Runs jobs on a Dask cluster. Dask itself runs a dead worker's batches again."""

import pickle
from collections.abc import Iterator
from concurrent.futures import CancelledError, Future
from contextlib import closing, contextmanager, suppress
from typing import Any
from uuid import uuid4

from tokenmill.errors import StorageError, TokenmillError, require_extra
from tokenmill.pipeline.executors.pool import Batch, Jobs

_WAIT_SECONDS = 60
BATCHES_FOR_A_THREAD = 2  # The next one is there when a thread becomes free.


def _run_pickled(batch: bytes) -> bytes:
    """Dask would search every job and every result for objects of its own."""
    return pickle.dumps(pickle.loads(batch).run())


class DaskPool:
    def __init__(self, client: Any, size: int) -> None:
        self._client, self._size = client, size
        self._pending: dict[Future[list[Any]], Any] = {}  # Dask drops a task that nothing holds.
        self._failure: BaseException | None = None

    def start_round(self, jobs: Jobs) -> int:
        return self._size

    def submit(self, batch: Batch) -> Future[list[Any]]:
        from distributed import KilledWorker

        future = Future[list[Any]]()

        def settle(done: Any) -> None:
            try:
                outcome = pickle.loads(done.result())
            except KilledWorker:
                outcome = batch.deadly()
            except BaseException as error:
                lost = StorageError("The Dask scheduler was lost. Run again; work is reused.")
                outcome = error if done.status == "error" else lost
            self._settle(future, outcome)

        name = f"{batch.jobs[0].stage}-{uuid4().hex}"
        self._pending[future] = task = self._client.submit(
            _run_pickled, pickle.dumps(batch), key=name
        )
        task.add_done_callback(settle)
        if self._failure:
            self._settle(future, self._failure)
        return future

    def _settle(self, future: Future[list[Any]], outcome: list[Any] | BaseException) -> None:
        if self._pending.pop(future, None) is not None and future.set_running_or_notify_cancel():
            if isinstance(outcome, BaseException):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def fail(self, error: TokenmillError | CancelledError) -> None:
        """Ends every batch with this error, now and from now on."""
        self._failure = error
        for future in list(self._pending):
            self._settle(future, error)

    def close(self) -> None:
        self.fail(CancelledError())
        with suppress(OSError):
            self._client.close()


@contextmanager
def connected_pool(address: str, workers: int | None) -> Iterator[DaskPool]:
    require_extra("dask", "distributed")
    from distributed import Client

    client = None
    try:
        client = Client(address, timeout=_WAIT_SECONDS / 4, set_as_default=False)
        client.wait_for_workers(1, timeout=_WAIT_SECONDS)
    except OSError as error:
        if client:
            client.close()
        raise StorageError(
            f"Cannot use the Dask cluster at {address}: {error}. "
            "Check the address, and that the scheduler has workers."
        ) from None
    size = workers or BATCHES_FOR_A_THREAD * sum(client.nthreads().values())
    with closing(DaskPool(client, size)) as pool:
        yield pool
