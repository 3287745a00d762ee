"""Writes the lists of shards for Megatron's --data-path and --per-split-data-args-path."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from tokenmill.checks.verify import verify
from tokenmill.errors import UsageError
from tokenmill.export.source import ExportSource
from tokenmill.format.mixture import shares_in, train_tokens
from tokenmill.storage import urls

_VALIDATION_NAMES = ("validation", "valid", "val", "dev")


def megatron(source: ExportSource, folder: Path) -> None:
    """Megatron reads the shards where they are.

    Each is weighted by its tokens, or by the tokens that the mixture takes from it.
    """
    manifest, dataset = source.files.manifest, source.files.folder
    if source.seed is not None:
        raise UsageError(
            "The megatron format copies nothing, so it cannot shuffle. Leave out --shuffle-seed, "
            "since Megatron shuffles as it reads."
        )
    if any(map(str.isspace, dataset)):
        raise UsageError(
            f"Megatron splits its list of paths at spaces, and {dataset} has one. "
            "Move the dataset to a path without spaces."
        )
    verify(dataset, manifest, quick=True).require_whole(dataset)
    sizes, shares = train_tokens(manifest), shares_in(manifest) if source.is_mixed else []

    def write_blend(name: str, split: str, taken: Mapping[str, int]) -> list[str]:
        lines = []
        for shard in manifest.splits[split].shards:
            weight: float = shard.token_count
            if taken:
                weight *= taken.get(shard.source, 0) / sizes[shard.source]
            if weight:
                lines.append(f"{weight} {urls.join(dataset, shard.path.removesuffix('.bin'))}\n")
        (folder / f"{name}.txt").write_text("".join(lines), "utf-8", "surrogateescape")
        return "".join(lines).split()

    in_all_phases: Counter[str] = Counter()
    for share in shares:
        in_all_phases[share.source] += share.tokens
    blends = {
        name: write_blend(name, name, in_all_phases if name == "train" else {})
        for name in manifest.splits
    }
    if len(phases := {share.phase for share in shares}) > 1:
        for phase in phases:
            taken = {share.source: share.tokens for share in shares if share.phase == phase}
            write_blend(f"train+phase-{phase}", "train", taken)  # No split's name has a plus.
    # Megatron wants all three keys, and takes null for a split that there is not.
    valid = next((blends[name] for name in _VALIDATION_NAMES if name in blends), None)
    per_split = {"train": blends["train"], "valid": valid, "test": blends.get("test")}
    (folder / "per_split_data_args.json").write_text(json.dumps(per_split, indent=2) + "\n")
