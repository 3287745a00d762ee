"""Selectors decide, with the whole corpus in view, each document's split or that it is dropped."""

from tokenmill.selectors import decontaminate, dedup, exclude, holdout, length
from tokenmill.selectors.selector import Selector

# They run in this order. Each brings its own keys into the recipe.
SELECTORS: tuple[type[Selector], ...] = (
    holdout.HoldoutSelector,
    exclude.ExcludeSelector,
    length.LengthSelector,
    decontaminate.DecontaminateSelector,
    dedup.DedupSelector,
)
