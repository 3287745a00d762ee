"""The arithmetic that divides a mixture's samples among its parts, exactly and without chance.

The first part takes its share of all samples, evenly spaced. Each later part takes its share of
the samples that are left. So the weights 0.6, 0.3 and 0.1 become the shares 3/5, 3/4 and 1.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from tokenmill.loader.order import Ints

_LARGEST_DENOMINATOR = 10**9  # The product of two such numbers fits in an int64.


def shares_of(weights: list[float]) -> list[Fraction]:
    """Returns each part's share of the samples that the parts before it leave."""
    exact = [Fraction(repr(float(weight))) for weight in weights]
    left = reversed(list(itertools.accumulate(reversed(exact))))
    return [
        (weight / rest).limit_denominator(_LARGEST_DENOMINATOR)
        for weight, rest in zip(exact, left, strict=True)
    ]


def weights_of(shares: list[Fraction]) -> list[Fraction]:
    """Reverses `shares_of`, giving weights that add up to one."""
    weights, left = [], Fraction(1)
    for share in shares:
        weights.append(left * share)
        left *= 1 - share
    return weights


def samples_taken(counts: Ints, share: Fraction) -> Ints:
    """Returns each count times the share, rounded. It divides first, so that nothing overflows."""
    numerator, denominator = share.as_integer_ratio()
    whole, rest = counts // denominator, counts % denominator
    return whole * numerator + (rest * numerator + denominator // 2) // denominator


def assign_samples(samples: Ints, shares: list[Fraction]) -> Iterator[tuple[Ints, Ints]]:
    """Yields, for each part, its indexes into `samples` and their numbers in its own order."""
    indexes = np.arange(len(samples))
    for share in shares:
        taken_before = samples_taken(samples, share)
        is_taken = samples_taken(samples + 1, share) > taken_before
        yield indexes[is_taken], taken_before[is_taken]
        indexes, samples = indexes[~is_taken], (samples - taken_before)[~is_taken]
