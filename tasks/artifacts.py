"""What a run leaves in Prefect: artifacts, warnings in its log, and the event of a new version."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from prefect import get_run_logger
from prefect.artifacts import create_link_artifact, create_markdown_artifact
from prefect.events import emit_event

from tokenmill.checks.shards import CHECKS
from tokenmill.checks.verify import Verification
from tokenmill.display import counted
from tokenmill.format.manifest import Manifest
from tokenmill.pipeline.result import BuildResult, TokenizerResult
from tokenmill.report import summary
from tokenmill.storage import urls
from tokenmill.store.datasets import version_url

PUBLISHED = "tokenmill.dataset.published"


def _escaped(text: str) -> str:
    """Keeps the names of files and the causes of errors from turning into Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&!~#\n]", lambda found: f"&#{ord(found[0])};", text)


def _markdown_table(table: summary.Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(map(_escaped, row)) + " |" for row in rows)


def _key(name: str, what: str) -> str:
    return re.sub("[^a-z0-9]+", "-", f"{name}-{what}".lower()).strip("-")


def _create_markdown(name: str, what: str, parts: Iterable[str]) -> None:
    create_markdown_artifact("\n\n".join(parts), _key(name, what), what.capitalize())


def announce_build(result: BuildResult, manifest: Manifest) -> None:
    name, log = manifest.name, get_run_logger()
    pinned = version_url(urls.split(result.manifest)[0], result.version)
    if result.status == "published":
        emit_event(
            PUBLISHED,
            {"prefect.resource.id": f"tokenmill.dataset.{name}", "prefect.resource.name": name},
            payload={"dataset": name, "version": result.version, "manifest": pinned},
        )
    for warning in result.warnings:
        log.warning("%s", warning)
    log.info("%s: %s, version %s, at %s", name, result.status, result.version, result.manifest)
    stages = [
        [stage, f"{figures['seconds']:.1f}", f"{figures['ran']}", f"{figures['reused']}"]
        for stage, figures in result.stages.items()
    ]
    parts = [
        f"### {_escaped(name)}: {result.status}, version {result.version[:12]}",
        *(f"**Warning:** {_escaped(warning)}" for warning in result.warnings),
        _markdown_table(summary.split_table(manifest)),
        _markdown_table(summary.source_table(manifest)),
        f"Tokenizer {manifest.tokenizer_sha256[:12]}: {summary.tokenizer_line(manifest)}",
        _markdown_table(summary.Table(["stage", "seconds", "ran", "reused"], stages)),
    ]
    _create_markdown(name, "summary", parts)
    checks = summary.Table(["check", "result"], [[check, "passed"] for check in CHECKS])
    shards = counted(len(manifest.shards()), "shard")
    _create_markdown(
        name,
        "validation",
        [f"{shards}, each read back when it was written.", _markdown_table(checks)],
    )
    for what, url in (("manifest", pinned), ("report", result.report)):
        link = quote(f"file://{url}" if urls.is_local(url) else url, safe="/:")
        create_link_artifact(link, _escaped(url), _key(name, what), what.capitalize())


def announce_verification(name: str, found: Verification) -> None:
    damage = summary.Table(
        ["object", "problem"], [[d.path, d.problem] for d in found.damaged[:1000]]
    )
    headline = f"Version {found.version[:12]}: {counted(len(found.damaged), 'damaged object')}."
    get_run_logger().info("%s", headline)
    _create_markdown(
        name, "verification", [headline, _markdown_table(damage) if found.damaged else ""]
    )


def announce_tokenizer(name: str, result: TokenizerResult) -> None:
    headline = f"{result.vocab_size:,} ids, SHA-256 {result.sha256}, saved in {result.output}"
    for warning in result.warnings:
        get_run_logger().warning("%s", warning)
    get_run_logger().info("%s", headline)
    _create_markdown(name, "tokenizer", map(_escaped, [headline, *result.warnings]))
