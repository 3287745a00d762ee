"""PyTorch datasets. Nothing else in tokenmill imports PyTorch."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from torch.utils import data

from tokenmill.errors import UsageError
from tokenmill.loader import Batch, Loader, Split
from tokenmill.loader.loader import Evaluation

Device: TypeAlias = str | int | torch.device | None


def _tensors(batch: Batch, hf: bool, device: Device) -> dict[str, Any]:
    arrays: dict[str, Any] = batch.as_hf() if hf else vars(batch) | {"consumed": None}
    return {n: torch.from_numpy(a).to(device) for n, a in arrays.items() if a is not None}


class Windows(data.Dataset):  # type: ignore[misc]
    """Map-style: a split's windows in order, for a sampler to shuffle.

    With `hf`, the items are blocks for a Hugging Face model, and include the padded last one.
    """

    def __init__(
        self, split: Split, seq_len: int, *, hf: bool = False, device: Device = None
    ) -> None:
        self._loader, self._hf, self._device = split.evaluation(seq_len, 1), hf, device
        self._count = (self._loader if hf else split.loader(seq_len, 1)).samples_per_epoch

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        tensors = _tensors(self._loader.sample(range(self._count)[number]), self._hf, self._device)
        return {name: tensor[0] for name, tensor in tensors.items()}


class Batches(data.IterableDataset):  # type: ignore[misc]
    """Iterable: a loader's batches, for `DataLoader(..., batch_size=None)` with any workers.

    It starts at the loader's `start` and does not move it. Each batch says what it has `consumed`.
    """

    def __init__(self, loader: Loader, *, hf: bool = False, device: Device = None) -> None:
        self._loader, self._hf, self._device = loader, hf, device
        self._served = False  # only ever set in a worker's copy

    def __iter__(self) -> Iterator[dict[str, Any]]:
        worker = data.get_worker_info()
        if self._served and not isinstance(self._loader, Evaluation):
            raise UsageError(
                "A persistent worker cannot see how far the loader has come, and would repeat its "
                "batches. Make the DataLoader without persistent_workers."
            )
        self._served = worker is not None
        for batch in self._loader.share(*((worker.id, worker.num_workers) if worker else (0, 1))):
            yield _tensors(batch, self._hf, self._device) | {"consumed": batch.consumed}

    def get_batch(self, batch_size: int) -> tuple[Any, Any]:
        inputs, targets = self._loader.get_batch(batch_size)
        return torch.from_numpy(inputs).to(self._device), torch.from_numpy(targets).to(self._device)
