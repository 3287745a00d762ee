"""The accounts of a source: every record that was dropped, and why."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

BAD = "bad"  # This is the reason for a record that cannot be read or encoded.
JOINED = "joined"  # Such a row lives on inside a document, so it is no example of a loss.
NOTHING_TO_TRAIN_ON = "nothing_to_train_on"  # This is a chat without a reply.
EXAMPLES_PER_REASON = 3
EXCERPT_BYTES = 240


class KeptCopy(Struct, frozen=True):
    """Where the document lies that a duplicate copies. Its source and file are numbers."""

    source: int
    file: int
    member: str | None
    record: int
    excerpt: str = ""


class DropRecord(Struct, frozen=True, gc=False, omit_defaults=True):
    """A record that was dropped, whichever reader, step, selector or tokenizer dropped it."""

    reason: str
    file: int  # This is the file's number among those that the ledger covers.
    member: str | None  # This is the name inside an archive.
    record: int
    unit: str = "record"  # This says what `record` counts, such as lines or rows.
    cause: str = ""  # For a bad record, this says what is wrong and what to do.
    detail: str = ""  # An error adds this. Unlike the cause, it is not part of a version.
    excerpt: str = ""
    evaluation_file: int | None = None  # This is the evaluation file that it overlaps.
    # The report shows these three, which are not part of a version either.
    length: int | None = None  # This counts the bytes from the excerpt's start to the text's end.
    failed_test: str = ""
    copy_of: KeptCopy | None = None


class StepTally(Struct):
    """What one cleaning step did to a source's documents."""

    dropped: int = 0
    changed: int = 0
    lost_bytes: int = 0


class Ledger(Struct, frozen=True):
    """Counts drops by their reason, and keeps the first few examples of each."""

    dropped: dict[str, int] = {}
    counted: dict[str, int] = {}  # These things were noticed, and dropped nothing.
    examples: list[DropRecord] = []
    steps: dict[int, StepTally] = {}  # The keys are the steps' places in the source's list.

    def add(self, drop: DropRecord) -> None:
        self.count_drops(drop.reason)
        if self.dropped[drop.reason] <= EXAMPLES_PER_REASON and drop.reason != JOINED:
            self.examples.append(drop)

    def count_drops(self, reason: str, count: int = 1) -> None:
        _add_counts(self.dropped, {reason: count})

    def notice(self, what: str, count: int = 1) -> None:
        _add_counts(self.counted, {what: count})

    def tally(self, step: int, more: StepTally) -> None:
        tally = self.steps.setdefault(step, StepTally())
        tally.dropped += more.dropped
        tally.changed += more.changed
        tally.lost_bytes += more.lost_bytes

    def wants_example(self, reason: str, evaluation_file: int | None = None) -> bool:
        kind = reason, evaluation_file
        found = sum((drop.reason, drop.evaluation_file) == kind for drop in self.examples)
        return found < EXAMPLES_PER_REASON

    def merge(self, other: "Ledger", first_file: int = 0) -> None:
        """Adds the accounts of a later part of the source, whose files start at `first_file`."""
        _add_counts(self.dropped, other.dropped)
        _add_counts(self.counted, other.counted)
        for step, tally in other.steps.items():
            self.tally(step, tally)
        for drop in other.examples:
            if self.wants_example(drop.reason, drop.evaluation_file):
                self.examples.append(msgspec.structs.replace(drop, file=first_file + drop.file))


def _add_counts(totals: dict[str, int], counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count:
            totals[name] = totals.get(name, 0) + count
