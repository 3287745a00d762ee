"""Mixes splits by weight, phase by phase. Each part keeps its own order and its own epochs."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tokenmill.dataset.buckets import bucket_tokens, bucket_weights
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.loader import Loader
from tokenmill.dataset.loader.order import (
    NO_LIMIT,
    Ints,
    assign_samples,
    require_int,
    require_seed,
    samples_taken,
    shares_of,
)
from tokenmill.dataset.loader.repeats import RepeatedBuckets
from tokenmill.dataset.loader.samples import BatchRow, LongChats, RowSettings, SampleOrder
from tokenmill.dataset.loader.split import Split, stream_of
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.summary import phases_in, token_count
from tokenmill.display import counted
from tokenmill.errors import UsageError


class PhaseShares(NamedTuple):
    """How one phase divides its samples among some of the mixture's parts."""

    tokens: int | None  # A mixture without a budget has one phase, which never ends.
    parts: list[int]
    shares: list[Fraction]

    def taken(self, samples: Ints) -> Iterator[tuple[int, Ints]]:
        """Yields each part with how many it gives of the phase's first so many samples."""
        for part, share in zip(self.parts, self.shares, strict=True):
            taken = samples_taken(samples, share)
            yield part, taken
            samples = samples - taken


def _given_before_phases(phases: list[PhaseShares], parts: int, seq_len: int) -> Ints:
    """Returns, with a row for each phase, how many samples each part has given before it."""
    given = np.zeros((len(phases), parts), np.int64)
    for number, phase in enumerate(phases[:-1], 1):
        for part, taken in phase.taken(np.array([-(-(phase.tokens or 0) // seq_len)])):
            given[number, part] = taken[0]
    return given.cumsum(axis=0)


class MixedSamples:
    """The `SampleOrder` that interleaves the orders of a mixture's parts.

    Attributes:
        parts: The order of each part.
        total: The number of samples in all phases, or None if the mixture has no budget.
    """

    def __init__(self, parts: list[SampleOrder], phases: list[PhaseShares], seq_len: int) -> None:
        self.parts, self._phases = parts, phases
        sizes = [-(-phase.tokens // seq_len) for phase in phases if phase.tokens]
        self.total = sum(sizes) or None
        self._starts = np.cumsum([0, *sizes[:-1]])
        self._given = _given_before_phases(phases, len(parts), seq_len)
        self.separate_plans = sum(part.separate_plans for part in parts)
        self.streams = [stream for part in parts for stream in part.streams]
        orders = [part.identity["order"] for part in parts]
        self.identity = {name: value for part in parts for name, value in part.identity.items()} | {
            "order": orders if len(set(orders)) > 1 else orders[0],
            "version": [part.identity["version"] for part in parts],
            "split": [part.identity["split"] for part in parts],
            "shares": list(map(str, phases[0].shares)),
            **self._phase_identity(),
        }
        self.lookahead = min(part.lookahead for part in parts) * min(len(p.parts) for p in phases)

    def _phase_identity(self) -> dict[str, object]:
        phases = [[p.tokens, p.parts, list(map(str, p.shares))] for p in self._phases]
        return {"phases": phases} if self.total else {}

    def epoch_size(self) -> int:
        if self.total is None:
            raise UsageError(
                "A mixture has no epochs of its own. Call Mixture.epochs to get those of its parts."
            )
        return self.total

    def _by_phase(self, samples: Ints) -> Iterator[tuple[int, Ints, Ints]]:
        """Yields each phase's number, its indexes into `samples`, and their numbers within it."""
        phases = self._starts.searchsorted(samples, "right") - 1
        for phase in np.unique(phases).tolist():
            indexes = np.flatnonzero(phases == phase)
            yield phase, indexes, samples[indexes] - self._starts[phase]

    def given_before(self, samples: Ints) -> Ints:
        """Returns, with a row for each part, how many samples it has given before each of these."""
        given = np.empty((len(self.parts), len(samples)), np.int64)
        for phase, indexes, within in self._by_phase(samples):
            given[:, indexes] = self._given[phase, :, None]
            for part, taken in self._phases[phase].taken(within):
                given[part, indexes] += taken
        return given

    def epochs_at(self, samples: Ints) -> list[Ints]:
        pairs = zip(self.parts, self.given_before(samples), strict=True)
        return [epochs for part, given in pairs for epochs in part.epochs_at(given)]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        samples = samples % self.total if self.total else samples  # `get_batch` draws any number.
        part_of, number_in_part = np.empty((2, len(samples)), np.int64)
        for phase, indexes, within in self._by_phase(samples):
            _, parts, shares = self._phases[phase]
            for part, (own, numbers) in zip(parts, assign_samples(within, shares), strict=True):
                part_of[indexes[own]] = part
                number_in_part[indexes[own]] = numbers + self._given[phase, part]
        rows = [iter(part.rows(number_in_part[part_of == n])) for n, part in enumerate(self.parts)]
        return (next(rows[part]) for part in part_of.tolist())


Weights = Mapping[Split, float] | Iterable[tuple[Split, float]]
Phase = Mapping[str, Any]

_Pairs = list[tuple[Split, float]]
_MAX_TOKENS = 10**16


def mix(weights: Weights | Phase | Iterable[Phase]) -> "Mixture":
    """Mixes splits that have the same tokenizer, so that one loader reads from all of them.

    Args:
        weights: Each split with its weight, as a mapping or as pairs. A split gives samples in
            proportion to its weight. The weights must be positive, and need not add up to one.
            For a run with a budget, give phases: `[{"tokens": "8B", "weights": {...}}, ...]`.
    """
    items: list[Any] = (
        [weights] if isinstance(weights, Mapping) and "weights" in weights else _pairs(weights)
    )
    if not (items and all(isinstance(item, Mapping) for item in items)):
        return Mixture(_mixed([items], [None]))
    if any(item.keys() != {"tokens", "weights"} for item in items):
        raise UsageError('A phase has the keys "tokens" and "weights", and no others.')
    budgets = [
        require_int("A phase's tokens", token_count(item["tokens"]), 1, _MAX_TOKENS)
        for item in items
    ]
    phases = [_pairs(item["weights"]) for item in items]
    return Mixture(_mixed(phases, budgets))


def _pairs(weights: Iterable[Any]) -> list[Any]:
    return list(weights.items() if isinstance(weights, Mapping) else weights)


class Mixture:
    """Splits with weights, in one phase or several, as `mix` and `Dataset.mixture` return them.

    Samples are interleaved in a fixed pattern rather than drawn at random. With three parts,
    each is never more than 1.5 samples from its exact share of a phase.
    """

    def __init__(self, source: "_MixedSource") -> None:
        self._source = source

    def loader(
        self,
        seq_len: int,
        global_batch_size: int,
        *,
        rank: int | None = None,
        world_size: int = 1,
        seed: int = 0,
        start: int = 0,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
        boundaries: bool | None = None,
    ) -> Loader:
        """Returns a loader of the mixed samples. It ends with the last phase, if there are any.

        The arguments are those of `Split.loader`. By default, the parts that have chats are packed.
        There is no `epochs`, because each part starts its next epoch whenever it runs out.
        """
        rows = RowSettings.checked(seq_len, require_seed(seed), packing, long_chats)
        passes = None if self._source.phases[0].tokens is None else 1
        return Loader(
            self._source, rows, global_batch_size, rank, world_size, start, passes, boundaries
        )

    def epochs(
        self,
        samples: int,
        seq_len: int,
        *,
        seed: int = 0,
        packing: bool | None = None,
        long_chats: LongChats | None = None,
    ) -> dict[str, float]:
        """Returns how many epochs of each part a training run would see, by the part's name.

        Args:
            samples: The length of the run, which is its steps times its global batch size.
            seq_len: The loader's `seq_len`.
            seed: The loader's `seed`, which matters here only with packing.
            packing: The loader's `packing`.
            long_chats: The loader's `long_chats`.
        """
        rows = RowSettings.checked(seq_len, require_seed(seed), packing, long_chats)
        order, names = self._source.order(rows), _part_names(self._source.streams)
        samples = require_int("samples", samples, 0, order.total or NO_LIMIT)
        given = order.given_before(np.array([samples]))[:, 0].tolist()
        sizes = (part.epoch_size() for part in order.parts)
        return {name: n / size for name, n, size in zip(names, given, sizes, strict=True)}


class _MixedSource(NamedTuple):
    streams: list[TokenStream]
    phases: list[PhaseShares]
    follows_recipe: bool = False
    repeats: Mapping[int, list[list[float]]] = {}  # For a part, its buckets' weights in each phase.

    def order(self, rows: RowSettings) -> MixedSamples:
        parts = rows.orders(self.streams)
        given = _given_before_phases(self.phases, len(parts), rows.seq_len)
        for part, weights in self.repeats.items():
            parts[part] = RepeatedBuckets(parts[part], rows, weights, given[:, part])
        return MixedSamples(parts, self.phases, rows.seq_len)

    def in_versions(self, saved: Any) -> "_MixedSource":
        if not (isinstance(saved, list) and saved and all(isinstance(v, str) for v in saved)):
            raise UsageError("Cannot resume. The state is of one split, and this is a mixture.")
        if self.follows_recipe:  # That version may have had another mixture.
            return recipe_mixture(self.streams[0].files.of_version(saved[0]))._source
        if len(saved) != len(self.streams):
            raise UsageError(
                f"Cannot resume. The state was saved with {counted(len(saved), 'part')}, and this "
                f"mixture has {len(self.streams)}. Mix the same splits, in the same order."
            )
        opened = functools.cache(VersionFiles.of_version)
        pairs = zip(self.streams, saved, strict=True)
        return self._replace(streams=[s.in_version(opened(s.files, v)) for s, v in pairs])


def recipe_mixture(files: VersionFiles) -> Mixture:
    if not (phases := phases_in(files.manifest.recipe)):
        raise UsageError(
            f"Version {files.manifest.version[:12]} of {files.manifest.name} has no mixture. Add "
            "`mixture` to its recipe, or call tokenmill.mix."
        )
    source_named = functools.cache(Split(TokenStream(files, "train")).source)
    parts = [[(source_named(name), weight) for name, weight in p.weights.items()] for p in phases]
    mixed, repeats = _mixed(parts, [p.tokens for p in phases]), {}
    for number, stream in enumerate(mixed.streams):
        source = files.manifest.source(stream.shards[0].source)
        if any(curves := [phase.repeat.get(source.name, {}) for phase in phases]):
            tokens = bucket_tokens(files.manifest, source.name)
            repeats[number] = [bucket_weights(source.buckets, tokens, curve) for curve in curves]
    return Mixture(mixed._replace(follows_recipe=True, repeats=repeats))


def _mixed(phases: list[_Pairs], budgets: Sequence[int | None]) -> _MixedSource:
    if not all(pairs and all(map(_is_part, pairs)) for pairs in phases):
        raise UsageError(
            "A mixture needs splits with weights, as in "
            'mix({dataset["train"].source("web"): 0.7, ...}).'
        )
    splits = dict.fromkeys(split for pairs in phases for split, _ in pairs)
    numbers = {split: number for number, split in enumerate(splits)}
    streams = list(map(stream_of, splits))
    names = _part_names(streams)
    _require_one_tokenizer(streams, names)
    shares = [
        _phase(tokens, [numbers[split] for split, _ in pairs], [w for _, w in pairs], names)
        for tokens, pairs in zip(budgets, phases, strict=True)
    ]
    return _MixedSource(streams, shares)


def _phase(
    tokens: int | None, parts: list[int], weights: list[float], names: list[str]
) -> PhaseShares:
    counts = Counter(parts)
    for part, weight in zip(parts, weights, strict=True):
        name = names[part]
        if not (weight > 0 and math.isfinite(weight)):
            raise UsageError(f"The weight of {name} must be a positive number. It is {weight}.")
        if counts[part] > 1:
            raise UsageError(f"{name} is in the mixture twice. Give it one weight.")
    return PhaseShares(tokens, parts, shares_of(weights))


def _require_one_tokenizer(streams: list[TokenStream], names: list[str]) -> None:
    first = streams[0].manifest.tokenizer_sha256
    for name, stream in zip(names, streams, strict=True):
        if stream.manifest.tokenizer_sha256 != first:
            raise UsageError(
                f"Cannot mix {name}, whose tokenizer is {stream.manifest.tokenizer_sha256}, "
                f"with {names[0]}, whose tokenizer is {first}. "
                "Build one with the other as its tokenizer.load."
            )


def _is_part(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and isinstance(item[0], Split)


def _part_names(streams: list[TokenStream]) -> list[str]:
    """Names each part by its dataset and split, and adds the versions if two names are equal."""
    names = [f"{stream.manifest.name}/{stream.name}" for stream in streams]
    if len(set(names)) == len(names):
        return names
    versions = [stream.manifest.version[:12] for stream in streams]
    return [f"{name}@{version}" for name, version in zip(names, versions, strict=True)]
