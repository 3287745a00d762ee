"""Finds the documents in a training run's batch, with the loader that the run has."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from tokenmill.dataset.loader import Loader, Mixture, Split
from tokenmill.dataset.loader.interleave import recipe_source
from tokenmill.dataset.loader.loader import spans_of
from tokenmill.dataset.loader.packing import LongChats
from tokenmill.errors import UsageError
from tokenmill.web.explorer.table import VersionTable, key_of
from tokenmill.web.figures import decode_tokens

_EXCERPT_TOKENS = 48


@dataclass(frozen=True)
class RunSettings:
    """The arguments of the run's loader."""

    seq_len: int = 2048
    global_batch_size: int = 16
    seed: int = 0
    packing: Literal["yes", "no"] | None = None
    long_chats: LongChats | None = None


class RowPiece(NamedTuple):
    """The part of a document that lies in a row."""

    key: int
    source: str
    document: int
    first_token: int  # Counted from the document's start.
    tokens: int
    excerpt: str


def loader_for(table: VersionTable, run: RunSettings) -> Loader:
    is_mixed = "mixture" in table.manifest.recipe
    files = table.documents.files
    source = Mixture(recipe_source(files)) if is_mixed else Split(table.streams["train"])
    packing = run.packing and run.packing == "yes"
    return source.loader(
        run.seq_len,
        run.global_batch_size,
        seed=run.seed,
        packing=packing,
        long_chats=run.long_chats,
    )


def samples_at(table: VersionTable, loader: Loader, step: int) -> range:
    size, total = loader.global_batch_size, loader.samples_per_epoch
    samples = range(step * size, (step + 1) * size)
    if "mixture" not in table.manifest.recipe:
        return samples
    if samples.start >= total:
        raise UsageError(
            f"The mixture's last step is {(total - 1) // size:,}. Ask for an earlier one."
        )
    return samples[: total - samples.start]


def pieces_of(
    table: VersionTable, loader: Loader, sample: int, wanted: slice
) -> tuple[int, list[RowPiece]]:
    """Counts the documents in a sample, and returns some of them."""
    spans = [
        (stream, start, stop, range(stream.document_at(start), stream.document_at(stop - 1) + 1))
        for stream, start, stop, _ in spans_of(loader, sample)
    ]
    every = ((*span[:3], document) for span in spans for document in span[3])

    def pieces() -> Iterator[RowPiece]:
        for stream, start, stop, document in itertools.islice(every, wanted.start, wanted.stop):
            at = bisect.bisect_right(stream.document_starts, document) - 1
            number = table.file_of_shard[stream.split, stream.shards[at]]
            file, place = table.files[number], document - stream.document_starts[at]
            begins, ends = stream.document_span(document)
            first, last = max(start, begins), min(stop, ends)
            ids = stream.tokens(first, min(last, first + _EXCERPT_TOKENS)).tolist()
            text = "".join(own.text for own in decode_tokens(stream.files.tokenizer, ids))
            yield RowPiece(
                key=key_of(number, place),
                source=file.source,
                document=file.first_document + place,
                first_token=first - begins,
                tokens=last - first,
                excerpt=" ".join(text.split()) + "…" * (last - first > _EXCERPT_TOKENS),
            )

    return sum(len(span[3]) for span in spans), list(pieces())
