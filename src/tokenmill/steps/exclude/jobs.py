"""The jobs that find the documents of a takedown, and the one that drops them."""

from collections.abc import Callable

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from tokenmill.corpus.blocks import MEMBERS, hashes_in
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import (
    BlockChanges,
    OpenBlock,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import Blob, Store
from tokenmill.dataset.hashing import key
from tokenmill.display import counted
from tokenmill.steps.corpus_step import BlocksJob, ChangeJob
from tokenmill.steps.dedup.near import MINIMA
from tokenmill.steps.exclude.takedowns import comparable

HASH_BYTES = 16  # A block's table has this much of each hash.
_ACTIVITY = "Looking for takedowns"
_HASH = np.dtype(f"S{HASH_BYTES}")
_BAND = np.dtype("<u4")  # Four minima. Texts that are half alike share one of the 64 at 98%.


class Match(Struct, frozen=True, array_like=True):
    """A document, and the number of the hash, name, position or signature that it met."""

    wanted: int
    identity: str
    text_hash: str
    block: int
    row: int
    file: int  # Its number in the source.
    member: str  # A hash.
    record: int


class Matches(Struct, frozen=True):
    matches: list[Match]  # Of exact duplicates, only the first.
    has_ids: bool = False
    has_urls: bool = False


# Each pair has a row, and the number of what it meets.
Pairs = list[tuple[int, int]]


class FindJob(BlocksJob[Matches], frozen=True):
    """The base of the searches. They look at all that a source's own steps have kept."""

    activity = _ACTIVITY

    def search(self, store: Store, find: Callable[[OpenBlock], Pairs]) -> Matches:
        matches: dict[tuple[int, str], Match] = {}
        for block in open_blocks(store, self.blocks):
            is_kept = block.block.read_kept(store)
            for row, wanted in (pair for pair in find(block) if is_kept[pair[0]]):
                identity = _hex(block.identities[row])
                if (wanted, identity) not in matches:
                    file, member, record = block.origin(row)
                    where = block.number, row, file, member_key(member), record
                    text_hash = _hex(block.hashes[row])
                    matches[wanted, identity] = Match(wanted, identity, text_hash, *where)
                    for own in _members_of(store, block, row):
                        matches.setdefault((wanted, own), Match(wanted, own, own, *where))
        return Matches(list(matches.values()))


def _members_of(store: Store, block: OpenBlock, row: int) -> list[str]:
    """Returns the identities of a grouped document's files."""
    if not block.block.holder_of(MEMBERS):
        return []
    return list(map(_hex, hashes_in(block.block.read(store, MEMBERS)[MEMBERS][row].values)))


def member_key(member: str | None) -> str:
    return key(member)[:16]


def _hex(hash_: NDArray[np.uint64]) -> str:
    return hash_.astype(">u8").tobytes().hex()


def _among(column: NDArray[np.uint64], sorted_hashes: bytes) -> Pairs:
    wanted = np.frombuffer(sorted_hashes, _HASH)
    hashes = np.frombuffer(column.astype(">u8").tobytes(), _HASH)
    places = wanted.searchsorted(hashes).clip(max=len(wanted) - 1)
    rows = np.flatnonzero(wanted[places] == hashes)
    return list(zip(rows.tolist(), places[rows].tolist(), strict=True))


class FindHashesJob(FindJob, frozen=True):
    """Looks at each text both as it was read and as the steps left it."""

    kind = "find hashes"

    hashes: bytes  # Sorted.

    def run(self, store: Store) -> Matches:
        def find(block: OpenBlock) -> Pairs:
            columns = block.hashes, block.identities
            return sorted({pair for column in columns for pair in _among(column, self.hashes)})

        return self.search(store, find)


class FindNamesJob(FindJob, frozen=True):
    """Looks at ids, pages' URLs and names in archives, as they were before any `redact`."""

    kind = "find names"

    names: list[str]

    def run(self, store: Store) -> Matches:
        numbers, kinds = {name: n for n, name in enumerate(self.names)}, set[bool]()

        def find(block: OpenBlock) -> Pairs:
            pairs = set()
            for names in (block.origins.members, block.block.read_ids(store)):
                forms = {name: comparable(name) for name in set(names) if name}
                kinds.update(form.startswith("//") for form in forms.values())
                listed = {name: numbers[form] for name, form in forms.items() if form in numbers}
                pairs |= {(row, listed[name]) for row, name in enumerate(names) if name in listed}
            return sorted(pairs)

        found = self.search(store, find)
        return structs.replace(found, has_ids=bool(kinds), has_urls=True in kinds)


class Position(Struct, frozen=True, array_like=True, order=True):
    source: int
    file: int
    member: str  # A hash.
    record: int


class FindPositionsJob(FindJob, frozen=True):
    kind = "find positions"

    positions: list[Position]

    def run(self, store: Store) -> Matches:
        numbers = {position: n for n, position in enumerate(self.positions)}
        records = [position.record for position in self.positions]

        def find(block: OpenBlock) -> Pairs:
            pairs = []
            for row in np.flatnonzero(np.isin(block.origins.records, records)).tolist():
                file, member, record = block.origin(row)
                position = Position(block.selected.source, file, member_key(member), record)
                if position in numbers:
                    pairs.append((row, numbers[position]))
            return pairs

        return self.search(store, find)


class FindSimilarJob(FindJob, frozen=True):
    """Compares signatures by the test of near-dedup, so none that it dropped can come back."""

    kind = "find similar"

    minima: list[Blob]  # One for each block.
    signatures: bytes
    min_equal: int

    def run(self, store: Store) -> Matches:
        wanted = np.frombuffer(self.signatures, np.uint8).reshape(-1, MINIMA)
        bands = wanted.view(_BAND).T
        orders = bands.argsort()

        def find(block: OpenBlock) -> Pairs:
            (minima,), pairs = store.get_arrays(self.minima[block.number]), set[tuple[int, int]]()
            for own, theirs, order in zip(minima.view(_BAND).T, bands, orders, strict=True):
                rows = np.flatnonzero(np.isin(own, theirs) & (own != 0))
                at, stops = (theirs[order].searchsorted(own[rows], s) for s in ("left", "right"))
                while len(rows):
                    is_similar = (minima[rows] == wanted[order[at]]).sum(1) >= self.min_equal
                    pairs.update(
                        zip(rows[is_similar].tolist(), order[at[is_similar]].tolist(), strict=True)
                    )
                    is_left = at + 1 < stops
                    rows, at, stops = rows[is_left], at[is_left] + 1, stops[is_left]
            return sorted(pairs)

        return self.search(store, find)


class ReadSignaturesJob(Job[list[bytes]], frozen=True):
    stage = "select"
    kind = "read signatures"
    activity = "Looking for takedowns"

    minima: Blob
    rows: list[int]

    def describe(self) -> str:
        return f"signatures of {counted(len(self.rows), 'excluded document')}"

    def run(self, store: Store) -> list[bytes]:
        (minima,) = store.get_arrays(self.minima)
        return [signature.tobytes() for signature in minima[self.rows]]


class ExcludeJob(ChangeJob, frozen=True):
    kind = "exclude"
    activity = "Taking documents down"

    identities: bytes  # Sorted.

    def run(self, store: Store) -> BlockChanges:
        def drop(block: OpenBlock) -> None:
            is_listed = np.zeros(len(block.splits), bool)
            is_listed[[row for row, _ in _among(block.identities, self.identities)]] = True
            block.drop(is_listed, "excluded", examples=False)

        return change_blocks(store, self.blocks, drop)
