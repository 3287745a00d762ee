"""Batches for one rank. All of its state is one number: the samples that all ranks have taken."""

import itertools
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.batch import Batch, gather
from tokenmill.loader.order import Ints, derive, key_of
from tokenmill.loader.prefetch import Prefetcher
from tokenmill.loader.samples import Row, Samples
from tokenmill.loader.stream import Origin

_PLANNED_ROWS = 4096
_MOST_AHEAD = 32768  # rows
_Step = tuple[int, list[Row]]  # the samples consumed after it, and this rank's rows


class Loader:
    """Iterating goes on from `start`, and moves it."""

    def __init__(
        self,
        samples: Samples,
        seq_len: int,
        global_batch_size: int,
        rank: int,
        world_size: int,
        start: int,
        epochs: int | None,
        boundaries: bool,
    ) -> None:
        self.seq_len = seq_len
        self.global_batch_size = require_int("global_batch_size", global_batch_size, 1)
        world_size = require_int("world_size", world_size, 1)
        self._rank = require_int("rank", rank, 0, world_size - 1)
        self._rows, rest = divmod(self.global_batch_size, world_size)
        if rest:
            raise UsageError(
                f"global_batch_size {global_batch_size} is not a multiple of "
                f"world_size {world_size}."
            )
        self._samples, self._boundaries = samples, boundaries
        self._end = (
            None if epochs is None else require_int("epochs", epochs, 1) * samples.epoch_size()
        )
        self._draws, self._ran_out = 0, False
        self.start = require_int("start", start, 0)

    @property
    def samples_per_epoch(self) -> int:
        return self._samples.epoch_size()

    def __iter__(self) -> Iterator[Batch]:
        """Starts anew from `start` if someone else has moved it."""
        if self._ran_out and self.start == self._end:
            warnings.warn(
                "This loader has given all of its epochs, and gives no more batches. "
                "Raise `epochs`, or set its `start` to 0.",
                stacklevel=2,
            )
        while True:
            expected = self.start
            with closing(self.share(0, 1)) as batches:
                for batch in batches:
                    self.start = expected = batch.consumed
                    yield batch
                    if self.start != expected:
                        break
                else:
                    self._ran_out = True
                    return

    def share(self, worker: int, workers: int) -> Generator[Batch, None, None]:
        """One worker's batches: every `workers`-th from `start`, which it leaves as it is."""
        stride = self.global_batch_size * workers
        steps = self._steps(self.start + worker * self.global_batch_size, stride)
        if any(tape.files.cache for tape in self._samples.tapes):
            depth = min(self._samples.lookahead // stride, _MOST_AHEAD // self._rows)
            steps = _prefetched(steps, depth)
        with closing(steps):
            for consumed, rows in steps:
                yield gather(rows, self.seq_len, self._samples.tapes[0], consumed, self._boundaries)

    def _steps(self, first: int, stride: int) -> Generator[_Step, None, None]:
        """Past the last epoch's end, a batch is filled with empty rows: all ranks stay in step."""
        own = np.arange(self._rows) + self._rank * self._rows
        count = max(1, _PLANNED_ROWS // self._rows)
        end = 2**63 - 1 if self._end is None else self._end
        for base in itertools.count(first, count * stride):
            bases = range(base, min(end, base + count * stride), stride)
            if not bases:
                return
            samples = (np.array(bases)[:, None] + own).ravel()
            rows = itertools.chain(self._samples.rows(samples[samples < end]), itertools.repeat(()))
            for begin in bases:
                consumed = min(end, begin + self.global_batch_size)
                yield consumed, list(itertools.islice(rows, self._rows))

    def sample(self, number: int) -> Batch:
        """One sample, as a batch of one row. `start` does not move."""
        row = self._row(number)
        return gather([row], self.seq_len, self._samples.tapes[0], number + 1, self._boundaries)

    def origins(self, number: int) -> list[Origin]:
        """Where the inputs of a sample came from, document by document."""
        return [
            tape.origin(document)
            for tape, start, stop, _ in self._row(number)
            for document in range(tape.document_at(start), tape.document_at(stop - 1) + 1)
        ]

    def _row(self, number: int) -> Row:
        most = 2**62 if self._end is None else self._end - 1
        [row] = self._samples.rows(np.array([require_int("The sample's number", number, 0, most)]))
        return row

    def get_batch(self, batch_size: int) -> tuple[Ints, Ints]:
        """Inputs and targets drawn at random, with replacement. `start` does not move."""
        numbers = np.arange(require_int("batch_size", batch_size, 1)) + self._draws
        self._draws += batch_size
        draws = derive(key_of(self._samples.identity["seed"], self._rank, "draws"), numbers)
        rows = self._samples.rows((draws >> np.uint64(16)).astype(np.int64))  # from any epoch
        batch = gather(list(rows), self.seq_len, self._samples.tapes[0], self.start, False)
        return batch.inputs, batch.targets

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank."""
        state = {"start": self.start, "draws": self._draws, "seq_len": self.seq_len}
        return state | self._samples.identity

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The batch size and the number of ranks may differ. Nothing else may."""
        for name, value in ({"seq_len": self.seq_len} | self._samples.identity).items():
            if state.get(name) != value:
                raise UsageError(
                    f"Cannot resume: the saved {name} is {state.get(name)!r}, but this loader's is "
                    f"{value!r}. Use the same settings, and open the same version, "
                    "DATASET/versions/VERSION.json."
                )
        self.start = require_int("The saved start", state.get("start"), 0)
        self._draws = require_int("The saved draws", state.get("draws"), 0)


class Evaluation(Loader):
    """Iterating leaves `start` alone, so that each evaluation sees the same batches."""

    def __iter__(self) -> Iterator[Batch]:
        return self.share(0, 1)


def _prefetched(steps: Iterator[_Step], depth: int) -> Generator[_Step, None, None]:
    waiting: deque[_Step] = deque()
    with closing(Prefetcher()) as prefetcher:
        for step in steps:
            prefetcher.want(step[1])
            waiting.append(step)
            if len(waiting) > depth:
                yield waiting.popleft()
        yield from waiting
