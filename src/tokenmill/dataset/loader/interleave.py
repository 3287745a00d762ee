"""The orders that interleave others: a mixture's parts, and the buckets of a source."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from tokenmill.dataset.buckets import bucket_name, bucket_tokens, bucket_weights
from tokenmill.dataset.hashing import key
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.order import StripeLayout, assign_samples, samples_taken, shares_of
from tokenmill.dataset.loader.packing import PackedSamples, packed_rows
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.dataset.loader.samples import RowSettings, SampleOrder
from tokenmill.dataset.loader.stream import BatchRow, StreamPart, TokenStream
from tokenmill.dataset.loader.windows import ShuffledWindows, windows_at, windows_from
from tokenmill.dataset.summary import phases_in
from tokenmill.display import counted
from tokenmill.errors import UsageError


class HasRows(Protocol):
    def rows(self, samples: Ints) -> Iterable[BatchRow]: ...


def interleaved(parts: Sequence[HasRows], choices: Ints, numbers: Ints) -> Iterable[BatchRow]:
    """Returns the row of each number, from the part that is chosen for it."""
    rows = {n: iter(parts[n].rows(numbers[choices == n])) for n in np.unique(choices).tolist()}
    return (next(rows[part]) for part in choices.tolist())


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
        self.parts, self._phases, self._seq_len = parts, phases, seq_len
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

    def with_parts(self, parts: list[SampleOrder]) -> "MixedSamples":
        return MixedSamples(parts, self._phases, self._seq_len)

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
        return interleaved(self.parts, part_of, number_in_part)


# A tree divides a source's samples among its buckets: each fork gives its left side an exact share,
# evenly spaced. All samples go down a level together, so hundreds of buckets cost little more than
# two.

_BITS = 30  # A fork's share is a whole number of 2**-30.


def _taken(counts: Ints, shares: Ints) -> Ints:
    """Returns each count times its share, rounded. It divides first, so that nothing overflows."""
    whole, rest = counts >> _BITS, counts & (1 << _BITS) - 1
    return np.asarray(whole * shares + ((rest * shares + (1 << _BITS - 1)) >> _BITS))


class _Forks:
    """The shares of all forks, with a row for each phase. Fork n leads to 2n and 2n + 1."""

    def __init__(self, weights: np.ndarray) -> None:
        phases, count = weights.shape
        self._depth = (count - 1).bit_length()
        sums = np.pad(weights, ((0, 0), (0, (1 << self._depth) - count)))
        self._shares = np.zeros((phases, 1 << self._depth), np.int64)
        while (width := sums.shape[1] // 2) > 0:
            left, sums = sums[:, ::2], sums[:, ::2] + sums[:, 1::2]
            shares = np.divide(left, sums, out=np.ones_like(left), where=sums > 0)
            self._shares[:, width : 2 * width] = np.round(shares * (1 << _BITS))

    def divide(self, phases: Ints, samples: Ints) -> tuple[Ints, Ints]:
        """Returns each sample's bucket, and how many that has given before it in its phase."""
        forks = np.ones_like(samples)
        for _ in range(self._depth):
            shares = self._shares[phases, forks]
            before = _taken(samples, shares)
            goes_left = _taken(samples + 1, shares) > before
            forks, samples = 2 * forks + ~goes_left, np.where(goes_left, before, samples - before)
        return forks - (1 << self._depth), samples

    def counts(self, phases: Ints, sizes: Ints) -> Ints:
        """Says how many each bucket gives of the first so many samples of each of these phases."""
        counts = sizes[:, None]
        for level in range(self._depth):
            left = _taken(counts, self._shares[phases, 1 << level : 2 << level])
            counts = np.stack([left, counts - left], axis=2).reshape(len(sizes), -1)
        return counts


class RepeatedBuckets:
    """The `SampleOrder` that takes from each bucket by its weight in each phase.

    Attributes:
        parts: The order of each bucket, which has epochs of its own.
    """

    def __init__(
        self, whole: SampleOrder, rows: RowSettings, weights: list[list[float]], starts: Ints
    ) -> None:
        """
        Args:
            whole: The source's order without repeats.
            weights: For each phase, those of the buckets.
            starts: How many samples the source has given before each phase.
        """
        (stream,), self._seq_len = whole.streams, rows.seq_len
        self._whole, self._starts = whole, starts
        source = stream.manifest.source(stream.shards[0].source)
        sizes, table = bucket_tokens(stream.manifest, source.name), np.array(weights, float)
        self._forks = _Forks(table)
        given = self._forks.counts(np.arange(len(starts)), np.diff(starts, append=starts[-1]))
        self._given = given.cumsum(axis=0) - given
        shares = (table / table.cumsum(axis=1)[:, -1:]).max(axis=0).tolist()
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        buckets = [
            StreamPart(stream, f"{stream.name}/{bucket_name(bucket.key)}", *own, share)
            for bucket, own, share in zip(source.buckets, edges, shares, strict=True)
        ]
        stream.files.make_room({f"{stream.name}/buckets": 4 * len(buckets)})
        self.streams, self.identity = whole.streams, whole.identity | {"repeat": key(weights)[:16]}
        self.parts: list[Any] = list(map(rows.shuffle, buckets))
        self.separate_plans = len(buckets) if rows.packs(stream) else 1

        windows = [ShuffledWindows(part, rows.seq_len, rows.seed or 0) for part in buckets]
        self._layouts = np.array([own.layout for own in windows]).T
        self._keys = np.concatenate([own.key for own in windows])
        self._edges = np.cumsum([0, *sizes])
        self._windows = sum(own.epoch_size() for own in windows)
        groups = (own.layout.group_size / own.part.share for own in windows if own.part.share)
        self.lookahead = int(min(groups)) // 2

    def with_parts(self, parts: list[SampleOrder]) -> Self:
        changed = copy.copy(self)
        changed.parts, changed.separate_plans = parts, len(parts)
        return changed

    def epoch_size(self) -> int:
        """Counts the samples that would give every bucket one epoch."""
        return self._whole.epoch_size()

    def epochs_at(self, samples: Ints) -> list[Ints]:
        """Gives the epochs that the source would be in without repeats."""
        return [samples // self._windows]

    def given_before(self, samples: Ints) -> Ints:
        phases = self._starts.searchsorted(samples, "right") - 1
        given = self._given[phases] + self._forks.counts(phases, samples - self._starts[phases])
        return np.asarray(given.T[: len(self.parts)])

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        phases = self._starts.searchsorted(samples, "right") - 1
        buckets, numbers = self._forks.divide(phases, samples - self._starts[phases])
        numbers += self._given[phases, buckets]
        if isinstance(self.parts[0], PackedSamples):
            return packed_rows(self.parts, buckets, numbers)
        if not isinstance(self.parts[0], ShuffledWindows):
            return interleaved(self.parts, buckets, numbers)
        windows = windows_at(numbers, StripeLayout(*self._layouts[:, buckets]), self._keys[buckets])
        starts = self._edges[buckets] + windows * self._seq_len
        return windows_from(self.streams[0], starts, self._seq_len, self._edges[buckets + 1])


class MixedSource(NamedTuple):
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

    def in_versions(self, saved: Any) -> "MixedSource":
        if not (isinstance(saved, list) and saved and all(isinstance(v, str) for v in saved)):
            raise UsageError("Cannot resume. The state is of one split, and this is a mixture.")
        if self.follows_recipe:  # That version may have had another mixture.
            return recipe_source(self.streams[0].files.of_version(saved[0]))
        if len(saved) != len(self.streams):
            raise UsageError(
                f"Cannot resume. The state was saved with {counted(len(saved), 'part')}, and this "
                f"mixture has {len(self.streams)}. Mix the same splits, in the same order."
            )
        opened = functools.cache(VersionFiles.of_version)
        pairs = zip(self.streams, saved, strict=True)
        return self._replace(streams=[s.in_version(opened(s.files, v)) for s, v in pairs])


def recipe_source(files: VersionFiles) -> MixedSource:
    manifest = files.manifest
    if not (phases := phases_in(manifest.recipe)):
        raise UsageError(
            f"Version {manifest.version[:12]} of {manifest.name} has no mixture. Add "
            "`mixture` to its recipe, or call tokenmill.mix."
        )
    names, repeats = list(dict.fromkeys(name for p in phases for name in p.weights)), {}
    for number, name in enumerate(names):
        if any(curves := [phase.repeat.get(name, {}) for phase in phases]):
            buckets, tokens = manifest.source(name).buckets, bucket_tokens(manifest, name)
            repeats[number] = [bucket_weights(buckets, tokens, curve) for curve in curves]
    shares = [
        PhaseShares(p.tokens, list(map(names.index, p.weights)), shares_of([*p.weights.values()]))
        for p in phases
    ]
    return MixedSource([TokenStream(files, "train", name) for name in names], shares, True, repeats)
