"""Puts documents that steps have made equal into one split: that of the first among them.

Each document draws its split by its text as it was read, so without this, one text could be both
trained on and held out. The first decides, and not a held-out one, since a text with thousands of
variants would else be held out for certain. It takes three rounds of jobs, as exact dedup does.
"""

import numpy as np

from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.copies import starts_a_text, with_repeated
from tokenmill.selectors.dropping import DocumentNumbers
from tokenmill.selectors.groups import MOST_PARTITIONS, block_groups
from tokenmill.selectors.selector import Selection, VerdictJob
from tokenmill.selectors.verdicts import (
    OpenBlock,
    SelectedBlock,
    VerdictChanges,
    judge_blocks,
    open_blocks,
)
from tokenmill.store.partitions import Partitions, put_partitions, ranges_of, read_partition
from tokenmill.store.store import BlobRange, Store

_DRAW = np.dtype([("high", "<u8"), ("low", "<u8"), ("document", "<i8"), ("split", "u1")])


def join_equal_texts(selection: Selection, map_jobs: MapJobs) -> None:
    blocks = selection.blocks
    if not any(found.block.original_hashes and found.split is None for found in blocks):
        return
    numbers, groups = DocumentNumbers(blocks), block_groups(blocks, MOST_PARTITIONS)
    starts = [numbers.first_in(group) for group in groups]
    draws = map_jobs([ListDrawsJob(blocks[g], numbers.first_in(g), len(groups)) for g in groups])
    moves = map_jobs([FindMovesJob(ranges_of(draws, n), starts) for n in range(len(groups))])
    jobs = {
        group.start: MoveJob(blocks[group], starts[number], ranges)
        for number, group in enumerate(groups)
        if (ranges := ranges_of(moves, number))
    }
    for first_block, changes in zip(jobs, map_jobs(list(jobs.values())), strict=True):
        selection.apply(changes, first_block)


class ListDrawsJob(Job[Partitions], frozen=True):
    stage = "select"

    blocks: list[SelectedBlock]
    first_document: int
    partitions: int

    def describe(self) -> str:
        return f"splits from document {self.first_document:,}"

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)

    def run(self, store: Store) -> Partitions:
        starts = DocumentNumbers(self.blocks).starts + self.first_document
        drawn = [number for number, block in enumerate(self.blocks) if block.split is None]
        parts = [np.empty(0, _DRAW)]
        for block in open_blocks(store, self.blocks, VerdictChanges(), drawn):
            draws = np.empty(len(block.verdicts), _DRAW)
            draws["high"], draws["low"] = block.table.hashes.T
            draws["document"] = np.arange(len(draws)) + starts[block.number]
            draws["split"] = block.verdicts
            parts.append(draws)
        draws = np.concatenate(parts)
        partition_of = draws["low"] % np.uint64(self.partitions)
        return put_partitions(store, draws, partition_of, self.partitions)


class FindMovesJob(Job[Partitions], frozen=True):
    """Gives each group the documents that must move, with their new splits."""

    stage = "select"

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


class MoveJob(VerdictJob, frozen=True):
    first_document: int
    moves: list[BlobRange]

    def run(self, store: Store) -> VerdictChanges:
        moves, numbers = read_partition(store, self.moves, _DRAW), DocumentNumbers(self.blocks)
        documents = moves["document"] - self.first_document
        homes = numbers.blocks_of(documents)

        def move(block: OpenBlock) -> None:
            is_own = homes == block.number
            block.verdicts[documents[is_own] - numbers.starts[block.number]] = moves["split"][
                is_own
            ]

        return judge_blocks(store, self.blocks, move, np.unique(homes).tolist())
