"""Works out the numbers in the report, from the manifest and the shards' statistics."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill import storage
from tokenmill.format import details
from tokenmill.format.details import Statistics
from tokenmill.format.manifest import Manifest, ShardRecord, detail_object
from tokenmill.storage import urls
from tokenmill.store.datasets import read_object
from tokenmill.threads import prefetch_map

CONTEXTS = (512, 1024, 2048, 4096, 8192, 32768, 131072)
_CURVE_POINTS = 120


class TrainTotals(NamedTuple):
    """The sums of the `Statistics` of all shards in the train split."""

    token_counts: NDArray[np.int64]
    length_counts: NDArray[np.int64]


class SplitPart(NamedTuple):
    """How many tokens one source gives to one split."""

    source: str
    split: str
    tokens: int


class SourceCompression(NamedTuple):
    """A source's bytes of text for each token, and whether that was measured on held-out text."""

    source: str
    bytes_per_token: float
    held_out: bool


def train_totals(folder: str, manifest: Manifest) -> TrainTotals:
    def read(shard: ShardRecord) -> Statistics:
        data = read_object(folder, detail_object(shard.statistics_path))
        return details.decode(data, Statistics, urls.join(folder, shard.statistics_path))

    sums = TrainTotals(np.zeros(manifest.vocab_size, np.int64), np.zeros(32, np.int64))
    for statistics in prefetch_map(
        read, manifest.splits["train"].shards, storage.io_concurrency(folder)
    ):
        sums.token_counts[:] += statistics.token_counts
        sums.length_counts[: len(statistics.length_counts)] += statistics.length_counts
    return sums


def split_parts(manifest: Manifest) -> list[SplitPart]:
    tokens: Counter[tuple[str, str]] = Counter()
    for name, split in manifest.splits.items():
        for shard in split.shards:
            tokens[shard.source, name] += shard.token_count
    return [SplitPart(source, split, count) for (source, split), count in tokens.items()]


def compression(manifest: Manifest) -> list[SourceCompression]:
    """Measures each source's bytes per token, leaving out the framing.

    It uses held-out text where there is some, since a tokenizer does better on its training text.
    """
    held_out = [
        shard
        for name, split in manifest.splits.items()
        if name != "train"
        for shard in split.shards
    ]
    found = []
    for source in manifest.sources:
        unseen = [shard for shard in held_out if shard.source == source.name]
        shards = unseen or [shard for shard in manifest.shards() if shard.source == source.name]
        if shards:
            tokens = sum(shard.token_count - manifest.framing_tokens(shard) for shard in shards)
            text_bytes = sum(shard.text_bytes for shard in shards)
            found.append(SourceCompression(source.name, text_bytes / tokens, bool(unseen)))
    return found


def share_within_contexts(length_counts: NDArray[np.int64]) -> dict[int, float]:
    """Returns the share of documents that fit in each common context length."""
    within = np.cumsum(length_counts) / length_counts.sum()
    return {context: float(within[context.bit_length() - 1]) for context in CONTEXTS}


def frequency_curve(token_counts: NDArray[np.int64]) -> list[tuple[float, float]]:
    """Returns points of log10(rank) and log10(count), with the commonest token first."""
    counts = np.sort(token_counts[token_counts > 0])[::-1]
    ranks = np.unique(np.geomspace(1, len(counts), _CURVE_POINTS).round().astype(np.int64))
    return list(zip(np.log10(ranks).tolist(), np.log10(counts[ranks - 1]).tolist(), strict=True))
