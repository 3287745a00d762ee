"""Gathers rows of tokens into the arrays that a model takes, and fetches coming rows ahead."""

import itertools
import queue
import threading
from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.loader.files import WINDOW_PAGES, ReadPass, RemoteShard, page_name
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.dataset.loader.stream import BatchRow, TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.errors import TokenmillError

IGNORED = -100  # PyTorch's losses skip this target.

# Each stream is in a pass of its own, since the parts of a mixture have their own epochs.
ReadPasses = dict[TokenStream, ReadPass]


@dataclass(frozen=True)
class Batch:
    """One rank's rows of a training step, as NumPy arrays.

    Attributes:
        inputs: The token ids, as int64 with the shape (rows, seq_len).
        targets: The token that follows each input, or -100 where there is none to predict.
        lengths: How many inputs of each row are not padding.
        consumed: How many samples all ranks have taken once this batch is used.
        position_ids: Each input's position, which restarts at 0 with every document and row.
            It is None unless the loader has `boundaries`.
        cu_seqlens: The offsets in the flattened batch at which the positions restart, followed by
            the batch's size. It is None unless the loader has `boundaries`.
        loss_mask: Whether each input is a token that is trained on. It is None unless the data has
            masks. `targets` follows it already.
        state: What the loader's `state_dict` gives after this batch. Save it in a checkpoint.
    """

    inputs: Ints
    targets: Ints
    lengths: Ints
    consumed: int
    position_ids: Ints | None = None
    cu_seqlens: NDArray[np.int32] | None = None
    loss_mask: NDArray[np.bool_] | None = None
    state: dict[str, Any] = field(default_factory=dict, repr=False)

    def as_hf(self) -> dict[str, NDArray[Any]]:
        """Returns keyword arguments for a Hugging Face model, which shifts `labels` itself.

        A batch with `position_ids` gives what keeps its documents apart, and no `attention_mask`,
        with which a model would ignore their positions.
        """
        is_token = token_mask(self)
        labels = np.where(
            is_token if self.loss_mask is None else self.loss_mask, self.inputs, IGNORED
        )
        labels[:, 1:][self.targets[:, :-1] == IGNORED] = IGNORED
        arguments = {"input_ids": self.inputs, "labels": labels}
        if self.position_ids is None:
            return arguments | {"attention_mask": is_token.astype(np.int64)}
        return arguments | keeping_apart(self.position_ids)


def token_mask(batch: Batch) -> NDArray[np.bool_]:
    """Says for each input whether it is a token, and not padding."""
    return np.arange(batch.inputs.shape[1]) < batch.lengths[:, None]


def keeping_apart(position_ids: Ints) -> dict[str, NDArray[Any]]:
    """Returns the arguments with which `transformers` keeps attention within each document.

    Positions count only if there is no cache, and for FlashAttention only in a batch of one row.
    """
    edges = np.append(np.flatnonzero(position_ids == 0), position_ids.size).astype(np.int32)
    longest = np.array(np.diff(edges).max())
    return {
        "position_ids": position_ids,
        "use_cache": np.array(False),
        "cu_seq_lens_q": edges,
        "cu_seq_lens_k": edges,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def padding_id(manifest: Manifest) -> int:
    """Returns the id that fills short rows: pad if the tokenizer has it, else eos, else 0."""
    ids = manifest.special_token_ids
    return ids.get("pad", ids.get("eos", 0))


def make_batch(
    rows: list[BatchRow], seq_len: int, passes: ReadPasses, state: dict[str, Any], boundaries: bool
) -> Batch:
    """Reads the tokens of some rows into a batch."""
    any_stream = next(iter(passes))  # All streams share the token type and the padding id.
    if _are_full_windows(rows, seq_len):
        inputs, targets, lengths = _read_windows(rows, seq_len, any_stream, passes)
    else:
        inputs, targets, lengths = _read_padded(rows, seq_len, any_stream, passes)
    positions, edges = _boundaries(rows, seq_len) if boundaries else (None, None)
    mask = _mask_targets(rows, targets, passes) if any(s.has_masks for s in passes) else None
    return Batch(inputs, targets, lengths, state["start"], positions, edges, mask, state)


def _mask_targets(rows: list[BatchRow], targets: Ints, passes: ReadPasses) -> NDArray[np.bool_]:
    """Overwrites the targets that are not trained on, and returns the mask of the inputs."""
    inputs_trained, targets_trained = np.zeros((2, *targets.shape), bool)
    for number, row in enumerate(rows):
        at = 0
        for stream, start, stop, continues in row:
            mask = stream.mask(start, stop + continues, passes[stream], cached=True)
            inputs_trained[number, at : at + stop - start] = mask[: stop - start]
            targets_trained[number, at : at + len(mask) - 1] = mask[1:]
            at += stop - start
    targets[~targets_trained] = IGNORED
    return inputs_trained  # type: ignore[no-any-return]


def _are_full_windows(rows: list[BatchRow], seq_len: int) -> bool:
    """Says whether each row is one span that needs neither padding nor a masked target."""
    for row in rows:
        if len(row) != 1:
            return False
        ((_, start, stop, continues),) = row
        if not continues or stop - start != seq_len:
            return False
    return True


def _empty_pair(rows: int, seq_len: int) -> Ints:
    """Allocates inputs and targets at once.

    glibc keeps free memory of up to twice the largest allocation. With two arrays it would give
    each batch's pages back to the system, which halves the loader's speed.
    """
    return np.empty((2, rows, seq_len), np.int64)


def _read_windows(
    rows: list[BatchRow], seq_len: int, any_stream: TokenStream, passes: ReadPasses
) -> tuple[Ints, Ints, Ints]:
    """Returns the inputs, targets and lengths of full windows, converting all rows at once."""
    parts = [stream.read(start, stop + 1, passes[stream]) for ((stream, start, stop, _),) in rows]
    windows = np.frombuffer(b"".join(parts), any_stream.token_type).reshape(len(rows), seq_len + 1)
    inputs, targets = _empty_pair(len(rows), seq_len)
    inputs[:], targets[:] = windows[:, :-1], windows[:, 1:]
    return inputs, targets, np.full(len(rows), seq_len)


def _read_padded(
    rows: list[BatchRow], seq_len: int, any_stream: TokenStream, passes: ReadPasses
) -> tuple[Ints, Ints, Ints]:
    """Returns the inputs, targets and lengths of rows that hold any number of spans."""
    inputs, targets = _empty_pair(len(rows), seq_len)
    inputs[:], targets[:] = padding_id(any_stream.manifest), IGNORED
    lengths = np.zeros(len(rows), np.int64)
    for number, row in enumerate(rows):
        at = 0
        for stream, start, stop, continues in row:
            data = stream.read(start, stop + 1 if continues else stop, passes[stream])
            tokens = np.frombuffer(data, any_stream.token_type)
            inputs[number, at : at + stop - start] = tokens[: stop - start]
            targets[number, at : at + len(tokens) - 1] = tokens[1:]
            at += stop - start
        lengths[number] = at
    return inputs, targets, lengths


def _boundaries(rows: list[BatchRow], seq_len: int) -> tuple[Ints, NDArray[np.int32]]:
    """Returns `position_ids` and `cu_seqlens`. A row's padding counts as a document of its own."""
    starts = np.zeros((len(rows), seq_len + 1), bool)
    for number, row in enumerate(rows):
        at = 0
        for stream, start, stop, _ in row:
            starts[number, at] = True
            starts[number, stream.document_starts_in(start, stop) - start + at] = True
            at += stop - start
        starts[number, at] = True
    edges = np.append(np.flatnonzero(starts[:, :-1]), len(rows) * seq_len)
    positions = np.repeat(edges[:-1] % seq_len, np.diff(edges)).reshape(len(rows), seq_len)
    return np.subtract(np.arange(seq_len), positions, out=positions), edges.astype(np.int32)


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
        self._wanted: dict[_Window, set[int]] = {}  # The pages of each queued window.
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
