"""Joins the files that steps and dedup have left into one document for each repository.

It takes four rounds of jobs. The first two move only hashes and sizes: they decide which files make
each document. The last two move the text to the job that writes that document. A document stands
where its first file did, and one that would pass MAX_DOCUMENT_BYTES is divided between files.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from msgspec import Struct
from numpy.typing import NDArray
from pydantic import AfterValidator, BeforeValidator

from tokenmill.corpus.attributes import as_attribute, as_published
from tokenmill.corpus.batch import TEXT, DocumentBatch, column_of, with_columns
from tokenmill.corpus.blocks import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    IDENTITY,
    MEMBERS,
    PARTS,
    Block,
    Rows,
    concat_kept,
    deserialized,
    put_kept_columns,
    read_kept_columns,
    serialized,
    take_kept,
    with_text,
)
from tokenmill.corpus.fields import plain_values
from tokenmill.corpus.job import Job
from tokenmill.corpus.ledger import JOINED, StepTally
from tokenmill.corpus.selection import (
    DROPPED,
    MAX_PARTITIONS,
    BlockChanges,
    CorpusBlock,
    OpenBlock,
    SplitColumn,
    block_groups,
    change_blocks,
    open_blocks,
)
from tokenmill.corpus.store import (
    BlobRange,
    Partitions,
    Store,
    put_partitions,
    put_parts,
    ranges_of,
    read_partition,
)
from tokenmill.corpus.texts import texts_of
from tokenmill.dataset.buckets import value_name
from tokenmill.parallel import prefetch_map
from tokenmill.settings import Section, Text, TextOrEmpty, template_parts
from tokenmill.steps.corpus_step import BlocksJob, Selection
from tokenmill.steps.dedup.duplicates import DocumentNumbers, starts_a_text
from tokenmill.steps.fim import CONTENT, LITERAL, VALUE, packed_part
from tokenmill.steps.redact import Redact, redacted_column
from tokenmill.steps.running import funnel_of
from tokenmill.steps.step import Step

GROUPED = "grouped"  # The first file of a document. Its row gives way to that document's.
MAX_DOCUMENT_BYTES = 16 << 20
JOB_BYTES = 64 << 20
_SAMPLES_IN_A_JOB = 16
_BYTES_OF_A_ROW = 256  # Counted for each file beside its text, so that tiny ones fill a job too.
_LIKE_A_TOKEN = re.compile(r"<\|[^\s|]+\|>|<[a-z]+(?:_[a-z]+)+>")
_ACTIVITY = "Grouping files"

_FILE = np.dtype(
    [("high", "<u8"), ("low", "<u8"), ("file", "<i8"), ("order", "<u8"), ("size", "<i8")]
)
# A document is known by its first file's number.
_PLACE = np.dtype([("file", "<i8"), ("document", "<i8"), ("order", "<u8")])


def _checked(template: str) -> str:
    template_parts(template)
    return template


_Template = Annotated[TextOrEmpty, AfterValidator(_checked)]


class Grouping(Section):
    """Joins the files that steps and dedup have left, wherever they lie."""

    by: Text
    """A field whose value is the same for all files of a document, such as repository."""
    header: _Template | None = None
    """What stands before each file, with fields in braces. Default: a blank line between files."""
    prefix: _Template = ""
    """What stands before the first header, with fields in braces."""
    shuffle: bool = False
    """Put the files of a document in a random order. Default: the order in which they were read."""

    def _parts(self) -> list[tuple[str, str | None]]:
        return [*template_parts(self.prefix), *template_parts(self.header or "")]

    def fields(self) -> list[str]:
        return list(dict.fromkeys([self.by, *(name for _, name in self._parts() if name)]))

    def literals(self) -> list[str]:
        """Returns the text in which a special token's spelling is that token."""
        return [plain for plain, _ in self._parts()]

    def spelled_tokens(self) -> list[str]:
        """Returns what looks like special tokens, which the tokenizer must then have."""
        return list(dict.fromkeys(t for own in self.literals() for t in _LIKE_A_TOKEN.findall(own)))

    def keys(self, store: Store, block: OpenBlock) -> NDArray[np.uint64]:
        """Hashes each row's value into two columns. A row with a null stands alone."""
        encoded = _text_of(
            block.block.read(store, column_of(self.by)).column(0)
        ).dictionary_encode()
        digests = b"".join(
            map(xxhash.xxh3_128_digest, encoded.dictionary.cast("large_binary").to_pylist())
        )
        keys, is_valid = block.identities.copy(), np.asarray(encoded.is_valid())
        hashes = np.frombuffer(digests, "<u8").reshape(-1, 2)
        keys[is_valid] = hashes[np.asarray(encoded.indices.drop_null())]
        return keys


def _text_of(field: pa.Array) -> pa.Array:
    column = as_published(as_attribute(field))
    if column.type != pa.large_string():
        names = [None if value is None else value_name(value) for value in plain_values(column)]
        column = pa.array(names, pa.large_string())
    return column


class Group(Step):
    """As a step, it only has the fields read. `join_groups` does the rest."""

    name = "group"
    place = "source"

    group: Annotated[
        Grouping | None,
        BeforeValidator(
            lambda value: {"by": value} if isinstance(value, str) else value,
            json_schema_input_type=Grouping | str | None,
        ),
    ] = None
    """After steps and dedup, join the files that have the same value in a field."""

    def reads(self) -> list[str]:
        return list(map(column_of, self.group.fields() if self.group else ()))


class ListFilesJob(BlocksJob[Partitions], frozen=True):
    kind = "list files"
    activity = _ACTIVITY

    grouping: Grouping
    first_file: int
    partitions: int

    def run(self, store: Store) -> Partitions:
        parts, starts = [], DocumentNumbers(self.blocks).starts + self.first_file
        for block in open_blocks(store, self.blocks):
            rows = np.flatnonzero(block.splits != DROPPED)
            parts.append(own := np.empty(len(rows), _FILE))
            own["high"], own["low"] = self.grouping.keys(store, block)[rows].T
            own["high"] += block.splits[rows]  # No document spans two splits.
            own["file"], own["size"] = rows + starts[block.number], block.lengths[rows]
            own["order"] = block.identities[rows, 1] if self.grouping.shuffle else own["file"]
        files = np.concatenate(parts)
        return put_partitions(store, files, files["low"] % self.partitions, self.partitions)


class PlacedFiles(Struct, frozen=True):
    places: Partitions
    samples: list[int]  # A document for about every `sample_bytes`.


class PlaceFilesJob(Job[PlacedFiles], frozen=True):
    stage = "select"
    kind = "place files"
    activity = _ACTIVITY

    files: list[BlobRange]
    group_starts: list[int]
    document_bytes: int
    sample_bytes: int

    def describe(self) -> str:
        return "the files of each document"

    def run(self, store: Store) -> PlacedFiles:
        files = read_partition(store, self.files, _FILE)
        files = files[np.lexsort((files["file"], files["order"], files["low"], files["high"]))]
        ends = np.cumsum(files["size"] + _BYTES_OF_A_ROW)
        before, is_first = np.append(0, ends), starts_a_text(files)
        edges = np.append(np.flatnonzero(is_first), len(files))
        for large in np.flatnonzero(np.diff(before[edges]) > self.document_bytes).tolist():
            at = edges[large]
            while at < edges[large + 1]:
                is_first[at] = True
                at = max(at + 1, ends.searchsorted(before[at] + self.document_bytes, "right"))
        firsts = np.flatnonzero(is_first)
        documents = np.minimum.reduceat(files["file"], firsts)
        places = np.empty(len(files), _PLACE)
        places["file"], places["order"] = files["file"], files["order"]
        places["document"] = documents[np.cumsum(is_first) - 1]
        order = np.argsort(documents)
        totals = np.cumsum(np.diff(before[np.append(firsts, len(files))])[order])
        marks = np.arange(int(files["low"][0]) % self.sample_bytes, totals[-1], self.sample_bytes)
        groups = np.searchsorted(self.group_starts, places["file"], "right") - 1
        return PlacedFiles(
            put_partitions(store, places, groups, len(self.group_starts)),
            documents[order][totals.searchsorted(marks)].tolist(),
        )


class SentFiles(Struct, frozen=True):
    changes: BlockChanges
    parts: list[tuple[int, BlobRange]]  # Each has the number of the job that it is for.


class SendFilesJob(BlocksJob[SentFiles], frozen=True):
    kind = "send files"
    activity = _ACTIVITY

    fields: list[str]
    first_file: int
    places: list[BlobRange]
    job_starts: list[int]  # The first document of each job but the first.

    def run(self, store: Store) -> SentFiles:
        places, parts = read_partition(store, self.places, _PLACE), list[tuple[int, BlobRange]]()
        places = places[np.argsort(places["file"])]
        starts = DocumentNumbers(self.blocks).starts + self.first_file

        def send(block: OpenBlock) -> None:
            own = places[
                slice(*places["file"].searchsorted(starts[block.number : block.number + 2]))
            ]
            rows = own["file"] - starts[block.number]
            files = self._files(store, block, rows, own)
            jobs = np.searchsorted(self.job_starts, own["document"], "right")
            numbers = np.unique(jobs).tolist()
            pieces = [serialized(files.filter(jobs == number)) for number in numbers]
            parts.extend(zip(numbers, put_parts(store, pieces), strict=True))
            is_first = np.isin(np.arange(block.block.rows), rows[own["file"] == own["document"]])
            block.drop(~is_first, JOINED, examples=False)
            block.drop(is_first, GROUPED, examples=False)
            block.ledger.dropped.pop(GROUPED, None)

        with_documents = (n for n, found in enumerate(self.blocks) if found.splits.documents)
        return SentFiles(change_blocks(store, self.blocks, send, with_documents), parts)

    def _files(
        self, store: Store, block: OpenBlock, rows: Rows, places: NDArray[np.void]
    ) -> DocumentBatch:
        found = read_kept_columns(store, block.block).take(rows)
        fields = block.block.read(store, *map(column_of, self.fields)).take(rows)
        columns = {
            "file": pc.add(found["file"], pa.scalar(block.selected.first_file, pa.int32())),
            "split": pa.array(block.splits[rows]),
            TEXT: block.block.read_texts(store, rows),
            **{f"place:{name}": pa.array(places[name]) for name in ("file", "document", "order")},
            **{name: _text_of(fields[name]) for name in fields.column_names},
        }
        return with_columns(found, columns)


class WriteDocumentsJob(Job[list[CorpusBlock]], frozen=True):
    stage = "select"
    kind = "write documents"
    activity = _ACTIVITY

    source: int
    parts: list[BlobRange]
    grouping: Grouping
    redactions: list[Redact]

    def describe(self) -> str:
        return f"documents by {self.grouping.by}"

    def input_bytes(self) -> int:
        return sum(part.stop - part.start for part in self.parts)

    def run(self, store: Store) -> list[CorpusBlock]:
        read = prefetch_map(store.get_range, self.parts, store.io_concurrency)
        files = concat_kept(list(map(deserialized, read)))
        numbers, documents, orders, splits = (
            files[name].to_numpy()
            for name in ("place:file", "place:document", "place:order", "split")
        )
        order = np.lexsort((numbers, orders, documents, splits))
        members = np.split(order, np.flatnonzero(np.diff(documents[order])) + 1)
        blocks = []
        for split, own in itertools.groupby(members, lambda rows: int(splits[rows[0]])):
            for some in _in_blocks(own, files["length"].to_numpy()):
                firsts = np.array([rows[numbers[rows].argmin()] for rows in some])
                block = self._block_of(store, files, some, firsts)
                column = SplitColumn({split: block.rows}, {split: block.size})
                blocks.append(CorpusBlock(block, self.source, 0, None, column))
        return blocks

    def _block_of(self, store: Store, files: pa.Table, members: list[Rows], firsts: Rows) -> Block:
        own = take_kept(files, np.concatenate(members))
        values = {
            name: redacted_column(own[column_of(name)], self.redactions).fill_null("").to_pylist()
            for name in self.grouping.fields()
        }
        edges = np.cumsum([0, *map(len, members)])
        texts, parts = [], []
        for start, stop in itertools.pairwise(edges.tolist()):
            pieces = list(self._pieces(own[TEXT], values, start, stop))
            texts.append("".join(text for text, _ in pieces).encode())
            parts.append([packed_part(len(text), kind) for text, kind in pieces])
        columns = {
            PARTS: pa.array(parts, pa.list_(pa.int32())),
            MEMBERS: pa.ListArray.from_arrays(edges.astype(np.int32), own[IDENTITY]),
        }
        first_files = take_kept(files.drop_columns([TEXT]), firsts)
        return put_kept_columns(
            store, with_text(with_columns(first_files, columns), texts_of(texts))
        )

    def _pieces(
        self, texts: pa.Array, values: dict[str, list[str]], start: int, stop: int
    ) -> Iterator[tuple[str, int]]:
        prefix, header = (
            template_parts(self.grouping.prefix),
            template_parts(self.grouping.header or ""),
        )
        for row in range(start, stop):
            if self.grouping.header is None and row > start:
                yield "\n" if texts[row - 1].as_buffer()[-1] == ord("\n") else "\n\n", LITERAL
            for plain, name in (*prefix, *header) if row == start else header:
                yield plain, LITERAL
                yield values[name][row] if name else "", VALUE
            yield texts[row].as_py().decode(), CONTENT


def _in_blocks(members: Iterator[Rows], lengths: NDArray[np.int32]) -> Iterator[list[Rows]]:
    some, size = list[Rows](), 0
    for rows in members:
        some.append(rows)
        if (size := size + int(lengths[rows].sum())) >= BLOCK_BYTES or len(some) == BLOCK_ROWS:
            yield some
            some, size = [], 0
    yield from [some] if some else []


def join_groups(selection: Selection, source: int) -> None:
    """Puts blocks of joined documents in the place of a source's blocks, if it has `group`."""
    listing, span = selection.sources[source].listing, selection.span_of(source)
    grouping, (files, size) = listing.source.grouping(), selection.left_of(source)
    if not (grouping and files):
        return
    blocks, map_jobs = selection.blocks[span], selection.runner.map
    numbers, groups = DocumentNumbers(blocks), block_groups(blocks, MAX_PARTITIONS)
    starts, count = [numbers.first_in(group) for group in groups], len(groups)
    listed = map_jobs(
        [ListFilesJob(blocks[g], grouping, numbers.first_in(g), count) for g in groups]
    )
    partitions = filter(None, (ranges_of(listed, number) for number in range(count)))
    sample_bytes = JOB_BYTES // _SAMPLES_IN_A_JOB
    placed = map_jobs(
        [PlaceFilesJob(own, starts, MAX_DOCUMENT_BYTES, sample_bytes) for own in partitions]
    )
    samples = sorted(sample for found in placed for sample in found.samples)
    job_starts = sorted(set(samples[_SAMPLES_IN_A_JOB::_SAMPLES_IN_A_JOB]))
    places = [found.places for found in placed]
    jobs = [
        SendFilesJob(blocks[group], grouping.fields(), starts[n], ranges_of(places, n), job_starts)
        for n, group in enumerate(groups)
    ]
    parts: dict[int, list[BlobRange]] = {}
    for group, sent in zip(groups, map_jobs(jobs), strict=True):
        selection.take(span.start + group.start, sent.changes)
        for number, part in sent.parts:
            parts.setdefault(number, []).append(part)
    written = map_jobs(
        [WriteDocumentsJob(source, parts[n], grouping, listing.redactions()) for n in sorted(parts)]
    )
    selection.emptied += selection.blocks[span]
    selection.blocks[span] = [block for own in written for block in own]
    documents, size_now = selection.left_of(source)
    tally = StepTally(files - documents, 0, size - size_now)
    selection.funnels[source] += funnel_of([(Group.name, tally)], documents, size_now)
