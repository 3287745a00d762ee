"""Wraps splits and loaders as PyTorch datasets. Nothing else in tokenmill imports PyTorch."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.utils import data

from tokenmill.errors import UsageError
from tokenmill.loader import Batch, Loader, Split
from tokenmill.loader.loader import EvaluationLoader

Device: TypeAlias = str | int | torch.device | None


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
