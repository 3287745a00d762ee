"""Defines the phases of a dataset's mixture, which the manifest holds in its recipe."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import Struct

from tokenmill.errors import DatasetError
from tokenmill.format.manifest import Manifest, Positive

TOKEN_COUNT = r"\s*([0-9][0-9_]{0,18}(?:\.[0-9]{1,9})?)\s*([kKmMbBgGtT]?)\s*"
MOST_EPOCHS = 4  # Beyond this, repeated text is worth much less than new text.
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


class PhaseRecord(Struct, frozen=True):
    tokens: Positive
    weights: dict[str, float]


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
        PhaseRecord(phase.tokens, {n: phase.weights[n] for n in names if n in phase.weights})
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
