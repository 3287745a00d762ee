"""What a build reports when it ends."""

from dataclasses import dataclass

from tokenmill.history.examples import operator_report_url
from tokenmill.pipeline.build import Build
from tokenmill.pipeline.commit import Outcome, Status
from tokenmill.report.warnings import too_few_tokens, warnings_of
from tokenmill.store.datasets import current_manifest_url
from tokenmill.tokenizer.model import Tokenizer


@dataclass(frozen=True)
class BuildResult:
    """The result of `tokenmill.build`, with the fields of `tokenmill build --json`."""

    manifest: str  # This is the URL of manifest.json.
    version: str  # This version is now current.
    status: Status
    report: str
    stages: dict[str, dict[str, float]]  # Each has its seconds, and the jobs it ran and reused.
    warnings: list[str]


@dataclass(frozen=True)
class TokenizerResult:
    """The result of the train-tokenizer flow."""

    output: str
    sha256: str
    vocab_size: int
    special_token_ids: dict[str, int]
    stages: dict[str, dict[str, float]]
    warnings: list[str]


def build_result(build: Build, outcome: Outcome) -> BuildResult:
    version = outcome.manifest.version
    return BuildResult(
        current_manifest_url(build.folder),
        version,
        outcome.status,
        operator_report_url(build.folder, version),
        build.runner.stage_figures(),
        [*build.warnings, *warnings_of(outcome.manifest)],
    )


def tokenizer_result(build: Build, tokenizer: Tokenizer, output: str) -> TokenizerResult:
    settings, warnings = build.recipe.tokenizer, list(build.warnings)
    if not settings.load and tokenizer.vocab_size < settings.training.vocab_size:
        warnings.append(too_few_tokens(tokenizer.vocab_size, settings.training.vocab_size))
    ids, figures = dict(tokenizer.special_tokens.ids), build.runner.stage_figures()
    return TokenizerResult(output, tokenizer.sha256, tokenizer.vocab_size, ids, figures, warnings)
