"""Wraps splits and loaders as PyTorch datasets."""

import inspect
import sys
from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import data

from tokenmill.dataset.loader import Batch, Loader, Split
from tokenmill.dataset.loader.loader import (
    WORKER_SLOTS,
    EvaluationLoader,
    any_sample,
    batches_from,
    follow_workers,
    require_shared_version,
    samples_left,
)
from tokenmill.dataset.loader.split import stream_of
from tokenmill.errors import UsageError

Device: TypeAlias = str | int | torch.device | None

_ENDLESS = 2**53
_MAX_JUMPS = 8


class TensorBatch(dict[str, Any]):
    """A batch's tensors by name. It also gives the batch's `state`, which is not among its keys."""

    state: dict[str, Any]

    def __missing__(self, name: str) -> dict[str, Any]:
        if name != "state":
            raise KeyError(name)
        return self.state


def as_tensors(arrays: Mapping[str, NDArray[Any]], device: Device = None) -> dict[str, Any]:
    """Leaves single values as Python's own, which is how a model wants its switches and sizes."""
    return {
        name: torch.from_numpy(array).to(device) if array.ndim else array.item()
        for name, array in arrays.items()
    }


def _arrays(batch: Batch, hf: bool) -> dict[str, NDArray[Any]]:
    fields = batch.as_hf() if hf else vars(batch)
    return {name: value for name, value in fields.items() if isinstance(value, np.ndarray)}


def rows_of(batch: Batch, hf: bool = True, device: Device = None) -> list[dict[str, Any]]:
    """Leaves out what describes the batch as a whole."""
    arrays = _arrays(batch, hf).items()
    tensors = as_tensors({k: v for k, v in arrays if v.ndim == 2 or k == "lengths"}, device)
    return [{k: v[row] for k, v in tensors.items()} for row in range(len(batch.inputs))]


class Windows(data.Dataset):  # type: ignore[misc]
    """A map-style dataset of a split's windows in stored order, for a sampler to shuffle.

    Args:
        split: The split to read.
        seq_len: The number of inputs in a window.
        hf: Whether items have the keys of `Batch.as_hf` rather than the fields of `Batch`. The
            short last window is then included too, with padding.
        packing: False lets windows cut chats, so that some replies are without their prompts.
        device: Where to put the tensors. Use a CUDA device only with `num_workers=0`.
    """

    def __init__(
        self,
        split: Split,
        seq_len: int,
        *,
        hf: bool = False,
        device: Device = None,
        packing: Literal[False] | None = None,
    ) -> None:
        if packing or (packing is None and stream_of(split).has_chats):
            raise UsageError(
                "Windows do not pack, and so start inside replies. Use Batches(split.loader(...)) "
                "or tokenmill.pytorch.Trainer, or pass packing=False to train without prompts."
            )
        self._loader = split.evaluation(seq_len, 1, packing=False)
        self._hf, self._device = hf, device
        if hf:
            self._count = self._loader.samples_per_epoch
        else:  # A training loader counts only the full windows.
            self._count = split.loader(seq_len, 1, packing=False).samples_per_epoch

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        return rows_of(self._loader.sample(range(self._count)[number]), self._hf, self._device)[0]


class Batches(data.IterableDataset):  # type: ignore[misc]
    """An iterable dataset of a loader's batches, for `DataLoader(..., batch_size=None)`.

    The order is the same with any number of workers. Iterating begins at the loader's `start` and
    does not move it, so save `batch["state"]` in a checkpoint.

    Args:
        loader: The loader whose batches to give, as dicts of tensors.
        hf: Whether batches have the keys of `Batch.as_hf` rather than the fields of `Batch`.
        device: Where to put the tensors. Use a CUDA device only with `num_workers=0`.
    """

    def __init__(self, loader: Loader, *, hf: bool = False, device: Device = None) -> None:
        self._loader, self._hf, self._device = loader, hf, device
        self._served = False  # This becomes true only in a worker's copy.
        follow_workers(loader, torch.zeros(WORKER_SLOTS, dtype=torch.int64).share_memory_())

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
            arrays = _arrays(batch, self._hf)
            tensors = TensorBatch(as_tensors(arrays, self._device), consumed=batch.consumed)
            tensors.state = batch.state
            yield tensors

    def get_batch(self, batch_size: int) -> tuple[Any, Any]:
        """Returns `batch_size` random rows of inputs and targets, as `Loader.get_batch` does."""
        inputs, targets = self._loader.get_batch(batch_size)
        return torch.from_numpy(inputs).to(self._device), torch.from_numpy(targets).to(self._device)


class Samples(data.Dataset):  # type: ignore[misc]
    """A map-style dataset of a loader's samples in their order, for Hugging Face's `Trainer`.

    `tokenmill.pytorch.Trainer` makes its own. Any other `Trainer` is refused unless it reads them
    in order, and hands them to the model as they are. Items are rows of `Batch.as_hf`.

    Args:
        loader: A loader whose `global_batch_size` is the `Trainer`'s over all processes. Its last
            batch is filled with masked rows, since the `Trainer` would fill it with repeats.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self.begin_at(0)

    def begin_at(self, number: int) -> None:
        """Makes the loader's `start` the item of this number. Those before it are never read."""
        self._start, left = self._loader.start - number, samples_left(self._loader)
        size = self._loader.global_batch_size
        self._count = _ENDLESS if left is None else number + -(-left // size) * size
        self._real_count = self._count if left is None else number + left
        self._batches: Generator[Batch, None, None] | None = None
        self._latest = self._stride = self._rows = self._jumps = 0

    def any_row(self) -> dict[str, Any]:
        return rows_of(any_sample(self._loader))[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def __len__(self) -> int:
        require_safe_reader(self, is_endless=self._count == _ENDLESS)
        return self._count

    def __getitem__(self, number: int) -> dict[str, Any]:
        number = range(self._count)[number]
        batch = self._loader.sample(self._start + min(number, self._real_count - 1))
        return rows_of(batch if number < self._real_count else _masked(batch))[0]

    def __getitems__(self, numbers: list[int]) -> list[dict[str, Any]]:
        """Reads a batch. Batches that come at a steady stride are planned and prefetched."""
        first, rows = numbers[0], len(numbers)
        stride, self._latest = first - self._latest, first
        is_steady = self._batches and (stride, rows) == (self._stride, self._rows)
        self._jumps = 0 if is_steady or first < self._loader.global_batch_size else self._jumps + 1
        if numbers != list(range(first, first + rows)) or self._jumps > _MAX_JUMPS:
            raise UsageError(OUT_OF_ORDER)
        if self._batches is None:
            # Each worker of a fresh run begins with one of the first batches.
            worker = data.get_worker_info()
            fresh = self._loader.global_batch_size * (worker.id + 1 if worker else 1)
            require_shared_version(self._loader, is_resumed=first >= fresh)
            require_safe_collator(self)
        if first >= self._real_count:
            return [self[number] for number in numbers]
        if not (is_steady and self._batches):
            self._stride, self._rows = max(stride, rows), rows
            self._batches = batches_from(self._loader, self._start + first, rows, self._stride)
        return rows_of(next(self._batches))


def _masked(batch: Batch) -> Batch:
    return replace(batch, lengths=batch.lengths * 0, loss_mask=None)


# Refuses the ways of reading `Samples` that would train a model on other data, in silence. A
# dataset is not told who reads it, and a sampler, a collator or a `Trainer` can each spoil its rows
# after it has handed them over. So these are looked for among the callers.

_REMEDY = "Use tokenmill.pytorch.Trainer(model, args, train_dataset=dataset, seq_len=...)."
OUT_OF_ORDER = (
    'Samples must be read in order. Set train_sampling_strategy="sequential", and give the loader '
    f"the global batch size of the Trainer. Or else: {_REMEDY}"
)


def _callers() -> Iterator[Any]:
    """Yields the object of each method that is being run, from the innermost."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")


def require_safe_reader(samples: Any, is_endless: bool) -> None:
    module = sys.modules.get("transformers.trainer")
    for caller in _callers():
        if isinstance(caller, data.RandomSampler):
            raise UsageError(OUT_OF_ORDER)
        is_trainer = module and isinstance(caller, module.Trainer)
        # A Trainer asks for the length in its constructor too, before it has all its parts.
        if is_trainer and hasattr(caller, "is_in_train") and caller.train_dataset is samples:
            if problem := next(_trainer_problems(caller, samples, is_endless), None):
                raise UsageError(f"{problem} {_REMEDY}")
            return


def _trainer_problems(trainer: Any, samples: Any, is_endless: bool) -> Iterator[str]:
    args = trainer.args
    if args.train_sampling_strategy != "sequential":
        raise UsageError(OUT_OF_ORDER)
    if is_endless and args.max_steps <= 0:
        yield "This loader never ends. Give it `epochs`, or set max_steps."
    if args.max_steps <= 0 and args.num_train_epochs > 1:
        yield (
            f"With num_train_epochs={args.num_train_epochs:g}, the Trainer would repeat the "
            "loader's samples in the same order. Set it to 1, and give the loader `epochs`."
        )
    batch = _collated(trainer.data_collator, samples)
    if "position_ids" in batch:
        config = getattr(trainer.model, "config", None)
        if getattr(config, "use_cache", False) and "use_cache" not in batch:
            yield "With use_cache, documents in a row would attend to each other."
        is_flat = args.per_device_train_batch_size == 1 or len(batch["position_ids"]) == 1
        if uses_flash_attention(trainer.model) and not (is_flat or "cu_seq_lens_q" in batch):
            yield "With FlashAttention and several rows, documents would attend to each other."


def uses_flash_attention(model: Any) -> bool:
    return "flash" in str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def require_safe_collator(samples: Any) -> None:
    """Checks the collator of the DataLoader that is reading, which may be in a worker."""
    if collator := next(filter(None, (getattr(c, "collate_fn", None) for c in _callers())), None):
        _collated(collator, samples)


def _collated(collator: Any, samples: Any) -> Any:
    """Tries a collator on two rows of two documents each, and returns what it makes of them."""
    first = samples.any_row()
    half = len(first["input_ids"]) // 2
    row = first | {"labels": first["input_ids"].clone()}
    row["labels"][: half + 1] = -100
    if "position_ids" in row:
        row["position_ids"] = torch.cat(
            [torch.arange(half), torch.arange(len(row["labels"]) - half)]
        )
    batch = collator([dict(row), dict(row)])
    if not hasattr(batch, "keys"):
        return {}

    def keeps(name: str) -> bool:
        return name in batch and torch.as_tensor(batch[name]).flatten().equal(row[name].repeat(2))

    if "labels" in batch and not keeps("labels"):
        raise UsageError(f"The collator overwrites the labels, and so their masks. {_REMEDY}")
    if "position_ids" in row and (
        batch.get("attention_mask") is not None or not keeps("position_ids")
    ):
        raise UsageError(
            "The collator adds an attention_mask or loses the position_ids, so documents in a row "
            f"would attend to each other. A Trainer's does so if it has a tokenizer. {_REMEDY}"
        )
    return batch
