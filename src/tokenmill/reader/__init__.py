"""Reads a published dataset. It imports nothing that only a build needs."""

from tokenmill.reader.batch import Batch
from tokenmill.reader.dataset import Dataset, open_dataset
from tokenmill.reader.loader import Loader
from tokenmill.reader.mixture import Mixture, mix
from tokenmill.reader.split import Origin, Split

__all__ = ["Batch", "Dataset", "Loader", "Mixture", "Origin", "Split", "mix", "open_dataset"]
