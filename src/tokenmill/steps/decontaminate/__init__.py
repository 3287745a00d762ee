"""Drops or counts the train documents that share a run of words with evaluation data."""

import functools
import unicodedata
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from msgspec import Struct, json
from numpy.typing import NDArray
from pydantic import Field, field_validator

from tokenmill import progress
from tokenmill.corpus.blocks import Block
from tokenmill.corpus.job import Job, group_by_content
from tokenmill.corpus.selection import TRAIN, BlockChanges, CorpusBlock, OpenBlock, change_blocks
from tokenmill.corpus.store import Blob, Store
from tokenmill.corpus.texts import Texts, batches, filter_texts, texts_of
from tokenmill.dataset.manifest import Overlap
from tokenmill.display import counted, quoted
from tokenmill.errors import InputError
from tokenmill.settings import Positive, Section
from tokenmill.steps.corpus_step import ChangeJob, Selection
from tokenmill.steps.length import LengthLimits
from tokenmill.steps.listed import check_attributes
from tokenmill.steps.step import CorpusStep
from tokenmill.tokenizer.chat import searchable_text

if TYPE_CHECKING:
    from tokenmill.sources.corpus import ExtractedSource
    from tokenmill.sources.settings import EvaluationSources, Source
    from tokenmill.steps.decontaminate.ngrams import NgramIndex

DEFAULT_MIN_WORDS = 6
_JOB_BYTES = 32 << 20  # Counts the compressed blocks.
_BATCH_BYTES = 1 << 20
_SHORTEST_QUESTION = 3  # Counts words.


class Decontaminate(Section):
    """Finds train documents that share a run of words with evaluation data."""

    sources: "EvaluationSources"
    """The evaluation files, given like any other source."""
    words: Annotated[Positive, Field(le=256)] = 13
    """How many words in a row make a match, ignoring case and punctuation."""
    min_words: Positive | None = None
    """A record with fewer than `words` words is looked for whole, if it has this many. Default: 6,
    and a shorter question stops the build."""
    action: Literal["drop", "count"] = "drop"
    """Whether to drop such documents or only to count them."""

    @field_validator("sources")
    @classmethod
    def _in_no_split(cls, sources: "list[Source]") -> "list[Source]":
        if any(source.split for source in sources):
            raise ValueError(
                "an evaluation source is not published, so it takes no split. Remove that key, "
                "or use hub.split to choose an upstream split"
            )
        for source in sources:
            steps = source.listed_steps()
            is_divided = source.buckets_step().buckets or source.grouping() or source.reference
            if is_divided or any(isinstance(step, CorpusStep) for step in steps):
                raise ValueError(
                    "an evaluation source is used whole. Remove its `top` or `buckets`, and any "
                    "`group` or `reference`"
                )
            check_attributes(source.label, [*source.keyed_steps(), *steps])
        return sources


class DecontaminateStep(CorpusStep):
    name = "decontaminate"

    decontaminate: Decontaminate | None = None
    """Drop or count train documents that overlap evaluation data."""

    def settings(self) -> dict[str, Any]:
        if self.decontaminate is None:
            return {"decontaminate": None}
        sources = [source.settings() for source in self.decontaminate.sources]
        return {"decontaminate": self.decontaminate.model_dump(mode="json") | {"sources": sources}}

    def evaluation_sources(self) -> "list[Source]":
        return self.decontaminate.sources if self.decontaminate else []

    def run(self, selection: Selection) -> None:
        if self.decontaminate is None:
            return
        evaluation = _evaluation_text(selection.evaluation_sources, self.decontaminate)
        # Blocks are searched whatever their splits, so that a changed holdout reuses the search.
        blocks = [
            SearchedBlock(found.block, _has_chats(selection.sources[found.source]))
            for found in selection.blocks
            if _may_be_in_train(found)
        ]
        files = [(s.name, file) for s in selection.evaluation_sources for file in s.files]
        names = [f"{quoted(file.name)} of the evaluation source {quoted(s)}" for s, file in files]
        groups = group_by_content([one.block.layers[0].blob for one in blocks], _JOB_BYTES)
        jobs = [FindOverlapsJob(blocks[group], evaluation, names) for group in groups]
        searched = selection.runner.map(jobs)
        found = (blob for result in searched for blob in result.matches)
        matches = [next(found) if _may_be_in_train(b) else None for b in selection.blocks]
        drop = self.decontaminate.action == "drop"
        overlaps: Counter[int] = Counter()
        for changes in selection.change(
            lambda group: DecontaminateJob(selection.blocks[group], matches[group], drop)
        ):
            overlaps.update(changes.overlaps)

        short = searched[0].short_records if searched else {}
        selection.overlaps = [
            Overlap(source, file.name, file.blob.sha256, overlaps[n], short.get(n, 0))
            for n, (source, file) in enumerate(files)
        ]


def _may_be_in_train(block: CorpusBlock) -> bool:
    return block.split in (None, "train")


def _has_chats(source: "ExtractedSource") -> bool:
    return source.listing.source.chat is not None


class SearchedBlock(Struct, frozen=True):
    block: Block
    has_chats: bool

    def read_texts(self, store: Store) -> Texts:
        texts = self.block.read_texts(store)
        return texts_of(list(map(searchable_text, texts.to_pylist()))) if self.has_chats else texts


class EvaluationBlock(SearchedBlock, frozen=True):
    first_file: int
    limits: LengthLimits

    def read(self, store: Store) -> tuple[Texts, NDArray[np.int64]]:
        """Returns the records within their source's lengths, and the number of each one's file."""
        is_kept = self.block.read_kept(store)
        outside = self.limits.drops(self.block.read_hashes(store).lengths[is_kept])
        wanted = ~np.any(list(outside.values()), axis=0)
        files = self.block.read_origins(store).files[is_kept][wanted].astype(np.int64)
        return filter_texts(self.read_texts(store), wanted), files + self.first_file


class EvaluationText(Struct, frozen=True):
    """The text to look for. Its files are numbered across all evaluation sources."""

    blocks: list[EvaluationBlock]
    words: int
    min_words: int | None
    unicode_version: str  # This decides which characters are letters.


def _evaluation_text(sources: "list[ExtractedSource]", settings: Decontaminate) -> EvaluationText:
    blocks, first_file = [], 0
    for source in sources:
        limits = source.listing.source.length_limits()
        for found in (found for found in source.blocks if found.block.documents):
            first = first_file + found.first_file
            blocks.append(EvaluationBlock(found.block, _has_chats(source), first, limits))
        first_file += len(source.files)
    return EvaluationText(blocks, settings.words, settings.min_words, unicodedata.unidata_version)


class FoundOverlaps(Struct, frozen=True):
    matches: list[Blob | None]  # Each block that has any gets the arrays of its `NgramMatches`.
    short_records: dict[int, int]  # This counts, by file, the records with too few words.


class FindOverlapsJob(Job[FoundOverlaps], frozen=True):
    stage = "select"
    kind = "find overlaps"
    activity = "Searching for evaluation data"
    unkeyed = ("file_names",)

    blocks: list[SearchedBlock]
    evaluation: EvaluationText
    file_names: list[str]  # Only an error needs these.

    def describe(self) -> str:
        return f"overlaps, {counted(sum(one.block.documents for one in self.blocks), 'document')}"

    def input_bytes(self) -> int:
        return sum(one.block.size for one in self.blocks)

    def run(self, store: Store) -> FoundOverlaps:
        index, matches = _cached_index(store, json.encode(self.evaluation)), []
        if self.evaluation.min_words is None:
            self._require_searchable(index)
        for one in self.blocks:
            found, rows = [], np.flatnonzero(one.block.read_kept(store))
            for texts in batches(one.read_texts(store), _BATCH_BYTES):
                in_batch = index.find(texts)
                found.append(in_batch._replace(rows=rows[in_batch.rows]))
                rows = rows[len(texts) :]
            arrays = [np.concatenate(column) for column in zip(*found, strict=True)]
            matches.append(store.put_arrays(*arrays) if len(arrays[0]) else None)
            progress.advance(one.block.size)
        return FoundOverlaps(matches, dict(Counter(index.files[index.short_records].tolist())))

    def _require_searchable(self, index: "NgramIndex") -> None:
        """A stray word or two leaks nothing. A short question may, and so may a file of words."""
        files = index.files[index.short_records]
        for file in np.unique(files).tolist():
            words = index.short_words[files == file]
            if words.max() >= _SHORTEST_QUESTION or 2 * len(words) > (index.files == file).sum():
                least = min(DEFAULT_MIN_WORDS, self.evaluation.words)
                raise InputError(
                    f"The file {self.file_names[file]} has {counted(len(words), 'record')} of "
                    f"under {least} words, which unrelated documents may hold too. Add fields such "
                    "as the choices with `template`, or set decontaminate.min_words: a record with "
                    "that many words is looked for, and a shorter one is passed over."
                )


@functools.lru_cache(maxsize=1)
def _cached_index(store: Store, evaluation_json: bytes) -> "NgramIndex":
    from tokenmill.steps.decontaminate.ngrams import (
        NgramIndex,
    )  # It loads Numba, which takes a while.

    evaluation = json.decode(evaluation_json, type=EvaluationText)
    parts = [block.read(store) for block in evaluation.blocks]
    if not any(len(files) for _, files in parts):
        raise InputError(
            "No evaluation record lies within min_length and max_length. Correct those on the "
            "evaluation sources."
        )
    return NgramIndex(parts, evaluation.words, evaluation.min_words or DEFAULT_MIN_WORDS)


class DecontaminateJob(ChangeJob, frozen=True):
    kind = "decontaminate"
    activity = "Dropping contaminated documents"

    matches: list[Blob | None]  # There is one for each block.
    drop: bool  # Otherwise the documents are only counted.

    def run(self, store: Store) -> BlockChanges:
        overlaps: Counter[int] = Counter()

        def drop(block: OpenBlock) -> None:
            arrays = store.get_arrays(found[block.number])
            rows, files, starts = (array[block.splits[arrays[0]] == TRAIN] for array in arrays)
            overlaps.update(files.tolist())
            for row, file, start in zip(
                rows.tolist(), files.tolist(), starts.tolist(), strict=True
            ):
                block.add_example(row, "contaminated", start, file)
            is_contaminated = np.isin(np.arange(len(block.splits)), rows)
            if self.drop:
                block.drop(is_contaminated, "contaminated", examples=False)
            else:
                block.ledger.notice("contaminated", int(is_contaminated.sum()))

        found = {number: blob for number, blob in enumerate(self.matches) if blob}
        changes = change_blocks(store, self.blocks, drop, found)
        changes.overlaps.update(overlaps)
        return changes
