"""Runs slow calls on threads, keeping their order and using bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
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


def read_ahead(items: Iterable[T], count: int) -> Generator[T, None, None]:
    """Yields the same items, while another thread makes up to `count` of the next ones."""
    source, context = iter(items), copy_context()
    thread = ThreadPoolExecutor(1)

    def next_item() -> Future[list[T]]:
        return thread.submit(context.run, lambda: list(itertools.islice(source, 1)))

    try:
        pending = deque(next_item() for _ in range(count))
        while found := pending.popleft().result():
            pending.append(next_item())
            yield found[0]
    finally:
        thread.shutdown(cancel_futures=True)
