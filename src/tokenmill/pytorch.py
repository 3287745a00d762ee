"""Datasets for PyTorch, and a `Trainer` for `transformers`. Nothing else imports either."""

from typing import TYPE_CHECKING, Any

from tokenmill.dataset.loader.pytorch import Batches, Samples, Windows

if TYPE_CHECKING:
    from tokenmill.dataset.loader.trainer import Trainer

__all__ = ["Batches", "Samples", "Trainer", "Windows"]


def __getattr__(name: str) -> Any:
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenmill.dataset.loader.trainer import Trainer  # Only this needs `transformers`.

    return Trainer
