"""The recipe's `dedup: {near: ...}`, and the sizes that follow from it."""

import math
from typing import Annotated

from pydantic import Field

from tokenmill.settings import Section

SHINGLE_WORDS = 5
MINIMA = 256
BANDS = 16
_LEAST_CHANCE = 0.9  # A pair right at the threshold becomes a candidate with this chance.


class NearDedup(Section):
    """Drops exact copies, and near ones too."""

    near: Annotated[float, Field(ge=0.5, le=1)]
    """The least share of their runs of five words that two documents must have in common."""

    @property
    def band_rows(self) -> int:
        """This many minima make a band. With more, fewer dissimilar pairs are candidates."""
        rows = range(1, MINIMA // BANDS + 1)
        return max(n for n in rows if 1 - (1 - self.near**n) ** BANDS >= _LEAST_CHANCE)

    @property
    def least_equal(self) -> int:
        """This many bytes of two signatures must agree. One in 256 of the others does by chance."""
        return math.ceil(MINIMA * (self.near + (1 - self.near) / 256))
