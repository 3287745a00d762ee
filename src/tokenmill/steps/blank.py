"""Drops documents that are empty or hold only white space."""

import numpy as np

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import BLANK
from tokenmill.steps.step import Step

_MAY_START_A_SPACE = np.zeros(256, bool)
_MAY_START_A_SPACE[[*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3]] = True


class BlankStep(Step):
    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        data, offsets = batch.buffers
        if not len(data):
            return batch.drop(dict.fromkeys(range(len(batch)), "empty"))
        # Most documents are cleared by their first byte.
        starts, stops = offsets[:-1], offsets[1:]
        suspects = _MAY_START_A_SPACE[data.take(starts, mode="clip")] | (starts == stops)
        rows = suspects.nonzero()[0].tolist()
        blank = [row for row in rows if BLANK.fullmatch(data.data[starts[row] : stops[row]])]
        return batch.drop(dict.fromkeys(blank, "empty"))
