"""Turns raw text corpora into versioned, verified token datasets for pre-training."""

import importlib
from typing import TYPE_CHECKING, Any

from tokenmill.errors import DatasetError, InputError, StorageError, TokenmillError, UsageError

if TYPE_CHECKING:
    from tokenmill.api import build, load_tokenizer, train_tokenizer
    from tokenmill.dataset.loader import (
        Batch,
        Dataset,
        Loader,
        Mixture,
        Origin,
        Split,
        mix,
        open_dataset,
    )
    from tokenmill.dataset.roles import SpecialTokens
    from tokenmill.pipeline.build import BuildResult
    from tokenmill.recipe import Recipe
    from tokenmill.tokenizer.model import Tokenizer

__all__ = [
    "Batch",
    "BuildResult",
    "Dataset",
    "DatasetError",
    "InputError",
    "Loader",
    "Mixture",
    "Origin",
    "Recipe",
    "SpecialTokens",
    "Split",
    "StorageError",
    "Tokenizer",
    "TokenmillError",
    "UsageError",
    "build",
    "load_tokenizer",
    "mix",
    "open_dataset",
    "train_tokenizer",
]

# Each name loads on first use, so that a training job imports only the loader.
_MODULES = {
    "build": "api",
    "load_tokenizer": "api",
    "train_tokenizer": "api",
    "BuildResult": "pipeline.build",
    "Recipe": "recipe",
    "SpecialTokens": "dataset.roles",
    "Tokenizer": "tokenizer.model",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    return getattr(
        importlib.import_module(f"tokenmill.{_MODULES.get(name, 'dataset.loader')}"), name
    )


def __dir__() -> list[str]:
    return __all__
