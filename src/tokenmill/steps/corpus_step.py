"""The selection that passes from one corpus step to the next, and what their jobs share."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from msgspec import structs

from tokenmill.corpus.job import Job
from tokenmill.corpus.ledger import Ledger
from tokenmill.corpus.runner import Runner
from tokenmill.corpus.selection import BlockChanges, CorpusBlock, block_groups
from tokenmill.dataset.manifest import Overlap, StepRecord
from tokenmill.display import counted

if TYPE_CHECKING:
    from tokenmill.sources.corpus import ExtractedSource
    from tokenmill.steps.dedup.near import Similarity
    from tokenmill.steps.exclude.takedowns import Takedowns

R = TypeVar("R", covariant=True)


class SourceFiles(NamedTuple):
    name: str
    files: list[str]  # The SHA-256 of each.
    settings: dict[str, Any]  # As a manifest holds them.


class Documents(NamedTuple):
    """The blocks of this build or of the current version, with the sources that they number."""

    blocks: list[CorpusBlock]
    sources: list[SourceFiles]
    is_new: bool


class Past(NamedTuple):
    """What earlier builds of the dataset have left for the steps."""

    takedowns: "Takedowns | None" = None
    published: Callable[[], Documents | None] = lambda: None


@dataclass
class Selection:
    """The corpus with its splits so far."""

    runner: Runner
    sources: "list[ExtractedSource]"
    evaluation_sources: "list[ExtractedSource]"
    splits: list[str]  # The column `split` has numbers in this list, which starts with train.
    blocks: list[CorpusBlock]
    ledgers: list[Ledger]  # The accounts of each source, from its readers on.
    funnels: list[list[StepRecord]]  # What each source's listed steps have done.
    emptied: list[CorpusBlock]  # The blocks of which extract has left no document.
    overlaps: list[Overlap] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    near: "Similarity | None" = None
    past: Past = field(default_factory=Past)
    takedowns: "Takedowns" = field(default_factory=dict)
    unmatched: list[str] = field(default_factory=list)  # Lines that name no document so far.
    lost_track: list[str] = field(default_factory=list)  # Takedowns that may no longer hold.

    def documents(self) -> Documents:
        sources = [
            SourceFiles(s.name, [file.blob.sha256 for file in s.files], s.listing.source.settings())
            for s in self.sources
        ]
        return Documents(self.blocks, sources, is_new=True)

    def change(self, job_for: Callable[[slice], "ChangeJob"]) -> list[BlockChanges]:
        """Runs a job for each group of blocks, and applies the changes of all."""
        return self.apply({group.start: job_for(group) for group in block_groups(self.blocks)})

    def apply(self, jobs: Mapping[int, "ChangeJob"]) -> list[BlockChanges]:
        """Runs jobs, each given with the number of its first block, and takes their changes."""
        found = self.runner.map(list(jobs.values()))
        for first_block, changes in zip(jobs, found, strict=True):
            self.take(first_block, changes)
        return found

    def take(self, first_block: int, changes: BlockChanges) -> None:
        for offset, splits in changes.splits.items():
            old = self.blocks[first_block + offset]
            block = changes.blocks.get(offset, old.block)
            self.blocks[first_block + offset] = structs.replace(old, block=block, splits=splits)
        self.count(changes.ledgers)

    def span_of(self, source: int) -> slice:
        """Says where a source's blocks stand."""
        start = bisect_left(self.blocks, source, key=lambda block: block.source)
        return slice(start, bisect_left(self.blocks, source + 1, key=lambda block: block.source))

    def all_blocks_of(self, source: int) -> list[CorpusBlock]:
        return self.blocks[self.span_of(source)] + [b for b in self.emptied if b.source == source]

    def left_of(self, source: int) -> tuple[int, int]:
        """Counts the documents that a source still has, and their bytes."""
        splits = [block.splits for block in self.blocks[self.span_of(source)]]
        documents = sum(sum(own.documents.values()) for own in splits)
        return documents, sum(sum(own.sizes.values()) for own in splits)

    def count(self, ledgers: Mapping[int, Ledger]) -> None:
        for source, ledger in ledgers.items():
            self.ledgers[source].merge(ledger)

    def blocks_in(self, split: int) -> list[CorpusBlock]:
        return [block for block in self.blocks if split in block.splits.documents]

    def documents_in(self, split: int) -> int:
        return sum(block.splits.documents[split] for block in self.blocks_in(split))

    def bytes_in(self, split: int) -> int:
        return sum(block.splits.sizes[split] for block in self.blocks_in(split))


class BlocksJob(Job[R], frozen=True):
    """The base of the jobs that pass over some blocks of a selection."""

    stage = "select"

    blocks: list[CorpusBlock]

    def describe(self) -> str:
        documents = sum(selected.block.documents for selected in self.blocks)
        return f"{self.activity.lower()}, {counted(documents, 'document')}"

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)


class ChangeJob(BlocksJob[BlockChanges], frozen=True):
    """The base of those among them that call `change_blocks`."""
