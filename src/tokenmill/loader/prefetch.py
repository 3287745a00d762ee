"""Fetches the pages of coming rows into the cache, in the background."""

import itertools
import queue
import threading
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress

from tokenmill.errors import TokenmillError
from tokenmill.loader.files import WINDOW_PAGES, RemoteShard, page_name
from tokenmill.loader.samples import BatchRow
from tokenmill.loader.stream import TokenStream

_THREADS = 8

# A page or a window is given by its stream, its shard's number, whether it is of that shard's mask,
# and its own number in the file.
_Window = tuple[TokenStream, int, bool, int]


def _pages(rows: Iterable[BatchRow]) -> dict[_Window, None]:
    """Returns, in order, the pages that these rows read."""
    pages: dict[_Window, None] = {}
    for stream, start, stop, continues in itertools.chain.from_iterable(rows):
        starts, page_tokens = stream.token_starts, stream.page_size // stream.token_size
        stop += continues
        while start < stop:
            shard = bisect_right(starts, start) - 1
            page = (start - starts[shard]) // page_tokens
            pages[stream, shard, False, page] = None
            if stream.has_masks and stream.shards[shard].mask:
                pages[stream, shard, True, page // (8 * stream.token_size)] = None
            start = min(starts[shard + 1], starts[shard] + (page + 1) * page_tokens)
    return pages


def _can_store(stream: TokenStream) -> bool:
    """Says whether a page would be kept. If not, the loader would have to download it again."""
    return stream.files.cache is not None and stream.files.cache.can_store(stream.page_size)


class Prefetcher:
    """Downloads pages on daemon threads, so that a store that is down cannot keep a job alive."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Window | None] = queue.SimpleQueue()
        self._wanted: dict[_Window, set[int]] = {}  # These are the pages of each queued window.
        self._lock = threading.Lock()
        self._closed = False
        for _ in range(_THREADS):
            threading.Thread(target=self._work, name="tokenmill-prefetch", daemon=True).start()

    def request(self, rows: Iterable[BatchRow]) -> None:
        """Queues the pages of these rows that the cache lacks and can store."""
        lacking: dict[_Window, set[int]] = {}
        for stream, shard, is_mask, page in _pages(rows):
            cache, start = stream.files.cache, page * stream.page_size
            record = stream.shards[shard]
            name = page_name((is_mask and record.mask) or record, start, stream.page_size)
            if cache and _can_store(stream) and not cache.has(name):
                lacking.setdefault((stream, shard, is_mask, page // WINDOW_PAGES), set()).add(start)
        with self._lock:
            for window, starts in lacking.items():
                if window not in self._wanted:
                    self._queue.put(window)
                self._wanted.setdefault(window, set()).update(starts)

    def _work(self) -> None:
        while (window := self._queue.get()) and not self._closed:
            stream, shard, is_mask, _ = window
            with self._lock:
                starts = self._wanted.pop(window)
            # If this fails, the loader tries again when it needs a page, and raises the error.
            with suppress(TokenmillError):
                opened = (stream.files.mask if is_mask else stream.files.shard)(
                    stream.shards[shard]
                )
                if isinstance(opened, RemoteShard) and _can_store(stream):
                    opened.fetch_pages(list(starts), stream.page_size)

    def close(self) -> None:
        self._closed = True
        for _ in range(_THREADS):
            self._queue.put(None)
