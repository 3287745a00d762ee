"""The recipe as a whole, which is also the form in the Prefect UI."""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from tokenmill.chat.template import CHATML, CHATML_TOKENS
from tokenmill.cleaning.fim import USUAL_FIM_TOKENS
from tokenmill.display import listed, quoted
from tokenmill.format.roles import Framing
from tokenmill.recipe.mixture import Phases
from tokenmill.recipe.tokenizer import TokenizerSettings
from tokenmill.selectors import SELECTORS
from tokenmill.selectors.holdout import HoldoutSelector
from tokenmill.selectors.selector import Selector
from tokenmill.settings import (
    PERCENT,
    Location,
    Name,
    Section,
    Volume,
    share_of,
    with_keys_of,
)
from tokenmill.sources.model import CorpusSources
from tokenmill.steps.chat import Chat

MOST_SPLITS = 100


@with_keys_of(SELECTORS)
class Recipe(Section):
    """What to read, how to tokenize it, and where to publish it."""

    released_keys = (
        *("name", "sources", "tokenizer", "holdout", "framing", "shard_size", "max_bad_records"),
        *("dedup", "decontaminate"),
    )

    name: Name
    """The dataset's name. It is published at STORE/datasets/NAME."""
    sources: CorpusSources
    """The corpus. Its documents keep this order."""
    store: Location | None = None
    """A folder or an s3:// URL. Default: TOKENMILL_STORE, else ./tokenmill-store."""
    tokenizer: TokenizerSettings = TokenizerSettings()
    """The tokenizer to train or to load. Default: train one with 32,768 tokens."""
    framing: Framing = "eos"
    """The special tokens around each document."""
    shard_size: Volume = 256 * 10**6
    """The most text in one shard."""
    max_bad_records: (
        Annotated[int, Field(strict=True, ge=0)] | Annotated[str, Field(pattern=PERCENT)]
    ) = 0
    """How many bad records to skip: a count, or a share such as 0.1%."""
    mixture: Phases = Field(default=[])
    """The phases of the training run, each with a budget of tokens and the sources' weights."""

    @field_validator("max_bad_records", mode="before")
    @classmethod
    def _count_or_share(cls, value: Any) -> Any:
        share = share_of(value) if isinstance(value, str) else None
        if not (type(value) is int and value >= 0) and (share is None or share > 1):
            raise ValueError("give a count such as 10, or a share such as 0.1%")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.requested_splits) > MOST_SPLITS:
            raise ValueError(f"a dataset can have at most {MOST_SPLITS} splits")
        for role in ("bos", "eos"):
            may_have_role = self.tokenizer.load or role in self.tokenizer.spellings
            if role in self.framing and not may_have_role:
                raise ValueError(
                    f"framing {quoted(self.framing)} needs the role {role}. "
                    "Add it to tokenizer.special_tokens"
                )
        if len({chat.template for chat in self.chats()} - {None}) > 1:
            raise ValueError("a tokenizer has one chat template, and the sources name several")
        self.tokenizer_settings()
        return self

    @model_validator(mode="after")
    def _mixes_train_sources(self) -> Self:
        splits = {source.label: source.split or "train" for source in self.sources}
        for number, phase in enumerate(self.mixture):
            for name in phase.weights:
                place = f"mixture[{number}] names {quoted(name)}"
                if name not in splits:
                    raise ValueError(f"{place}, and the sources are {listed(splits)}")
                if splits[name] != "train":
                    raise ValueError(f"{place}, all of which is held out. Remove it there")
        return self

    def chats(self) -> list[Chat]:
        """Returns the chat settings of the sources, starting with any that name the template."""
        found = filter(None, (source.chat_settings() for source in self.sources))
        return sorted(found, key=lambda chat: chat.template is None)

    def tokenizer_settings(self) -> TokenizerSettings:
        """Returns `tokenizer`, with the special tokens that ChatML and fim need."""
        settings, needed = self.tokenizer, list[str]()
        for chat in self.chats()[:1]:
            if chat.template == CHATML or not (chat.template or settings.load):
                needed += CHATML_TOKENS
        for source in () if settings.load else self.sources:
            if fim := source.fim():
                needed += fim.tokens or USUAL_FIM_TOKENS[0]
        given = {
            *settings.spellings.values(),
            *settings.extra_special_tokens,
            *settings.added_tokens,
        }
        if not (needed := [token for token in dict.fromkeys(needed) if token not in given]):
            return settings
        fields = dict(settings) | {"extra_special_tokens": settings.extra_special_tokens + needed}
        return TokenizerSettings.model_validate(fields)

    @property
    def requested_splits(self) -> set[str]:
        """These splits must not come out empty."""
        named = {source.split for source in self.sources if source.split}
        return {"train", *named, *(HoldoutSelector.taken_from(self).holdout or ())}

    def selectors(self) -> list[Selector]:
        return [selector.taken_from(self) for selector in SELECTORS]

    def tolerated(self, records: int) -> int:
        """Returns how many of this many records may be bad."""
        if isinstance(self.max_bad_records, int):
            return self.max_bad_records
        return int(records * (share_of(self.max_bad_records) or 0))

    def settings(self, tokenizer: TokenizerSettings | None = None) -> dict[str, Any]:
        """Returns the recipe as the manifest holds it, with these settings for its tokenizer."""
        settings = self.hashed_settings()
        settings.pop("store", None)
        settings["sources"] = [source.settings() for source in self.sources]
        settings["tokenizer"] = (tokenizer or self.tokenizer_settings()).settings()
        settings["tokenizer"]["model_max_length"] = self.tokenizer.model_max_length
        for selector in self.selectors():
            settings |= selector.hashed_settings()
        return settings
