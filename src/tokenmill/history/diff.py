"""Says what changed between two versions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from tokenmill.format.manifest import Manifest


class Change(Struct, frozen=True):
    old: Any
    new: Any


class SourceDiff(Struct, frozen=True):
    added: list[str]
    removed: list[str]
    changed: list[str]
    tokens: Change


class Diff(Struct, frozen=True):
    version: Change
    tokenizer: Change | None
    settings: dict[str, Change]
    sources: dict[str, SourceDiff]
    splits: dict[str, Change]  # tokens
    shared_shards: int
    new_shards: int


def diff(old: Manifest, new: Manifest) -> Diff:
    sources = {}
    for name in dict.fromkeys(source.name for source in (*new.sources, *old.sources)):
        before, after = _files(old, name), _files(new, name)
        sources[name] = SourceDiff(
            [path for path in after if path not in before],
            [path for path in before if path not in after],
            [path for path in after if before.get(path, after[path]) != after[path]],
            Change(tokens_by_source(old)[name], tokens_by_source(new)[name]),
        )
    shards = {shard.path for shard in new.shards()}
    shared = shards & {shard.path for shard in old.shards()}
    tokenizer = Change(old.tokenizer_sha256, new.tokenizer_sha256)
    return Diff(
        Change(old.version, new.version),
        tokenizer if tokenizer.old != tokenizer.new else None,
        changed_settings(old.recipe, new.recipe),
        sources,
        {name: Change(_tokens(old, name), _tokens(new, name)) for name in new.splits | old.splits},
        len(shared),
        len(shards - shared),
    )


def _files(manifest: Manifest, name: str) -> dict[str, str]:
    return {
        f.path: f.sha256 for source in manifest.sources if source.name == name for f in source.files
    }


def _tokens(manifest: Manifest, split: str) -> int:
    return manifest.splits[split].token_count if split in manifest.splits else 0


def tokens_by_source(manifest: Manifest) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for shard in manifest.shards():
        tokens[shard.source] += shard.token_count
    return tokens


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Change]:
    before, after = dict(_flat(old)), dict(_flat(new))
    names = (name for name in after | before if before.get(name) != after.get(name))
    return {name: Change(before.get(name), after.get(name)) for name in names}


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if name == "sources":
            yield prefix + name, [source["name"] for source in value]
            value = {s["name"]: {k: v for k, v in s.items() if k != "name"} for s in value}
            yield from (item for n, s in value.items() for item in _flat(s, f"{prefix}{name}.{n}."))
        elif isinstance(value, dict) and value and name != "holdout":
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
