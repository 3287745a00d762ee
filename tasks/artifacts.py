"""What a run leaves in Prefect: artifacts, and warnings in its log."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote

from prefect import get_client, get_run_logger, runtime
from prefect.artifacts import create_markdown_artifact
from prefect.client.schemas.actions import ArtifactCreate

from tokenmill.dataset import summary
from tokenmill.dataset.log import LogEntry
from tokenmill.dataset.versions import version_url
from tokenmill.display import counted, listed, markdown_text, printable, redact
from tokenmill.errors import TokenmillError
from tokenmill.manage.verify import CHECKS, Verification
from tokenmill.manage.versions import diff
from tokenmill.pipeline.build import BuildResult, TokenizerResult
from tokenmill.pipeline.publish import Outcome
from tokenmill.storage import urls


def _key(name: str, what: str) -> str:
    return re.sub("[^a-z0-9]+", "-", f"{name}-{what}".lower()).strip("-")


def _create_markdown(name: str, what: str, parts: Iterable[str]) -> None:
    create_markdown_artifact("\n\n".join(parts), _key(name, what), what.capitalize())


def _link(what: str, url: str) -> str:
    """Returns where a browser finds the run's report or manifest, which is stored at `url`."""
    if server := os.environ.get("TOKENMILL_REPORTS_URL"):
        return f"{server.rstrip('/')}/runs/{runtime.flow_run.id}/{what}"
    return quote(f"file://{url}" if urls.is_local(url) else url, safe="/:")


def _explorer_links() -> list[str]:
    if not os.environ.get("TOKENMILL_REPORTS_URL"):
        return []
    return [f"[Open this version in the explorer]({_link('explore', '')})"]


def _code_block(text: str) -> str:
    """Returns Markdown that shows the text as it is, ready to be copied."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"


def _create_link(name: str, what: str, url: str) -> None:
    """Links to the report or the manifest. The explorer finds it by the metadata."""
    artifact = ArtifactCreate(
        key=_key(name, what),
        type="markdown",
        description=what.capitalize(),
        data=f"[{markdown_text(url)}]({_link(what, url)})",
        metadata_={what: url},
        flow_run_id=runtime.flow_run.id,
    )
    with get_client(sync_client=True) as client:
        client.create_artifact(artifact)


def _changes(outcome: Outcome) -> list[str]:
    """Returns the part of the summary that says what changed since the last version."""
    if outcome.status != "published":
        return ["The current version is the same as before this run."]
    if outcome.replaced is None:
        return ["There is no earlier version to compare this one with."]
    found = diff(outcome.replaced, outcome.manifest)
    rows = [
        [
            name,
            *(f"{len(files):,}" for files in (source.added, source.changed, source.removed)),
            f"{source.tokens.new - source.tokens.old:+,}",
        ]
        for name, source in found.sources.items()
    ]
    header = ["source", "files added", "files changed", "files removed", "tokens"]
    parts = [
        f"Since version {found.version.old[:12]}: {counted(found.new_shards, 'new shard')}, "
        f"and {found.shared_shards:,} kept.",
        summary.markdown_table(summary.Table(header, rows)),
    ]
    if found.tokenizer:
        parts.append("**The tokenizer changed**, so ids may differ from the last version's.")
    if found.settings:
        parts.append(f"These settings changed: {markdown_text(listed(found.settings))}.")
    return parts


@contextmanager
def summarizing_failure(name: str) -> Iterator[None]:
    """Leaves a summary with the cause if the block fails. `name` is the dataset's, if known."""
    try:
        yield
    except Exception as error:
        cause = str(error) if isinstance(error, TokenmillError) else repr(error)
        parts = [
            f"### {markdown_text(name or 'The run')}: failed",
            markdown_text(printable(redact(cause))),
        ]
        with suppress(Exception):  # A server that refuses the artifact must not hide the cause.
            _create_markdown(name, "summary", parts)
        raise


def announce_report_link() -> None:
    """Starts the log with the link, since the UI opens a run at the start of its log."""
    if os.environ.get("TOKENMILL_REPORTS_URL"):
        get_run_logger().info("Once this run has ended, its report is at %s", _link("report", ""))


def announce_build(result: BuildResult, outcome: Outcome) -> None:
    manifest = outcome.manifest
    name, log = manifest.name, get_run_logger()
    pinned = version_url(urls.split(result.manifest)[0], result.version)
    for warning in result.warnings:
        log.warning("%s", warning)
    log.info("%s: %s, version %s, at %s", name, result.status, result.version, result.manifest)
    stages = [
        [stage, f"{figures['seconds']:.1f}", f"{figures['ran']}", f"{figures['reused']}"]
        for stage, figures in result.stages.items()
    ]
    parts = [
        f"### {markdown_text(name)}: {result.status}, version {result.version[:12]}",
        f"[Open the report]({_link('report', result.report)}), or "
        f"[the manifest]({_link('manifest', pinned)}), which is at:",
        _code_block(pinned),
        *_explorer_links(),
        *(f"**Warning:** {markdown_text(warning)}" for warning in result.warnings),
        *_changes(outcome),
        *map(summary.markdown_table, summary.tables(manifest)),
        f"Tokenizer {manifest.tokenizer_sha256[:12]}: {summary.tokenizer_line(manifest)}",
        summary.markdown_table(summary.Table(["stage", "seconds", "ran", "reused"], stages)),
    ]
    _create_markdown(name, "summary", parts)
    checks = summary.Table(["check", "result"], [[check, "passed"] for check in CHECKS])
    shards = counted(len(manifest.shards()), "shard")
    _create_markdown(
        name,
        "validation",
        [f"{shards}, each read back when it was written.", summary.markdown_table(checks)],
    )
    _create_link(name, "manifest", pinned)
    _create_link(name, "report", result.report)


def announce_verification(name: str, found: Verification) -> None:
    damage = summary.Table(
        ["object", "problem"], [[d.path, d.problem] for d in found.damaged[:1000]]
    )
    headline = f"Version {found.version[:12]}: {counted(len(found.damaged), 'damaged object')}."
    get_run_logger().info("%s", headline)
    _create_markdown(
        name, "verification", [headline, summary.markdown_table(damage) if found.damaged else ""]
    )


def announce_log_entry(folder: str, action: str, entry: LogEntry, is_new: bool) -> None:
    name, pinned = urls.split(folder)[1], ", ".join(v[:12] for v in entry.pinned) or "none"
    headline = (
        f"{action}: {'done' if is_new else 'nothing had to change'}. The current version is "
        f"{entry.version[:12]}{', held' if entry.held else ''}. Pinned: {pinned}."
    )
    get_run_logger().info("%s", headline)
    _create_markdown(name, "history", [headline, *_explorer_links()])
    _create_link(name, "manifest", version_url(folder, entry.version))


def announce_tokenizer(name: str, result: TokenizerResult) -> None:
    headline = f"{result.vocab_size:,} ids, SHA-256 {result.sha256}, saved in {result.output}"
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    get_run_logger().info("%s", headline)
    _create_markdown(name, "tokenizer", map(markdown_text, [headline, *result.warnings]))
