"""The recipe as a whole, which is also the form in the Prefect UI."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tokenmill.display import quoted
from tokenmill.format.roles import Framing
from tokenmill.recipe.source import Source
from tokenmill.recipe.tokenizer import TokenizerSettings
from tokenmill.settings import PERCENT, Name, Place, Positive, Section, Share, Size, share_of

DEFAULT_HOLDOUT = {"validation": 0.01}
MOST_SPLITS = 100
# Prefect's form shows a source's fields only where a list holds nothing else.
_SOURCES: Any = (
    Annotated[list[Source], Field(title="Sources")]
    | Annotated[list[Source | str], Field(title="Paths")]
)


def _named(sources: list[Source], prefix: str) -> list[Source]:
    named: dict[str, Source] = {}
    for number, source in enumerate(sources, 1):
        name = source.name or f"{prefix}-{number}"
        if name in named:
            raise ValueError(f"two sources are named {quoted(name)}. Rename one")
        named[name] = source.model_copy(update={"name": name})
    return list(named.values())


def _from_paths(sources: Any) -> Any:
    if not isinstance(sources, list | tuple):
        return sources
    return [{"path": item} if isinstance(item, str | os.PathLike) else item for item in sources]


class Decontaminate(Section):
    """Finds train documents that share a run of words with evaluation data."""

    sources: Annotated[list[Source], Field(min_length=1)]
    """The evaluation files, given like any other source."""
    words: Annotated[Positive, Field(le=256)] = 13
    """How many words in a row make a match, ignoring case and punctuation."""
    action: Literal["drop", "count"] = "drop"
    """Whether to drop such documents or only to count them."""

    _paths = field_validator("sources", mode="before", json_schema_input_type=_SOURCES)(_from_paths)

    @field_validator("sources")
    @classmethod
    def _name_sources(cls, sources: list[Source]) -> list[Source]:
        return _named(sources, "evaluation")


class Recipe(Section):
    """What to read, how to tokenize it, and where to publish it."""

    name: Name
    """The dataset's name. It is published at STORE/datasets/NAME."""
    sources: Annotated[list[Source], Field(min_length=1)]
    """The corpus. Its documents keep this order."""
    store: Place | None = None
    """A folder or an s3:// URL. Default: TOKENMILL_STORE, else ./tokenmill-store."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    """The tokenizer to train or to load. Default: train one with 32,768 tokens."""
    holdout: dict[Name, Share] | None = None
    """The share of documents for each held-out split. Default: 1% for validation, unless a source
    brings held-out splits."""
    framing: Framing = "eos"
    """The special tokens around each document."""
    shard_size: Size = 256 * 10**6
    """The most text in one shard."""
    max_bad_records: (
        Annotated[int, Field(strict=True, ge=0)] | Annotated[str, Field(pattern=PERCENT)]
    ) = 0
    """How many bad records to skip: a count, or a share such as 0.1%."""
    dedup: bool = False
    """Drop exact copies of a document, across all sources."""
    decontaminate: Decontaminate | None = None
    """Drop or count train documents that overlap evaluation data."""

    _paths = field_validator("sources", mode="before", json_schema_input_type=_SOURCES)(_from_paths)

    @field_validator("sources")
    @classmethod
    def _name_sources(cls, sources: list[Source]) -> list[Source]:
        return _named(sources, "source")

    @field_validator("max_bad_records", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> Any:
        share = share_of(value) if isinstance(value, str) else None
        if not (type(value) is int and value >= 0) and (share is None or share > 1):
            raise ValueError("give a count such as 10, or a share such as 0.1%")
        return value

    @field_validator("holdout")
    @classmethod
    def _leaves_train(cls, shares: dict[str, float] | None) -> dict[str, float] | None:
        if shares and ("train" in shares or sum(shares.values()) >= 1):
            raise ValueError("name only held-out splits, and leave a share of the data for train")
        return shares

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.requested_splits) > MOST_SPLITS:
            raise ValueError(f"a dataset can have at most {MOST_SPLITS} splits")
        for role in ("bos", "eos"):
            if role in self.framing and not (
                self.tokenizer.load or role in self.tokenizer.spellings
            ):
                raise ValueError(
                    f"framing {quoted(self.framing)} needs the role {role}. "
                    "Add it to tokenizer.special_tokens"
                )
        return self

    @property
    def requested_splits(self) -> set[str]:
        """The splits that must not come out empty."""
        named = {source.split for source in self.sources if source.split}
        return {"train", *named, *(self.holdout or ())}

    def tolerated(self, records: int) -> int:
        """How many of this many records may be bad."""
        if isinstance(self.max_bad_records, int):
            return self.max_bad_records
        return int(records * (share_of(self.max_bad_records) or 0))

    def settings(self) -> dict[str, Any]:
        """The recipe as the manifest holds it: without any location."""
        screening = self.decontaminate and {
            **self.decontaminate.model_dump(mode="json"),
            "sources": [source.settings() for source in self.decontaminate.sources],
        }
        length = {"model_max_length": self.tokenizer.model_max_length}
        return self.model_dump(mode="json", exclude={"store"}) | {
            "sources": [source.settings() for source in self.sources],
            "tokenizer": self.tokenizer.settings() | length,
            "holdout": self.holdout and dict(sorted(self.holdout.items())),
            "decontaminate": screening,
        }
