"""Runs slow calls on threads, keeping their order and using bounded memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetch_map(function: Callable[[T], R], items: Iterable[T], concurrency: int) -> Iterator[R]:
    """Works like `map`, but keeps up to `concurrency` calls running ahead on threads."""
    if concurrency <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(concurrency)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(copy_context().run, function, item))
            if len(pending) >= concurrency:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
