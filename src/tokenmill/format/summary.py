"""Puts a version's figures into small tables, for a terminal, a page or a notebook."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tokenmill.display import byte_size, markdown_text
from tokenmill.format.manifest import Manifest
from tokenmill.format.mixture import PhaseShare, shares_in


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def markdown_table(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(map(markdown_text, row)) + " |" for row in rows)


def tables(manifest: Manifest) -> list[Table]:
    """Returns the tables of the splits, the sources and any mixture."""
    found = split_table(manifest), source_table(manifest), mixture_table(manifest)
    return [table for table in found if table.rows]


def mixture_table(manifest: Manifest) -> Table:
    return share_table(shares_in(manifest))


def share_table(shares: list[PhaseShare]) -> Table:
    rows = [
        [str(s.phase), s.source, f"{s.tokens:,}", "?" if s.epochs is None else f"{s.epochs:,.2f}"]
        for s in shares
    ]
    return Table(["phase", "source", "tokens", "epochs"], rows)


def split_table(manifest: Manifest) -> Table:
    rows = [
        [
            name,
            f"{split.token_count:,}",
            f"{split.document_count:,}",
            f"{len(split.shards):,}",
            byte_size(sum(shard.text_bytes for shard in split.shards)),
        ]
        for name, split in manifest.splits.items()
    ]
    header = ["split", "tokens", "documents", "shards", "text"]
    if manifest.has_masks():
        header.append("trained on")
        for row, split in zip(rows, manifest.splits.values(), strict=True):
            row.append(f"{sum(shard.trained_token_count for shard in split.shards):,}")
    return Table(header, rows)


def source_table(manifest: Manifest) -> Table:
    rows = [
        [
            source.name,
            f"{len(source.files):,}",
            f"{source.records_read:,}",
            f"{source.documents_published:,}",
            _format_counts(source.dropped),
            _format_counts(source.counted),
        ]
        for source in manifest.sources
    ]
    return Table(["source", "files", "records", "published", "dropped", "noticed"], rows)


def _format_counts(counts: Mapping[str, int]) -> str:
    """Adds up the rules of each step, of which there can be dozens."""
    totals: Counter[str] = Counter()
    for what, count in counts.items():
        is_rule = not what.startswith(("python:", "redact:", "fim:"))
        totals[what.partition(":")[0].replace("_", " ") if is_rule else what] += count
    return ", ".join(f"{count:,} {what}" for what, count in totals.items()) or "-"


def tokenizer_line(manifest: Manifest) -> str:
    """Describes the vocabulary, the framing and the ids of the roles in one line."""
    roles = ", ".join(f"{role} {number}" for role, number in manifest.special_token_ids.items())
    return (
        f"{manifest.vocab_size:,} ids as {manifest.dtype}, framing {manifest.framing}; "
        f"{roles or 'no special tokens'}"
    )
