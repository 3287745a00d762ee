"""A version's figures and its mixture as small tables, for a terminal, a page or a notebook."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from html import escape
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from tokenmill.dataset.buckets import bucket_name, bucket_tokens, bucket_weights
from tokenmill.dataset.manifest import BucketValue, Manifest, Positive
from tokenmill.display import byte_size, markdown_text, printable, record_location
from tokenmill.errors import DatasetError, TokenmillError

if TYPE_CHECKING:
    from tokenmill.dataset.loader.dataset import Dataset

TOKEN_COUNT = r"\s*([0-9][0-9_]{0,18}(?:\.[0-9]{1,9})?)\s*([kKmMbBgGtT]?)\s*"
MAX_EPOCHS = 4  # Beyond this, repeated text is worth much less than new text.
_SHOWN_BUCKETS = 500
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class PhaseRecord(Struct, frozen=True):
    tokens: Positive
    weights: dict[str, float]
    repeat: dict[str, dict[str, Any]] = {}


class PhaseShare(Struct, frozen=True):
    """What one source gives to one phase. Phases count from 1."""

    phase: int
    source: str
    tokens: int
    epochs: float | None  # This is None while the source's size is unknown.


def token_count(value: Any) -> Any:
    """Reads a count such as 8B or 1.5e9, and returns any other value as it is."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, str) and (found := re.fullmatch(TOKEN_COUNT, value)):
        return int(Decimal(found[1].replace("_", "")) * _UNITS[found[2].lower()])
    return value


def phases_in(settings: Mapping[str, Any]) -> list[PhaseRecord]:
    """Returns the phases in a recipe's settings, with their sources in the recipe's order."""
    try:
        phases = msgspec.convert(settings.get("mixture", []), list[PhaseRecord])
    except msgspec.ValidationError as error:
        raise DatasetError(f"The manifest's mixture is damaged: {error}.") from None
    # Prefect's database does not keep the order of a mapping, so the weights' own cannot count.
    names = [source["name"] for source in settings["sources"]] if phases else []
    return [
        replace(phase, weights={n: phase.weights[n] for n in names if n in phase.weights})
        for phase in phases
    ]


def train_tokens(manifest: Manifest) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for shard in manifest.splits["train"].shards:
        tokens[shard.source] += shard.token_count
    return tokens


def phase_shares(phases: Sequence[PhaseRecord], sizes: Mapping[str, int]) -> list[PhaseShare]:
    """Divides each phase's budget, given the train tokens of those sources that have a size."""
    shares = []
    for number, phase in enumerate(phases, 1):
        for source, weight in phase.weights.items():
            tokens = round(phase.tokens * weight / sum(phase.weights.values()))
            epochs = tokens / sizes[source] if sizes.get(source) else None
            shares.append(PhaseShare(number, source, tokens, epochs))
    return shares


def shares_in(manifest: Manifest) -> list[PhaseShare]:
    return phase_shares(phases_in(manifest.recipe), train_tokens(manifest))


class BucketShare(Struct, frozen=True):
    """A bucket's train documents, and what the mixture takes of them."""

    source: str
    bucket: dict[str, BucketValue]
    ranges: dict[str, tuple[float, float]]
    tokens: int
    epochs: list[float]  # One for each phase.


def bucket_shares(
    manifest: Manifest, phases: Sequence[PhaseRecord], sources: Container[str] | None = None
) -> list[BucketShare]:
    """Returns the buckets of all sources or of some, in their order."""
    budgets = {(share.phase, share.source): share.tokens for share in phase_shares(phases, {})}
    found = []
    for source in manifest.sources:
        if not source.buckets or (sources is not None and source.name not in sources):
            continue
        tokens, epochs = bucket_tokens(manifest, source.name), []
        for number, phase in enumerate(phases, 1):
            weights = bucket_weights(source.buckets, tokens, phase.repeat.get(source.name, {}))
            scale = budgets.get((number, source.name), 0) / (sum(weights) or 1)
            epochs.append([scale * w / (n or 1) for w, n in zip(weights, tokens, strict=True)])
        found += [
            BucketShare(source.name, own.key, own.ranges, tokens[n], [row[n] for row in epochs])
            for n, own in enumerate(source.buckets)
        ]
    return found


def buckets_in(manifest: Manifest) -> list[BucketShare]:
    return bucket_shares(manifest, phases_in(manifest.recipe))


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def markdown_table(table: Table) -> str:
    rows = [table.header, ["---"] * len(table.header), *table.rows]
    return "\n".join("| " + " | ".join(map(markdown_text, row)) + " |" for row in rows)


def tables(manifest: Manifest) -> list[Table]:
    """Returns the tables of the splits, the sources and any mixture and buckets."""
    buckets = bucket_table(buckets_in(manifest), _SHOWN_BUCKETS)
    found = split_table(manifest), source_table(manifest), mixture_table(manifest), buckets
    return [table for table in found if table.rows]


def mixture_table(manifest: Manifest) -> Table:
    return share_table(shares_in(manifest))


def share_table(shares: list[PhaseShare]) -> Table:
    rows = [
        [str(s.phase), s.source, f"{s.tokens:,}", "?" if s.epochs is None else f"{s.epochs:,.2f}"]
        for s in shares
    ]
    return Table(["phase", "source", "tokens", "epochs"], rows)


def bucket_table(shares: list[BucketShare], limit: int | None = None) -> Table:
    rows = [
        [
            share.source,
            bucket_name(share.bucket),
            ", ".join(f"{least:.6g} to {most:.6g}" for least, most in share.ranges.values()) or "-",
            f"{share.tokens:,}",
            f"{sum(share.epochs):,.2f}" if share.epochs else "-",
        ]
        for share in shares[:limit]
    ]
    if more := len(shares) - len(rows):
        rows.append(["", f"and {more:,} more, which the report has", "", "", ""])
    return Table(["source", "bucket", "range", "train tokens", "epochs"], rows)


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


_SHOWN_SOURCES = 5
_SHOWN_TOKENS = 120


def escaped(text: str) -> str:
    """Escapes text. Inside `code`, a notebook does not take dollar signs for mathematics either."""
    return f'<code style="white-space: pre-wrap">{escape(printable(text))}</code>'


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def summary_html(manifest: Manifest) -> str:
    shown = (
        f"<table>{_row('th', header)}{''.join(_row('td', row) for row in rows)}</table>"
        for header, rows in tables(manifest)
    )
    return "".join(shown) + f"<p>Tokenizer: {escaped(tokenizer_line(manifest))}</p>"


def dataset_html(dataset: "Dataset", manifest: Manifest) -> str:
    parts = [f"<p><b>{escaped(dataset.name)}</b>, version {dataset.version[:12]}</p>"]
    parts.append(summary_html(manifest))
    with suppress(TokenmillError):  # A training image may be unable to decode.
        for name in dataset["train"].sources[:_SHOWN_SOURCES]:
            source = dataset["train"].source(name)
            origin, (_, stop) = source.origin(0), source.document_span(0)
            text = dataset.tokenizer.decode(source.tokens(0, min(stop, _SHOWN_TOKENS)))
            where = f"{name}: {record_location(origin.file, origin.member, origin.record)}"
            more = " …" if stop > _SHOWN_TOKENS else ""
            parts.append(f"<p><b>{escaped(where)}</b><br>{escaped(text)}{more}</p>")
    return f"<div>{''.join(parts)}</div>"
