"""Carries a job's progress from one order over to the next, as it moves to another version.

Each shuffle of the old order says which tokens have come in its current epoch. Those are found in
the new version, wherever they now lie. Each shuffle of the new order gives the rest of its tokens
once, and then goes on with its own next epoch. Tokens that no shuffle of the new order has, such
as those of a removed document, are kept in mind in case a later move brings them back.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tokenmill.dataset.loader.interleave import MixedSamples, RepeatedBuckets, interleaved
from tokenmill.dataset.loader.matching import Match, VersionText, match
from tokenmill.dataset.loader.order import NO_LIMIT
from tokenmill.dataset.loader.packing import PackedSamples
from tokenmill.dataset.loader.ranges import Ints, Ranges
from tokenmill.dataset.loader.samples import SampleOrder, Shuffle
from tokenmill.dataset.loader.stream import BatchRow
from tokenmill.errors import UsageError

_NOTHING = Ranges.of()


class Continued:
    """The `SampleOrder` that takes up a shuffle in the middle of an epoch.

    Args:
        own: The new version's shuffle, whose epochs come after this one.
        epoch: The epoch that is taken up.
        trained: The tokens that have come in it.
        first: The number of the sample with which it is taken up.
    """

    separate_plans = 1

    def __init__(
        self, own: Shuffle, epoch: int = 0, trained: Ranges = _NOTHING, first: int = 0
    ) -> None:
        self.own, self.epoch, self.trained, self.first = own, epoch, trained, first
        self.rest = own.rest(trained) if trained else None
        self.streams, self.identity = own.streams, own.identity
        # Where few tokens are left, a row may need a page of its own.
        sparse = int(own.lookahead * self.rest.density) if self.rest else own.lookahead
        self.lookahead = min(own.lookahead, max(sparse, own.layout.pages_in_a_group() // 2))

    def epoch_size(self) -> int:
        return self.own.epoch_size()

    def _in_rest(self, count: int) -> int:
        """Says how many of the first so many samples lie in the rest."""
        return self.rest.size_up_to(count) if self.rest else 0

    @functools.cached_property
    def _own_offset(self) -> int:
        """What to add to a sample's number after the rest, to get its number in `own`."""
        epoch = self.epoch + bool(self.rest)
        return (epoch and epoch * self.own.epoch_size()) - self._in_rest(NO_LIMIT) - self.first

    def end_of(self, epochs: int) -> int:
        """Returns the number of the first sample after so many epochs."""
        return epochs * self.epoch_size() - self._own_offset if epochs > self.epoch else 0

    def _is_own(self, samples: Ints) -> Any:
        return samples - self.first >= self._in_rest(int(samples.max()) - self.first + 1)

    def epochs_at(self, samples: Ints) -> list[Ints]:
        epochs, is_own = np.full_like(samples, self.epoch), self._is_own(samples)
        if is_own.any():
            [epochs[is_own]] = self.own.epochs_at(samples[is_own] + self._own_offset)
        return [epochs]

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        if not len(samples):
            return ()
        is_own = self._is_own(samples)
        numbers = samples + np.where(is_own, is_own.any() and self._own_offset, -self.first)
        return interleaved([self.rest or self.own, self.own], is_own.astype(np.int64), numbers)

    def covered(self, count: int, epochs: int | None) -> tuple[int, Ranges]:
        """Returns the epoch after so many samples, and the tokens that have come in it.

        The last of a job's `epochs` does not end, since a new version may have more for it.
        """
        epoch, trained = self._covered(count)
        if epoch == epochs and not trained and count > self.first:
            [row] = self.rows(np.array([count - 1]))
            epoch, trained = self._covered(count - 1)
            trained |= Ranges.of([span[1] for span in row], [span[2] for span in row])
        return epoch, trained

    def _covered(self, count: int) -> tuple[int, Ranges]:
        if self.rest and not self._is_own(np.array([count]))[0]:
            return self.epoch, self.trained | self.rest.covered(count - self.first)[1]
        return self.own.covered(count + self._own_offset)

    def samples_with(self, tokens: Ranges, count: int) -> Ints:
        """Returns the samples from `first` up to `count` that have any of these documents."""
        found, in_rest = [np.empty(0, np.int64)], self._in_rest(count - self.first)
        if self.rest:
            found.append(self.first + self.rest.samples_with(tokens, in_rest))
        if count > self.first + in_rest:
            own = self.own.samples_with(tokens, count + self._own_offset) - self._own_offset
            found.append(own[own >= self.first + in_rest])
        return np.concatenate(found)


def shuffles_in(order: SampleOrder, samples: Ints) -> Iterator[tuple[Continued, Ints]]:
    """Yields each shuffle of an order, with how many it has given before each of these samples."""
    if isinstance(order, MixedSamples | RepeatedBuckets):
        for part, given in zip(order.parts, order.given_before(samples), strict=True):
            yield from shuffles_in(part, given)
    elif isinstance(order, Continued):
        yield order, samples
    elif isinstance(order, Shuffle):
        yield Continued(order), samples


def _with_shuffles(order: SampleOrder, shuffles: Iterator[Continued]) -> SampleOrder:
    if isinstance(order, MixedSamples | RepeatedBuckets):
        return order.with_parts([_with_shuffles(part, shuffles) for part in order.parts])
    return next(shuffles) if isinstance(order, Shuffle) else order


@dataclass(frozen=True)
class _Marks:
    """What one shuffle had come to, in the offsets of its `VersionText`."""

    shuffle: Shuffle
    epoch: int
    held: Ranges
    trained: Ranges


class Progress:
    """What a job has trained on in one dataset."""

    def __init__(self) -> None:
        self._epochs: dict[str, int] = {}  # By the shuffle's name.
        self._marks: dict[VersionText, list[_Marks]] = {}  # The latest version comes first.

    def note(self, ended: list[tuple[Continued, int]], epochs: int | None) -> None:
        text, marks = _text_of([shuffle.own for shuffle, _ in ended]), []
        places = functools.cache(text.places_of)
        for shuffle, count in ended:
            part, (epoch, trained) = shuffle.own.part, shuffle.covered(count, epochs)
            self._epochs[part.name] = epoch
            held, trained = map(places(part.stream), (part.tokens(), trained))
            marks.append(_Marks(shuffle.own, epoch, held, trained))
        text.files.offsets.cache_clear()  # A job keeps the plain order of every leg.
        self._marks = {text: marks} | {
            earlier: [m for m in own if m.epoch == self._epochs[m.shuffle.part.name]]
            for earlier, own in self._marks.items()
        }

    def take(self, begun: list[Shuffle]) -> list[tuple[int, Ranges]]:
        """Returns the epoch that each shuffle is in, and its tokens that have come in it."""
        text, seq_len = _text_of(begun), begun[0].seq_len
        places = functools.cache(text.places_of)
        extents = [places(own.part.stream)(own.part.tokens()) for own in begun]
        free, trained = Ranges.union(extents), _NOTHING
        due: dict[str, Ranges] = defaultdict(Ranges.of)
        for old, marks in list(self._marks.items()):
            held = Ranges.union(own.held for own in marks)
            found = match(old, held, Ranges.union(m.trained for m in marks), text, free, seq_len)
            marks = [_with_whole_spans(own, found) for own in marks]
            seen = Ranges.union(own.trained for own in marks)
            trained |= found.forward(seen) & free
            for own in marks:  # Where two shuffles share documents, each goes by its own past.
                if others := seen & (own.held - own.trained):
                    due[own.shuffle.part.name] |= found.forward(others)
            left = held - found.backward(free)
            free -= found.forward(held)
            marks = [replace(m, held=left & m.held, trained=left & m.trained) for m in marks]
            self._marks[old] = [own for own in marks if own.trained]
            old.forget_all_but(left)
        self._marks = {old: marks for old, marks in self._marks.items() if marks}
        back = functools.cache(lambda stream: places(stream).inverse())
        return [
            (self._epochs.get(part.name, 0), back(part.stream)((trained & extent) - due[part.name]))
            for part, extent in zip((own.part for own in begun), extents, strict=True)
        ]


def _text_of(shuffles: list[Shuffle]) -> VersionText:
    first, *others = (shuffle.part.stream.files for shuffle in shuffles)
    if any(files.manifest.version != first.manifest.version for files in others):
        raise UsageError(
            f"Cannot move on with a mixture of several versions of {first.manifest.name}. Take all "
            "of its parts from one version."
        )
    return VersionText(first)


def _with_whole_spans(marks: _Marks, found: Match) -> _Marks:
    """A packed span is noted by its start, which says too little once a document has changed."""
    if not (isinstance(marks.shuffle, PackedSamples) and (changed := found.resized & marks.held)):
        return marks
    shards = Ranges.of(*found.old.spans_of(found.old.shards_with(changed)))
    places = found.old.places_of(marks.shuffle.part.stream)
    whole = marks.shuffle.whole_spans(*map(places.inverse(), (marks.trained, shards)))
    return replace(marks, trained=(marks.trained - shards) | places(whole))


def move(
    progress: dict[str, Progress],
    old: SampleOrder,
    new: SampleOrder,
    sample: int,
    epochs: int | None,
) -> SampleOrder:
    """Returns the order that takes over from `old` at a sample.

    Args:
        progress: By dataset's folder. It is empty at a job's first move, and is brought up to date.
        epochs: How many the job makes, if it reads one split and ever ends.
    """
    ended, begun = _by_folder(old, sample), _by_folder(new, sample)
    for folder, shuffles in ended.items():
        progress.setdefault(folder, Progress()).note(shuffles, epochs)
    continued = {}
    for folder, shuffles in begun.items():
        before = {shuffle.own.part.name: (shuffle, count) for shuffle, count in ended[folder]}
        taken = progress.setdefault(folder, Progress()).take([own.own for own, _ in shuffles])
        for (shuffle, count), (epoch, trained) in zip(shuffles, taken, strict=True):
            own, earlier = shuffle.own, before.get(shuffle.own.part.name)
            if earlier and _is_unchanged(earlier[0].own, own):
                continued[own] = _going_on(*earlier, own, count)
            else:
                continued[own] = Continued(own, epoch, trained, count)
    return _with_shuffles(new, (continued[s.own] for s, _ in shuffles_in(new, np.array([0]))))


def _by_folder(order: SampleOrder, sample: int) -> dict[str, list[tuple[Continued, int]]]:
    found = defaultdict(list)
    for shuffle, [count] in shuffles_in(order, np.array([sample])):
        found[shuffle.own.part.stream.files.folder].append((shuffle, int(count)))
    return found


def _is_unchanged(old: Shuffle, new: Shuffle) -> bool:
    paths = [[shard.path for shard in shuffle.part.shards()] for shuffle in (old, new)]
    return type(old) is type(new) and old.layout == new.layout and paths[0] == paths[1]


def _going_on(old: Continued, old_count: int, own: Shuffle, count: int) -> Continued:
    """Keeps a shuffle's order as it is, and what has been planned of it."""
    trained = old.trained.shifted(own.part.start - old.own.part.start)
    new = Continued(own, old.epoch, trained, count - (old_count - old.first))
    for earlier, later in ((old.own, own), (old.rest, new.rest)):
        if isinstance(earlier, PackedSamples) and isinstance(later, PackedSamples):
            later.row_counts = earlier.row_counts
    return new
