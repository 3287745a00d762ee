"""Decides the order of samples. That is part of the format, so no library's generator is used.

Shuffling all windows at once would download a whole page for each window. So neighbouring windows
form stripes. An epoch shuffles the stripes, takes them a group at a time, and shuffles the windows
of each group. A cache then needs to hold only two groups.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.format.hashing import key

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

_ROUNDS = 6
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# A stripe shares a page with its neighbour, so about one page in this many is fetched twice.
_STRIPE_PAGES = 12
# An epoch has this many groups, as long as the stripes in a group stay within the bounds below.
_GROUPS = 16
_LEAST_STRIPES, _MOST_STRIPES = 16, 256


def key_of(*settings: object) -> Keys:
    """Hashes settings, such as a seed and a split's name, into an array of one random key."""
    return np.array([int(key(*settings)[:16], 16)], np.uint64)


def derive(keys: Keys, numbers: Ints | Keys | int) -> Keys:
    """Returns a new random key for each key and number, by SplitMix64's output function."""
    mixed = keys + (np.atleast_1d(numbers).astype(np.uint64) + np.uint64(1)) * _GOLDEN
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))


def permute(numbers: Ints, sizes: Ints | int, keys: Keys, largest: int | None = None) -> Ints:
    """Returns where each number goes in a shuffle of `range(size)`, without making the whole list.

    A Feistel network shuffles the numbers below a power of four, and is applied again to any result
    that is not yet below its size. Each number may have its own size and key. If the sizes differ,
    `largest` must bound them all.
    """
    half = np.uint64(max(1, (((largest or int(sizes)) - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = numbers.astype(np.uint64)
    limits = np.broadcast_to(sizes, values.shape).astype(np.uint64)
    keys = np.broadcast_to(keys, values.shape)
    pending = np.arange(len(values))
    while len(pending):
        left, right, own_keys = values[pending] >> half, values[pending] & mask, keys[pending]
        for round_number in range(_ROUNDS):
            left, right = (
                right,
                left ^ (derive(own_keys, right << np.uint64(3) | np.uint64(round_number)) & mask),
            )
        values[pending] = left << half | right
        pending = pending[values[pending] >= limits[pending]]
    return values.astype(np.int64)


class StripeLayout(NamedTuple):
    """How items of equal size, such as windows or tokens, are divided into stripes and groups.

    All sizes count items. The last stripe and the last group may be short.
    """

    total: int
    stripe_size: int
    group_size: int

    @classmethod
    def for_items(cls, total: int, item_bytes: int, page_bytes: int) -> "StripeLayout":
        """Lays out `total` items of `item_bytes` each, to be fetched in pages of `page_bytes`."""
        stripe_size = -(-_STRIPE_PAGES * page_bytes // item_bytes)
        stripes = -(-total // stripe_size)
        in_group = min(max(stripes // _GROUPS, _LEAST_STRIPES), _MOST_STRIPES)
        return cls(total, stripe_size, -(-total // max(1, stripes // in_group)))

    def shuffle_stripes(self, positions: Ints, keys: Keys) -> Ints:
        """Returns the item at each position after a shuffle of all stripes but a short last one."""
        slots, offsets = np.divmod(positions, self.stripe_size)
        is_whole = slots < self.total // self.stripe_size
        own_keys = np.broadcast_to(keys, slots.shape)[is_whole]
        slots[is_whole] = permute(slots[is_whole], self.total // self.stripe_size, own_keys)
        items: Ints = slots * self.stripe_size + offsets
        return items


def most_shards_in_a_group(size: int, shards: int, page_bytes: int) -> int:
    """Says how many shards a group of stripes may touch, with a margin for uneven sizes."""
    layout = StripeLayout.for_items(size, 1, page_bytes)
    stripes = layout.group_size // layout.stripe_size + 2
    return min(shards, _MOST_STRIPES + stripes + 2 * shards * layout.group_size // size)


def windows_at(samples: Ints, layout: StripeLayout, seed: Keys) -> Ints:
    """Returns the window that each sample number stands for, in whichever epoch it falls."""
    epochs, positions = np.divmod(samples, layout.total)
    groups, offsets = np.divmod(positions, layout.group_size)
    keys = derive(seed, epochs)
    sizes = np.minimum(layout.group_size, layout.total - groups * layout.group_size)
    positions = groups * layout.group_size + permute(
        offsets, sizes, derive(keys, groups + 2), layout.group_size
    )
    # Rotating all windows by a different amount each epoch gives each one new neighbours.
    shifts = (derive(keys, 1) % np.uint64(layout.total)).astype(np.int64)
    return (layout.shuffle_stripes(positions, derive(keys, 0)) + shifts) % layout.total
