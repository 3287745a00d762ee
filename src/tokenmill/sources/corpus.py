"""The corpus while it is read: which files to fetch next, and the blocks that they gave.

A source without `max_bytes` is read in one wave. One with it is read a few files at a time, since
only their text can tell how many of them are needed.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct

from tokenmill.cleaning.rules import OTHER_LANGUAGE
from tokenmill.cleaning.running import step_records
from tokenmill.display import counted, quoted
from tokenmill.documents.ledger import Ledger
from tokenmill.errors import InputError
from tokenmill.readers.html import NOT_A_PAGE, PAGE_TOO_LARGE, UNREADABLE_PAGE
from tokenmill.sources.listing import Listing, SourceFile, require_no_doubt
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.raw import RawFile
from tokenmill.store.blocks import Block
from tokenmill.store.store import Blob

_FIRST_EXPANSION_GUESS = 32  # Until some text has been read, a raw byte may give this many.
_LEAST_MISJUDGED = 3


class ExtractResult(Struct, frozen=True):
    """The blocks that some raw files gave, and the ledger of their other records."""

    blocks: list[Block]
    files_reached: int
    reached_max_bytes: bool
    ledger: Ledger
    notes: ReadingNotes
    rejects: list[Blob]  # Each holds a list of the `DropRecord`s of bad records.

    @property
    def text_bytes(self) -> int:
        return sum(block.size for block in self.blocks)

    @classmethod
    def of_parts(cls, parts: Sequence["ExtractResult"]) -> "ExtractResult":
        """Returns what reading a file in one piece would give, from the results of its parts."""
        whole = cls([], 1, False, Ledger(), deepcopy(parts[0].notes), [])
        for part in parts:
            whole.blocks.extend(part.blocks)
            whole.rejects.extend(part.rejects)
            whole.ledger.merge(part.ledger)
            whole.notes.warnings.update(part.notes.warnings)
        return whole


class ExtractedFiles(NamedTuple):
    files: list[RawFile]
    result: ExtractResult


@dataclass
class SourceCursor:
    """How far we have read the files of one source that go to one split."""

    listing: Listing
    split: str | None
    waiting: list[SourceFile]
    budget: int | None  # This much is left of max_bytes.
    done: list[ExtractedFiles] = field(default_factory=list)

    def next_files(self) -> list[SourceFile]:
        """Returns the files that are surely needed, or at least the next one."""
        if self.budget is None:
            return self.waiting
        expansions = [
            2 * result.text_bytes / (1 + sum(file.blob.size for file in files))
            for files, result in self.done
        ]
        raw_bytes = self.budget / max(1, max(expansions, default=_FIRST_EXPANSION_GUESS))
        for count, file in enumerate(self.waiting):
            raw_bytes -= self.budget if file.info.size is None else file.info.size
            if raw_bytes < 0:
                return self.waiting[: max(1, count)]
        return self.waiting

    def advance(self, wave: list[ExtractedFiles]) -> None:
        """Takes a wave's results. Each job had the whole budget, so one that overran is redone."""
        for number, (files, result) in enumerate(wave):
            if self.budget is not None:
                if number > 0 and (result.reached_max_bytes or result.text_bytes >= self.budget):
                    return
                self.budget -= result.text_bytes
            self.done.append(ExtractedFiles(files[: result.files_reached], result))
            if result.reached_max_bytes:
                self.waiting = []
                return
            self.waiting = self.waiting[len(files) :]


class CorpusBlock(Struct, frozen=True):
    """A block, and where it stands in the corpus."""

    block: Block
    source: int
    first_file: int  # The block's file numbers count from this one among its source's files.
    split: str | None  # None stands for train, less the holdout.


@dataclass
class ExtractedSource:
    """All that has been read of one source."""

    listing: Listing
    files: list[RawFile] = field(default_factory=list)
    blocks: list[CorpusBlock] = field(default_factory=list)
    ledger: Ledger = field(default_factory=Ledger)
    notes: ReadingNotes = field(default_factory=ReadingNotes)
    rejects: list[tuple[int, Blob]] = field(default_factory=list)  # Each has its first file.
    reached_max_bytes: bool = False

    @property
    def name(self) -> str:
        return self.listing.source.label

    @property
    def documents(self) -> int:
        return sum(part.block.count for part in self.blocks)

    @property
    def records_read(self) -> int:
        return self.documents + sum(self.ledger.dropped.values())

    @property
    def text_bytes_read(self) -> int:
        return sum(part.block.size for part in self.blocks)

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
        for step in step_records(self.listing.steps, self.ledger, self.documents, 0):
            lost = self.ledger.counted.get(f"{step.name}:{OTHER_LANGUAGE}", 0)
            if lost >= _LEAST_MISJUDGED and lost > step.documents_after:
                raise InputError(
                    f"Source {quoted(self.name)} keeps {step.documents_after:,} of "
                    f"{step.documents_before:,} documents in the step {step.name}, whose rules are "
                    f"made for English. {lost:,} of the others seem to be in another language. "
                    "Give the step limits or stop_words that suit it, or put a language step "
                    "first to drop such documents on purpose."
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

    def sources(self, evaluation: bool = False) -> list[ExtractedSource]:
        """Returns the sources of the dataset, or else the evaluation sources."""
        listings = [listing for listing in self.listings if listing.is_evaluation == evaluation]
        return [self._extracted(listing, number) for number, listing in enumerate(listings)]

    def require_no_doubt(self, tolerated: Callable[[int], int]) -> None:
        """Refuses what only all of a source's files can show, once they have been read."""
        for source in (*self.sources(), *self.sources(evaluation=True)):
            source.notes.require_no_doubt(source.listing.source, not source.listing.is_evaluation)
            source.require_most_pages(tolerated)
            source.require_suitable_rules()

    def _extracted(self, listing: Listing, number: int) -> ExtractedSource:
        source = ExtractedSource(listing)
        for cursor in (cursor for cursor in self._cursors if cursor.listing is listing):
            for files, result in cursor.done:
                first = len(source.files)
                source.files += files
                source.blocks += [
                    CorpusBlock(b, number, first, cursor.split) for b in result.blocks
                ]
                source.ledger.merge(result.ledger, first)
                source.notes.merge(result.notes, first)
                source.rejects += [(first, blob) for blob in result.rejects]
                source.reached_max_bytes |= result.reached_max_bytes
        return source
