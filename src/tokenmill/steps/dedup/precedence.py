"""Which documents dedup compares, and which of two copies stays.

A reference's copy wins over a held-out one, and that over one in train, whatever `within` says.
Inside such a tier, documents are compared only within their scope, and `keep` or their order
decides. An entry has a field for either only if the recipe sets it.
"""

from typing import Any

import numpy as np
import xxhash
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.attributes import as_published, numbers_of
from tokenmill.corpus.blocks import Rows
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.ranking import sortable_bits
from tokenmill.corpus.selection import TRAIN, OpenBlock
from tokenmill.corpus.store import Store
from tokenmill.dataset.buckets import value_name
from tokenmill.steps.step import SOURCE

# A rank is a tier plus a place in the corpus, such as a document's number.
TIER = 1 << 61
REFERENCE, HELD_OUT, IN_TRAIN = 0, TIER, 2 * TIER
COPIES = "copies"

Entries = NDArray[np.void]
Ranks = NDArray[np.int64]


def tiers_of(ranks: Ranks) -> Ranks:
    return ranks & -TIER


def places_of(ranks: Ranks) -> Ranks:
    return ranks & (TIER - 1)


def has_field(entries: Entries, name: str) -> bool:
    return name in (entries.dtype.names or ())


def order_of(entries: Entries) -> Ranks:
    """The lowest is kept, and then the lowest rank."""
    return entries["order"] if has_field(entries, "order") else tiers_of(entries["rank"])


def scoped(keys: NDArray[np.uint64], scopes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Makes hashes that are equal only within one scope."""
    return keys ^ scopes * np.uint64(0x9E3779B97F4A7C15)


class Precedence(Struct, frozen=True):
    references: list[int] = []  # The numbers of those sources.
    within: str | None = None
    highest: str | None = None
    lowest: str | None = None

    def dtype(self, *own: tuple[str, str]) -> np.dtype[Any]:
        order = [("order", "<i8")] if self.highest or self.lowest else []
        return np.dtype([*own, ("rank", "<i8"), *order, *[("scope", "<u8")] * bool(self.within)])

    def entries(
        self, store: Store, block: OpenBlock, rows: Rows, first: int, *own: tuple[str, str]
    ) -> Entries:
        """Returns an entry for each row, with the fields in `own` still to be filled."""
        entries, tiers = np.empty(len(rows), self.dtype(*own)), self.tiers(block)[rows]
        entries["rank"] = tiers + first + rows
        if name := self.highest or self.lowest:
            values = numbers_of(block.block.read_attribute(store, name).take(rows), name)
            bits = ~sortable_bits(values if self.highest else -values)
            entries["order"] = tiers + (bits >> np.uint64(3)).astype(np.int64)
        if self.within:
            entries["scope"] = self.scopes(store, block)[rows]
        return entries

    def tiers(self, block: OpenBlock) -> Ranks:
        if block.selected.source in self.references:
            return np.full(len(block.splits), REFERENCE)
        return np.where(block.splits == TRAIN, IN_TRAIN, HELD_OUT)

    def scopes(self, store: Store, block: OpenBlock) -> NDArray[np.uint64]:
        """Documents that lack the attribute share a scope."""
        if self.within in (None, SOURCE):
            number = block.selected.source if self.within else 0
            return np.full(len(block.splits), number, np.uint64)
        column = as_published(block.block.read_attribute(store, self.within or ""))
        if column.null_count == len(column):
            return np.zeros(len(column), np.uint64)
        encoded = column.dictionary_encode()
        names = map(value_name, plain_values(encoded.dictionary))
        hashes = np.array([*(xxhash.xxh3_64_intdigest(n.encode()) for n in names), 0], np.uint64)
        return np.take(hashes, np.asarray(encoded.indices.fill_null(-1)))


def copies_in(store: Store, block: OpenBlock) -> NDArray[np.int64]:
    """Says for how many documents each row stands so far."""
    return np.array(block.block.read_attribute(store, COPIES).cast("int64").fill_null(1))
