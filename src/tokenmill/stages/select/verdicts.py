"""A verdict is one byte for each document: the number of its split, or of a reason to drop it."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tokenmill.stages import blobs
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Rows
from tokenmill.stages.extract import Part

Verdicts = NDArray[np.uint8]

TRAIN = 0
TOO_SHORT, TOO_LONG, CONTAMINATED, DUPLICATE = range(252, 256)
FIRST_REASON = TOO_SHORT
REASONS = {
    TOO_SHORT: "too_short",
    TOO_LONG: "too_long",
    CONTAMINATED: "contaminated",
    DUPLICATE: "duplicate",
}


class Rules(Struct, frozen=True):
    splits: list[str]  # train first
    holdout: dict[str, float]
    lengths: list[tuple[int | None, int | None]]  # each source's least and most
    dedup: bool
    drop_contaminated: bool


def first_verdicts(part: Part, rows: Rows, rules: Rules) -> Verdicts:
    """What follows from each document alone."""
    verdicts = np.full(len(rows.lengths), rules.splits.index(part.split or "train"), np.uint8)
    if part.split is None:
        draws = rows.hashes[:, 0] >> np.uint64(11)
        start = 0.0
        for number, split in enumerate(rules.splits):
            stop = start + rules.holdout.get(split, 0)
            verdicts[(draws >= int(start * 2**53)) & (draws < int(stop * 2**53))] = number
            start = stop
    least, most = rules.lengths[part.source]
    verdicts[rows.lengths < min(least or 0, 2**31 - 1)] = TOO_SHORT
    verdicts[rows.lengths > min(most or 2**31, 2**31 - 1)] = TOO_LONG
    return verdicts


def read_verdicts(store: str, blob: Blob) -> Verdicts:
    return np.frombuffer(blobs.get(store, blob), np.uint8)
