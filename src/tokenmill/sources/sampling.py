"""Draws a sample of a source's documents from the starts of files that are evenly spaced."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple

import numpy as np

from tokenmill import storage
from tokenmill.documents.batch import DocumentBatch
from tokenmill.documents.ledger import BAD, Ledger
from tokenmill.readers import READERS
from tokenmill.readers.stream import ByteStream
from tokenmill.sources.listing import Listing, SourceFile, login_of
from tokenmill.sources.notes import ReadingNotes
from tokenmill.sources.reading import DocumentReader, FileDocuments, describe_bad_record
from tokenmill.storage import urls

_MOST_LARGE_FILES = 12
_SMALL_FILE_BYTES = 64 << 10
_LEAST_TEXT_BYTES = 256 << 10  # With less, the bytes read ahead would spoil the estimate.
_MOST_TEXT_BYTES = 64 << 20
_PIECE_BYTES = 16 << 10


class WeightedBatch(NamedTuple):
    batch: DocumentBatch
    weight: float | None  # Each of its bytes stands for this many in the source, if that is known.


class SourceSample(NamedTuple):
    files: int
    batches: list[WeightedBatch]
    ledger: Ledger  # This has the drops of reading.
    warnings: list[str]


def sample_files(listing: Listing, documents: int, fields: Sequence[str]) -> SourceSample:
    sizes = [file.info.size for file in listing.files]
    are_small = 2 * sum(size is not None and size < _SMALL_FILE_BYTES for size in sizes) > len(
        sizes
    )
    count = min(len(sizes), documents, documents if are_small else _MOST_LARGE_FILES)
    numbers = ((2 * np.arange(count) + 1) * len(sizes) // (2 * count)).tolist()
    sample, notes, left = SourceSample(count, [], Ledger(), []), ReadingNotes(), documents
    reader = DocumentReader(listing.document_settings(), listing.unpacks_archives(), notes, fields)
    scale = None
    if None not in sizes:
        scale = sum(filter(None, sizes)) / max(1, sum(sizes[number] or 0 for number in numbers))
    for done, number in enumerate(numbers):
        wanted = -(-left // (count - done))
        file = listing.files[number]
        batches, share = _read_start(listing, reader, number, wanted)
        for batch in batches:
            batch.enter_into(sample.ledger)
            bad = (drop for drop in batch.drops_in_order() if drop.reason == BAD)
            if not sample.warnings and (first := next(bad, None)):
                cause = describe_bad_record(listing.source.label, file.name, file.info.url, first)
                sample.warnings.append(f"Bad records count against max_bad_records. {cause}")
        chosen = _evenly_spaced(batches, wanted)
        read, taken = (sum(batch.text_bytes for batch in found) for found in (batches, chosen))
        weight = scale and share and scale * read / max(1, taken) / share
        sample.batches.extend(WeightedBatch(batch, weight) for batch in chosen if len(batch))
        left -= sum(map(len, chosen))
    names = [file.name for file in listing.files]
    sample.warnings.extend(notes.describe(listing.source, names.__getitem__, True))
    return sample


def _read_start(
    listing: Listing, reader: DocumentReader, number: int, wanted: int
) -> tuple[list[DocumentBatch], float | None]:
    """Returns a file's first batches, and the share of the file that they are."""
    file, batches, records = listing.files[number], list[DocumentBatch](), None
    with opened(listing, file) as (stream, bytes_read):
        # Given a small size, the reader unpacks nothing ahead.
        parts = reader.read(stream, file.name, file.info.url, 1, number)

        def noting_count(part: FileDocuments) -> FileDocuments:
            nonlocal records
            records = None if part.member else READERS[part.spec.format].count_records(stream)
            return part

        with closing(parts):
            size = count = 0
            for batch in reader.documents(map(noting_count, parts), merge=False):
                batches.append(batch)
                size, count = size + batch.text_bytes, count + len(batch)
                if (count >= wanted and size >= _LEAST_TEXT_BYTES) or size > _MOST_TEXT_BYTES:
                    if records:
                        return batches, sum(len(b) + len(b.drops) for b in batches) / records
                    return batches, file.info.size and bytes_read() / file.info.size
    return batches, 1.0


def _evenly_spaced(batches: list[DocumentBatch], wanted: int) -> list[DocumentBatch]:
    starts = np.cumsum([0, *map(len, batches)])
    count = min(wanted, starts[-1])
    is_chosen = np.zeros(starts[-1], bool)
    is_chosen[np.arange(count) * starts[-1] // max(1, count)] = True
    return [
        batch.filter(is_chosen[start : start + len(batch)]).replace(drops=(), notices=())
        for batch, start in zip(batches, starts, strict=False)
    ]


@contextmanager
def opened(listing: Listing, file: SourceFile) -> Iterator[tuple[ByteStream, Callable[[], int]]]:
    """Gives a file that has not been fetched as a stream, and a way to ask how much was read."""
    given = 0

    def pieces() -> Iterator[bytes]:
        nonlocal given
        for chunk in storage.stream(file.info, login_of(listing.source)):
            for start in range(0, len(chunk), _PIECE_BYTES):
                piece = chunk[start : start + _PIECE_BYTES]
                given += len(piece)
                yield piece

    if urls.is_local(file.info.url) and os.access(file.info.url, os.R_OK):
        with open(file.info.url, "rb") as content:
            yield ByteStream(pieces(), content), lambda: given
    else:
        yield ByteStream(pieces()), lambda: given
