"""Puts a version's figures into small tables, for a terminal, the Prefect UI and the report."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from tokenmill.display import byte_size
from tokenmill.format.manifest import Manifest


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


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
    return Table(["split", "tokens", "documents", "shards", "text"], rows)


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
        is_rule = not what.startswith(("python:", "redact:"))
        totals[what.partition(":")[0].replace("_", " ") if is_rule else what] += count
    return ", ".join(f"{count:,} {what}" for what, count in totals.items()) or "-"


def tokenizer_line(manifest: Manifest) -> str:
    """Describes the vocabulary, the framing and the ids of the roles in one line."""
    roles = ", ".join(f"{role} {number}" for role, number in manifest.special_token_ids.items())
    return (
        f"{manifest.vocab_size:,} ids as {manifest.dtype}, framing {manifest.framing}; "
        f"{roles or 'no special tokens'}"
    )
