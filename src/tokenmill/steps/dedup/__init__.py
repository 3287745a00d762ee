"""The recipe's `dedup`: exact duplicates, near ones, and then repeated lines and passages."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from tokenmill.corpus.selection import DROPPED, BlockChanges, OpenBlock, change_blocks
from tokenmill.corpus.store import Store
from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.settings import Section, Size, Text
from tokenmill.steps.corpus_step import ChangeJob, Selection
from tokenmill.steps.dedup.exact import Dropping, drop_exact_duplicates
from tokenmill.steps.dedup.near import Similarity, drop_near_duplicates
from tokenmill.steps.dedup.precedence import COPIES, Precedence
from tokenmill.steps.dedup.repeats import Repeats, cut_repeats
from tokenmill.steps.length import Length
from tokenmill.steps.listed import unknown_attribute
from tokenmill.steps.step import SOURCE, AttributeTypes, CorpusStep, Step

IN_A_REFERENCE = "reference"


class Keep(Section):
    """Which copy stays. A document without the attribute comes last."""

    highest: Text | None = None
    """Keep the copy with the greatest number or the latest date in this attribute."""
    lowest: Text | None = None
    """Keep the copy with the least number or the earliest date in this attribute."""

    @model_validator(mode="after")
    def _one_attribute(self) -> Self:
        if (self.highest is None) == (self.lowest is None):
            raise ValueError("give exactly one of highest and lowest, as in {highest: date}")
        return self


class DedupSettings(Section):
    """Drops exact duplicates, and does what else these keys ask for."""

    near: Annotated[float, Field(ge=0.5, le=1)] | None = None
    """The least share of their runs of five words that two documents must have in common."""
    within: Text | None = None
    """Compare only within each `source`, or each value of an attribute. Default: across all."""
    keep: Keep | None = None
    """Which copy stays. Default: the first."""
    lines: Annotated[int, Field(strict=True, ge=2, lt=2**62)] | None = None
    """Remove a line that stands in this many documents or more."""
    passages: Annotated[Size, Field(ge=50, le=100_000)] | None = None
    """Remove each later copy of a passage of this many bytes or more."""
    cut_code: bool = False
    """Let lines and passages cut into source code and tables, which may break them."""

    @model_validator(mode="after")
    def _has_something_to_cut(self) -> Self:
        if self.cut_code and not (self.lines or self.passages):
            raise ValueError("cut_code is for lines and passages. Give one of those, or remove it")
        return self


class Dedup(CorpusStep):
    name = "dedup"

    dedup: bool | DedupSettings | None = None
    """Drop exact duplicates of a document, across all sources, or more than that by these keys.
    Default: drop only those in train of a held-out document."""

    def settings(self) -> dict[str, Any]:
        is_switch = not isinstance(self.dedup, DedupSettings)
        return {"dedup": self.dedup if is_switch else self._keys.model_dump(exclude_defaults=True)}

    @property
    def _keys(self) -> DedupSettings:
        return self.dedup if isinstance(self.dedup, DedupSettings) else DedupSettings()

    @property
    def similarity(self) -> Similarity | None:
        return Similarity(self._keys.near) if self._keys.near else None

    @property
    def repeats(self) -> Repeats | None:
        keys = self._keys
        return (
            Repeats(keys.lines, keys.passages, keys.cut_code)
            if keys.lines or keys.passages
            else None
        )

    def gives(self) -> AttributeTypes:
        return {COPIES: float} if self.dedup else {}

    def attributes_named(self) -> dict[str, str]:
        """Returns the attribute that each key names. It is enough that one source has it."""
        keep, within = self._keys.keep, self._keys.within
        named = {"keep": keep and (keep.highest or keep.lowest), "within": within}
        return {
            key: name for key, name in named.items() if name and (key, name) != ("within", SOURCE)
        }

    def check_attributes(self, sources: list[list[Step]]) -> None:
        """Raises ValueError if it does not suit what the steps of all sources give."""
        steps = [step for own in sources for step in own]
        known = {name: kind for step in steps for name, kind in step.gives().items()}
        if self.dedup and COPIES in map(str.lower, known):
            remedy = f"Rename that one, as in {{field: {COPIES}, as: its_{COPIES}}}"
            raise ValueError(f"dedup gives the attribute {COPIES}, and so does a source. {remedy}")
        for key, name in self.attributes_named().items():
            if name not in known and not any(step.has_any_attributes for step in steps):
                raise ValueError(f"dedup.{key} needs {unknown_attribute(name, known)}")
            if key == "keep" and known.get(name) is str:
                raise ValueError(f"dedup.keep needs numbers or dates, and {quoted(name)} is text")

    def precedence(self, references: Collection[int]) -> Precedence:
        keep = self._keys.keep.model_dump() if self._keys.keep else {}
        return Precedence(list(references), self._keys.within, **keep)

    def run(self, selection: Selection) -> None:
        self._require_attributes(selection)
        sources = [source.listing.source for source in selection.sources]
        precedence = self.precedence([n for n, own in enumerate(sources) if own.reference])
        dropping: Dropping = "leaks" if self.dedup is None else "all" if self.dedup else "none"
        drop_exact_duplicates(selection, precedence, dropping)
        if self.similarity:
            drop_near_duplicates(selection, self.similarity, precedence)
        if self.repeats and cut_repeats(selection, self.repeats, precedence):
            Length().run(selection)
            drop_exact_duplicates(selection, precedence, dropping)  # Cuts make some texts equal.
        if precedence.references:
            selection.change(
                lambda group: DropReferencesJob(selection.blocks[group], precedence.references)
            )

    def _require_attributes(self, selection: Selection) -> None:
        if not self.dedup:
            return
        named = self.attributes_named()
        present = {name for found in selection.blocks for name in found.block.attribute_names()}
        for key, name in (pair for pair in named.items() if pair[1] not in present):
            raise InputError(
                f"dedup.{key} names {quoted(name)}, which no document has. Correct it."
            )
        if COPIES in present:
            raise InputError(
                f"dedup gives the attribute {COPIES}, and so does a step. Rename that."
            )


class DropReferencesJob(ChangeJob, frozen=True):
    kind = "drop references"
    activity = "Dropping duplicates"

    references: list[int]

    def run(self, store: Store) -> BlockChanges:
        def drop(block: OpenBlock) -> None:
            block.drop(block.splits != DROPPED, IN_A_REFERENCE, examples=False)

        own = [
            number for number, found in enumerate(self.blocks) if found.source in self.references
        ]
        return change_blocks(store, self.blocks, drop, own)
