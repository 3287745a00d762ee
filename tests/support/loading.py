"""Reads batches from a split. A spawned process can import these, unlike a test's functions."""

import hashlib
import itertools

import numpy as np

import tokenmill


def inputs(split, steps=None, **options):
    loader = split.loader(512, 16, epochs=1, **options)
    return np.concatenate([batch.inputs for batch in itertools.islice(loader, steps)])


def digest(loader, steps):
    whole = hashlib.sha256()
    for batch in itertools.islice(loader, steps):
        whole.update(batch.inputs.astype("<i8").tobytes() + batch.targets.astype("<i8").tobytes())
    return whole.hexdigest()[:16]


def rank_inputs(url, cache, rank):
    train = tokenmill.open_dataset(url, cache_dir=cache, cache_size=100_000)["train"]
    return inputs(train, 12, rank=rank, world_size=2)
