"""Mixes splits by weight, phase by phase. Each part keeps its own order and its own epochs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.dataset.loader.interleave import MixedSource, PhaseShares
from tokenmill.dataset.loader.loader import Loader
from tokenmill.dataset.loader.order import (
    NO_LIMIT,
    require_int,
    require_seed,
    shares_of,
)
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.loader.samples import RowSettings
from tokenmill.dataset.loader.split import Split, stream_of
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.summary import token_count
from tokenmill.errors import UsageError

Weights = Mapping[Split, float] | Iterable[tuple[Split, float]]
Phase = Mapping[str, Any]

_Pairs = list[tuple[Split, float]]
_MAX_TOKENS = 10**16


def mix(weights: Weights | Phase | Iterable[Phase]) -> "Mixture":
    """Mixes splits that have the same tokenizer, so that one loader reads from all of them.

    Args:
        weights: Each split with its weight, as a mapping or as pairs. A split gives samples in
            proportion to its weight. The weights must be positive, and need not add up to one.
            For a run with a budget, give phases: `[{"tokens": "8B", "weights": {...}}, ...]`.
    """
    items: list[Any] = (
        [weights] if isinstance(weights, Mapping) and "weights" in weights else _pairs(weights)
    )
    if not (items and all(isinstance(item, Mapping) for item in items)):
        return Mixture(_mixed([items], [None]))
    if any(item.keys() != {"tokens", "weights"} for item in items):
        raise UsageError('A phase has the keys "tokens" and "weights", and no others.')
    budgets = [
        require_int("A phase's tokens", token_count(item["tokens"]), 1, _MAX_TOKENS)
        for item in items
    ]
    phases = [_pairs(item["weights"]) for item in items]
    return Mixture(_mixed(phases, budgets))


def _pairs(weights: Iterable[Any]) -> list[Any]:
    return list(weights.items() if isinstance(weights, Mapping) else weights)


class Mixture:
    """Splits with weights, in one phase or several, as `mix` and `Dataset.mixture` return them.

    Samples are interleaved in a fixed pattern rather than drawn at random. With three parts,
    each is never more than 1.5 samples from its exact share of a phase.
    """

    def __init__(self, source: MixedSource) -> None:
        self._source = source

    def loader(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int | None = None,
        world_size: int = 1,
        seed: int = 0,
        start: int = 0,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
        boundaries: bool | None = None,
    ) -> Loader:
        """Returns a loader of the mixed samples. It ends with the last phase, if there are any.

        The arguments are those of `Split.loader`. By default, the parts that have chats are packed.
        There is no `epochs`, because each part starts its next epoch whenever it runs out.
        """
        rows = RowSettings.checked(seq_len, require_seed(seed), packing, long_chats)
        passes = None if self._source.phases[0].tokens is None else 1
        return Loader(
            self._source, rows, global_batch_size, rank, world_size, start, passes, boundaries
        )

    def epochs(
        self,
        samples: int,
        seq_len: int,
        *,
        seed: int = 0,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
    ) -> dict[str, float]:
        """Returns how many epochs of each part a training run would see, by the part's name.

        Args:
            samples: The length of the run, which is its steps times its global batch size.
            seq_len: The loader's `seq_len`.
            seed: The loader's `seed`, which matters here only with packing.
            packing: The loader's `packing`.
            long_chats: The loader's `long_chats`.
        """
        rows = RowSettings.checked(seq_len, require_seed(seed), packing, long_chats)
        order, names = self._source.order(rows), _part_names(self._source.streams)
        samples = require_int("samples", samples, 0, order.total or NO_LIMIT)
        given = order.given_before(np.array([samples]))[:, 0].tolist()
        sizes = (part.epoch_size() for part in order.parts)
        return {name: n / size for name, n, size in zip(names, given, sizes, strict=True)}


def _mixed(phases: list[_Pairs], budgets: Sequence[int | None]) -> MixedSource:
    if not all(pairs and all(map(_is_part, pairs)) for pairs in phases):
        raise UsageError(
            "A mixture needs splits with weights, as in "
            'mix({dataset["train"].source("web"): 0.7, ...}).'
        )
    splits = dict.fromkeys(split for pairs in phases for split, _ in pairs)
    numbers = {split: number for number, split in enumerate(splits)}
    streams = list(map(stream_of, splits))
    names = _part_names(streams)
    _require_one_tokenizer(streams, names)
    shares = [
        _phase(tokens, [numbers[split] for split, _ in pairs], [w for _, w in pairs], names)
        for tokens, pairs in zip(budgets, phases, strict=True)
    ]
    return MixedSource(streams, shares)


def _phase(
    tokens: int | None, parts: list[int], weights: list[float], names: list[str]
) -> PhaseShares:
    counts = Counter(parts)
    for part, weight in zip(parts, weights, strict=True):
        name = names[part]
        if not (weight > 0 and math.isfinite(weight)):
            raise UsageError(f"The weight of {name} must be a positive number. It is {weight}.")
        if counts[part] > 1:
            raise UsageError(f"{name} is in the mixture twice. Give it one weight.")
    return PhaseShares(tokens, parts, shares_of(weights))


def _require_one_tokenizer(streams: list[TokenStream], names: list[str]) -> None:
    first = streams[0].manifest.tokenizer_sha256
    for name, stream in zip(names, streams, strict=True):
        if stream.manifest.tokenizer_sha256 != first:
            raise UsageError(
                f"Cannot mix {name}, whose tokenizer is {stream.manifest.tokenizer_sha256}, "
                f"with {names[0]}, whose tokenizer is {first}. "
                "Build one with the other as its tokenizer.load."
            )


def _is_part(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Split)


def _part_names(streams: list[TokenStream]) -> list[str]:
    """Names each part by its dataset and split, and adds the versions if two names are equal."""
    names = [f"{stream.manifest.name}/{stream.name}" for stream in streams]
    if len(set(names)) == len(names):
        return names
    versions = [stream.manifest.version[:12] for stream in streams]
    return [f"{name}@{version}" for name, version in zip(names, versions, strict=True)]
