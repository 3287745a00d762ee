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
from tokenmill.chat.real_text import searchable_text
from tokenmill.display import counted, quoted
from tokenmill.documents.texts import Texts, batches, filter_texts, texts_of
from tokenmill.errors import InputError
from tokenmill.format.manifest import Overlap
from tokenmill.jobs.job import Job, group_by_content
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.passages import DEFAULT_MIN_WORDS
from tokenmill.selectors.selector import Selection, Selector, VerdictJob
from tokenmill.selectors.verdicts import TRAIN, OpenBlock, VerdictChanges, judge_blocks
from tokenmill.settings import Positive, Section
from tokenmill.sources.corpus import ExtractedSource, describe_accounts
from tokenmill.sources.model import EvaluationSources, Source
from tokenmill.store.blocks import Block
from tokenmill.store.store import Blob, Store

if TYPE_CHECKING:
    from tokenmill.selectors.ngrams import NgramIndex

_JOB_BYTES = 32 << 20  # This counts the compressed blocks.
_BATCH_BYTES = 1 << 20
_SHORTEST_QUESTION = 3  # This counts words.


class Decontaminate(Section):
    """Finds train documents that share a run of words with evaluation data."""

    released_keys = ("sources", "words", "action")

    sources: EvaluationSources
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
    def _in_no_split(cls, sources: list[Source]) -> list[Source]:
        if any(source.split for source in sources):
            raise ValueError(
                "an evaluation source is not published, so it takes no split. Remove that key, "
                "or use hub.split to choose an upstream split"
            )
        return sources


class DecontaminateSelector(Selector):
    decontaminate: Decontaminate | None = None
    """Drop or count train documents that overlap evaluation data."""

    def hashed_settings(self) -> dict[str, Any]:
        if self.decontaminate is None:
            return {"decontaminate": None}
        sources = [source.settings() for source in self.decontaminate.sources]
        return {"decontaminate": self.decontaminate.hashed_settings() | {"sources": sources}}

    def evaluation_sources(self) -> list[Source]:
        return self.decontaminate.sources if self.decontaminate else []

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        if self.decontaminate is None:
            return
        evaluation = _evaluation_text(selection.evaluation_sources, self.decontaminate)
        # Blocks are searched whatever their verdicts, so that a changed holdout reuses the search.
        blocks = [
            SearchedBlock(found.block, _has_chats(selection.sources[found.source]))
            for found in selection.blocks
            if found.split in (None, "train")
        ]
        files = [(s.name, file) for s in selection.evaluation_sources for file in s.files]
        names = [f"{quoted(file.name)} of the evaluation source {quoted(s)}" for s, file in files]
        groups = list(group_by_content(((one, one.block.text) for one in blocks), _JOB_BYTES))
        searched = map_jobs([FindOverlapsJob(group, evaluation, names) for group in groups])

        by_text: dict[Blob, Blob | None] = {}
        for group, result in zip(groups, searched, strict=True):
            by_text |= zip((one.block.text for one in group), result.matches, strict=True)
        matches = [by_text.get(selected.block.text) for selected in selection.blocks]
        drop = self.decontaminate.action == "drop"
        overlaps: Counter[int] = Counter()
        for changes in selection.judge(
            map_jobs, lambda group: DecontaminateJob(selection.blocks[group], matches[group], drop)
        ):
            overlaps.update(changes.overlaps)

        short = searched[0].short_records if searched else {}
        selection.overlaps = [
            Overlap(source, file.name, file.blob.sha256, overlaps[n], short.get(n, 0))
            for n, (source, file) in enumerate(files)
        ]


def _has_chats(source: ExtractedSource) -> bool:
    return source.listing.source.chat_settings() is not None


class SearchedBlock(Struct, frozen=True):
    block: Block
    has_chats: bool

    def read_texts(self, store: Store) -> Texts:
        texts = self.block.read_texts(store)
        return texts_of(list(map(searchable_text, texts.to_pylist()))) if self.has_chats else texts


class EvaluationBlock(SearchedBlock, frozen=True):
    first_file: int
    min_length: int | None
    max_length: int | None

    def read(self, store: Store) -> tuple[Texts, NDArray[np.int64]]:
        """Returns the records within their source's lengths, and the number of each one's file."""
        table = self.block.read_table(store)
        lengths = table.lengths.astype(np.int64)
        wanted = (lengths >= (self.min_length or 0)) & (lengths <= (self.max_length or lengths))
        files = table.files[wanted].astype(np.int64) + self.first_file
        return filter_texts(self.read_texts(store), wanted), files


class EvaluationText(Struct, frozen=True):
    """The text to look for. Its files are numbered across all evaluation sources."""

    blocks: list[EvaluationBlock]
    words: int
    min_words: int | None
    unicode_version: str  # This decides which characters are letters.


def _evaluation_text(sources: list[ExtractedSource], settings: Decontaminate) -> EvaluationText:
    blocks, first_file = [], 0
    for source in sources:
        if not source.blocks:
            raise InputError(
                f"The evaluation source {quoted(source.name)} has no documents: "
                f"{describe_accounts([source])}. Check it."
            )
        limits = source.listing.source.min_length, source.listing.source.max_length
        for found in source.blocks:
            first = first_file + found.first_file
            blocks.append(EvaluationBlock(found.block, _has_chats(source), first, *limits))
        first_file += len(source.files)
    return EvaluationText(blocks, settings.words, settings.min_words, unicodedata.unidata_version)


class FoundOverlaps(Struct, frozen=True):
    matches: list[Blob | None]  # Each block that has any gets the arrays of its `NgramMatches`.
    short_records: dict[int, int]  # This counts, by file, the records with too few words.


class FindOverlapsJob(Job[FoundOverlaps], frozen=True):
    stage = "select"
    revision = 2
    unkeyed = ("file_names",)

    blocks: list[SearchedBlock]
    evaluation: EvaluationText
    file_names: list[str]  # Only an error needs these.

    def describe(self) -> str:
        return f"overlaps, {counted(sum(one.block.count for one in self.blocks), 'document')}"

    def input_bytes(self) -> int:
        return sum(one.block.size for one in self.blocks)

    def run(self, store: Store) -> FoundOverlaps:
        index, matches = _cached_index(store, json.encode(self.evaluation)), []
        if self.evaluation.min_words is None:
            self._require_searchable(index)
        for one in self.blocks:
            found, first_row = [], 0
            for texts in batches(one.read_texts(store), _BATCH_BYTES):
                in_batch = index.find(texts)
                found.append(in_batch._replace(rows=in_batch.rows + first_row))
                first_row += len(texts)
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
    from tokenmill.selectors.ngrams import NgramIndex  # It loads Numba, which takes a while.

    evaluation = json.decode(evaluation_json, type=EvaluationText)
    parts = [block.read(store) for block in evaluation.blocks]
    if not any(len(files) for _, files in parts):
        raise InputError(
            "No evaluation record lies within min_length and max_length. Correct those on the "
            "evaluation sources."
        )
    return NgramIndex(parts, evaluation.words, evaluation.min_words or DEFAULT_MIN_WORDS)


class DecontaminateJob(VerdictJob, frozen=True):
    matches: list[Blob | None]  # There is one for each block.
    drop: bool  # Otherwise the documents are only counted.

    def run(self, store: Store) -> VerdictChanges:
        overlaps: Counter[int] = Counter()

        def judge(block: OpenBlock) -> None:
            arrays = store.get_arrays(found[block.number])
            rows, files, starts = (array[block.verdicts[arrays[0]] == TRAIN] for array in arrays)
            overlaps.update(files.tolist())
            for row, file, start in zip(
                rows.tolist(), files.tolist(), starts.tolist(), strict=True
            ):
                block.add_example(row, "contaminated", start, file)
            is_contaminated = np.isin(np.arange(len(block.verdicts)), rows)
            if self.drop:
                block.drop(is_contaminated, "contaminated", examples=False)
            else:
                block.ledger.notice("contaminated", int(is_contaminated.sum()))

        found = {number: blob for number, blob in enumerate(self.matches) if blob}
        changes = judge_blocks(store, self.blocks, judge, found)
        changes.overlaps.update(overlaps)
        return changes
