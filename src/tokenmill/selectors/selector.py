"""What every selector offers, and the selection that passes from one to the next."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import structs

from tokenmill.display import counted
from tokenmill.documents.ledger import Ledger
from tokenmill.format.manifest import Overlap
from tokenmill.jobs.job import Job
from tokenmill.jobs.runner import MapJobs
from tokenmill.selectors.groups import block_groups
from tokenmill.selectors.near.settings import NearDedup
from tokenmill.selectors.verdicts import SelectedBlock, VerdictChanges
from tokenmill.settings import Section
from tokenmill.sources.corpus import ExtractedSource
from tokenmill.sources.model import Source
from tokenmill.store.takedowns import Takedowns


class SourceFiles(NamedTuple):
    name: str
    files: list[str]  # The SHA-256 of each.
    settings: dict[str, Any]  # As a manifest holds them.


class Documents(NamedTuple):
    """The blocks of this build or of the current version, with the sources that they number."""

    blocks: list[SelectedBlock]
    sources: list[SourceFiles]
    is_new: bool


class Past(NamedTuple):
    """What earlier builds of the dataset have left for the selectors."""

    takedowns: Takedowns | None = None
    published: Callable[[], Documents | None] = lambda: None


@dataclass
class Selection:
    """The corpus with its verdicts so far."""

    sources: list[ExtractedSource]
    evaluation_sources: list[ExtractedSource]
    splits: list[str]  # A verdict is a number in this list, which starts with train.
    blocks: list[SelectedBlock]
    ledgers: list[Ledger]  # These are the accounts of each source, from its readers on.
    overlaps: list[Overlap] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    near: NearDedup | None = None
    past: Past = field(default_factory=Past)
    takedowns: Takedowns = field(default_factory=dict)
    lost_track: list[str] = field(default_factory=list)  # Takedowns that may no longer hold.

    def documents(self) -> Documents:
        sources = [
            SourceFiles(s.name, [file.blob.sha256 for file in s.files], s.listing.source.settings())
            for s in self.sources
        ]
        return Documents(self.blocks, sources, is_new=True)

    def judge(
        self, map_jobs: MapJobs, job_for: Callable[[slice], "VerdictJob"]
    ) -> list[VerdictChanges]:
        """Runs a job for each group of blocks, and applies the changes of all."""
        groups = block_groups(self.blocks)
        found = map_jobs(list(map(job_for, groups)))
        for group, changes in zip(groups, found, strict=True):
            self.apply(changes, group.start)
        return found

    def apply(self, changes: VerdictChanges, first_block: int = 0) -> None:
        """Takes the changes of a job whose blocks start at `first_block`."""
        for offset, verdicts in changes.verdicts.items():
            number = first_block + offset
            self.blocks[number] = structs.replace(self.blocks[number], verdicts=verdicts)
        for source, ledger in changes.ledgers.items():
            self.ledgers[source].merge(ledger)

    def blocks_in(self, split: int) -> list[SelectedBlock]:
        return [block for block in self.blocks if split in block.verdicts.documents]

    def documents_in(self, split: int) -> int:
        return sum(block.verdicts.documents[split] for block in self.blocks_in(split))

    def bytes_in(self, split: int) -> int:
        return sum(block.verdicts.sizes[split] for block in self.blocks_in(split))


class Selector(Section):
    """A selector's fields are its keys in the recipe."""

    def select(self, selection: Selection, map_jobs: MapJobs) -> None:
        """Runs its jobs through `map_jobs`, and applies their changes to the selection."""
        raise NotImplementedError

    def check_inputs(self) -> None:
        """Refuses a file of its own that is missing or malformed, before any other work."""

    def evaluation_sources(self) -> list[Source]:
        """Names the sources that must be read for it, beside those of the dataset."""
        return []


class VerdictJob(Job[VerdictChanges], frozen=True):
    """The base of the jobs that take the blocks of a selection and change their verdicts."""

    stage = "select"
    revision = 2

    blocks: list[SelectedBlock]

    def describe(self) -> str:
        documents = sum(selected.block.count for selected in self.blocks)
        purpose = type(self).__name__.removesuffix("Job").lower()
        return f"{purpose}, {counted(documents, 'document')}"

    def input_bytes(self) -> int:
        return sum(selected.block.size for selected in self.blocks)
