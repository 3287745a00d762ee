"""Lets long work report how many bytes it has done, and lets a watcher cancel it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from tokenmill.display import duration


class StageProgress(NamedTuple):
    stage: str
    text: str  # What it is doing or, once it is done, what it has come to.
    share: float
    seconds: float | None  # How long it will yet take, if that is known, or how long it took.
    is_done: bool = False

    def time(self) -> str:
        if self.seconds is None:
            return ""
        return (
            duration(self.seconds) if self.is_done else f"{duration(math.ceil(self.seconds))} left"
        )

    def line(self) -> str:
        parts = self.text, "" if self.is_done else f"{self.share:.0%}", self.time()
        return f"{self.stage:<9} {', '.join(filter(None, parts))}"


ProgressDisplay = Callable[[StageProgress], None]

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
