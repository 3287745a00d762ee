"""select: gives each document a split, or drops it. The jobs are those of the selectors."""

from collections.abc import Container
from copy import deepcopy

from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.jobs.runner import MapJobs
from tokenmill.recipe.model import MOST_SPLITS, Recipe
from tokenmill.selectors.dedup import DedupSelector
from tokenmill.selectors.holdout import HoldoutSelector
from tokenmill.selectors.near.settings import NearDedup
from tokenmill.selectors.selector import Past, Selection
from tokenmill.selectors.verdicts import TRAIN, BlockVerdicts, SelectedBlock
from tokenmill.sources.corpus import Corpus, CorpusBlock, describe_accounts


def select_documents(
    recipe: Recipe, corpus: Corpus, map_jobs: MapJobs, past: Past | None = None
) -> Selection:
    """Runs each selector in turn, and refuses a result that leaves a requested split empty."""
    selection = _initial_selection(recipe, corpus)
    dedup = DedupSelector.taken_from(recipe).dedup
    selection.past, selection.near = past or Past(), dedup if isinstance(dedup, NearDedup) else None
    for selector in recipe.selectors():
        selector.select(selection, map_jobs)
    documents = {name: selection.documents_in(n) for n, name in enumerate(selection.splits)}
    for split, count in documents.items():
        if not count and split in recipe.requested_splits:
            fates = [ledger.dropped for ledger in selection.ledgers]
            fates.append({f"in {name}": kept for name, kept in documents.items()})
            raise empty_split_error(split, describe_accounts(selection.sources, fates))
    in_train = {selection.sources[block.source].name for block in selection.blocks_in(TRAIN)}
    require_mixed_sources(recipe, in_train)
    return selection


def require_mixed_sources(recipe: Recipe, in_train: Container[str]) -> None:
    for name in (name for phase in recipe.mixture for name in phase.weights):
        if name not in in_train:
            raise InputError(
                f"The mixture names source {quoted(name)}, which gives no train documents. Check "
                "its files and filters, or remove it from the mixture."
            )


def _initial_selection(recipe: Recipe, corpus: Corpus) -> Selection:
    """Puts every document into the split of its source."""
    sources = corpus.sources()
    if not any(source.blocks for source in sources):
        raise InputError(
            f"The corpus has no documents: {describe_accounts(sources)}. Check the sources."
        )
    splits = HoldoutSelector.taken_from(recipe).split_names(sources)
    if len(splits) > MOST_SPLITS:
        raise InputError(f"The sources bring over {MOST_SPLITS} splits, the limit. Set hub.split.")

    def selected(found: CorpusBlock) -> SelectedBlock:
        split = splits.index(found.split or "train")
        verdicts = BlockVerdicts({split: found.block.count}, {split: found.block.size})
        return SelectedBlock(found.block, found.source, found.first_file, found.split, verdicts)

    blocks = [selected(found) for source in sources for found in source.blocks]
    ledgers = [deepcopy(source.ledger) for source in sources]
    return Selection(sources, corpus.sources(evaluation=True), splits, blocks, ledgers)


def empty_split_error(split: str, cause: str) -> InputError:
    if split == "train":
        remedy = "Check the filters and splits of the sources; for a Hub dataset, set hub.split."
    else:
        remedy = "Add data, raise its share under holdout, or remove it from the recipe."
    return InputError(f"Split {quoted(split)} would be empty: {cause}. {remedy}")
