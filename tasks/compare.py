"""Compares tokenizers. Those that it trains all come from one count of the words."""

from tokenmill.display import quoted, redact
from tokenmill.documents.texts import buffers
from tokenmill.pipeline.build import Build
from tokenmill.recipe import TokenizerSettings, validated
from tokenmill.report.warnings import too_few_tokens
from tokenmill.selectors.selector import Selection
from tokenmill.stages.compare import Comparison, SampleSize, draw_samples, measure
from tokenmill.stages.train import (
    LearnMergesJob,
    LoadTokenizerJob,
    TokenizerRef,
    count_jobs,
    plan_training,
)
from tokenmill.tasks.train import count_words, learn_merges, load_tokenizer


def settings_of_candidates(build: Build, names: list[str]) -> dict[str, TokenizerSettings]:
    """A number is a size to train, with the recipe's other settings. Anything else is loaded."""
    own = build.recipe.tokenizer_settings()
    shaping = {} if own.load else own.shaping().model_dump(exclude_none=True)

    def settings(name: str) -> TokenizerSettings:
        fields: dict[str, object] = {"load": name}
        if name.isascii() and name.isdigit():
            fields = shaping | {"train": own.training.model_dump() | {"vocab_size": int(name)}}
        return validated(TokenizerSettings, fields, f"The tokenizer {quoted(redact(name))}")

    return {name: settings(name) for name in names}


def load_candidates(
    build: Build, candidates: dict[str, TokenizerSettings]
) -> dict[str, TokenizerRef]:
    jobs = {name: LoadTokenizerJob(found) for name, found in candidates.items() if found.load}
    return dict(zip(jobs, build.runner.map(list(jobs.values()), load_tokenizer), strict=True))


def train_candidates(
    build: Build, selection: Selection, candidates: dict[str, TokenizerSettings]
) -> dict[str, TokenizerRef]:
    if not (wanted := {name: found for name, found in candidates.items() if not found.load}):
        return {}
    counting = count_jobs(plan_training(selection, next(iter(wanted.values()))))
    counts = build.runner.map(counting, count_words)
    jobs = [LearnMergesJob(counts, settings.shaping()) for settings in wanted.values()]
    return dict(zip(wanted, build.runner.map(jobs, learn_merges), strict=True))


def compare(
    build: Build, selection: Selection, refs: dict[str, TokenizerRef], sample_bytes: int
) -> Comparison:
    samples = draw_samples(build.store, selection, sample_bytes)
    figures = [measure(redact(name), ref.open(build.store), samples) for name, ref in refs.items()]
    for name, sample in samples.items():
        if not sample.is_held_out:
            build.warn(
                f"Source {quoted(name)} has no held-out text, so train text is measured. That "
                "favours a tokenizer which was trained on it. Raise the holdout."
            )
    for found in figures:
        if found.tokenizer.isdecimal() and found.vocab_size < int(found.tokenizer):
            build.warn(too_few_tokens(found.vocab_size, int(found.tokenizer)))
    sizes = {
        name: SampleSize(len(texts), len(buffers(texts)[0]), is_held_out)
        for name, (texts, is_held_out) in samples.items()
    }
    return Comparison(sizes, figures, list(build.warnings))
