"""Refuses the ways of reading `Samples` that would train a model on other data, in silence.

A dataset is not told who reads it, and a sampler, a collator or a `Trainer` can each spoil its rows
after it has handed them over. So these are looked for among the callers.
"""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import data

from tokenmill.errors import UsageError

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
