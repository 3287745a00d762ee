"""The numbers behind the report, from the manifest and the shards' statistics."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.format import details
from tokenmill.format.details import Statistics
from tokenmill.format.manifest import Manifest, ShardRecord, detail
from tokenmill.storage import urls
from tokenmill.store.datasets import read_object
from tokenmill.threads import prefetch_map

CONTEXTS = (512, 1024, 2048, 4096, 8192, 32768, 131072)
_CURVE_POINTS = 120


class Totals(NamedTuple):
    """Of the train split."""

    token_counts: NDArray[np.int64]
    length_counts: NDArray[np.int64]


class Share(NamedTuple):
    source: str
    split: str
    tokens: int


class Compression(NamedTuple):
    source: str
    bytes_per_token: float
    held_out: bool


def totals(folder: str, manifest: Manifest) -> Totals:
    def read(shard: ShardRecord) -> Statistics:
        data = read_object(folder, detail(shard.statistics_path))
        return details.decode(data, Statistics, urls.join(folder, shard.statistics_path))

    sums = Totals(np.zeros(manifest.vocab_size, np.int64), np.zeros(32, np.int64))
    for statistics in prefetch_map(
        read, manifest.splits["train"].shards, storage.io_concurrency(folder)
    ):
        sums.token_counts[:] += statistics.token_counts
        sums.length_counts[: len(statistics.length_counts)] += statistics.length_counts
    return sums


def shares(manifest: Manifest) -> list[Share]:
    tokens: Counter[tuple[str, str]] = Counter()
    for name, split in manifest.splits.items():
        for shard in split.shards:
            tokens[shard.source, name] += shard.token_count
    return [Share(source, split, count) for (source, split), count in tokens.items()]


def compression(manifest: Manifest) -> list[Compression]:
    """On held-out text where there is some, since a tokenizer flatters its training text."""
    framing = len([*filter(None, manifest.roles.frame(manifest.framing))])
    held_out = [
        s for name, split in manifest.splits.items() if name != "train" for s in split.shards
    ]
    found = []
    for source in manifest.sources:
        unseen = [shard for shard in held_out if shard.source == source.name]
        if shards := unseen or [s for s in manifest.shards() if s.source == source.name]:
            tokens = sum(shard.token_count - framing * shard.document_count for shard in shards)
            text = sum(shard.text_bytes for shard in shards)
            found.append(Compression(source.name, text / tokens, bool(unseen)))
    return found


def fitting(length_counts: NDArray[np.int64]) -> dict[int, float]:
    """The share of documents that fit in each common context length."""
    within = np.cumsum(length_counts) / length_counts.sum()
    return {context: float(within[context.bit_length() - 1]) for context in CONTEXTS}


def frequency_curve(token_counts: NDArray[np.int64]) -> list[tuple[float, float]]:
    """The logarithms of rank and of count."""
    counts = np.sort(token_counts[token_counts > 0])[::-1]
    ranks = np.unique(np.geomspace(1, len(counts), _CURVE_POINTS).round().astype(np.int64))
    return list(zip(np.log10(ranks).tolist(), np.log10(counts[ranks - 1]).tolist(), strict=True))
