"""The order of a mixture's samples, phase by phase. Each part goes on where it was left."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.loader.order import Ints
from tokenmill.loader.samples import BatchRow, SampleOrder
from tokenmill.loader.shares import assign_samples, samples_taken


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
        # Row p counts the samples that each part has given before phase p.
        self._given = np.zeros((len(phases), len(parts)), np.int64)
        for number, size in enumerate(sizes[:-1]):
            for part, taken in phases[number].taken(np.array([size])):
                self._given[number + 1, part] = taken[0]
        self._given = self._given.cumsum(axis=0)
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
