"""Wraps splits and loaders as PyTorch datasets. Nothing else in tokenmill imports PyTorch."""

from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import torch
from torch.utils import data

from tokenmill.errors import UsageError
from tokenmill.loader import Batch, Loader, Split
from tokenmill.loader.loader import EvaluationLoader, batches_from, samples_left

Device: TypeAlias = str | int | torch.device | None

_ENDLESS = 2**53
_MOST_JUMPS = 8


def _tensors(batch: Batch, hf: bool, device: Device) -> dict[str, Any]:
    arrays: dict[str, Any] = batch.as_hf() if hf else vars(batch) | {"consumed": None}
    return {
        name: torch.from_numpy(array).to(device)
        for name, array in arrays.items()
        if array is not None
    }


class Windows(data.Dataset):  # type: ignore[misc]
    """A map-style dataset of a split's windows in stored order, for a sampler to shuffle.

    Args:
        split: The split to read.
        seq_len: The number of inputs in a window.
        hf: Whether items have the keys of `Batch.as_hf` rather than the fields of `Batch`. The
            short last window is then included too, with padding.
        device: Where to put the tensors. Use a CUDA device only with `num_workers=0`.
    """

    def __init__(
        self, split: Split, seq_len: int, *, hf: bool = False, device: Device = None
    ) -> None:
        self._loader, self._hf, self._device = split.evaluation(seq_len, 1), hf, device
        if hf:
            self._count = self._loader.samples_per_epoch
        else:  # A training loader counts only the full windows.
            self._count = split.loader(seq_len, 1).samples_per_epoch

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        tensors = _tensors(self._loader.sample(range(self._count)[number]), self._hf, self._device)
        return {name: tensor[0] for name, tensor in tensors.items()}


class Batches(data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset of a loader's batches, for `DataLoader(..., batch_size=None)`.

    The order is the same with any number of workers. Iterating begins at the loader's `start` and
    does not move it, so set `loader.start = batch["consumed"]` before saving the loader's state.

    Args:
        loader: The loader whose batches to give, as dicts of tensors.
        hf: Whether batches have the keys of `Batch.as_hf` rather than the fields of `Batch`.
        device: Where to put the tensors. Use a CUDA device only with `num_workers=0`.
    """

    def __init__(self, loader: Loader, *, hf: bool = False, device: Device = None) -> None:
        self._loader, self._hf, self._device = loader, hf, device
        self._served = False  # This becomes true only in a worker's copy.

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = data.get_worker_info()
        if self._served and not isinstance(self._loader, EvaluationLoader):
            raise UsageError(
                "A persistent worker cannot see how far the loader has come, and would repeat its "
                "batches. Make the DataLoader without persistent_workers."
            )
        self._served = worker is not None
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        for batch in self._loader.share(number, workers):
            yield _tensors(batch, self._hf, self._device) | {"consumed": batch.consumed}

    def get_batch(self, batch_size: int) -> tuple[Any, Any]:
        """Returns `batch_size` random rows of inputs and targets, as `Loader.get_batch` does."""
        inputs, targets = self._loader.get_batch(batch_size)
        return torch.from_numpy(inputs).to(self._device), torch.from_numpy(targets).to(self._device)


class Samples(data.Dataset):  # type: ignore[misc]
    """A map-style dataset of a loader's samples in their order, for Hugging Face's `Trainer`.

    Set `train_sampling_strategy="sequential"`. The `Trainer` then shares each batch among its
    processes, and resumes without reading what it skips. Items have the keys of `Batch.as_hf`.

    Args:
        loader: A loader whose `global_batch_size` is the `Trainer`'s over all processes. Its last
            batch is filled with masked rows, since the `Trainer` would fill it with repeats.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader, self._start = loader, loader.start
        left, size = samples_left(loader), loader.global_batch_size
        self._count = _ENDLESS if left is None else -(-left // size) * size
        self._real_count = self._count if left is None else left
        self._batches: Generator[Batch, None, None] | None = None
        self._latest = self._stride = self._rows = self._jumps = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        number = range(self._count)[number]
        batch = self._loader.sample(self._start + min(number, self._real_count - 1))
        return _rows_of(batch if number < self._real_count else _masked(batch))[0]

    def __getitems__(self, numbers: list[int]) -> list[dict[str, Any]]:
        """Reads a batch. Batches that come at a steady stride are planned and prefetched."""
        first, rows = numbers[0], len(numbers)
        stride, self._latest = first - self._latest, first
        is_steady = self._batches and (stride, rows) == (self._stride, self._rows)
        self._jumps = 0 if is_steady or first < self._loader.global_batch_size else self._jumps + 1
        if numbers != list(range(first, first + rows)) or self._jumps > _MOST_JUMPS:
            raise UsageError(
                'Samples must be read in order. Set train_sampling_strategy="sequential", and give '
                "the loader the global batch size of the Trainer."
            )
        if first >= self._real_count:
            return [self[number] for number in numbers]
        if not (is_steady and self._batches):
            self._stride, self._rows = max(stride, rows), rows
            self._batches = batches_from(self._loader, self._start + first, rows, self._stride)
        return _rows_of(next(self._batches))


def _masked(batch: Batch) -> Batch:
    return replace(batch, lengths=batch.lengths * 0, loss_mask=None)


def _rows_of(batch: Batch) -> list[dict[str, Any]]:
    tensors = _tensors(batch, True, None)
    return [
        {name: tensor[row] for name, tensor in tensors.items()} for row in range(len(batch.inputs))
    ]
