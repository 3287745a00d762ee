"""Fetches the pages of coming rows into the cache, in the background."""

import itertools
import queue
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.format.manifest import ShardRecord
from tokenmill.loader.files import RemoteShard, page_name
from tokenmill.loader.samples import BatchRow
from tokenmill.loader.stream import TokenStream

_THREADS = 8

# A page is given by its stream, its shard and the offset in that shard of its first byte.
_Page = tuple[TokenStream, ShardRecord, int]


def _pages(rows: Iterable[BatchRow]) -> Iterator[_Page]:
    """Yields every page that these rows will read, perhaps more than once."""
    for stream, start, stop, continues in itertools.chain.from_iterable(rows):
        for shard, first, last in stream.shard_ranges(start, stop + 1 if continues else stop):
            low, high = first * stream.token_size, last * stream.token_size
            for page_start in range(low - low % stream.page_size, high, stream.page_size):
                yield stream, shard, page_start


def _can_store(stream: TokenStream) -> bool:
    """Says whether a page would be kept. If not, the loader would have to download it again."""
    return stream.files.cache is not None and stream.files.cache.can_store(stream.page_size)


class Prefetcher:
    """Downloads pages on daemon threads, so that a store that is down cannot keep a job alive."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Page | None] = queue.SimpleQueue()
        self._pending: set[_Page] = set()
        self._closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._work, name="tokenmill-prefetch", daemon=True).start()

    def request(self, rows: Iterable[BatchRow]) -> None:
        """Queues the pages of these rows that the cache lacks and can store, each only once."""
        for page in dict.fromkeys(_pages(rows)):
            stream, shard, page_start = page
            cache, name = stream.files.cache, page_name(shard, page_start, stream.page_size)
            if page not in self._pending and cache and not cache.has(name) and _can_store(stream):
                self._pending.add(page)
                self._queue.put(page)

    def _work(self) -> None:
        while (page := self._queue.get()) and not self._closed:
            stream, shard, page_start = page
            # If this fails, the loader tries again when it needs the page, and raises the error.
            with suppress(TokenmillError):
                opened = stream.files.shard(shard)
                if isinstance(opened, RemoteShard) and _can_store(stream):
                    opened.fetch_page(page_start, stream.page_size)
            self._pending.discard(page)

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._queue.put(None)
