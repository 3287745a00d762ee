"""Reads a published dataset. It imports nothing that only a build needs.

A `Dataset` holds `Split`s, and each split is a `TokenStream` over the version's files. A
`SampleOrder` says which tokens each sample number stands for, and a `Loader` reads those tokens
into `Batch`es. A state names a `Course`, which is one such order for each version that a job has
been in.
"""

from tokenmill.dataset.loader.batch import Batch
from tokenmill.dataset.loader.dataset import Dataset, open_dataset
from tokenmill.dataset.loader.loader import Loader
from tokenmill.dataset.loader.mixture import Mixture, mix
from tokenmill.dataset.loader.split import Split
from tokenmill.dataset.loader.stream import Origin

__all__ = ["Batch", "Dataset", "Loader", "Mixture", "Origin", "Split", "mix", "open_dataset"]
