"""The accounts of a source: every record that was dropped, and why."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
from msgspec import Struct

from tokenmill.display import quoted

BAD = "bad"  # A record that cannot be read or encoded.
UNREAD = "unread"  # A chat with fields that would not be read. No build may skip it.
JOINED = "joined"  # A row that lives on inside a document, and so is no example of a loss.
NOTHING_TO_TRAIN_ON = "nothing_to_train_on"  # A chat without a reply.
EXAMPLES_PER_REASON = 3
EXCERPT_BYTES = 240


class Drop(NamedTuple):
    """What becomes of a record. Only `reason` and `problem` are published, so `why` may change."""

    reason: str
    why: str = ""
    problem: str = ""  # What is wrong with a bad record, such as invalid_json.


def bad(problem: str, why: str) -> Drop:
    return Drop(BAD, why, problem)


def missing_field(name: str, present: str, remedy: str = "Correct its name") -> Drop:
    return bad("missing_field", f"no field {quoted(name)} (it has {present}). {remedy}.")


class KeptDuplicate(Struct, frozen=True):
    """Where the document lies that a duplicate copies. Its source and file are numbers."""

    source: int
    file: int
    member: str | None
    record: int
    excerpt: str = ""


class DropRecord(Struct, frozen=True, gc=False, kw_only=True):
    """A record that was dropped, whichever reader, step or tokenizer dropped it."""

    reason: str
    file: int  # The file's number among those that the ledger covers.
    member: str | None  # The name inside an archive.
    record: int
    unit: str = "record"  # What `record` counts, such as lines or rows.
    why: str = ""
    problem: str = ""
    excerpt: str = ""
    length: int | None = None  # The bytes from the excerpt's start to the text's end.
    evaluation_file: int | None = None  # The evaluation file that it overlaps.
    copy_of: KeptDuplicate | None = None


class StepTally(Struct):
    """What one step did to a source's documents."""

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

    def blobs(self) -> list[Any]:
        return []

    def count_drops(self, reason: str, count: int = 1) -> None:
        _add_counts(self.dropped, {reason: count})

    def notice(self, what: str, count: int = 1) -> None:
        _add_counts(self.counted, {what: count})

    def wants_example(self, reason: str, evaluation_file: int | None = None) -> bool:
        kind = reason, evaluation_file
        found = sum((drop.reason, drop.evaluation_file) == kind for drop in self.examples)
        return found < EXAMPLES_PER_REASON

    def merge(self, other: "Ledger", first_file: int = 0) -> None:
        """Adds the accounts of a later part of the source, whose files start at `first_file`."""
        _add_counts(self.dropped, other.dropped)
        _add_counts(self.counted, other.counted)
        for step, more in other.steps.items():
            tally = self.steps.setdefault(step, StepTally())
            tally.dropped += more.dropped
            tally.changed += more.changed
            tally.lost_bytes += more.lost_bytes
        kept = Counter((drop.reason, drop.evaluation_file) for drop in self.examples)
        for drop in other.examples:
            if kept[kind := (drop.reason, drop.evaluation_file)] < EXAMPLES_PER_REASON:
                kept[kind] += 1
                self.examples.append(msgspec.structs.replace(drop, file=first_file + drop.file))


def _add_counts(totals: dict[str, int], counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        if count:
            totals[name] = totals.get(name, 0) + count


def excerpt_of(text: pa.Buffer, start: int = 0) -> str:
    return str(text[start : start + EXCERPT_BYTES].to_pybytes().decode(errors="ignore"))
