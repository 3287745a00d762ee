"""One extract job: some raw files in, and blocks, accounts and bad records out."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from typing import BinaryIO

from msgspec import Struct

from tokenmill import progress, storage
from tokenmill.display import record_location
from tokenmill.errors import InputError
from tokenmill.recipe import Source
from tokenmill.stages import blobs, filenames
from tokenmill.stages.blobs import Blob
from tokenmill.stages.blocks import Block, BlockWriter
from tokenmill.stages.extract.archives import Leaf, Unpacker
from tokenmill.stages.extract.documents import documents
from tokenmill.stages.extract.formats import open_records
from tokenmill.stages.extract.records import Bad, Dropped, Reading, Unreadable
from tokenmill.stages.extract.stream import Stream
from tokenmill.threads import prefetch_map

_REJECTS_IN_A_BLOB = 50_000
EXAMPLES_OF_A_REASON = 3


class Note(Struct, frozen=True):
    """A record that was dropped."""

    reason: str
    file: int
    member: str | None
    record: int
    unit: str
    cause: str = ""


class Extracted(Struct, frozen=True):
    blocks: list[Block]
    files: int  # how many were reached before max_bytes
    full: bool  # whether max_bytes stopped it
    dropped: dict[str, int]
    counted: dict[str, int]
    chosen_fields: list[str]
    examples: list[Note]
    rejects: list[Blob]  # lists of notes

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def records(self) -> int:
        return sum(block.count for block in self.blocks) + sum(self.dropped.values())


class Orders(Struct, frozen=True):
    source: Source
    unpack: bool  # not in a folder of code, whose archives are fixtures
    evaluation: bool  # none of its records may be bad
    budget: int | None  # what is left of max_bytes
    tolerance: int | None  # more bad records than this cannot be published, so the job stops


def too_many_bad(where: str, cause: str, count: int, allowed: object) -> InputError:
    if allowed == 0:
        return InputError(f"{where}: {cause} To skip such records, set max_bad_records.")
    return InputError(
        f"{where}: {cause} That is one of at least {count:,} bad records, "
        f"and max_bad_records is {allowed}."
    )


def leaves_of(stream: Stream, name: str, size: int, orders: Orders) -> Generator[Leaf, None, None]:
    if not size and filenames.promises_binary(name) and orders.unpack:
        raise Unreadable("the file is empty, so it was cut off. Get it again.")
    if orders.unpack or filenames.hint(name) == "code":
        yield from Unpacker(size, orders.source.format == "code").leaves(stream)
    else:
        yield Leaf(None, stream)


def extract_files(store: str, files: list[tuple[str, Blob]], orders: Orders) -> Extracted:
    extraction = _Extraction(store, orders)
    width = min(len(files), storage.io_concurrency(store))
    opened = prefetch_map(lambda file: blobs.open_file(store, file[1]), files, width)
    reached = 0
    for (name, blob), file in zip(files, opened, strict=True):
        with file:
            extraction.read(file, reached, name, blob.size)
        reached += 1
        if extraction.full:
            break
    return extraction.result(reached)


class _Extraction:
    def __init__(self, store: str, orders: Orders) -> None:
        self._store, self._orders = store, orders
        self._reading = Reading(orders.source)
        self._writer = BlockWriter(store)
        self._room = float("inf") if orders.budget is None else orders.budget
        self._dropped: Counter[str] = Counter()
        self._examples: list[Note] = []
        self._rejects: list[Note] = []
        self._reject_blobs: list[Blob] = []
        self.full = False

    def read(self, file: BinaryIO, number: int, name: str, size: int) -> None:
        done, member = 0, None
        try:
            with closing(leaves_of(Stream.of(file), name, size, self._orders)) as leaves:
                for member, stream in leaves:
                    self._writer.start(number, member)
                    _, unit, records = open_records(stream, member or name, self._reading)
                    for record, outcome in documents(records, unit, self._reading):
                        if not isinstance(outcome, bytes):
                            self._drop(outcome, name, Note("", number, member, record, unit))
                            continue
                        self._room -= len(outcome)
                        if self._room >= 0 and self._writer.add(record, outcome):
                            progress.advance(max(0, file.tell() - done))
                            done = max(done, file.tell())
                        if self._room <= 0:
                            self.full = True
                            return
                    member = None
        except Unreadable as error:
            raise InputError(
                f"{record_location(name, member, error.line, 'line')}: {error}"
            ) from None
        finally:
            progress.advance(size - done)

    def _drop(self, why: Bad | Dropped, name: str, at: Note) -> None:
        reason, cause = ("bad", why.cause) if isinstance(why, Bad) else (why.reason, "")
        self._dropped[reason] += 1
        count = self._dropped[reason]
        if not (cause or count <= EXAMPLES_OF_A_REASON):
            return
        note = Note(reason, at.file, at.member, at.record, at.unit or "line", cause)
        if count <= EXAMPLES_OF_A_REASON and reason != "joined":
            self._examples.append(note)
        if cause:
            where, tolerance = (
                record_location(name, at.member, at.record, note.unit),
                self._orders.tolerance,
            )
            if self._orders.evaluation:
                raise InputError(
                    f"{where}: {cause} This is evaluation data, of which no record may be "
                    "skipped, since its copies in train would go unnoticed."
                )
            if tolerance is not None and count > tolerance:
                raise too_many_bad(where, cause, count, tolerance)
            self._rejects.append(note)
            if len(self._rejects) == _REJECTS_IN_A_BLOB:
                self._save_rejects()

    def _save_rejects(self) -> None:
        if self._rejects:
            self._reject_blobs.append(blobs.put_record(self._store, self._rejects))
            self._rejects = []

    def result(self, files: int) -> Extracted:
        self._writer.flush()
        self._save_rejects()
        return Extracted(
            self._writer.blocks,
            files,
            self.full,
            dict(self._dropped),
            dict(self._reading.counted),
            sorted(self._reading.chosen),
            self._examples,
            self._reject_blobs,
        )
