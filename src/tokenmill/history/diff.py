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
    """The paths of a source's files that differ between two versions, and its token counts."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    tokens: Change


class VersionDiff(Struct, frozen=True, omit_defaults=True):
    """What differs between two versions, which `tokenmill diff --json` prints."""

    version: Change
    tokenizer: Change | None
    settings: dict[str, Change]
    sources: dict[str, SourceDiff]
    splits: dict[str, Change]  # These are token counts.
    shared_shards: int
    new_shards: int  # A shard with another mask is new too.
    trained_tokens: Change | None = None  # This is given if either version has masks.
    tokenizer_config: Change | None = None  # It holds the roles and the chat template.


def diff(old: Manifest, new: Manifest) -> VersionDiff:
    sources = {}
    for name in dict.fromkeys(source.name for source in (*new.sources, *old.sources)):
        before, after = _file_hashes(old, name), _file_hashes(new, name)
        sources[name] = SourceDiff(
            [path for path in after if path not in before],
            [path for path in before if path not in after],
            [path for path in after if path in before and before[path] != after[path]],
            Change(tokens_by_source(old)[name], tokens_by_source(new)[name]),
        )
    shards = {(shard.path, shard.mask) for shard in new.shards()}
    shared = shards & {(shard.path, shard.mask) for shard in old.shards()}
    trained = Change(*(sum(s.trained_token_count for s in m.shards()) for m in (old, new)))
    config = Change(old.tokenizer_config_sha256, new.tokenizer_config_sha256)
    tokenizer = Change(old.tokenizer_sha256, new.tokenizer_sha256)
    return VersionDiff(
        Change(old.version, new.version),
        tokenizer if tokenizer.old != tokenizer.new else None,
        changed_settings(old.recipe, new.recipe),
        sources,
        {
            name: Change(_split_tokens(old, name), _split_tokens(new, name))
            for name in new.splits | old.splits
        },
        len(shared),
        len(shards - shared),
        trained if old.has_masks() or new.has_masks() else None,
        config if config.old != config.new else None,
    )


def _file_hashes(manifest: Manifest, name: str) -> dict[str, str]:
    return {
        file.path: file.sha256
        for source in manifest.sources
        if source.name == name
        for file in source.files
    }


def _split_tokens(manifest: Manifest, split: str) -> int:
    return manifest.splits[split].token_count if split in manifest.splits else 0


def tokens_by_source(manifest: Manifest) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for shard in manifest.shards():
        tokens[shard.source] += shard.token_count
    return tokens


def changed_settings(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Change]:
    """Returns the recipe settings that differ, under dotted names such as `tokenizer.load`."""
    before, after = dict(_flatten(old)), dict(_flatten(new))
    names = (name for name in after | before if before.get(name) != after.get(name))
    return {name: Change(before.get(name), after.get(name)) for name in names}


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each setting with its dotted name. A source's settings go under the source's name."""
    for name, value in settings.items():
        if name == "sources":
            yield prefix + name, [source["name"] for source in value]
            for source in value:
                others = {key: setting for key, setting in source.items() if key != "name"}
                yield from _flatten(others, f"{prefix}{name}.{source['name']}.")
        elif isinstance(value, dict) and value and name != "holdout":
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
