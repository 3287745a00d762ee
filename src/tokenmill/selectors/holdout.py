"""Moves a share of the documents from train into held-out splits, by their text as it was read."""

from collections.abc import Collection
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator

from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.same_split import join_equal_texts
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import OpenBlock, VerdictChanges, judge_blocks
from tokenmill.settings import Name, Share
from tokenmill.sources.corpus import ExtractedSource
from tokenmill.store.store import Store

DEFAULT_HOLDOUT = {"validation": 0.01}


def _leaves_train(shares: dict[str, float] | None) -> dict[str, float] | None:
    if shares and ("train" in shares or sum(shares.values()) >= 1):
        raise ValueError("name only held-out splits, and leave a share of the data for train")
    return shares


class HoldoutSelector(Selector):
    holdout: Annotated[dict[Name, Share] | None, AfterValidator(_leaves_train)] = None
    """The share of documents for each held-out split. Default: 1% for validation, unless a source
    brings held-out splits."""

    def hashed_settings(self) -> dict[str, Any]:
        return {"holdout": None if self.holdout is None else dict(sorted(self.holdout.items()))}

    def split_names(self, sources: Collection[ExtractedSource]) -> list[str]:
        """Lists train, then validation, which so keeps its documents when a holdout is added."""
        held_out = {*_brought_splits(sources), *self._shares(sources)}
        return ["train", *sorted(held_out, key=lambda name: (name != "validation", name))]

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        if shares := self._shares(selection.sources):
            by_number = [shares.get(split, 0.0) for split in selection.splits]
            selection.judge(map_jobs, lambda group: HoldoutJob(selection.blocks[group], by_number))
            join_equal_texts(selection, map_jobs)

    def _shares(self, sources: Collection[ExtractedSource]) -> dict[str, float]:
        if self.holdout is not None:
            return self.holdout
        return {} if _brought_splits(sources) else DEFAULT_HOLDOUT


def _brought_splits(sources: Collection[ExtractedSource]) -> set[str]:
    splits = {file.split or "train" for source in sources for file in source.listing.files}
    return splits - {"train"}


class HoldoutJob(VerdictJob, frozen=True):
    shares: list[float]  # There is one for each split.

    def run(self, store: Store) -> VerdictChanges:
        undecided = [number for number, block in enumerate(self.blocks) if block.split is None]
        return judge_blocks(store, self.blocks, self._assign_splits, undecided)

    def _assign_splits(self, block: OpenBlock) -> None:
        draws = block.identities[:, 0] >> np.uint64(11)  # These are uniform below 2**53.
        start = 0.0
        for split, share in enumerate(self.shares):
            stop = start + share
            block.verdicts[(draws >= int(start * 2**53)) & (draws < int(stop * 2**53))] = split
            start = stop
