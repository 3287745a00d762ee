"""Reads batches from a split. A spawned process can import these, unlike a test's functions."""

import itertools

import numpy as np

import tokenmill


def inputs(split, steps=None, **options):
    loader = split.loader(512, 16, epochs=1, **options)
    return np.concatenate([batch.inputs for batch in itertools.islice(loader, steps)])


def rank_inputs(url, cache, rank):
    train = tokenmill.open_dataset(url, cache_dir=cache, cache_size=100_000)["train"]
    return inputs(train, 12, rank=rank, world_size=2)
