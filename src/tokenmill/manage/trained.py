"""Reads a training job's state from a file, and says at which steps it met some documents."""

import functools
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tokenmill import storage
from tokenmill.dataset.loader.files import VersionFiles
from tokenmill.dataset.loader.matching import VersionText
from tokenmill.dataset.loader.moves import shuffles_in
from tokenmill.dataset.loader.order import NO_LIMIT, require_int
from tokenmill.dataset.loader.ranges import Ints, Ranges
from tokenmill.dataset.loader.samples import SampleOrder
from tokenmill.dataset.loader.state import TRAINER_FILE, Course, State, Steps
from tokenmill.dataset.loader.stream import TokenStream
from tokenmill.dataset.manifest import Manifest
from tokenmill.display import redact
from tokenmill.errors import UsageError
from tokenmill.manage.find import DroppedMatch, Match, find
from tokenmill.storage import urls

_MAX_STATE_BYTES = 16 * 10**6
_REMEDY = "Give a JSON file that holds `batch.state`, or a checkpoint of tokenmill's Trainer."

Versions = list[tuple[str, Manifest]]


class TrainingRun(NamedTuple):
    state: State
    course: Course
    steps: Steps

    def samples_at(self, sample: int | None, step: int | None) -> range:
        """Returns one sample, or those of a step. The last batch of a job may have been short."""
        start, phases = self.state.start, self.state.legs[-1].phases
        end = max(start, self.course.end_of(1)) if phases else NO_LIMIT
        if step is None:
            number = require_int("The sample's number", sample, 0, end - 1)
            return range(number, number + 1)
        samples = self.steps.samples_of(
            require_int("The step", step, 0, self.steps.step_of(end - 1))
        )
        return samples[: (start if samples.start < start else end) - samples.start]


def open_run(where: str, datasets: Versions, global_batch_size: int | None) -> TrainingRun:
    """Finds the state's versions in the folders of these datasets."""
    url = urls.absolute(where)
    url = url if storage.stat(url) else urls.join(url, TRAINER_FILE)
    if not (file := storage.stat(url)):
        raise UsageError(f"There is no state at {redact(where)}. {_REMEDY}")
    try:
        fields = json.loads(storage.read(url, 0, min(file.size or 0, _MAX_STATE_BYTES)))
        state = State.parse(fields.get("loader", fields))
    except (ValueError, AttributeError, RecursionError) as error:
        raise UsageError(f"{redact(url)} is not a loader's state ({error}). {_REMEDY}") from None
    streams = [TokenStream(VersionFiles(*own, True, None), "train") for own in datasets]
    course = Course.in_datasets(state, streams)
    if not course.versions():
        raise UsageError(f"The job of {redact(url)} has read only other datasets. Name one.")
    steps = Steps([[0, global_batch_size]]) if global_batch_size else state.steps
    return TrainingRun(state, course, steps)


class TrainedMatch(Match, frozen=True):
    trained: bool
    steps: list[int]  # Counted from 0. Each had some of the document.


def find_trained(
    run: TrainingRun, versions: Versions, text: str | None, id: str | None
) -> Iterator[TrainedMatch | DroppedMatch]:
    """Searches the job's versions too, and gives each document once, where it was last."""
    asked = {manifest.version: (folder, manifest) for folder, manifest in versions}
    read = {files.manifest.version: files for files in run.course.versions()}
    earlier = [(f.folder, f.manifest) for version, f in read.items() if version not in asked]
    latest: dict[Any, Match] = {}
    samples: dict[object, set[int]] = defaultdict(set)
    found = find([*earlier, *asked.values()], text, id)
    for version, group in itertools.groupby(found, lambda own: own.version):
        every, matches, copies = list(group), {}, Counter[object]()
        for own in every:
            if isinstance(own, Match):
                name = own.dataset, own.sha256 or (own.source, own.file, own.member, own.record)
                copies[name] += 1
                matches[name, copies[name]] = own
            elif version in asked:
                yield own
        latest.update(matches)
        for split in {own.split for own in matches.values()} if version in read else ():
            keys = [key for key, own in matches.items() if own.split == split]
            numbers = [matches[key].document for key in keys]
            for at, sample in _samples_with(run, TokenStream(read[version], split), numbers):
                samples[keys[at]].add(sample)
    for key, match in latest.items():
        steps = sorted(set(map(run.steps.step_of, samples[key])))
        yield TrainedMatch(**msgspec.structs.asdict(match), trained=bool(steps), steps=steps)


def _samples_with(
    run: TrainingRun, split: TokenStream, documents: Iterable[int]
) -> Iterator[tuple[int, int]]:
    """Yields the index of each of some rising documents with every sample that had some of it."""
    places_of = functools.cache(VersionText(split.files).places_of)
    in_split = np.array(list(map(split.document_span, documents))).T
    spans = Ranges(*places_of(split).pieces(*in_split)[1:])
    edges = itertools.pairwise([0, *(leg.stop for leg in run.state.legs)])
    for order, (first, last) in zip(run.course.orders, edges, strict=True):
        for at, (shuffle, given) in enumerate(shuffles_in(order, np.array([first, last]))):
            stream = shuffle.own.part.stream
            if (stream.manifest.version, stream.split) != (split.manifest.version, split.split):
                continue
            places = places_of(stream)
            if wanted := places.inverse()(spans) & shuffle.own.part.tokens():
                numbers = shuffle.samples_with(wanted, int(given[1]))
                numbers = numbers[numbers >= given[0]]
                samples = _samples_numbered(order, at, numbers, first, last)
                for sample, row in zip(samples.tolist(), shuffle.rows(numbers), strict=True):
                    _, lows, highs = places.pieces(*np.array([span[1:3] for span in row]).T)
                    yield from ((n, sample) for n in spans.overlaps(lows, highs)[1].tolist())


def _samples_numbered(order: SampleOrder, at: int, numbers: Ints, first: int, last: int) -> Ints:
    """Finds by bisection the samples that have these numbers in one of an order's shuffles."""
    lows, highs = np.full_like(numbers, first), np.full_like(numbers, last - 1)
    while (lows < highs).any():
        middles = (lows + highs) // 2
        _, given = next(itertools.islice(shuffles_in(order, middles + 1), at, None))
        has_come = given > numbers
        lows, highs = np.where(has_come, lows, middles + 1), np.where(has_come, middles, highs)
    return lows
