"""Datasets for PyTorch, and a `Trainer` for `transformers`. Nothing else imports either."""

from typing import TYPE_CHECKING, Any

from tokenmill.pytorch.datasets import Batches, Samples, Windows

if TYPE_CHECKING:
    from tokenmill.pytorch.trainer import Trainer

__all__ = ["Batches", "Samples", "Trainer", "Windows"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenmill.pytorch.trainer import Trainer  # Only this needs `transformers`.

    return Trainer
