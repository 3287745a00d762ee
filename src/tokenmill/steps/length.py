"""Drops the documents that lie outside their source's `min_length` and `max_length`.

It comes after `max_bytes`, the holdout and takedowns, none of which a changed limit should move.
"""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.corpus.selection import BlockChanges, OpenBlock, change_blocks
from tokenmill.corpus.store import Store
from tokenmill.steps.corpus_step import ChangeJob, Selection
from tokenmill.steps.step import CorpusStep


class LengthLimits(Struct, frozen=True):
    min_length: int | None
    max_length: int | None

    def drops(self, lengths: NDArray[np.integer[Any]]) -> dict[str, NDArray[np.bool_]]:
        """Marks the documents that each reason drops."""
        sizes = lengths.astype(np.int64)
        return {
            "too_short": sizes < (self.min_length or 0),
            "too_long": sizes > (self.max_length or sizes),
        }


class Length(CorpusStep):
    name = "length"

    def run(self, selection: Selection) -> None:
        limits = [extracted.listing.source.length_limits() for extracted in selection.sources]
        if any(own != LengthLimits(None, None) for own in limits):
            selection.change(lambda group: LengthJob(selection.blocks[group], limits))


class LengthJob(ChangeJob, frozen=True):
    kind = "length"
    activity = "Checking lengths"

    limits: list[LengthLimits]  # One for each source.

    def run(self, store: Store) -> BlockChanges:
        def drop(block: OpenBlock) -> None:
            for reason, is_dropped in (
                self.limits[block.selected.source].drops(block.lengths).items()
            ):
                block.drop(is_dropped, reason)

        return change_blocks(store, self.blocks, drop)
