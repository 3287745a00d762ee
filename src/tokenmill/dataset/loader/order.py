"""Decides the order of samples. That is part of the format, so no library's generator is used."""

import itertools
import math
import operator
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.dataset.hashing import key
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.errors import UsageError

NO_LIMIT = 2**62  # This leaves room to add two such numbers in an int64.


def require_int(name: str, value: Any, least: int, most: int = NO_LIMIT) -> int:
    """Returns `value` as an int, or raises UsageError if it is not a whole number in the range."""
    number = _as_int(value)
    if number is None or not least <= number <= most:
        wanted = f"at least {least}" if most == NO_LIMIT else f"from {least:,} to {most:,}"
        raise UsageError(f"{name} must be a whole number, {wanted}. It is {value!r}.")
    return number


def require_seed(seed: Any) -> int:
    return require_int("seed", seed, 0, 2**64 - 1)


def _as_int(value: Any) -> int | None:
    """Converts an integer of Python, NumPy or PyTorch, and returns None for any other value."""
    if type(value) is int:
        return value
    if isinstance(value, bool) or "bool" in str(getattr(value, "dtype", "")):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


# Shuffling all windows at once would download a whole page for each window. So neighbouring windows
# form stripes. An epoch shuffles the stripes, takes them a group at a time, and shuffles the
# windows of each group. A cache then needs to hold only two groups.

Keys = NDArray[np.uint64]

_ROUNDS = 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# A stripe shares a page with its neighbour, so about one page in this many is fetched twice.
_STRIPE_PAGES = 12
# An epoch has this many groups, as long as the stripes in a group stay within the bounds below.
_GROUPS = 16
_MIN_STRIPES, _MAX_STRIPES = 16, 256


def key_of(*settings: object) -> Keys:
    """Hashes settings, such as a seed and a split's name, into an array of one random key."""
    return np.array([int(key(*settings)[:16], 16)], np.uint64)


def derive(keys: Keys, numbers: Ints | Keys | int) -> Keys:
    """Returns a new random key for each key and number, by SplitMix64's output function."""
    mixed = keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def permute(
    numbers: Ints,
    sizes: Ints | int,
    keys: Keys,
    largest: Ints | int | None = None,
    inverse: bool = False,
) -> Ints:
    """Returns where each number goes in a shuffle of `range(size)`, without making the whole list.

    A Feistel network shuffles the numbers below a power of four, and is applied again to any result
    that is not yet below its size. Each number may have its own size and key. `largest` bounds
    the sizes and sets that power, which is otherwise the least that does. With `inverse`, it says
    where each number came from.
    """
    bits = np.frexp(np.asarray(sizes if largest is None else largest) - 1)[1]
    values = numbers.astype(np.uint64)
    halves = np.broadcast_to(np.maximum(1, (bits + 1) // 2).astype(np.uint64), values.shape)
    limits = np.broadcast_to(sizes, values.shape).astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    pending = np.arange(len(values))
    while len(pending):
        half = halves[pending]
        mask = (np.uint64(1) << half) - np.uint64(1)
        left, right, own_keys = values[pending] >> half, values[pending] & mask, keys[pending]
        if inverse:  # The same rounds undo themselves, backwards and with the halves exchanged.
            left, right = right, left
        for round_number in range(_ROUNDS)[:: -1 if inverse else 1]:
            left, right = (
                right,
                left ^ (derive(own_keys, right << np.uint64(3) | np.uint64(round_number)) & mask),
            )
        values[pending] = right << half | left if inverse else left << half | right
        pending = pending[values[pending] >= limits[pending]]
    return values.astype(np.int64)


class StripeLayout(NamedTuple):
    """How items of equal size, such as windows or tokens, are divided into stripes and groups.

    All sizes count items. The last stripe and the last group may be short. In place of each size
    there may be an array, with one for every position that is asked about.
    """

    total: Any
    stripe_size: Any
    group_size: Any

    @classmethod
    def for_items(
        cls, total: int, item_bytes: int, page_bytes: int, share: float = 1
    ) -> "StripeLayout":
        """Lays out `total` items of `item_bytes` each, to be fetched in pages of `page_bytes`.

        Items that give only a `share` of a loader's samples get that share of its cache.
        """
        stripe_size = -(-_STRIPE_PAGES * page_bytes // item_bytes)
        stripes = -(-total // stripe_size)
        in_group = min(max(stripes // _GROUPS, _MIN_STRIPES), _MAX_STRIPES)
        in_group = max(1, math.ceil(in_group * share))
        return cls(total, stripe_size, max(1, -(-total // max(1, stripes // in_group))))

    def shuffle_stripes(self, positions: Ints, keys: Keys, inverse: bool = False) -> Ints:
        """Returns the item at each position after a shuffle of all stripes but a short last one."""
        slots, offsets = np.divmod(positions, self.stripe_size)
        counts = np.broadcast_to(self.total // self.stripe_size, slots.shape)
        is_whole = slots < counts
        own_keys = np.broadcast_to(keys, slots.shape)[is_whole]
        slots[is_whole] = permute(slots[is_whole], counts[is_whole], own_keys, inverse=inverse)
        items: Ints = slots * self.stripe_size + offsets
        return items

    def stripes_at(self, first: int, last: int, keys: Keys) -> tuple[Ints, Ints]:
        """Returns the starts and stops of the items that this shuffle brings to some positions."""
        inside = np.arange(first + -first % self.stripe_size, last, self.stripe_size)
        edges = np.unique(np.concatenate([[first, last], inside]))
        starts = self.shuffle_stripes(edges[:-1], keys)
        return starts, starts + np.diff(edges)

    def pages_in_a_group(self) -> int:
        return int(_STRIPE_PAGES * self.group_size // self.stripe_size)

    def deal(self, stripes: Ints) -> list[Ints]:
        """Deals some stripes out to groups in turn, so each group has its share of any stretch."""
        count = -(-len(stripes) // (-(-self.group_size // self.stripe_size) + 1))
        return [stripes[group::count] for group in range(count)]


def max_shards_in_a_group(size: int, shards: int, page_bytes: int) -> int:
    """Says how many shards a group of stripes may touch, with a margin for uneven sizes."""
    layout = StripeLayout.for_items(size, 1, page_bytes)
    stripes = layout.group_size // layout.stripe_size + 2
    return int(min(shards, _MAX_STRIPES + stripes + 2 * shards * layout.group_size // size))


# The arithmetic that divides a mixture's samples among its parts, exactly and without chance. The
# first part takes its share of all samples, evenly spaced. Each later part takes its share of the
# samples that are left. So the weights 0.6, 0.3 and 0.1 become the shares 3/5, 3/4 and 1.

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
