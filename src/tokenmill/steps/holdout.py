"""Moves a share of the documents from train into held-out splits, by their text as it was read."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from pydantic import AfterValidator

from tokenmill.corpus.blocks import IDENTITY
from tokenmill.corpus.job import Job
from tokenmill.corpus.selection import (
    DROPPED,
    MAX_PARTITIONS,
    BlockChanges,
    OpenBlock,
    block_groups,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import (
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    ranges_of,
    read_partition,
)
from tokenmill.settings import Name, Share
from tokenmill.steps.corpus_step import BlocksJob, ChangeJob, Selection
from tokenmill.steps.dedup.duplicates import DocumentNumbers, starts_a_text, with_repeated
from tokenmill.steps.group import Grouping
from tokenmill.steps.step import CorpusStep

if TYPE_CHECKING:
    from tokenmill.sources.corpus import ExtractedSource

DEFAULT_HOLDOUT = {"validation": 0.01}


def _leaves_train(shares: dict[str, float] | None) -> dict[str, float] | None:
    if shares and ("train" in shares or sum(shares.values()) >= 1):
        raise ValueError("name only held-out splits, and leave a share of the data for train")
    return shares


class Holdout(CorpusStep):
    name = "holdout"

    holdout: Annotated[dict[Name, Share] | None, AfterValidator(_leaves_train)] = None
    """The share of documents for each held-out split. Default: 1% for validation, unless a source
    brings held-out splits."""

    def settings(self) -> dict[str, Any]:
        return {"holdout": self.holdout and dict(sorted(self.holdout.items()))}

    def split_names(self, sources: "Collection[ExtractedSource]") -> list[str]:
        """Lists train, then validation, which so keeps its documents when a holdout is added."""
        held_out = {*_brought_splits(sources), *self._shares(sources)}
        return ["train", *sorted(held_out, key=lambda name: (name != "validation", name))]

    def run(self, selection: Selection) -> None:
        if shares := self._shares(selection.sources):
            by_number = [shares.get(split, 0.0) for split in selection.splits]
            groupings = [own.listing.source.grouping() for own in selection.sources]
            selection.change(lambda own: HoldoutJob(selection.blocks[own], by_number, groupings))
            join_equal_texts(selection)

    def _shares(self, sources: "Collection[ExtractedSource]") -> dict[str, float]:
        if self.holdout is not None:
            return self.holdout
        return {} if _brought_splits(sources) else DEFAULT_HOLDOUT


def _brought_splits(sources: "Collection[ExtractedSource]") -> set[str]:
    splits = {file.split or "train" for source in sources for file in source.listing.files}
    return splits - {"train"}


class HoldoutJob(ChangeJob, frozen=True):
    kind = "holdout"
    activity = "Drawing splits"

    shares: list[float]  # There is one for each split.
    groupings: list[Grouping | None]  # A source that has one holds out whole repositories.

    def run(self, store: Store) -> BlockChanges:
        undecided = [number for number, block in enumerate(self.blocks) if block.split is None]
        return change_blocks(store, self.blocks, partial(self._assign_splits, store), undecided)

    def _assign_splits(self, store: Store, block: OpenBlock) -> None:
        grouping = self.groupings[block.selected.source]
        hashes = grouping.keys(store, block) if grouping else block.identities
        draws = hashes[:, 0] >> np.uint64(11)  # These are uniform below 2**53.
        start, is_kept = 0.0, block.splits != DROPPED
        for split, share in enumerate(self.shares):
            stop = start + share
            is_drawn = (draws >= int(start * 2**53)) & (draws < int(stop * 2**53))
            block.splits[is_kept & is_drawn] = split
            start = stop


# Puts documents that steps have made equal into one split: that of the first among them. Each
# document draws its split by its text as it was read, so without this, one text could be both
# trained on and held out. The first decides, and not a held-out one, since a text with thousands of
# variants would else be held out for certain. It takes three rounds of jobs, as exact dedup does.

_DRAW = np.dtype([("high", "<u8"), ("low", "<u8"), ("document", "<i8"), ("split", "u1")])


def join_equal_texts(selection: Selection) -> None:
    blocks, map_jobs = selection.blocks, selection.runner.map
    grouped = [n for n, own in enumerate(selection.sources) if own.listing.source.grouping()]
    if not any(found.block.holder_of(IDENTITY) and found.split is None for found in blocks):
        return
    numbers, groups = DocumentNumbers(blocks), block_groups(blocks, MAX_PARTITIONS)
    starts = [numbers.first_in(group) for group in groups]
    draws = map_jobs(
        [ListDrawsJob(blocks[g], numbers.first_in(g), len(groups), grouped) for g in groups]
    )
    moves = map_jobs([FindMovesJob(ranges_of(draws, n), starts) for n in range(len(groups))])
    jobs = {
        group.start: MoveJob(blocks[group], starts[number], ranges)
        for number, group in enumerate(groups)
        if (ranges := ranges_of(moves, number))
    }
    selection.apply(jobs)


class ListDrawsJob(BlocksJob[Partitions], frozen=True):
    kind = "list draws"
    activity = "Drawing splits"

    first_document: int
    partitions: int
    grouped: list[int]  # The files of these sources stay with their repositories.

    def run(self, store: Store) -> Partitions:
        starts = DocumentNumbers(self.blocks).starts + self.first_document
        drawn = [
            number
            for number, block in enumerate(self.blocks)
            if block.split is None and block.source not in self.grouped
        ]
        parts = [np.empty(0, _DRAW)]
        for block in open_blocks(store, self.blocks, drawn):
            draws = np.empty(len(block.splits), _DRAW)
            draws["high"], draws["low"] = block.hashes.T
            draws["document"] = np.arange(len(draws)) + starts[block.number]
            draws["split"] = block.splits
            parts.append(draws[block.splits != DROPPED])
        draws = np.concatenate(parts)
        partition_of = draws["low"] % np.uint64(self.partitions)
        return put_partitions(store, draws, partition_of, self.partitions)


class FindMovesJob(Job[Partitions], frozen=True):
    """Gives each group the documents that must move, with their new splits."""

    stage = "select"
    kind = "find moves"
    activity = "Drawing splits"

    draws: list[BlobRange]
    group_starts: list[int]

    def describe(self) -> str:
        return "equal texts in different splits"

    def run(self, store: Store) -> Partitions:
        draws = with_repeated(read_partition(store, self.draws, _DRAW), "high")
        draws = draws[np.lexsort((draws["document"], draws["low"], draws["high"]))]
        is_first = starts_a_text(draws)
        splits = draws["split"][is_first][np.cumsum(is_first) - 1]
        must_move = splits != draws["split"]
        moves = draws[must_move]
        moves["split"] = splits[must_move]
        groups = np.searchsorted(self.group_starts, moves["document"], "right") - 1
        return put_partitions(store, moves, groups, len(self.group_starts))


class MoveJob(ChangeJob, frozen=True):
    kind = "move"
    activity = "Drawing splits"

    first_document: int
    moves: list[BlobRange]

    def run(self, store: Store) -> BlockChanges:
        moves, numbers = read_partition(store, self.moves, _DRAW), DocumentNumbers(self.blocks)
        documents = moves["document"] - self.first_document
        homes = numbers.blocks_of(documents)

        def move(block: OpenBlock) -> None:
            is_own = homes == block.number
            block.splits[documents[is_own] - numbers.starts[block.number]] = moves["split"][is_own]

        return change_blocks(store, self.blocks, move, np.unique(homes).tolist())
