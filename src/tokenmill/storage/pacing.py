"""Spaces out the requests to a web server that has refused one for its rate.

After a refusal, no request starts until the time that the server asked for. Requests then take
turns, one a second, until none has been refused for a while. The threads of a process share this
state in memory, and a build's workers share it through a file in the store.
"""

import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from uuid import uuid4

import msgspec
from msgspec import Struct

from tokenmill.storage import faults, objects

TURN_SECONDS = 1.0  # Common Crawl asks for at most one retry a second.
_CALM_TURNS = 10
_FRESH_SECONDS = 0.25  # For this long, a process trusts what it has read from the store.

_file_for: ContextVar[Callable[[str], str] | None] = ContextVar("file_for", default=None)


class _Pace(Struct):
    closed_until: float = 0.0
    next_turn: float = 0.0
    writer: str = ""  # Two who claim the same turn must not write the same bytes.

    @property
    def calm_at(self) -> float:
        return self.closed_until + _CALM_TURNS * TURN_SECONDS


class _Server:
    def __init__(self) -> None:
        self.lock, self.pace, self.read_at = threading.Lock(), _Pace(), 0.0


_servers: dict[str, _Server] = defaultdict(_Server)


@contextmanager
def shared(file_for: Callable[[str], str]) -> Iterator[None]:
    """Has the enclosed requests keep each server's pace in the file that this names for it."""
    token = _file_for.set(file_for)
    try:
        yield
    finally:
        _file_for.reset(token)


def note_refusal(server: str, seconds: float) -> None:
    def close(pace: _Pace) -> _Pace:
        until = max(pace.closed_until, time.time() + max(seconds, TURN_SECONDS))
        # Turns that were handed out before a calm have lapsed.
        return _Pace(until, max(until, pace.next_turn if time.time() < pace.calm_at else 0))

    _update(server, close)


def wait_for_turn(server: str) -> None:
    def claim(pace: _Pace) -> _Pace:
        return _Pace(pace.closed_until, max(time.time(), pace.next_turn) + TURN_SECONDS)

    turn = None
    while time.time() < (pace := _current(server)).calm_at:
        if turn is None or turn < pace.closed_until - TURN_SECONDS:  # The server asked for longer.
            turn = _update(server, claim).next_turn - TURN_SECONDS
        if turn <= time.time():
            return
        faults.pause(min(turn, pace.calm_at) - time.time())


def _current(server: str) -> _Pace:
    own, file_for = _servers[server], _file_for.get()
    with own.lock:
        if file_for and time.time() - own.read_at > _FRESH_SECONDS:
            own.pace, own.read_at = _read(file_for(server)), time.time()
        return own.pace


def _update(server: str, change: Callable[[_Pace], _Pace]) -> _Pace:
    own, file_for, patience = _servers[server], _file_for.get(), 0.01
    with own.lock:
        if not file_for:
            own.pace = change(own.pace)
            return own.pace
        while True:
            before = objects.stat(url := file_for(server))
            pace = msgspec.structs.replace(change(_read(url)), writer=uuid4().hex)
            stamp = before.stamp if before else None
            if objects.compare_and_swap(url, msgspec.json.encode(pace), stamp):
                own.pace, own.read_at = pace, time.time()
                return pace
            faults.pause(random.uniform(0, patience := min(2 * patience, 5.0)))


def _read(url: str) -> _Pace:
    try:
        return msgspec.json.decode(objects.read_if_present(url) or b"{}", type=_Pace)
    except msgspec.DecodeError:
        return _Pace()
