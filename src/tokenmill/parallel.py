"""Runs slow calls on threads, and says how many cores and how much memory a process may use."""

import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from pathlib import Path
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


_OWN_GROUPS = Path("/proc/self/cgroup")
_GROUPS_ROOT = Path("/sys/fs/cgroup")


def available_cores() -> int:
    """Counts the cores that the process may run on, or as many as its CPU quota can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _control_groups("cpu"):
        match _numbers_in(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:  # With no quota, only the period is a number.
                limits.append(math.ceil(quota / period))
    return min(limits)


def memory_limit() -> int | None:
    """Returns the bytes of memory that the process's control group allows, if it sets a limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    groups = _control_groups("memory")
    return min((limit for group in groups for limit in _numbers_in(group, *names)), default=None)


def _control_groups(controller: str) -> Iterator[Path]:
    """Yields the folder of the process's group, and those above it, in cgroup v2 and v1."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_GROUPS_ROOT / controllers / each for each in (group, *group.parents))


def _numbers_in(group: Path, *names: str) -> list[int]:
    """Reads a group's files. "max" and -1 stand for no limit, and are left out."""
    files = [group / name for name in names if os.access(group / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdigit()]
