"""The order of samples. It is part of the format, so it uses no library's random generator.

Shuffling all windows at once would fetch a whole page for each. So windows lie in stripes of
neighbours; an epoch shuffles the stripes, takes them a group at a time, and shuffles the windows
of each group. A cache needs to hold only two groups.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.format.hashing import key

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_STRIPE_PAGES = 12  # a stripe straddles one more, which is then fetched twice in an epoch
_GROUPS = 16
_LEAST_STRIPES, _MOST_STRIPES = 16, 256  # in a group


def key_of(*settings: object) -> Keys:
    return np.array([int(key(*settings)[:16], 16)], np.uint64)


def derive(keys: Keys, numbers: Ints | Keys | int) -> Keys:
    """SplitMix64's output function, on each key and number."""
    mixed = keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def permute(numbers: Ints, sizes: Ints | int, keys: Keys, largest: int | None = None) -> Ints:
    """Maps numbers below their sizes one to one: a Feistel network, repeated until they fit.

    Where the sizes differ, `largest` bounds them all.
    """
    half = np.uint64(max(1, (((largest or int(sizes)) - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = numbers.astype(np.uint64)
    limits = np.broadcast_to(sizes, values.shape).astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    due = np.arange(len(values))
    while len(due):
        left, right, own = values[due] >> half, values[due] & mask, keys[due]
        for turn in range(_ROUNDS):
            left, right = (
                right,
                left ^ (derive(own, right << np.uint64(3) | np.uint64(turn)) & mask),
            )
        values[due] = left << half | right
        due = due[values[due] >= limits[due]]
    return values.astype(np.int64)


class Layout(NamedTuple):
    """How `count` items of equal size are laid out in stripes and groups."""

    total: int
    stripe: int  # items in a stripe
    group: int  # items in a group, but for the last

    @classmethod
    def of(cls, total: int, item_bytes: int, page_bytes: int) -> "Layout":
        stripe = -(-_STRIPE_PAGES * page_bytes // item_bytes)
        stripes = -(-total // stripe)
        in_group = min(max(stripes // _GROUPS, _LEAST_STRIPES), _MOST_STRIPES)
        return cls(total, stripe, -(-total // max(1, stripes // in_group)))

    def unstriped(self, places: Ints, keys: Keys) -> Ints:
        """The item at each place once whole stripes are shuffled. A last, short one stays."""
        slots, offsets = np.divmod(places, self.stripe)
        moving = slots < self.total // self.stripe
        own = np.broadcast_to(keys, slots.shape)[moving]
        slots[moving] = permute(slots[moving], self.total // self.stripe, own)
        items: Ints = slots * self.stripe + offsets
        return items


def windows_at(samples: Ints, layout: Layout, seed: Keys) -> Ints:
    epochs, places = np.divmod(samples, layout.total)
    groups, offsets = np.divmod(places, layout.group)
    keys = derive(seed, epochs)
    sizes = np.minimum(layout.group, layout.total - groups * layout.group)
    places = groups * layout.group + permute(offsets, sizes, derive(keys, groups + 2), layout.group)
    # Turning the whole by a different amount each epoch gives each window new neighbours.
    turns = (derive(keys, 1) % np.uint64(layout.total)).astype(np.int64)
    return (layout.unstriped(places, derive(keys, 0)) + turns) % layout.total
