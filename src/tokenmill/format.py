"""Stored checkpoints have `SpecialTokens` pickled under the name tokenmill.format.roles."""

import sys

from tokenmill.dataset import roles

sys.modules[f"{__name__}.roles"] = roles
