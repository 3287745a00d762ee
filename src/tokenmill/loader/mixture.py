"""Mixes splits by weight. Each part keeps its own order and its own epochs."""

import math
from collections.abc import Iterable, Mapping
from fractions import Fraction

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.loader import Loader
from tokenmill.loader.order import Ints
from tokenmill.loader.samples import BatchRow, SampleOrder
from tokenmill.loader.shares import assign_samples, samples_taken, shares_of
from tokenmill.loader.split import Split, shuffled_order, stream_of
from tokenmill.loader.stream import TokenStream


def mix(weights: Mapping[Split, float] | Iterable[tuple[Split, float]]) -> "Mixture":
    """Mixes splits that have the same tokenizer, so that one loader reads from all of them.

    Args:
        weights: Each split with its weight, as a mapping or as pairs. A split gives samples in
            proportion to its weight. The weights must be positive, and need not add up to one.
    """
    return Mixture(list(weights.items() if isinstance(weights, Mapping) else weights))


class Mixture:
    """Splits with weights, as `mix` returns them.

    Samples are interleaved in a fixed pattern rather than drawn at random. With three parts,
    each is never more than 1.5 samples from its exact share.
    """

    def __init__(self, parts: list[tuple[Split, float]]) -> None:
        if not parts or not all(isinstance(split, Split) for split, _ in parts):
            raise UsageError(
                "A mixture needs splits with weights, as in "
                'mix({dataset["train"].source("web"): 0.7, ...}).'
            )
        self._streams = [stream_of(split) for split, _ in parts]
        self._names = _part_names(self._streams)
        weights = [weight for _, weight in parts]
        self._check_parts(weights)
        self._shares = shares_of(weights)

    def _check_parts(self, weights: list[float]) -> None:
        first_tokenizer = self._streams[0].manifest.tokenizer_sha256
        for name, stream, weight in zip(self._names, self._streams, weights, strict=True):
            if not (weight > 0 and math.isfinite(weight)):
                raise UsageError(f"The weight of {name} must be a positive number. It is {weight}.")
            if self._names.count(name) > 1:
                raise UsageError(f"{name} is in the mixture twice. Give it one weight.")
            if stream.manifest.tokenizer_sha256 != first_tokenizer:
                raise UsageError(
                    f"Cannot mix {name}, whose tokenizer is {stream.manifest.tokenizer_sha256}, "
                    f"with {self._names[0]}, whose tokenizer is {first_tokenizer}. "
                    "Build one with the other as its tokenizer.load."
                )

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
        """Returns an endless loader of the mixed samples.

        The arguments are those of `Split.loader`. There is no `epochs`, because each part starts
        its next epoch whenever it runs out.
        """
        parts = [shuffled_order(stream, seq_len, seed, packing) for stream in self._streams]
        order = _MixedSamples(parts, self._shares)
        return Loader(
            order, int(seq_len), global_batch_size, rank, world_size, start, None, boundaries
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
        left = np.array([require_int("samples", samples, 0)])
        epochs = {}
        for name, stream, share in zip(self._names, self._streams, self._shares, strict=True):
            taken = samples_taken(left, share)
            epoch_size = shuffled_order(stream, seq_len, seed, packing).epoch_size()
            epochs[name] = int(taken[0]) / epoch_size
            left = left - taken
        return epochs


def _part_names(streams: list[TokenStream]) -> list[str]:
    """Names each part by its dataset and split, and adds the versions if two names are equal."""
    names = [f"{stream.manifest.name}/{stream.name}" for stream in streams]
    if len(set(names)) == len(names):
        return names
    versions = [stream.manifest.version[:12] for stream in streams]
    return [f"{name}@{version}" for name, version in zip(names, versions, strict=True)]


class _MixedSamples:
    """The `SampleOrder` that interleaves the orders of a mixture's parts."""

    def __init__(self, parts: list[SampleOrder], shares: list[Fraction]) -> None:
        self._parts, self._shares = parts, shares
        self.streams = [stream for part in parts for stream in part.streams]
        self.identity = parts[0].identity | {
            "version": [part.identity["version"] for part in parts],
            "split": [part.identity["split"] for part in parts],
            "shares": [str(share) for share in shares],
        }
        self.lookahead = min(part.lookahead for part in parts) * len(parts)

    def epoch_size(self) -> int:
        raise UsageError(
            "A mixture has no epochs of its own. Call Mixture.epochs to get those of its parts."
        )

    def epochs_at(self, samples: Ints) -> list[Ints]:
        epochs = []
        for part, share in zip(self._parts, self._shares, strict=True):
            taken = samples_taken(samples, share)
            epochs += part.epochs_at(taken)
            samples = samples - taken
        return epochs

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        part_of_sample = np.empty(len(samples), np.int64)
        rows_of_part = []
        for part, (indexes, numbers) in enumerate(assign_samples(samples, self._shares)):
            part_of_sample[indexes] = part
            rows_of_part.append(iter(self._parts[part].rows(numbers)))
        return (next(rows_of_part[part]) for part in part_of_sample.tolist())
