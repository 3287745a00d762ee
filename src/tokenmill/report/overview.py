"""Writes the report's first sentences: how large, what changed, and what needs attention."""

from collections import Counter

from tokenmill.display import byte_size, counted, quoted
from tokenmill.documents.ledger import JOINED
from tokenmill.format.manifest import Manifest
from tokenmill.report.markup import percent
from tokenmill.report.previous import previous_version

_NOTABLE_LOSS = 0.5  # A source that loses more than this share of its records is pointed out.


def overview(folder: str, manifest: Manifest, warnings: list[str]) -> list[str]:
    """Returns a short paragraph on each of the three."""
    return [_size(manifest), _change(folder, manifest), _attention(manifest, warnings)]


def _size(manifest: Manifest) -> str:
    shards = manifest.shards()
    tokens = sum(shard.token_count for shard in shards)
    documents = sum(shard.document_count for shard in shards)
    train_share = manifest.splits["train"].token_count / tokens
    return (
        f"This version has {counted(tokens, 'token')} in {counted(documents, 'document')}, from "
        f"{byte_size(sum(shard.text_bytes for shard in shards))} of text in "
        f"{counted(len(manifest.sources), 'source')}. "
        f"The train split has {percent(train_share)} of the tokens."
    )


def _change(folder: str, manifest: Manifest) -> str:
    before = previous_version(folder, manifest.version)
    if before is None:
        return "No earlier version was found to compare it with."
    gain = sum(split.token_count for split in manifest.splits.values()) - before.tokens
    size = "as many tokens"
    if gain:
        direction = "more" if gain > 0 else "fewer"
        size = f"{counted(abs(gain), 'token')} {direction} ({percent(abs(gain) / before.tokens)})"
    tokenizer = "the same tokenizer"
    if before.tokenizer_sha256 != manifest.tokenizer_sha256:
        tokenizer = "another tokenizer, so its ids do not suit a model trained on that version"
    return f"Compared with version {before.version[:12]}, it has {size} and {tokenizer}."


def _attention(manifest: Manifest, warnings: list[str]) -> str:
    sentences = [
        f"It has {counted(len(warnings), 'warning')} to read before you train."
        if warnings
        else "It has no warnings."
    ]
    lost: Counter[str] = Counter()
    heavy = []
    for source in manifest.sources:
        # A joined row lives on inside a document.
        drops = {reason: count for reason, count in source.dropped.items() if reason != JOINED}
        lost.update(drops)
        if sum(drops.values()) > _NOTABLE_LOSS * source.records_read:
            heavy.append(source.name)
    if not lost:
        return f"{sentences[0]} No record was lost."
    records = sum(source.records_read for source in manifest.sources)
    sentences.append(
        f"The build dropped {lost.total():,} of {counted(records, 'record')} "
        f"({percent(lost.total() / records)}), most often as "
        f"{quoted(lost.most_common(1)[0][0].replace('_', ' '))}."
    )
    if heavy:
        others = f" and {counted(len(heavy) - 1, 'other')}" if len(heavy) > 1 else ""
        sentences.append(f"Source {quoted(heavy[0])}{others} lost more records than were kept.")
    return " ".join(sentences)
