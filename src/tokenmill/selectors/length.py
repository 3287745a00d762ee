"""Drops the documents that lie outside their source's `min_length` and `max_length`.

It is a selector and not a step, because the blocks' tables have the lengths: changing a limit
then parses no file again.
"""

from tokenmill.documents.batch import MAX_RECORD_BYTES
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import OpenBlock, VerdictChanges, judge_blocks
from tokenmill.store.store import Store

_NO_LIMIT = MAX_RECORD_BYTES + 1  # Every document is shorter, and this fits the table's int32.


class LengthSelector(Selector):
    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        sources = [extracted.listing.source for extracted in selection.sources]
        limits = {
            number: (source.min_length or 0, source.max_length or _NO_LIMIT)
            for number, source in enumerate(sources)
            if source.min_length or source.max_length
        }
        if limits:
            selection.judge(map_jobs, lambda group: LengthJob(selection.blocks[group], limits))


class LengthJob(VerdictJob, frozen=True):
    limits: dict[int, tuple[int, int]]  # These are the least and the most bytes, by source.

    def run(self, store: Store) -> VerdictChanges:
        limited = [n for n, block in enumerate(self.blocks) if block.source in self.limits]
        return judge_blocks(store, self.blocks, self._drop_outside_limits, limited)

    def _drop_outside_limits(self, block: OpenBlock) -> None:
        least, most = self.limits[block.selected.source]
        block.drop(block.table.lengths < min(least, _NO_LIMIT), "too_short")
        block.drop(block.table.lengths > min(most, _NO_LIMIT), "too_long")
