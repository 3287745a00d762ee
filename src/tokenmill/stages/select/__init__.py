"""select: gives each document a split, or a reason to drop it."""

from tokenmill.stages.select.job import Selection
from tokenmill.stages.select.stage import Selected, select
from tokenmill.stages.select.verdicts import TRAIN, read_verdicts

__all__ = ["TRAIN", "Selected", "Selection", "read_verdicts", "select"]
