"""Drops documents that are empty or hold only white space."""

import numpy as np

from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.texts import BLANK
from tokenmill.steps.step import Step

_MAY_START_A_SPACE = np.isin(np.arange(256), [*range(0x21), 0xC2, 0xE1, 0xE2, 0xE3])
_MAY_BE_IN_A_SPACE = _MAY_START_A_SPACE | np.isin(np.arange(256), range(0x80, 0xB0))
_SAMPLED_BYTES = 4


class BlankStep(Step):
    def apply(self, batch: DocumentBatch) -> DocumentBatch:
        data, offsets = batch.buffers
        if not len(data):
            return batch.drop(dict.fromkeys(range(len(batch)), "empty"))
        # Most documents are cleared by their first byte, and most others by a few more.
        starts, sizes = offsets[:-1], np.diff(offsets)
        rows = np.flatnonzero(_MAY_START_A_SPACE[data.take(starts, mode="clip")] | (sizes == 0))
        for step in range(1, _SAMPLED_BYTES + 1 if len(rows) > _SAMPLED_BYTES else 0):
            sampled = starts[rows] + (sizes[rows] - 1) * step // _SAMPLED_BYTES
            rows = rows[_MAY_BE_IN_A_SPACE[data.take(sampled, mode="clip")] | (sizes[rows] == 0)]
        view = data.data
        blank = [n for n in rows.tolist() if BLANK.fullmatch(view[offsets[n] : offsets[n + 1]])]
        return batch.drop(dict.fromkeys(blank, "empty"))
