"""The corpus as it is read: which files to fetch next, and the blocks that they gave.

A source without max_bytes is read in one wave. One with it is read a few files at a time, since
only their text can tell how many are needed.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from tokenmill.display import listed, quoted
from tokenmill.errors import InputError
from tokenmill.stages import filenames
from tokenmill.stages.blocks import Block
from tokenmill.stages.build import Build, timed
from tokenmill.stages.extract.job import Extracted, Orders, extract_files
from tokenmill.stages.extract.records import USUAL_FIELDS
from tokenmill.stages.fetch import Listed, Listing, Raw
from tokenmill.stages.fetch.copying import files_label
from tokenmill.stages.fetch.listing import seems_to_be_code
from tokenmill.stages.jobs import Job, by_content, receipt_path

_JOB_BYTES = 8 << 20
_FIRST_GUESS = 32  # text for each raw byte, at most, until some has been read
_READING = {"format", "text_field", "documents", "encoding", "keep_crlf", "delimiter", "quoting"}
_READING |= {"name", "strip", "join", "where"}  # the name is in the causes of bad records


class Part(Struct, frozen=True):
    """A block, and where it stands in the corpus."""

    block: Block
    source: int
    first_file: int
    split: str | None  # None for train less the holdout


class Done(NamedTuple):
    receipt: str
    files: list[Raw]
    result: Extracted


@dataclass
class _Lane:
    """The files of one source that go to one split."""

    listing: Listing
    split: str | None
    waiting: list[Listed]
    room: int | None
    done: list[Done] = field(default_factory=list)

    def wave(self) -> list[Listed]:
        if self.room is None:
            return self.waiting
        raw_sizes = [sum(raw.blob.size for raw in done.files) for done in self.done]
        seen = [2 * d.result.size / (1 + raw) for d, raw in zip(self.done, raw_sizes, strict=True)]
        left = self.room / max(1, max(seen, default=_FIRST_GUESS))
        for count, file in enumerate(self.waiting):
            left -= self.room if file.entry.size is None else file.entry.size
            if left < 0:
                return self.waiting[: max(1, count)]
        return self.waiting

    def take(self, jobs: list[Done]) -> None:
        """Each job had all of the room. One that overran the rest of it is run again."""
        for number, job in enumerate(jobs):
            if self.room is not None:
                if number and (job.result.full or job.result.size >= self.room):
                    return
                self.room -= job.result.size
            self.done.append(job._replace(files=job.files[: job.result.files]))
            self.waiting = [] if job.result.full else self.waiting[len(job.files) :]
            if job.result.full:
                return


class SourceText(NamedTuple):
    listing: Listing
    files: list[Raw]
    jobs: list[tuple[int, Done]]  # each with the number of its first file
    parts: list[Part]


class Corpus:
    def __init__(self, listings: list[Listing]) -> None:
        self.listings = listings
        self._lanes = [
            _Lane(
                listing,
                split,
                [f for f in listing.files if f.split == split],
                listing.source.max_bytes,
            )
            for listing in listings
            for split in dict.fromkeys(file.split for file in listing.files)
        ]

    def open_lanes(self) -> list[_Lane]:
        return [lane for lane in self._lanes if lane.waiting]

    def wanted(self) -> list[tuple[Listing, list[Listed]]]:
        """The next wave of files; empty once all are read."""
        return [(lane.listing, lane.wave()) for lane in self.open_lanes()]

    def sources(self, evaluation: bool = False) -> list[SourceText]:
        listings = [listing for listing in self.listings if listing.evaluation == evaluation]
        texts = [SourceText(listing, [], [], []) for listing in listings]
        for number, text in enumerate(texts):
            for lane in (lane for lane in self._lanes if lane.listing is text.listing):
                for done in lane.done:
                    first = len(text.files)
                    text.jobs.append((first, done))
                    text.parts.extend(
                        Part(b, number, first, lane.split) for b in done.result.blocks
                    )
                    text.files.extend(done.files)
        return texts


def orders_for(listing: Listing, budget: int | None, tolerance: int | None) -> Orders:
    source = listing.source
    if seems_to_be_code(listing):
        source = source.model_copy(update={"format": "code"})
    # Where it lies stays behind, since a URL may be signed.
    source = source.model_copy(update=dict.fromkeys([*source.whereabouts(), "sha256"]))
    names = [file.name for file in listing.files]
    unpack = not (source.format == "code" and filenames.mostly_code(names))
    return Orders(source, unpack, listing.evaluation, budget, tolerance)


@timed("extract")
def extract(build: Build, corpus: Corpus, fetched: list[list[Raw]]) -> None:
    """Reads one wave of files into the corpus."""
    allowed = build.recipe.max_bad_records
    lanes = corpus.open_lanes()
    planned = []
    for lane, files in zip(lanes, fetched, strict=True):
        orders = orders_for(lane.listing, lane.room, allowed if isinstance(allowed, int) else None)
        planned.append([(group, _job(build.store, group, orders)) for group in _groups(files)])
    results = iter(build.run("extract", [job for jobs in planned for _, job in jobs]))
    for lane, jobs in zip(lanes, planned, strict=True):
        lane.take([Done(job.receipt or "", group, next(results)) for group, job in jobs])
        _check_fields(build, lane)


def _groups(files: list[Raw]) -> Iterator[list[Raw]]:
    return by_content(files, lambda raw: raw.blob, _JOB_BYTES)


def _job(store: str, files: list[Raw], orders: Orders) -> Job[Extracted]:
    settings = orders.source.model_dump(mode="json", include=_READING)
    content = [
        (raw.blob.sha256, filenames.hint(raw.name), filenames.promises_binary(raw.name))
        for raw in files
    ]
    return Job(
        files_label([raw.name for raw in files]),
        partial(extract_files, store, [(raw.name, raw.blob) for raw in files], orders),
        Extracted,
        receipt_path("extract", content, settings, orders.unpack, orders.budget, orders.evaluation),
        sum(raw.blob.size for raw in files),
        list({raw.receipt for raw in files}),
    )


def _check_fields(build: Build, lane: _Lane) -> None:
    chosen = sorted({name for done in lane.done for name in done.result.chosen_fields})
    source = quoted(lane.listing.source.label)
    if any(name.lower() not in USUAL_FIELDS for name in chosen):
        if len(chosen) > 1:
            raise InputError(
                f"The files of source {source} have their text in different fields: "
                f"{listed(chosen)}. Set text_field, with a source for each kind of file."
            )
        build.warn(f"Source {source} has no text_field, so {listed(chosen)} is taken for its text.")
