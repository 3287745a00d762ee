"""Choosing cuts among a few candidates gives the cuts that all documents would."""

import itertools

import numpy as np
import pytest

from tokenmill.pipeline.shard import cut_candidates, first_cut, shard_ends


def ends_from_every_document(hashes, lengths, shard_size):
    ends = [0]
    while lengths[ends[-1] :].sum() > shard_size:
        start = ends[-1]
        ends.append(start + first_cut(hashes[start:], np.cumsum(lengths[start:]), shard_size))
    return list(dict.fromkeys([*ends[1:], len(lengths)]))


@pytest.mark.parametrize("seeds", [300, pytest.param(20_000, marks=pytest.mark.soak)])
def test_candidates_give_the_cuts_of_all_documents(seeds):
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        count, shard_size = rng.integers(1, 600), int(rng.choice([1, 3, 50, 203, 1000]))
        hashes = rng.integers(rng.choice([1, 5, 2**62]), size=count).astype(np.uint64)
        lengths = (1 + rng.pareto(rng.choice([0.8, 3]), count) * 4).clip(1, 9999).astype(np.int32)
        edges = np.unique([0, *rng.integers(count, size=rng.integers(5)), count])
        parts = [
            cut_candidates(hashes[start:stop], lengths[start:stop], shard_size)
            for start, stop in itertools.pairwise(edges)
        ]
        wanted = ends_from_every_document(hashes, lengths, shard_size)
        assert list(shard_ends(parts, shard_size)) == wanted, seed


def test_few_documents_are_candidates():
    hashes = np.random.default_rng(0).integers(2**63, size=10**6).astype(np.uint64)
    assert len(cut_candidates(hashes, np.full(10**6, 100, np.int32), 10**7).hashes) < 1500
