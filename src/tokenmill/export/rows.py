"""Decides which splits an export writes as a loader's rows, and refuses what a format spoils."""

from typing import Any, NamedTuple

from tokenmill.display import counted
from tokenmill.errors import UsageError
from tokenmill.export.source import rows_in_a_batch
from tokenmill.format.manifest import Manifest
from tokenmill.loader import Dataset, Loader, Mixture, Split
from tokenmill.loader.packing import LongChats
from tokenmill.loader.rows import LongChatsError
from tokenmill.loader.split import stream_of

# The trainers of the other formats read windows, wherever those start.
_KEEP_CHATS_WHOLE = ("hf", "olmo")


class ExportOptions(NamedTuple):
    format: str
    seed: int | None
    seq_len: int
    without_masks: bool
    mixture: bool | None
    long_chats: LongChats | None


def plan_rows(
    dataset: Dataset, manifest: Manifest, asked: ExportOptions
) -> tuple[bool, dict[str, Loader]]:
    """Says whether train follows the mixture, and returns the loader of each split that has one."""
    is_mixed, packs = _follows_mixture(manifest, asked), asked.format in _KEEP_CHATS_WHOLE
    if not packs:
        _require_leave_to_cut_chats(manifest, asked)
    if asked.format == "megatron":
        return is_mixed, {}
    # OLMo-core packs whole documents itself, and truncates those that are too long.
    wants_rows = asked.format == "hf" or (packs and asked.long_chats is not None)
    parts: dict[str, Split | Mixture] = {
        name: split for name, split in dataset.items() if wants_rows and stream_of(split).has_chats
    }
    if is_mixed:
        parts["train"] = dataset.mixture()
    return is_mixed, {name: _loader(part, asked, packs) for name, part in parts.items()}


def _follows_mixture(manifest: Manifest, asked: ExportOptions) -> bool:
    phases = len(manifest.recipe.get("mixture", ()))
    if asked.mixture and not phases:
        raise UsageError(f"{manifest.name} has no mixture. Leave out --mixture.")
    if asked.mixture is None and phases > 1:
        remedy = (
            "to get a list for each phase, and one that blends them"
            if asked.format == "megatron"
            else "and tell the trainer not to shuffle"
        )
        raise UsageError(
            f"The mixture has {phases} phases, which a trainer loses when it shuffles. Pass "
            f"--mixture {remedy}, or --no-mixture for each document once."
        )
    return bool(phases) and asked.mixture is not False


def _require_leave_to_cut_chats(manifest: Manifest, asked: ExportOptions) -> None:
    if manifest.has_masks() and not asked.without_masks:
        raise UsageError(
            f"This dataset has loss masks, which the format {asked.format} cannot hold. Use hf or "
            "olmo, or pass --without-masks to train on chats as on any text, with their prompts, "
            "in windows that start anywhere."
        )
    is_accepted = asked.long_chats == "split" or (asked.without_masks and not asked.long_chats)
    if any(source.framing for source in manifest.sources) and not is_accepted:
        raise UsageError(
            f"The format {asked.format} is read in windows, which start inside replies. Use hf or "
            "olmo, or pass --long-chats split to train on replies without their prompts."
        )


def _loader(part: Split | Mixture, asked: ExportOptions, packs: bool) -> Loader:
    options: dict[str, Any] = {"epochs": 1} if isinstance(part, Split) else {}
    options |= {"long_chats": asked.long_chats} if packs else {"packing": False}
    rows, seed = rows_in_a_batch(asked.seq_len), asked.seed or 0
    try:
        return part.loader(asked.seq_len, rows, rank=0, seed=seed, boundaries=True, **options)
    except LongChatsError as error:
        raise UsageError(
            f"A row of {asked.seq_len:,} tokens is too short for {counted(error.count, 'chat')}. "
            "Raise --seq-len, or pass --long-chats truncate, drop or split."
        ) from None
