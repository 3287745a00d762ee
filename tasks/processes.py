"""A pool of worker processes that never outlives its flow, and never hangs when a worker dies."""

import contextvars
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from prefect.task_runners import ProcessPoolTaskRunner

_SECONDS_BETWEEN_CHECKS = 1.0


@contextmanager
def process_pool(workers: int) -> Iterator[ProcessPoolTaskRunner]:
    """Starts processes that hold one end of a pipe, and exit when the flow's end closes."""
    children_end, flow_end = multiprocessing.Pipe(duplex=False)
    runner = ProcessPoolTaskRunner(workers, initializer=_exit_when_closed, initargs=(children_end,))
    _forward_to_this_server(runner)
    with children_end, flow_end, runner:
        _outlast_dead_workers(runner)
        try:
            yield runner
        except BaseException:
            flow_end.close()
            raise


def _forward_to_this_server(runner: Any) -> None:
    """Gives this flow's settings to the thread that passes on the workers' logs and events.

    Without them it starts a server of its own, which has no password and outlives the build.
    """
    forward = runner._forward_subprocess_messages
    runner._forward_subprocess_messages = functools.partial(contextvars.copy_context().run, forward)


def _exit_when_closed(pipe: Connection) -> None:
    def watch() -> None:
        with suppress(EOFError, OSError):
            pipe.recv_bytes()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The flow handles Ctrl-C.
    threading.Thread(target=watch, daemon=True).start()


def _outlast_dead_workers(runner: Any) -> None:
    """Guards against a worker that dies while it writes to one of the pool's two shared queues.

    Its lock is then never released, and its message never ends. Neither Prefect nor the standard
    library has a public way to deal with that.
    """
    # The flow's last message on the queue of logs would wait for the lock, and so would its exit.
    runner._subprocess_message_queue.cancel_join_thread()
    executor = runner._executor
    workers, results = executor._processes, executor._result_queue

    def watch_results() -> None:
        # The standard library notices a death at once, unless it is reading half of a result.
        had_death = False
        while runner._executor is executor and not had_death:
            had_death = any(worker.exitcode is not None for worker in list(workers.values()))
            time.sleep(_SECONDS_BETWEEN_CHECKS)
        if had_death:
            for worker in list(workers.values()):
                worker.kill()
            results._writer.close()  # With no writer left, that read fails, and the pool breaks.

    threading.Thread(target=watch_results, daemon=True).start()
