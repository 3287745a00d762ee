"""Mixes splits by weight. Each part keeps its own order and its own epochs."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.format.mixture import token_count
from tokenmill.loader.arguments import NO_LIMIT, require_int
from tokenmill.loader.loader import Loader
from tokenmill.loader.phases import MixedSamples, PhaseShares
from tokenmill.loader.shares import shares_of
from tokenmill.loader.split import Split, shuffled_order, stream_of, warn_of_long_chats
from tokenmill.loader.stream import TokenStream

Weights = Mapping[Split, float] | Iterable[tuple[Split, float]]
Phase = Mapping[str, Any]

_Pairs = list[tuple[Split, float]]
_MOST_TOKENS = 10**16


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
        return Mixture(items)
    if any(item.keys() != {"tokens", "weights"} for item in items):
        raise UsageError('A phase has the keys "tokens" and "weights", and no others.')
    budgets = [
        require_int("A phase's tokens", token_count(item["tokens"]), 1, _MOST_TOKENS)
        for item in items
    ]
    phases = [_pairs(item["weights"]) for item in items]
    return Mixture(*phases, budgets=budgets)


def _pairs(weights: Iterable[Any]) -> list[Any]:
    return list(weights.items() if isinstance(weights, Mapping) else weights)


class Mixture:
    """Splits with weights, in one phase or several, as `mix` and `Dataset.mixture` return them.

    Samples are interleaved in a fixed pattern rather than drawn at random. With three parts,
    each is never more than 1.5 samples from its exact share of a phase.
    """

    def __init__(
        self, parts: _Pairs, *later: _Pairs, budgets: Sequence[int | None] = (None,)
    ) -> None:
        phases = [parts, *later]
        if not all(pairs and all(map(_is_part, pairs)) for pairs in phases):
            raise UsageError(
                "A mixture needs splits with weights, as in "
                'mix({dataset["train"].source("web"): 0.7, ...}).'
            )
        splits = list(dict.fromkeys(split for pairs in phases for split, _ in pairs))
        self._streams = list(map(stream_of, splits))
        self._names = _part_names(self._streams)
        self._require_one_tokenizer()
        self._phases = [
            self._phase(tokens, [splits.index(split) for split, _ in pairs], [w for _, w in pairs])
            for tokens, pairs in zip(budgets, phases, strict=True)
        ]

    def _phase(self, tokens: int | None, parts: list[int], weights: list[float]) -> PhaseShares:
        for part, weight in zip(parts, weights, strict=True):
            name = self._names[part]
            if not (weight > 0 and math.isfinite(weight)):
                raise UsageError(f"The weight of {name} must be a positive number. It is {weight}.")
            if parts.count(part) > 1:
                raise UsageError(f"{name} is in the mixture twice. Give it one weight.")
        return PhaseShares(tokens, parts, shares_of(weights))

    def _require_one_tokenizer(self) -> None:
        first_tokenizer = self._streams[0].manifest.tokenizer_sha256
        for name, stream in zip(self._names, self._streams, strict=True):
            if stream.manifest.tokenizer_sha256 != first_tokenizer:
                raise UsageError(
                    f"Cannot mix {name}, whose tokenizer is {stream.manifest.tokenizer_sha256}, "
                    f"with {self._names[0]}, whose tokenizer is {first_tokenizer}. "
                    "Build one with the other as its tokenizer.load."
                )

    def _order(self, seq_len: int, seed: int, packing: bool) -> MixedSamples:
        parts = [shuffled_order(stream, seq_len, seed, packing) for stream in self._streams]
        return MixedSamples(parts, self._phases, int(seq_len))

    def loader(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        start: int = 0,
        packing: bool = False,
        boundaries: bool = False,
    ) -> Loader:
        """Returns a loader of the mixed samples. It ends with the last phase, if there are any.

        The arguments are those of `Split.loader`. There is no `epochs`, because each part starts
        its next epoch whenever it runs out.
        """
        order = self._order(seq_len, seed, packing)
        warn_of_long_chats(self._streams if packing else [], seq_len)
        passes = None if order.total is None else 1
        return Loader(
            order, int(seq_len), global_batch_size, rank, world_size, start, passes, boundaries
        )

    def epochs(
        self, samples: int, seq_len: int, *, seed: int = 0, packing: bool = False
    ) -> dict[str, float]:
        """Returns how many epochs of each part a training run would see, by the part's name.

        Args:
            samples: The length of the run, which is its steps times its global batch size.
            seq_len: The loader's `seq_len`.
            seed: The loader's `seed`, which matters here only with packing.
            packing: The loader's `packing`.
        """
        order = self._order(seq_len, seed, packing)
        samples = require_int("samples", samples, 0, order.total or NO_LIMIT)
        given = order.given_before(np.array([samples]))[:, 0].tolist()
        sizes = (part.epoch_size() for part in order.parts)
        return {name: n / size for name, n, size in zip(self._names, given, sizes, strict=True)}


def _is_part(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Split)


def _part_names(streams: list[TokenStream]) -> list[str]:
    """Names each part by its dataset and split, and adds the versions if two names are equal."""
    names = [f"{stream.manifest.name}/{stream.name}" for stream in streams]
    if len(set(names)) == len(names):
        return names
    versions = [stream.manifest.version[:12] for stream in streams]
    return [f"{name}@{version}" for name, version in zip(names, versions, strict=True)]
