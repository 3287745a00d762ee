"""Fetches the pages of coming rows into the cache, in the background."""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import ShardRecord
from tokenmill.loader.files import RemoteShard, page_name
from tokenmill.loader.samples import Row
from tokenmill.loader.stream import TokenStream

_THREADS = 8
_Page = tuple[TokenStream, ShardRecord, int]


def _pages(rows: Iterable[Row]) -> Iterator[_Page]:
    for tape, start, stop, goes_on in itertools.chain.from_iterable(rows):
        for shard, first, last in tape.stretches(start, stop + goes_on):
            low, high = first * tape.token_size, last * tape.token_size
            yield from (
                (tape, shard, base) for base in range(low - low % tape.page, high, tape.page)
            )


class Prefetcher:
    """Its threads are daemons, so a store that is down cannot keep a job from ending."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Page | None] = queue.SimpleQueue()
        self._pending: set[_Page] = set()
        self._closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._work, name="tokenmill-prefetch", daemon=True).start()

    def want(self, rows: Iterable[Row]) -> None:
        for page in dict.fromkeys(_pages(rows)):
            tape, shard, base = page
            name = page_name(shard, base, tape.page)
            if page not in self._pending and tape.files.cache and not tape.files.cache.has(name):
                self._pending.add(page)
                self._queue.put(page)

    def _work(self) -> None:
        while (page := self._queue.get()) and not self._closed:
            tape, shard, base = page
            with suppress(TokenmillError):  # the loader tries again when it gets there, and raises
                if isinstance(opened := tape.files.shard(shard), RemoteShard):
                    opened.fetch_page(base, tape.page)
            self._pending.discard(page)

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._queue.put(None)
