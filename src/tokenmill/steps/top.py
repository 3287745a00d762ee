"""Keeps the best share of a source's text, and finds the quantiles that buckets need too."""

import itertools
import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from tokenmill.corpus.attributes import attribute_column, numbers_of
from tokenmill.corpus.batch import DocumentBatch
from tokenmill.corpus.blocks import LENGTH, Rows
from tokenmill.corpus.ranking import RANK, Ranks, Span, Summary, find_ranks, ranks_of, summarize
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import (
    DROPPED,
    BlockChanges,
    CorpusBlock,
    OpenBlock,
    block_groups,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import Store
from tokenmill.errors import InputError
from tokenmill.settings import ShareOrAll, Text
from tokenmill.steps.corpus_step import BlocksJob, ChangeJob, Selection
from tokenmill.steps.step import CorpusStep, Decision, StepFailure, Threshold


class Top(CorpusStep):
    """Keeps the documents with the highest values, up to a share of each source's text."""

    name = "top"
    meaning = "The document is not in the share of its source with the highest values."
    place = "steps"

    by: Text
    """The attribute to rank by."""
    share: Annotated[ShareOrAll, Field(gt=0)]
    """The share of the text to keep, in bytes."""

    def ranks_by(self) -> list[str]:
        return [self.by]

    def thresholds(self) -> list[Threshold]:
        return [Threshold(self.by, ">=", None, self.title)]

    def bytes_below(self, total: int) -> int:
        """Returns how much of a text of this size lies below the share to keep."""
        return total - math.ceil(total * Fraction(repr(self.share)))

    def reads(self) -> list[str]:
        return [attribute_column(self.by), LENGTH]

    def decide(self, measures: DocumentBatch) -> Decision:
        """Cuts one block by its own ranks, which is what `preview` shows of a sample."""
        values, lengths = numbers_of(measures.column(0), self.by), np.asarray(measures[LENGTH])
        order = np.argsort(np.nan_to_num(values, nan=-np.inf), kind="stable")
        count = np.cumsum(lengths[order]).searchsorted(
            self.bytes_below(int(lengths.sum())), "right"
        )
        cut = f"and the sample's cut is at {values[order[count]]:.6g}."
        drops = dict.fromkeys(order[:count].tolist(), "")
        return Decision(drops, lambda row: f"Its {self.by} is {values[row]:.6g}, {cut}")

    def ranked(self, store: Store, block: OpenBlock, first_row: int) -> tuple[Rows, Ranks]:
        """Returns the rows of a block that it ranks, with their ranks."""
        try:
            rows = np.flatnonzero(block.splits != DROPPED)
            rows = self.applies_to(rows, lambda name: block.block.read(store, name).column(0))
        except StepFailure as failure:
            raise InputError(f"The step top: {failure}") from None
        values = np.full(block.block.rows, np.nan)
        values[rows] = numbers_of(block.block.read_attribute(store, self.by).take(rows), self.by)
        return rows, ranks_of(values, block, first_row)[rows]

    def run_on(self, selection: Selection, source: int) -> None:
        span = selection.span_of(source)
        blocks = selection.blocks[span]
        starts = first_rows(blocks)
        for lowest in ranks_at(selection.runner, blocks, self, lambda n: [self.bytes_below(n)]):
            jobs = {
                span.start + group.start: TopJob(
                    blocks[group], self, starts[group], lowest, self.title
                )
                for group in block_groups(blocks)
            }
            selection.apply(jobs)


def first_rows(blocks: list[CorpusBlock]) -> list[int]:
    """Numbers each block's first row within its source."""
    return list(itertools.accumulate((selected.block.rows for selected in blocks), initial=0))


def ranks_at(
    runner: Runner, blocks: list[CorpusBlock], step: Top, sizes_for: Callable[[int], list[int]]
) -> list[bytes]:
    """Returns the ranks below which so many bytes of a source lie. With no text, there are none."""
    groups, starts = block_groups(blocks), first_rows(blocks)
    ranking = step.model_copy(update={"share": 1.0})  # Another share reuses the first round.

    def jobs_for(spans: list[Span], runs: int) -> list[RankJob]:
        return [RankJob(blocks[group], ranking, starts[group], spans, runs) for group in groups]

    return find_ranks(runner, jobs_for, len(groups), sizes_for) if groups else []


class RankJob(BlocksJob[Summary], frozen=True):
    kind = "rank"
    activity = "Ranking documents"

    step: Top
    first_rows: list[int]
    spans: list[Span]
    runs: int

    def run(self, store: Store) -> Summary:
        ranks, lengths = map(np.concatenate, zip(*self._columns(store), strict=True))
        return summarize(store, ranks, lengths, self.spans, self.runs)

    def _columns(self, store: Store) -> Iterator[tuple[Ranks, NDArray[np.int32]]]:
        for block in open_blocks(store, self.blocks):
            rows, ranks = self.step.ranked(store, block, self.first_rows[block.number])
            yield ranks, block.lengths[rows]


class TopJob(ChangeJob, frozen=True):
    kind = "top"
    activity = "Keeping the best documents"

    step: Top
    first_rows: list[int]
    lowest: bytes  # The rank of the last document to keep.
    reason: str

    def run(self, store: Store) -> BlockChanges:
        def drop(block: OpenBlock) -> None:
            rows, ranks = self.step.ranked(store, block, self.first_rows[block.number])
            below = rows[ranks < np.array(self.lowest, RANK)]
            block.drop(np.isin(np.arange(block.block.rows), below), self.reason)

        return change_blocks(store, self.blocks, drop)
