"""Reads a published dataset. It imports nothing that only a build needs."""

from tokenmill.loader.batch import Batch
from tokenmill.loader.dataset import Dataset, open_dataset
from tokenmill.loader.loader import Loader
from tokenmill.loader.mixture import Mixture, mix
from tokenmill.loader.split import Origin, Split

__all__ = ["Batch", "Dataset", "Loader", "Mixture", "Origin", "Split", "mix", "open_dataset"]
