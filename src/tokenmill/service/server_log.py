"""Passes a Prefect server's log on, but gives a fault of its database as one error."""

import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from tokenmill.service.database import PrefectDatabaseError, check_database, check_server_log

_LAST_LINES_SECONDS = 1


class ServerLog:
    """Collects a server's output on a thread, so that the server never waits for a reader."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._reader: threading.Thread | None = None

    def follow(self, output: IO[bytes]) -> None:
        def collect() -> None:
            for line in output:
                self._lines.append(line)

        self._reader = threading.Thread(target=collect, daemon=True)
        self._reader.start()

    def _take(self) -> str:
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        return b"".join(lines).decode(errors="replace")

    def relay(self) -> None:
        """Prints the new lines, or raises StorageError if they show a lasting database fault."""
        check_server_log(text := self._take(), only_lasting=True)
        print(text, end="", file=sys.stderr, flush=True)

    @contextmanager
    def explaining_failure(self) -> Iterator[None]:
        """Prints the last lines after the block, unless the database made the block fail."""
        try:
            yield
        except PrefectDatabaseError:
            raise
        except Exception:
            text = self._take_rest()
            check_server_log(text)
            check_database(thorough=True)
            print(text, end="", file=sys.stderr, flush=True)
            raise
        except BaseException:
            print(self._take_rest(), end="", file=sys.stderr, flush=True)
            raise

    def _take_rest(self) -> str:
        if self._reader:
            self._reader.join(_LAST_LINES_SECONDS)
        return self._take()
