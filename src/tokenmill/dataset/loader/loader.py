"""Gives one rank its batches. Its position is the count of samples that all ranks took."""

import copy
import itertools
import os
import sys
import warnings
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from datetime import datetime
from typing import Any

import numpy as np

from tokenmill.dataset.loader.batch import Batch, Prefetcher, ReadPasses, make_batch
from tokenmill.dataset.loader.files import ReadPass, VersionFiles
from tokenmill.dataset.loader.order import NO_LIMIT, derive, key_of, require_int
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.dataset.loader.samples import OrderSource, RowSettings
from tokenmill.dataset.loader.state import Course, State, Steps
from tokenmill.dataset.loader.stream import BatchRow, Origin, origins_in
from tokenmill.errors import UsageError

_PLANNED_ROWS = 4096  # This many rows are planned at once, to spread the cost of calling NumPy.
_ROWS_FOR_A_PLAN = 128
_MAX_PREFETCHED_ROWS = 32768
WORKER_SLOTS = 64

# A batch that has not been read yet is its `consumed`, this rank's rows and each stream's epoch.
_PlannedBatch = tuple[int, list[BatchRow], list[int]]


class Loader:
    """An iterable of one rank's `Batch`es, made by `Split.loader` or `Mixture.loader`.

    Attributes:
        start: How many samples all ranks have consumed. Iterating goes on from here and moves it
            along. Set it to jump to any sample of a version that is not in doubt.
        seq_len: The number of inputs in a row.
        global_batch_size: The number of rows in one step, over all ranks.
    """

    def __init__(
        self,
        source: OrderSource,
        rows: RowSettings,
        global_batch_size: int,
        rank: int | None,
        world_size: int,
        start: int,
        epochs: int | None,
        boundaries: bool | None,
    ) -> None:
        self.seq_len = rows.seq_len
        self.global_batch_size = require_int("global_batch_size", global_batch_size, 1)
        self._world_size = require_int("world_size", world_size, 1)
        self._rank = require_int("rank", 0 if rank is None else rank, 0, self._world_size - 1)
        self._rank_rows, rest = divmod(self.global_batch_size, self._world_size)
        if rest:
            raise UsageError(
                f"global_batch_size {global_batch_size} is not a multiple of "
                f"world_size {world_size}. Choose one that gives every rank as many rows."
            )
        self._has_rank, self._launcher = rank is not None, sign_of_several_processes()
        self._epochs = None if epochs is None else require_int("epochs", epochs, 1)
        self._rows, self._wants_boundaries = rows, boundaries
        self._source, self._own_order = source, source.order(rows)
        self._follow(Course([], [self._own_order]))
        self._step_size = self.global_batch_size
        self._steps = Steps([[0, self._step_size]])
        self._draws, self._ran_out, self._start = 0, False, 0
        # The furthest positions that it has given out, by worker.
        self._reached: Any = np.zeros(WORKER_SLOTS, np.int64)
        self.start = start

    def _follow(self, course: Course) -> None:
        self._course, self._order = course, course.order
        self._settings = {"seq_len": self.seq_len, **course.settings()}
        self._end = None if self._epochs is None else course.end_of(self._epochs)
        wanted = self._wants_boundaries
        self._boundaries = "packed" in self._order.identity["order"] if wanted is None else wanted
        self._is_settled = False
        for files in versions_read_by(self):
            if files.cache:
                files.cache.probe()

    def _unnamed_versions(self) -> Iterator[tuple[VersionFiles, datetime]]:
        """Yields each version that was opened as its folder's current one, and when."""
        for files in versions_read_by(self):
            if files.opened:
                yield files, files.opened

    def _require_known_version(self) -> None:
        for files, _ in self._unnamed_versions():
            files.dataset_folder.require_one_version_ever(files.manifest.version)

    def _require_same_version_on_all_ranks(self) -> None:
        for files, opened in () if self._is_settled else self._unnamed_versions():
            files.dataset_folder.require_settled(files.manifest.version, opened)
        self._is_settled = True

    def _require_own_rows(self) -> None:
        """Waits for the first batch, since a state may yet be loaded, or a Trainer divide them."""
        if not self._has_rank and (sign := self._launcher or sign_of_several_processes()):
            raise UsageError(
                f"This job has several processes ({sign}), and each would get the same batches. "
                "Give the loader rank=RANK, world_size=WORLD_SIZE of data parallelism, or "
                "rank=0, world_size=1 if this process should get every batch."
            )
        if self._world_size > 1:
            self._require_same_version_on_all_ranks()

    @property
    def start(self) -> int:
        """How many samples all ranks have consumed."""
        return self._start

    @start.setter
    def start(self, start: int) -> None:
        start = require_int("start", start, 0)
        if start < self._course.first:
            raise UsageError(
                f"This job moved on at sample {self._course.first:,}, and the samples before that "
                "are of another version. To go back, load a state from before the move."
            )
        if start > max(self._start, self._reached.max()):  # This loader did not count it.
            self._require_known_version()
        self._start, self._steps = start, self._steps.then(start, self._step_size)

    @property
    def samples_per_epoch(self) -> int:
        """The number of samples in one pass over the split, or in all phases of a mixture."""
        return self._order.epoch_size()

    def __iter__(self) -> Iterator[Batch]:
        """Yields batches from `start` on, and follows `start` if it is set between two batches."""
        if self._ran_out and self.start == self._end:
            warnings.warn(
                "This loader has given all of its epochs or its budget, and gives no more batches. "
                "Raise `epochs`, or set its `start` to 0.",
                stacklevel=2,
            )
        while True:
            expected, order = self.start, self._order
            with closing(self.share(0, 1)) as batches:
                for batch in batches:
                    self._start = expected = batch.consumed
                    yield batch
                    if self.start != expected or self._order is not order:
                        break
                else:
                    self._ran_out = True
                    return

    def share(self, worker: int, workers: int) -> Generator[Batch, None, None]:
        """Yields one worker's part of the batches from `start` on, without moving `start`.

        Args:
            worker: This worker's number, from 0.
            workers: How many workers take turns at this rank's batches.
        """
        workers = require_int("workers", workers, 1)
        worker = require_int("worker", worker, 0, workers - 1)
        first = self.start + worker * self.global_batch_size
        self._require_own_rows()
        slot = worker % WORKER_SLOTS
        with closing(self._batches(first, self.global_batch_size * workers)) as batches:
            for batch in batches:
                self._reached[slot] = max(self._reached[slot], batch.consumed)
                yield batch

    def _batches(self, first: int, stride: int) -> Generator[Batch, None, None]:
        # A state that is loaded meanwhile may bring another order, which is for later iterations.
        begun = copy.copy(self)
        planned = begun._plan_batches(first, stride)
        if any(stream.files.cache for stream in self._order.streams):
            depth = min(self._order.lookahead // stride, _MAX_PREFETCHED_ROWS // self._rank_rows)
            planned = _prefetched(planned, depth)
        passes = self._new_passes()
        latest_epochs = [0] * len(passes)
        with closing(planned):
            for consumed, rows, epochs in planned:
                if epochs != latest_epochs:
                    for stream, epoch, latest in zip(passes, epochs, latest_epochs, strict=True):
                        if epoch != latest:
                            passes[stream] = ReadPass()
                    latest_epochs = epochs
                begun._draws = self._draws
                state = begun._state_at(consumed)
                yield make_batch(rows, self.seq_len, passes, state, begun._boundaries)

    def _new_passes(self) -> ReadPasses:
        """Returns passes that rely on no earlier check of a chunk."""
        return {stream: ReadPass() for stream in self._order.streams}

    def _read(self, rows: list[BatchRow], consumed: int, boundaries: bool) -> Batch:
        """Reads rows that belong to no epoch, and so checks all of their chunks."""
        return make_batch(
            rows, self.seq_len, self._new_passes(), self._state_at(consumed), boundaries
        )

    def _plan_batches(self, first: int, stride: int) -> Generator[_PlannedBatch, None, None]:
        """Plans the batches that start at the sample `first` and at every `stride` after it.

        The last batch of the last epoch is filled with empty rows, so that every rank takes the
        same number of steps.
        """
        offsets = np.arange(self._rank_rows) + self._rank * self._rank_rows
        planned = max(_PLANNED_ROWS, _ROWS_FOR_A_PLAN * self._order.separate_plans)
        count = max(1, planned // self._rank_rows)
        end = 2**63 - 1 if self._end is None else self._end
        for base in itertools.count(first, count * stride):
            batch_starts = range(base, min(end, base + count * stride), stride)
            if not batch_starts:
                return
            first_samples = np.array(batch_starts)
            samples = (first_samples[:, None] + offsets).ravel()
            rows = itertools.chain(self._order.rows(samples[samples < end]), itertools.repeat(()))
            epochs = np.stack(self._order.epochs_at(first_samples), axis=1)
            for number, batch_start in enumerate(batch_starts):
                consumed = min(end, batch_start + self.global_batch_size)
                yield (
                    consumed,
                    list(itertools.islice(rows, self._rank_rows)),
                    epochs[number].tolist(),
                )

    def sample(self, number: int) -> Batch:
        """Returns one sample as a batch of one row, without moving `start`.

        Args:
            number: The sample's place in the order, counted from 0 over all ranks and epochs.
        """
        number, then = self._require_sample(number), self
        if number < self._course.first:
            then, course = copy.copy(self), self._course.up_to(number)
            then._order, then._settings = course.order, {"seq_len": self.seq_len}
            then._settings |= course.settings()
        if not (row := self._course.row(number)):
            raise UsageError(f"Sample {number:,} is of a dataset that has since left the mixture.")
        return then._read([row], number + 1, self._boundaries)

    def origins(self, number: int) -> list[Origin]:
        """Returns the origin of each document that has inputs in a sample.

        Args:
            number: The sample's place in the order, counted from 0 over all ranks and epochs.
        """
        return origins_in(spans_of(self, number))

    def _require_sample(self, number: int) -> int:
        most = NO_LIMIT if self._end is None else max(self._end, self._course.first) - 1
        return require_int("The sample's number", number, 0, most)

    def get_batch(self, batch_size: int) -> tuple[Ints, Ints]:
        """Returns inputs and targets drawn at random with replacement, without moving `start`.

        Args:
            batch_size: How many rows to draw. The draws follow from the seed and the rank.
        """
        batch_size = require_int("batch_size", batch_size, 1)
        self._require_own_rows()
        numbers = np.arange(batch_size) + self._draws
        self._draws += batch_size
        draws = derive(key_of(self._order.identity["seed"], self._rank, "draws"), numbers)
        # Any number of 48 bits is a sample of some epoch.
        rows = self._course.plain[-1].rows((draws >> np.uint64(16)).astype(np.int64))
        batch = self._read(list(rows), self.start, boundaries=False)
        return batch.inputs, batch.targets

    def _state_at(self, start: int) -> dict[str, Any]:
        state = {"start": start, "draws": self._draws, **self._settings}
        if sizes := self._steps.before(start).sizes:
            state["batch_sizes"] = sizes
        return state

    def state_dict(self) -> dict[str, Any]:
        """Returns the version, position and settings, as plain values that all ranks share."""
        return self._state_at(self.start)

    def load_state_dict(self, state: Mapping[str, Any], *, move_on: bool = False) -> None:
        """Goes on from a checkpoint, in its own version, even if the dataset has moved on.

        Args:
            state: A batch's `state`, or what `state_dict` returned. The batch size and the number
                of ranks may have changed since. Any other setting that differs raises UsageError.
            move_on: Whether to go on in the version and with the weights that this loader was made
                with. The rest of the epoch is then all of that version that has not yet come.
        """
        saved, order, rows = State.parse(state), self._own_order, self._rows
        if move_on and saved.differences(self.seq_len, order):
            course = Course.moved(saved, order, rows, self._epochs)
        else:
            if rows.packing is None and saved.settings["order"] in ("windows", "evaluation"):
                rows = rows._replace(packing=False)
            order = self._source.in_versions(saved.settings["version"]).order(rows)
            if differences := saved.differences(self.seq_len, order):
                raise UsageError(f"Cannot resume. {differences[0]}")
            course = Course.of(saved, order)
        self._follow(course)
        self._start, self._draws = saved.start, saved.draws
        self._steps = saved.steps.then(saved.start, self._step_size)


class EvaluationLoader(Loader):
    """A loader that never moves `start`, so that each evaluation sees the same batches."""

    def _require_own_rows(self) -> None:
        """A process that names no rank evaluates the whole split, which gives the right figure."""
        if self._world_size > 1:
            super()._require_own_rows()

    def __iter__(self) -> Iterator[Batch]:
        return self.share(0, 1)


def samples_left(loader: Loader) -> int | None:
    """Returns how many samples lie between a loader's `start` and its end, if it has one."""
    return None if loader._end is None else max(0, loader._end - loader.start)


def any_sample(loader: Loader) -> Batch:
    """Returns one of the current version, if that has any to give."""
    first = loader._course.first
    return loader.sample(first if loader._end is None or first < loader._end else 0)


def versions_read_by(loader: Loader) -> list[VersionFiles]:
    return list(dict.fromkeys(stream.files for stream in loader._order.streams))


def spans_of(loader: Loader, sample: int) -> BatchRow:
    """Returns where a sample's inputs lie."""
    return loader._course.row(loader._require_sample(sample))


def count_steps_of(loader: Loader, samples: int) -> None:
    """Tells a fresh loader that a step takes several of its batches."""
    loader._step_size, loader._steps = samples, Steps([[0, samples]])


def take_versions_of(loader: Loader, state: Mapping[str, Any]) -> None:
    """Makes a fresh loader the same as that of another process, which gave this state."""
    loader._source = loader._source.in_versions(state["version"])
    loader._own_order = order = loader._source.order(loader._rows)
    loader._follow(Course([], [order]))


def state_after(loader: Loader, samples: int) -> dict[str, Any]:
    """Returns the state that a loader has once a reader has taken so many from its `start`."""
    left = samples_left(loader)
    return loader._state_at(loader.start + (samples if left is None else min(samples, left)))


def follow_workers(loader: Loader, shared: Any) -> None:
    """Lets the loader see how far its copies in other processes get, through a shared array."""
    shared[0] = int(loader._reached.max())
    loader._reached = shared


def require_shared_version(loader: Loader, is_resumed: bool) -> None:
    """Makes the checks of a loader for a reader that divides its samples, and seeks by itself."""
    if is_resumed:
        loader._require_known_version()
    if loader._launcher or sign_of_several_processes():
        loader._require_same_version_on_all_ranks()


def batches_from(
    loader: Loader, first: int, rows: int, stride: int
) -> Generator[Batch, None, None]:
    """Yields a batch of so many rows every `stride` samples, whatever the loader's rank."""
    single = copy.copy(loader)
    single._rank, single._rank_rows, single.global_batch_size = 0, rows, rows
    return single._batches(first, stride)


def _prefetched(
    planned: Iterator[_PlannedBatch], depth: int
) -> Generator[_PlannedBatch, None, None]:
    """Yields the same batches, while the pages of up to `depth` more are downloaded.

    Many batches are asked for at once, so that neighbouring pages can share a request.
    """
    waiting: deque[_PlannedBatch] = deque()
    at_once = max(1, depth // 4)
    with closing(Prefetcher()) as prefetcher:
        while batches := list(itertools.islice(planned, at_once)):
            prefetcher.request(row for _, rows, _ in batches for row in rows)
            waiting.extend(batches)
            while len(waiting) > max(0, depth - at_once + 1):
                yield waiting.popleft()
        yield from waiting


# These are set by torchrun, accelerate and DeepSpeed; by Slurm; by Open MPI; and by MPICH.
_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def sign_of_several_processes() -> str | None:
    """Returns what shows it, such as "WORLD_SIZE is 8", or None if nothing does."""
    for name in _SIZES:
        if (size := os.environ.get(name, "")).isdecimal() and int(size) > 1:
            return f"{name} is {size}"
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and has_group and distributed.get_world_size() > 1:
        return f"torch.distributed has {distributed.get_world_size()} processes"
    return None
