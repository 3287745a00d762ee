"""Mixes splits by weight. Each part keeps its own order and its own epochs."""

import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.loader.arguments import require_int
from tokenmill.loader.loader import Loader
from tokenmill.loader.order import Ints
from tokenmill.loader.samples import Row, Samples
from tokenmill.loader.split import Split, shuffled, tape_of

_FINEST = 10**9  # the largest denominator of a share


def mix(weights: Mapping[Split, float] | Iterable[tuple[Split, float]]) -> "Mixture":
    """Weights are shares of the samples, and need not add up to one."""
    return Mixture(list(weights.items() if isinstance(weights, Mapping) else weights))


def _taken(counts: Ints, share: Fraction) -> Ints:
    """How many of so many samples go to a part with this share, rounded, without overflow."""
    above, below = share.as_integer_ratio()
    return counts // below * above + (counts % below * above + below // 2) // below


def _deal(samples: Ints, shares: list[Fraction]) -> Iterator[tuple[Ints, Ints]]:
    """For each part, which of the samples it gets and their numbers in its own order.

    The first part takes its share, evenly spaced. The next takes its share of what is left.
    """
    places = np.arange(len(samples))
    for share in shares:
        before = _taken(samples, share)
        ours = _taken(samples + 1, share) > before
        yield places[ours], before[ours]
        places, samples = places[~ours], (samples - before)[~ours]


class Mixture:
    def __init__(self, parts: list[tuple[Split, float]]) -> None:
        if not parts or not all(isinstance(split, Split) for split, _ in parts):
            raise UsageError('Mix splits, as in mix({dataset["train"].source("web"): 0.7, ...}).')
        self._tapes = [tape_of(split) for split, _ in parts]
        self._names = [f"{tape.manifest.name}/{tape.name}" for tape in self._tapes]
        if len(set(self._names)) < len(parts):  # two versions of a dataset
            self._names = [
                f"{n}@{t.manifest.version[:12]}"
                for n, t in zip(self._names, self._tapes, strict=True)
            ]
        first = self._tapes[0].manifest
        for name, tape, (_, weight) in zip(self._names, self._tapes, parts, strict=True):
            if not (weight > 0 and math.isfinite(weight)):
                raise UsageError(f"The weight of {name} must be a positive number. It is {weight}.")
            if self._names.count(name) > 1:
                raise UsageError(f"{name} is in the mixture twice. Give it one weight.")
            if tape.manifest.tokenizer_sha256 != first.tokenizer_sha256:
                raise UsageError(
                    f"Cannot mix {name}, whose tokenizer is {tape.manifest.tokenizer_sha256}, with "
                    f"{self._names[0]}, whose tokenizer is {first.tokenizer_sha256}. "
                    "Build one with the other as its tokenizer.load."
                )
        exact = [Fraction(repr(float(weight))) for _, weight in parts]
        self._shares = [
            (w / sum(exact[n:])).limit_denominator(_FINEST) for n, w in enumerate(exact)
        ]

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
        parts = [shuffled(tape, seq_len, seed, packing) for tape in self._tapes]
        samples = _Mixed(parts, self._shares)
        return Loader(
            samples, int(seq_len), global_batch_size, rank, world_size, start, None, boundaries
        )

    def epochs(
        self, samples: int, seq_len: int, *, seed: int = 0, packing: bool = False
    ) -> dict[str, float]:
        """How often each part is seen in a run of this many samples."""
        left, seen = np.array([require_int("samples", samples, 0)]), {}
        for name, tape, share in zip(self._names, self._tapes, self._shares, strict=True):
            taken = _taken(left, share)
            seen[name] = int(taken[0]) / shuffled(tape, seq_len, seed, packing).epoch_size()
            left = left - taken
        return seen


class _Mixed:
    def __init__(self, parts: list[Samples], shares: list[Fraction]) -> None:
        self._parts, self._shares = parts, shares
        self.tapes = [tape for part in parts for tape in part.tapes]
        each = {name: [part.identity[name] for part in parts] for name in ("version", "split")}
        self.identity = parts[0].identity | each | {"shares": list(map(str, shares))}
        self.lookahead = min(part.lookahead for part in parts) * len(parts)

    def epoch_size(self) -> int:
        raise UsageError("A mixture has no epochs of its own. Mixture.epochs gives its parts'.")

    def rows(self, samples: Ints) -> Iterable[Row]:
        owners, rows = np.empty(len(samples), np.int64), []
        for number, (places, own) in enumerate(_deal(samples, self._shares)):
            owners[places] = number
            rows.append(iter(self._parts[number].rows(own)))
        return (next(rows[owner]) for owner in owners.tolist())
