"""A loader's state, and the course of a job that it stands for: every sample that came, and when.

A job goes through legs, each in one version with one set of weights. The state holds only where
each leg ended and what its settings were. All else is worked out again from the versions.
"""

import functools
import itertools
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from tokenmill.dataset.buckets import bucket_name
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.interleave import MixedSamples, PhaseShares, recipe_source
from tokenmill.dataset.loader.matching import require_appended_ids
from tokenmill.dataset.loader.moves import Continued, Progress, move
from tokenmill.dataset.loader.order import NO_LIMIT, require_int, require_seed, weights_of
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.dataset.loader.ranges import Ints
from tokenmill.dataset.loader.samples import RowSettings, SampleOrder
from tokenmill.dataset.loader.stream import BatchRow, TokenStream, shards_of
from tokenmill.errors import DatasetError, UsageError

# A moved state's `order` is [_MOVED, order, legs]. So a reader that knows no moves refuses it, and
# a checkpointer that loads only the keys of a fresh state, as PyTorch's does, loses none of them.
_MOVED = "moved"
TRAINER_FILE = "tokenmill_state.json"  # In each checkpoint of `Trainer`.
_SETTINGS = (
    *("seq_len", "version", "split", "order", "seed"),
    *("shares", "phases", "long_chats", "repeat"),
)

Count = Annotated[int, Meta(ge=0, le=NO_LIMIT)]
Positive = Annotated[int, Meta(ge=1, le=NO_LIMIT)]
Share = Annotated[str, Meta(pattern=r"^\d{1,10}(/[1-9]\d{0,9})?$")]


class Leg(Struct, frozen=True, array_like=True):
    """The settings that may change at a move, as a state names them. A mixture has lists."""

    stop: Count
    version: str | list[str]
    split: str | list[str]
    order: str | list[str]
    datasets: list[str] | None  # Each part's. A state has them for its last leg if they differ.
    long_chats: LongChats | None
    shares: list[Share] | None
    phases: list[tuple[Positive, list[Count], list[Share]]] | None
    repeat: str | None
    epochs: Positive | None = None  # Of the split's loader that took over.

    def phase_shares(self) -> list[PhaseShares]:
        count = len(self.split)
        given: Any = self.phases or [(None, list(range(count)), self.shares or [])]
        if any(len(own) != len(shares) or max(own or [count]) >= count for _, own, shares in given):
            raise _damaged("its weights do not fit its parts")
        return [PhaseShares(n, own, list(map(Fraction, shares))) for n, own, shares in given]


class Steps(NamedTuple):
    """A job's global batch sizes, each with the sample from which it held."""

    sizes: list[list[int]]

    def before(self, sample: int) -> "Steps":
        return Steps([own for own in self.sizes if own[0] < sample])

    def then(self, sample: int, size: int) -> "Steps":
        sizes = self.before(sample).sizes
        goes_on = sizes and sizes[-1][1] == size and (sample - sizes[-1][0]) % size == 0
        return Steps(sizes if goes_on else [*sizes, [sample, size]])

    def _first_steps(self) -> list[int]:
        if not self.sizes or self.sizes[0][0]:
            raise UsageError(
                "The state does not say how many samples its steps had. Give --global-batch-size."
            )
        pairs = itertools.pairwise(self.sizes)
        return [0, *itertools.accumulate(-(-(b[0] - a[0]) // a[1]) for a, b in pairs)]

    def step_of(self, sample: int) -> int:
        steps, at = self._first_steps(), bisect_right(self.sizes, [sample, NO_LIMIT]) - 1
        return steps[at] + (sample - self.sizes[at][0]) // self.sizes[at][1]

    def samples_of(self, step: int) -> range:
        at = bisect_right(steps := self._first_steps(), step) - 1
        (first, size), (stop, _) = [*self.sizes, [NO_LIMIT, 0]][at : at + 2]
        first += (step - steps[at]) * size
        return range(first, min(stop, first + size))


class State(NamedTuple):
    """A state that has been checked."""

    draws: int
    settings: dict[str, Any]  # Those of the last leg, as its order's `identity` has them.
    legs: list[Leg]
    steps: Steps

    @classmethod
    def parse(cls, state: Mapping[str, Any]) -> "State":
        start = require_int("The saved start", state.get("start"), 0)
        draws = require_int("The saved draws", state.get("draws"), 0)
        settings = {name: state.get(name) for name in _SETTINGS}
        earlier: Any = []
        match settings["order"]:
            case [first, order, ended] if first == _MOVED:
                settings["order"], earlier = order, ended
        last = settings | {"stop": start, "datasets": state.get("datasets")}
        try:
            fields = [last.get(name) for name in Leg.__struct_fields__]
            legs = msgspec.convert([*earlier, fields], list[Leg])
            sizes = msgspec.convert(state.get("batch_sizes", []), list[tuple[Count, Positive]])
        except (msgspec.ValidationError, TypeError) as error:
            raise _damaged(str(error)) from None
        if any(a.stop > b.stop for a, b in itertools.pairwise(legs)) or sizes != sorted(sizes):
            raise _damaged("its positions do not rise")
        return cls(draws, settings, legs, Steps(list(map(list, sizes))))

    @property
    def start(self) -> int:
        return self.legs[-1].stop

    def rows(self, leg: Leg) -> RowSettings:
        return RowSettings(
            require_int("The saved seq_len", self.settings["seq_len"], 1),
            require_seed(self.settings["seed"]),
            None if isinstance(leg.order, list) else leg.order == "packed",
            leg.long_chats or "split",
        )

    def differences(self, seq_len: int, order: SampleOrder) -> list[str]:
        """Says for each setting of a loader that is not the saved one what to do about it."""
        own = {"seq_len": seq_len, **order.identity}
        differing = (name for name, saved in self.settings.items() if saved != own.get(name))
        return [mismatch(name, self.settings[name], own.get(name)) for name in differing]


def _damaged(problem: str) -> UsageError:
    return UsageError(f"The state is damaged: {problem}. Save `batch.state`, and load it as it is.")


def mismatch(name: str, saved: Any, current: Any) -> str:
    if name == "shares" and saved and current:
        return (
            f"The state was saved with weights {_format_weights(saved)}, and this mixture has "
            f"{_format_weights(current)}. Use the same weights, in the same order, or pass "
            "move_on=True."
        )
    remedy = "Make the loader with the same settings."
    return f"The state was saved with {name} {saved!r}, and this loader has {current!r}. {remedy}"


def _format_weights(shares: list[str]) -> str:
    weights = weights_of([Fraction(share) for share in shares])
    return ", ".join(f"{float(weight):.9g}" for weight in weights)


class _Elsewhere:
    """Stands for the order of a part whose dataset is not at hand. Its rows are empty."""

    lookahead, separate_plans = NO_LIMIT, 0

    def __init__(self, version: str, split: str) -> None:
        self.streams: list[TokenStream] = []
        self.identity: dict[str, Any] = {"version": version, "split": split, "order": ""}

    def epoch_size(self) -> int:
        return 0

    def epochs_at(self, samples: Ints) -> list[Ints]:
        return []

    def rows(self, samples: Ints) -> Iterable[BatchRow]:
        return itertools.repeat((), len(samples))


class _Datasets:
    """Finds the versions that a state names, in the folders of some streams."""

    def __init__(self, streams: Sequence[TokenStream]) -> None:
        self._streams, self._opened = streams, functools.cache(VersionFiles.of_version)

    def stream(self, version: str, name: str, dataset: str | None) -> TokenStream | None:
        """Returns None if the dataset is none of these."""
        likely = sorted(self._streams, key=lambda own: own.name != name)
        named = (own.files for own in likely if dataset in (None, own.manifest.name))
        if not (folders := list({files.folder: files for files in named}.values())):
            return None
        for files in folders[:-1]:
            with suppress(DatasetError):
                return _stream_named(self._opened(files, version), name)
        return _stream_named(self._opened(folders[-1], version), name)

    def order(self, leg: Leg, rows: RowSettings) -> SampleOrder:
        versions, names = _listed(leg.version), _listed(leg.split)
        datasets: Sequence[str | None] = leg.datasets or [None for _ in names]
        if not 0 < len(versions) == len(names) == len(datasets):
            raise _damaged("its lists of parts do not agree")
        streams = list(map(self.stream, versions, names, datasets))
        if leg.repeat and streams[0]:
            return recipe_source(streams[0].files).order(rows)
        parts = [
            rows.orders([stream])[0] if stream else _Elsewhere(*others)
            for stream, *others in zip(streams, versions, names, strict=True)
        ]
        is_mixed = isinstance(leg.version, list)
        return MixedSamples(parts, leg.phase_shares(), rows.seq_len) if is_mixed else parts[0]


def _listed(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]


def _stream_named(files: VersionFiles, name: str) -> TokenStream:
    split, source, bucket = [*name.split("/", 2), "", ""][:3]
    if shards_of(files.manifest, split, source or None, {}):
        keys = (
            dict(some)
            for own in (files.manifest.source(source).buckets if bucket else ())
            for count in range(len(own.key))
            for some in itertools.combinations(own.key.items(), count + 1)
        )
        key = next((own for own in keys if bucket_name(own) == bucket), {})
        if bucket_name(key) == bucket and shards_of(files.manifest, split, source or None, key):
            return TokenStream(files, split, source or None, key)
    raise _damaged(f"version {files.manifest.version[:12]} has no {name}")


@dataclass(frozen=True)
class Course:
    """The legs that a job has ended, and the order of each of them and of the current one."""

    legs: list[Leg]
    plain: list[SampleOrder]  # As each would be had the job never moved.

    def _continued(self) -> Iterator[SampleOrder]:
        order, progress = self.plain[0], dict[str, Progress]()
        yield order
        for leg, plain in zip(self.legs, self.plain[1:], strict=True):
            yield (order := move(progress, order, plain, leg.stop, leg.epochs))

    @functools.cached_property
    def orders(self) -> list[SampleOrder]:
        return list(self._continued())

    @functools.cached_property
    def order(self) -> SampleOrder:
        """The last of `orders`. A job does without the others, which take much memory."""
        return deque(vars(self).get("orders") or self._continued(), 1)[0]

    @classmethod
    def of(cls, state: State, order: SampleOrder) -> "Course":
        """Takes the plain order of the state's last leg."""
        datasets = _Datasets(order.streams)
        earlier = [datasets.order(leg, state.rows(leg)) for leg in state.legs[:-1]]
        return cls(state.legs[:-1], [*earlier, order])

    @classmethod
    def in_datasets(cls, state: State, streams: Sequence[TokenStream]) -> "Course":
        """Needs no loader, but only a stream of each dataset that is to be looked at."""
        datasets = _Datasets(streams)
        return cls(state.legs[:-1], [datasets.order(leg, state.rows(leg)) for leg in state.legs])

    @classmethod
    def moved(
        cls, state: State, order: SampleOrder, rows: RowSettings, epochs: int | None
    ) -> "Course":
        """Ends the state's last leg, and goes on in this order."""
        datasets, (*legs, last) = _Datasets(order.streams), state.legs
        for name, own in (("seq_len", rows.seq_len), ("seed", rows.seed)):
            if state.settings[name] != own:
                raise UsageError(f"Cannot move on. {mismatch(name, state.settings[name], own)}")
        if rows.seed is None:
            raise UsageError("An evaluation cannot move on. Start it anew.")
        ended = datasets.order(last, state.rows(last))
        _require_movable(last, ended, order, rows)
        orders = [datasets.order(leg, state.rows(leg)) for leg in legs]
        if last.stop > (legs[-1].stop if legs else 0):  # A leg without samples leaves no trace.
            names = last.datasets or [stream.manifest.name for stream in ended.streams]
            epochs = None if isinstance(order, MixedSamples) else epochs
            legs.append(msgspec.structs.replace(last, datasets=names, epochs=epochs))
            orders.append(ended)
        return cls(legs, [*orders, order])

    @property
    def first(self) -> int:
        """The sample with which the current leg began."""
        return self.legs[-1].stop if self.legs else 0

    def up_to(self, sample: int) -> "Course":
        """Returns the course as it was when a sample came."""
        if sample >= self.first:
            return self
        count = bisect_right([leg.stop for leg in self.legs], sample)
        earlier = Course(self.legs[:count], self.plain[: count + 1])
        vars(earlier)["orders"] = self.orders[: count + 1]
        return earlier

    def end_of(self, epochs: int) -> int:
        order = self.order
        return order.end_of(epochs) if isinstance(order, Continued) else epochs * order.epoch_size()

    def settings(self) -> dict[str, Any]:
        """Returns what a state says of it, in plain values."""
        order = self.plain[-1]
        settings, names = dict(order.identity), [stream.manifest.name for stream in order.streams]
        if self.legs:
            legs = msgspec.json.decode(msgspec.json.encode(self.legs))
            settings["order"] = [_MOVED, settings["order"], legs]
        return settings | ({"datasets": names} if len(set(names)) > 1 else {})

    def row(self, sample: int) -> BatchRow:
        [row] = self.up_to(sample).order.rows(np.array([sample]))
        return row

    def versions(self) -> list[VersionFiles]:
        """Returns each version once, with the one that it was in last at the end."""
        every = [stream.files for order in self.plain for stream in order.streams]
        return list({files.manifest.version: files for files in reversed(every)}.values())[::-1]


def _require_movable(leg: Leg, old: SampleOrder, new: SampleOrder, rows: RowSettings) -> None:
    """Refuses what looks more like the wrong state or a forgotten argument than like a move."""
    problem, names = None, new.identity["split"]
    parts = old.parts if isinstance(old, MixedSamples) else [old]
    kinds = [part.identity["order"] for part in parts if part.streams]
    is_single = isinstance(names, str) and isinstance(leg.split, str)
    if not {s.split for s in old.streams} & {s.split for s in new.streams} or (
        is_single and names != leg.split
    ):
        problem = mismatch("split", leg.split, names)
    elif any(
        (kind == "packed") != rows.packs(stream) and (kind == "packed" or rows.packing)
        for kind, stream in zip(kinds, old.streams, strict=True)
    ):
        problem = mismatch("order", leg.order, new.identity["order"])
    elif (leg.long_chats or "split") != (rows.long_chats or "split") and any(
        stream.count_long_chats(rows.seq_len) for stream in old.streams
    ):
        problem = mismatch("long_chats", leg.long_chats or "split", rows.long_chats)
    if problem:
        raise UsageError(f"Cannot move on. {problem}")
    require_appended_ids(old.streams[0].files, new.streams[0].files)
