"""Lets long work report the bytes it has done to whoever is watching."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_watcher: ContextVar[Callable[[int], None] | None] = ContextVar("watcher", default=None)


def advance(size: int) -> None:
    """Reports `size` more bytes. A watcher stops the work by raising here."""
    if watcher := _watcher.get():
        watcher(size)


@contextmanager
def watched(watcher: Callable[[int], None]) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)
