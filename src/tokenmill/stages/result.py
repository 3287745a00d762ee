"""What a build reports when it ends."""

from dataclasses import dataclass

from tokenmill.report.warnings import too_few_tokens, warnings_of
from tokenmill.stages.build import Build
from tokenmill.stages.publish import Outcome, Status
from tokenmill.stages.train import Trained
from tokenmill.storage import urls
from tokenmill.store.datasets import report_url


@dataclass(frozen=True)
class BuildResult:
    manifest: str  # the URL of manifest.json
    version: str  # the one that is now current
    status: Status
    report: str
    stages: dict[str, dict[str, float]]  # each stage's seconds, and the jobs that it ran and reused
    warnings: list[str]


@dataclass(frozen=True)
class TokenizerResult:
    output: str
    sha256: str
    vocab_size: int
    special_token_ids: dict[str, int]
    stages: dict[str, dict[str, float]]
    warnings: list[str]


def stage_figures(build: Build) -> dict[str, dict[str, float]]:
    return {
        stage: {
            "seconds": round(log.seconds, 3),
            "ran": len(log.ran),
            "reused": len(log.reused - log.ran),
        }
        for stage, log in build.stages.items()
    }


def result_of(build: Build, outcome: Outcome) -> BuildResult:
    version = outcome.manifest.version
    return BuildResult(
        urls.join(build.folder, "manifest.json"),
        version,
        outcome.status,
        report_url(build.folder, version),
        stage_figures(build),
        [*build.warnings, *warnings_of(outcome.manifest)],
    )


def saved(build: Build, trained: Trained, output: str) -> TokenizerResult:
    tokenizer, settings = trained.tokenizer, build.recipe.tokenizer
    tokenizer.save(output)
    if not settings.load and tokenizer.vocab_size < settings.training.vocab_size:
        build.warn(too_few_tokens(tokenizer.vocab_size, settings.training.vocab_size))
    ids = dict(tokenizer.special_tokens.ids)
    figures = stage_figures(build)
    return TokenizerResult(
        output, tokenizer.sha256, tokenizer.vocab_size, ids, figures, build.warnings
    )
