"""A source's buckets, and the curve by which a mixture repeats them."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tokenmill.dataset.manifest import BucketRecord, BucketValue, Manifest
from tokenmill.display import listed, quoted

# For each attribute, it has a list with an entry for each bucket, or a mapping from some values to
# theirs. An entry is a number, or a curve for the other attributes. The numbers multiply.
Curve = Mapping[str, Any]


def value_name(value: object) -> str:
    """Spells a value as the key of a mapping, so that 2 and 2.0 are one."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, default=str)


def bucket_name(key: Mapping[str, BucketValue]) -> str:
    return ",".join(f"{name}={value_name(value)}" for name, value in sorted(key.items()))


def is_among(bucket: BucketRecord, wanted: Mapping[str, object]) -> bool:
    return all(
        name in bucket.key and value_name(bucket.key[name]) == value_name(value)
        for name, value in wanted.items()
    )


def repeats_of(bucket: BucketRecord, curve: Curve) -> float:
    product = 1.0
    for name, entries in sorted(curve.items()):
        own: Any = bucket.key[name]
        entry = entries[own] if isinstance(entries, list) else entries.get(value_name(own), 1)
        product *= repeats_of(bucket, entry) if isinstance(entry, Mapping) else entry
    return product


def entries_in(curve: Curve) -> Iterator[tuple[str, Any]]:
    """Yields each attribute with its list or mapping, however deeply it is nested."""
    for name, entries in curve.items():
        yield name, entries
        for entry in entries.values() if isinstance(entries, Mapping) else entries:
            yield from entries_in(entry) if isinstance(entry, Mapping) else ()


def bucket_tokens(manifest: Manifest, source: str) -> list[int]:
    """Counts the train tokens of each of a source's buckets."""
    tokens: Counter[int | None] = Counter()
    for shard in manifest.splits["train"].shards:
        tokens[shard.bucket] += shard.token_count * (shard.source == source)
    return [tokens[number] for number in range(len(manifest.source(source).buckets))]


def bucket_weights(buckets: Sequence[BucketRecord], tokens: list[int], curve: Curve) -> list[float]:
    pairs = zip(buckets, tokens, strict=True)
    return [count * repeats_of(bucket, curve) for bucket, count in pairs]


def curve_problem(buckets: Sequence[BucketRecord], tokens: list[int], curve: Curve) -> str | None:
    """Says what only the data can show to be wrong with a curve."""
    for name, entries in entries_in(curve):
        values = sorted({value_name(bucket.key[name]) for bucket in buckets})
        for value in entries if isinstance(entries, Mapping) else ():
            if value not in values:
                return (
                    f"names the {name} {quoted(value)}, which no document has. They have "
                    f"{listed(values)}"
                )
    if not any(bucket_weights(buckets, tokens, curve)):
        return "gives 0 to every bucket that has train documents"
    return None
