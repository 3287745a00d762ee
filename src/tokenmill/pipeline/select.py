"""select: gives each document a split, or drops it. The jobs are those of the corpus steps."""

from collections.abc import Container
from copy import deepcopy

from tokenmill.corpus.selection import TRAIN, CorpusBlock, SplitColumn
from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.guards import past_of
from tokenmill.recipe import MAX_SPLITS, Recipe
from tokenmill.sources.corpus import Corpus, SourceBlock, describe_accounts
from tokenmill.steps.corpus_step import Selection
from tokenmill.steps.dedup import Dedup
from tokenmill.steps.exclude import Exclude
from tokenmill.steps.group import join_groups
from tokenmill.steps.holdout import Holdout
from tokenmill.steps.listed import require_attributes, run_listed


def select(build: Build, corpus: Corpus) -> Selection:
    """Runs each corpus step in turn, and refuses a result that leaves a requested split empty."""
    recipe = build.recipe
    with build.runner.stage("select"):
        selection = _initial_selection(build, corpus)
        listed = [source.listing.steps for source in selection.sources]
        run_listed(selection, [steps.before_holdout for steps in listed])
        for step in recipe.corpus_steps():
            step.run(selection)
        run_listed(selection, [steps.after_dedup for steps in listed])
        for number in range(len(selection.sources)):
            join_groups(selection, number)
        Exclude.taken_from(recipe).finish(selection)
        for number, source in enumerate(selection.sources):
            if (buckets := source.listing.source.buckets_step()).buckets and source.documents:
                steps = [*(ready.step for ready in source.listing.steps.in_order()), buckets]
                blocks = (selected.block for selected in selection.all_blocks_of(number))
                require_attributes(source.name, steps, blocks)
    for warning in selection.warnings:
        build.warn(warning)
    documents = {name: selection.documents_in(n) for n, name in enumerate(selection.splits)}
    for split, count in documents.items():
        if not count and split in recipe.requested_splits:
            fates = [ledger.dropped for ledger in selection.ledgers]
            fates.append({f"in {name}": kept for name, kept in documents.items()})
            raise empty_split_error(split, describe_accounts(selection.sources, fates))
    in_train = {selection.sources[block.source].name for block in selection.blocks_in(TRAIN)}
    require_mixed_sources(recipe, in_train)
    kept = ", ".join(f"{count:,} in {split}" for split, count in documents.items())
    dropped = sum(source.documents for source in selection.sources) - sum(documents.values())
    build.runner.end_stage("select", f"{kept}, {dropped:,} dropped")
    return selection


def require_mixed_sources(recipe: Recipe, in_train: Container[str]) -> None:
    for name in (name for phase in recipe.mixture for name in phase.weights):
        if name not in in_train:
            raise InputError(
                f"The mixture names source {quoted(name)}, which gives no train documents. Check "
                "its files and filters, or remove it from the mixture."
            )


def _initial_selection(build: Build, corpus: Corpus) -> Selection:
    """Puts every document into the split of its source."""
    recipe, sources = build.recipe, corpus.sources()
    if not any(source.documents for source in sources):
        raise InputError(
            f"The corpus has no documents: {describe_accounts(sources)}. Check the sources."
        )
    splits = Holdout.taken_from(recipe).split_names(sources)
    if len(splits) > MAX_SPLITS:
        raise InputError(f"The sources bring over {MAX_SPLITS} splits, the limit. Set hub.split.")

    def placed(source: int, found: SourceBlock) -> CorpusBlock:
        split, block = splits.index(found.split or "train"), found.block
        column = SplitColumn({split: block.documents}, {split: block.size})
        return CorpusBlock(block, source, found.first_file, found.split, column)

    blocks = [placed(n, block) for n, source in enumerate(sources) for block in source.blocks]
    return Selection(
        runner=build.runner,
        sources=sources,
        evaluation_sources=corpus.sources(evaluation=True),
        splits=splits,
        blocks=[selected for selected in blocks if selected.block.documents],
        emptied=[selected for selected in blocks if not selected.block.documents],
        funnels=[source.funnel() for source in sources],
        ledgers=[deepcopy(source.ledger) for source in sources],
        near=Dedup.taken_from(recipe).similarity,
        past=past_of(build),
    )


def empty_split_error(split: str, cause: str) -> InputError:
    if split == "train":
        remedy = "Check the filters and splits of the sources; for a Hub dataset, set hub.split."
    else:
        remedy = "Add data, raise its share under holdout, or remove it from the recipe."
    return InputError(f"Split {quoted(split)} would be empty: {cause}. {remedy}")
