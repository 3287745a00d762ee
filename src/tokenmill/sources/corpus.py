"""The corpus while it is read: which files to fetch next, and the blocks that they gave.

A source without `max_bytes` is read in one wave. One with it is read in several, since only the
files' text can tell how many of them are needed.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import structs

from tokenmill.corpus.batch import ORIGIN, OUTCOME, drop_record, rows_dropped_as
from tokenmill.corpus.blocks import AccountedBlock, Block
from tokenmill.corpus.job import group_by_content
from tokenmill.corpus.ledger import DropRecord, Ledger
from tokenmill.corpus.store import Store
from tokenmill.dataset.manifest import StepRecord
from tokenmill.display import counted, quoted
from tokenmill.errors import InputError
from tokenmill.sources import filenames
from tokenmill.sources.formats.html import NOT_A_PAGE, PAGE_TOO_LARGE, UNREADABLE_PAGE
from tokenmill.sources.formats.reader import FilePart
from tokenmill.sources.listing import Listing, SourceFile, require_no_doubt
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.raw import RawFile
from tokenmill.steps.quality import OTHER_LANGUAGE
from tokenmill.steps.running import step_records

JOB_BYTES = 8 << 20
# The flow holds a round's results together, each with its examples of what was dropped.
_MAX_IN_A_ROUND = 1 << 14
_MARGIN = 0.9
_MAX_GROWTH = 4  # A wave reads at most this many times what those before it have read.
_MIN_MISJUDGED = 3


class SourceBlock(NamedTuple):
    block: Block
    first_file: int  # The block's file numbers count from this one.
    split: str | None  # None stands for train, less the holdout.


class Piece(NamedTuple):
    """What one job reads: some small files, a large one or a part of it, from some record on."""

    first_file: int
    files: list[RawFile]
    part: FilePart | None = None
    skipped: int = 0

    @property
    def size(self) -> int:
        return self.part.size if self.part else sum(file.blob.size for file in self.files)


class ReadBlock(NamedTuple):
    """A block that the source's steps have yet to see."""

    piece: Piece
    read: AccountedBlock


@dataclass
class SourceCursor:
    """How far the files of one source and split have come: fetched, read, and through the steps."""

    listing: Listing
    split: str | None
    waiting: list[SourceFile]
    budget: int | None  # What is left of max_bytes.
    files: list[RawFile] = field(default_factory=list)
    unread: list[Piece] = field(default_factory=list)
    unfiltered: list[ReadBlock] = field(default_factory=list)
    blocks: list[SourceBlock] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    notes: dict[int, ReadingNotes] = field(default_factory=dict)  # By each piece's first file.
    reached_max_bytes: bool = False
    _raw_read: int = 0
    _bytes_read: int = 0
    _bytes_kept: int = 0
    _expansion: float | None = None  # The most text that a raw byte has given.

    def next_files(self) -> list[SourceFile]:
        """Returns the files that are likely to be needed, and at least the next one."""
        if self.budget is None:
            return self.listing.described(self.waiting)
        files, wanted, total = list[SourceFile](), self._raw_bytes_wanted(self.waiting[0].name), 0.0
        while len(files) < len(self.waiting) and not (total >= wanted and self._may_stop(files)):
            if not self.waiting[at := len(files)].identity:
                # Ask about as many as seem to be needed, but no more than it has already.
                likely = int((wanted - total) * at / max(1, total))
                ahead = slice(at, at + max(1, min(likely, at)))
                self.waiting[ahead] = self.listing.described(self.waiting[ahead])
            files.append(file := self.waiting[at])
            total += wanted if file.info.size is None else file.info.size
        return files

    def _may_stop(self, files: list[SourceFile]) -> bool:
        """A wave must not end inside a job's group of small files, or each would group anew."""
        size = files[-1].info.size
        return size is None or 2 * size > JOB_BYTES or _is_stop(len(self.files) + len(files))

    def _raw_bytes_wanted(self, name: str) -> float:
        """Estimates how much more must be read for max_bytes, and errs towards too little.

        It does not depend on the workers, so that a later build finds every job in the cache.
        """
        assert self.budget is not None
        if self._expansion is None:
            return max(1, self.budget / _first_expansion_guess(name))
        kept = self._expansion * (self._bytes_kept + 1) / (self._bytes_read + 1)
        # A file of which the steps keep nothing says little of the others.
        limit = self.budget / max(1, self._expansion) + _MAX_GROWTH * self._raw_read
        return max(1, _MARGIN * min(self.budget / (kept or 1e-9), limit))

    def add_files(self, files: list[RawFile]) -> None:
        """Groups fetched files into pieces, in a way that no step and no wave can change."""

        def ends_a_group(number: int) -> bool:
            is_stop = self.budget is not None and _is_stop(len(self.files) + number + 1)
            return is_stop or filenames.is_web_archive(files[number].name)

        for group in group_by_content([file.blob for file in files], JOB_BYTES, ends_a_group):
            self.unread.append(Piece(len(self.files) + group.start, files[group]))
        self.files += files
        self.waiting = self.waiting[len(files) :]

    def next_pieces(self) -> list[Piece]:
        if self.budget is None or not self.unread:
            return self.unread[:_MAX_IN_A_ROUND]
        totals = list(itertools.accumulate(piece.size for piece in self.unread))
        wanted = self._raw_bytes_wanted(self.unread[0].files[0].name)
        return self.unread[: bisect.bisect_left(totals, wanted) + 1]

    def text_wanted(self) -> int | None:
        """Estimates how much text must be read for the steps to leave what max_bytes allows."""
        if self.budget is None:
            return None
        estimate = self.budget * (self._bytes_read + 1) // (self._bytes_kept + 1)
        # Reading on from a record costs parsing up to it, so each round must get well further.
        return max(self.budget, min(estimate, 4 * self._bytes_read), self._bytes_read // 8)

    def add_read(
        self, blocks: list[AccountedBlock], notes: ReadingNotes, is_complete: bool
    ) -> None:
        """Takes what the first unread piece has given."""
        piece = self.unread.pop(0)
        self.unfiltered += [ReadBlock(piece, block) for block in blocks]
        self.notes.setdefault(piece.first_file, ReadingNotes()).update(notes)
        if not is_complete:
            rows = sum(found.block.rows for found in blocks)
            self.unread.insert(0, piece._replace(skipped=piece.skipped + rows))
        expansion = sum(found.block.size for found in blocks) / (1 + piece.size)
        self._raw_read += piece.size * is_complete
        self._expansion = max(self._expansion or 0, expansion)

    def next_blocks(self) -> list[ReadBlock]:
        if (wanted := self.text_wanted()) is None:
            return self.unfiltered[:_MAX_IN_A_ROUND]
        totals = itertools.accumulate(found.read.block.size for found in self.unfiltered)
        return self.unfiltered[: bisect.bisect_left(list(totals), wanted) + 1]

    def add_filtered(self, read: ReadBlock, block: Block, ledger: Ledger) -> None:
        """Takes what the steps have left of a block."""
        self.blocks.append(SourceBlock(block, read.piece.first_file, self.split))
        self.ledger.merge(ledger, read.piece.first_file)
        self._bytes_read += read.read.block.size
        self._bytes_kept += block.size
        if self.budget is not None:
            self.budget -= block.size

    def stop_at(self, last_file: int) -> None:
        """Forgets all that lies past the file in which max_bytes ends."""
        self.waiting, self.unread, self.unfiltered, self.reached_max_bytes = [], [], [], True
        self.files = self.files[: last_file + 1]
        self.notes = {first: notes for first, notes in self.notes.items() if first <= last_file}


def _first_expansion_guess(name: str) -> float:
    """Returns the most text that a raw byte is likely to give. A page is mostly markup."""
    if filenames.holds_pages(name):
        return 0.25
    return 4 if filenames.is_web_archive(name) else 32


def _is_stop(count: int) -> bool:
    """Holds for every count up to 16, and then for eight in each doubling."""
    return count % (1 << max(0, count.bit_length() - 4)) == 0


@dataclass
class ExtractedSource:
    """All that has been read of one source."""

    listing: Listing
    files: list[RawFile] = field(default_factory=list)
    blocks: list[SourceBlock] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    notes: ReadingNotes = field(default_factory=ReadingNotes)
    reached_max_bytes: bool = False

    @property
    def name(self) -> str:
        return self.listing.source.label

    @property
    def documents(self) -> int:
        return sum(part.block.documents for part in self.blocks)

    @property
    def records_read(self) -> int:
        return self.documents + sum(self.ledger.dropped.values())

    @property
    def text_bytes_read(self) -> int:
        return sum(part.block.size for part in self.blocks)

    def funnel(self) -> list[StepRecord]:
        """Says what the steps have done in extract."""
        steps = self.listing.steps.in_extract
        return step_records(steps, self.ledger, self.documents, self.text_bytes_read)

    def names_by_first_file(self) -> dict[int, list[str]]:
        """Returns the names of the files that the blocks with each `first_file` may number."""
        firsts = sorted({block.first_file for block in self.blocks})
        spans = itertools.pairwise([*firsts, len(self.files)])
        return {start: [file.name for file in self.files[start:stop]] for start, stop in spans}

    def dropped_records(self, store: Store, reason: str) -> Iterator[DropRecord]:
        """Yields every record that reading or a step has dropped for this reason."""
        for block, first_file, _ in self.blocks if reason in self.ledger.dropped else ():
            if block.documents < block.rows:
                batch = block.read(store, *ORIGIN.names, *OUTCOME.names)
                for row in rows_dropped_as(batch, reason).tolist():
                    drop = drop_record(batch, row)
                    yield structs.replace(drop, file=first_file + drop.file)

    def require_most_pages(self, tolerated: Callable[[int], int]) -> None:
        """Refuses a crawl that lost most of its pages, unless max_bad_records allows as many.

        Every crawl has a few such pages, so they are not bad records one by one.
        """
        dropped, source = self.ledger.dropped, f"Source {quoted(self.name)}"
        pages = self.records_read - dropped.get(NOT_A_PAGE, 0)
        if self.records_read and not pages:
            raise InputError(
                f"{source} has no page among its {counted(self.records_read, 'record')}, only "
                "requests, errors, redirects or other kinds of file. Correct its path."
            )
        losses = {why: dropped[why] for why in (UNREADABLE_PAGE, PAGE_TOO_LARGE) if why in dropped}
        lost = sum(losses.values())
        if lost and self.listing.is_evaluation:
            remedy = "No evaluation record may be skipped, so leave those out of its path."
        elif 2 * lost > pages and lost > tolerated(pages):
            remedy = f"To build without them, set max_bad_records to {lost} or more."
        else:
            return
        first = next(drop for drop in self.ledger.examples if drop.reason in losses)
        reasons = ", ".join(f"{count:,} {why}" for why, count in losses.items())
        raise InputError(
            f"{source} loses {lost:,} of {counted(pages, 'page')} ({reasons}). The first is record "
            f"{first.record:,} of {self.files[first.file].name}. {remedy}"
        )

    def require_suitable_rules(self) -> None:
        """Refuses a step that drops more for their language than it keeps."""
        for step in self.funnel():
            lost = self.ledger.counted.get(f"{step.name}:{OTHER_LANGUAGE}", 0)
            if lost >= _MIN_MISJUDGED and lost > step.documents_after:
                raise InputError(
                    f"Source {quoted(self.name)} keeps {step.documents_after:,} of "
                    f"{step.documents_before:,} documents in the step {step.name}, whose rules are "
                    f"made for English. {lost:,} of the others seem to be in another language. "
                    "Give the step a config, limits or stop_words that suit it, or put a language "
                    "step first to drop such documents on purpose."
                )


def describe_accounts(
    sources: Sequence[ExtractedSource], fates: Sequence[Mapping[str, int]] = ()
) -> str:
    """Says where the records went, as in "7 records read, 2 empty, 5 in train".

    `fates` counts the records by what became of them. By default, it has the drops of extract.
    """
    read = counted(sum(source.records_read for source in sources), "record") + " read"
    if any(source.reached_max_bytes for source in sources):
        read += " within max_bytes"
    totals: Counter[str] = Counter()
    for counts in fates or [source.ledger.dropped for source in sources]:
        totals.update(counts)
    return ", ".join([read, *(f"{count:,} {what}" for what, count in totals.items() if count)])


class Corpus:
    def __init__(self, listings: list[Listing]) -> None:
        require_no_doubt(listings)
        self.listings = listings
        self._cursors = []
        for listing in listings:
            for split in dict.fromkeys(file.split for file in listing.files):
                files = [file for file in listing.files if file.split == split]
                self._cursors.append(SourceCursor(listing, split, files, listing.source.max_bytes))

    def unfinished(self) -> list[SourceCursor]:
        """Returns the cursors that have files left for the next wave."""
        return [cursor for cursor in self._cursors if cursor.waiting]

    def unfiltered(self, listing: Listing) -> list[Block]:
        """Returns the blocks of a source that its steps have yet to see."""
        cursors = (cursor for cursor in self._cursors if cursor.listing is listing)
        return [found.read.block for cursor in cursors for found in cursor.unfiltered]

    def sources(self, evaluation: bool = False) -> list[ExtractedSource]:
        """Returns the sources of the dataset, or else the evaluation sources."""
        listings = [listing for listing in self.listings if listing.is_evaluation == evaluation]
        return list(map(self._extracted, listings))

    def _extracted(self, listing: Listing) -> ExtractedSource:
        source = ExtractedSource(listing)
        for cursor in (cursor for cursor in self._cursors if cursor.listing is listing):
            first = len(source.files)
            source.files += cursor.files
            source.blocks += [b._replace(first_file=first + b.first_file) for b in cursor.blocks]
            source.ledger.merge(cursor.ledger, first)
            for first_file, notes in cursor.notes.items():
                source.notes.merge(notes, first + first_file)
            source.reached_max_bytes |= cursor.reached_max_bytes
        return source

    def require_no_doubt(self, tolerated: Callable[[int], int]) -> None:
        """Refuses what only all of a source's files can show, once they have been read."""
        for source in (*self.sources(), *self.sources(evaluation=True)):
            source.notes.require_no_doubt(source.listing.source, not source.listing.is_evaluation)
            source.require_most_pages(tolerated)
            source.require_suitable_rules()
            if source.listing.is_evaluation and not source.documents:
                raise InputError(
                    f"The evaluation source {quoted(source.name)} has no documents: "
                    f"{describe_accounts([source])}. Check it."
                )
