"""Lets long work report how many bytes it has done, and lets a watcher cancel it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# It is called with a stage, the bytes done, the bytes in all, and whether the stage has ended.
ProgressDisplay = Callable[[str, int, int, bool], None]

_watcher: ContextVar[Callable[[int], None] | None] = ContextVar("watcher", default=None)


def advance(size: int) -> None:
    """Reports `size` more bytes. A watcher cancels the work by raising here, even for 0 bytes."""
    if watcher := _watcher.get():
        watcher(size)


@contextmanager
def watched(watcher: Callable[[int], None]) -> Iterator[None]:
    """Sends the progress of the enclosed work, and of the tasks that it starts, to `watcher`."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
