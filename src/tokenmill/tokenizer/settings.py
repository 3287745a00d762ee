"""A recipe's tokenizer: how to train it or where to load it, and its special tokens."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tokenmill.dataset.roles import DEFAULT_SPELLINGS, Role
from tokenmill.display import quoted
from tokenmill.settings import (
    PathText,
    Positive,
    Section,
    Sha256,
    ShareOrAll,
    Text,
    Volume,
    checked_location,
)
from tokenmill.storage import urls

HUB_MODEL = re.compile(r"(?!.*\.json$)(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)
NAMED_PATTERNS = ("gpt2", "gpt4")


class Training(Section):
    """How to train a byte-level BPE tokenizer."""

    vocab_size: Annotated[Positive, Field(le=2**24)] = 32768
    """How many tokens, counting the 256 bytes and the special tokens."""
    min_frequency: Positive = 2
    """How often a pair must occur to be merged."""
    max_token_length: Annotated[Positive, Field(ge=2)] | None = 64
    """The most bytes in one token; null for no limit."""
    normalizer: Literal["none", "nfc", "nfkc"] = "none"
    """The Unicode normalization to apply before encoding."""
    split_pattern: Text = "gpt2"
    """How text is split before merging: gpt2, gpt4 or a regular expression."""
    split_digits: Annotated[bool, Field(strict=True)] = False
    """Make each digit a token of its own."""
    sample_bytes: Volume = 2 * 10**9
    """About how much of the train split to train on."""
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**63)] = 0
    """Chooses the sample."""

    @field_validator("split_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        if pattern not in NAMED_PATTERNS:
            if re.fullmatch(r"[\w-]+", pattern):
                raise ValueError(f"{quoted(pattern)} is not gpt2, gpt4 or a regular expression")
            import tokenizers

            try:
                tokenizers.Regex(pattern)
            except Exception as error:
                raise ValueError(f"not a regular expression: {error}") from None
        return pattern


class SpecialToken(Section):
    role: Role
    """What the token is for."""
    spelling: Text
    """How it is written."""


class Expect(Section):
    """What the tokenizer must turn out to be. Anything else stops the build."""

    sha256: Sha256 | None = None
    """The SHA-256 of tokenizer.json, as loaded or as published."""
    special_token_ids: dict[Role, Annotated[int, Field(strict=True, ge=0)]] = Field(default={})
    """The id of each role."""


class TokenizerSettings(Section):
    """Train a tokenizer, which is the default, or load one."""

    train: Training | None = None
    """How to train a byte-level BPE tokenizer."""
    load: Annotated[PathText, Field(min_length=1)] | None = None
    """A tokenizer.json, its folder, a URL, a Hub model id (name@revision) or another dataset."""
    extend: Annotated[Positive, Field(le=2**20)] | None = None
    """How many more merges to learn from the corpus, on top of a loaded byte-level BPE."""
    ignore_class: Annotated[bool, Field(strict=True)] = False
    """Follow a loaded tokenizer.json even if its class in `transformers` would give other ids."""
    special_tokens: list[SpecialToken] | None = None
    """The spelling of each role. A trained tokenizer gives them the first ids, in this order."""
    extra_special_tokens: list[Text] = Field(default=[])
    """More special tokens. They follow the roles, or take the last ids of a kept tokenizer."""
    added_tokens: list[Text] = Field(default=[])
    """Ordinary tokens to add, which take the last ids and are not matched inside a word."""
    model_max_length: Positive | None = None
    """The model_max_length that AutoTokenizer reads from the published folder."""
    max_unknown: ShareOrAll = 0.1
    """The share of a source that a loaded tokenizer may turn into unknown tokens, or leave out."""
    expect: Expect = Expect()
    """What the tokenizer must turn out to be."""

    @field_validator(
        "special_tokens",
        mode="before",
        json_schema_input_type=list[SpecialToken] | dict[Role, str] | None,
    )
    @classmethod
    def _in_order(cls, value: Any) -> Any:
        """Keeps the tokens as a list, since a database may sort the keys of a mapping."""
        if isinstance(value, dict):
            return [{"role": role, "spelling": spelling} for role, spelling in value.items()]
        return value

    @field_validator("load")
    @classmethod
    def _path_or_hub_model(cls, where: str | None, info: ValidationInfo) -> str | None:
        if where is None or not info.context:
            return where
        url = checked_location(where, info)
        on_disk = urls.is_local(url) and os.path.exists(url)
        if on_disk or not HUB_MODEL.fullmatch(where):
            return url
        # A recipe is checked again by its run, which must not find a namesake in its own folder.
        return f"{where}@main" if "@" not in where and os.path.exists(where) else where

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.train and self.load:
            raise ValueError("give train or load, not both")
        if self.extend and not self.load:
            raise ValueError("extend needs a tokenizer to build on. Name it in load")
        if self.ignore_class and not self.load:
            raise ValueError("ignore_class is only for a tokenizer that is loaded. Remove it")
        if len(self.spellings) < len(self.special_tokens or ()):
            raise ValueError("special_tokens names a role twice")
        # A loaded tokenizer may use one token for several roles.
        roles = [*self.spellings.values()]
        tokens = [*(dict.fromkeys(roles) if self.load else roles), *self.extra_special_tokens]
        seen = set()
        for token in self.added_tokens:
            if token in tokens:
                raise ValueError(f"the added token {quoted(token)} is given twice. Change one")
            tokens.append(token)
        for token in tokens[: len(tokens) - len(self.added_tokens)]:
            if token in seen:
                raise ValueError(f"the special token {quoted(token)} is given twice. Change one")
            if len(token) == 1 and ord(token) <= 0x143 and not self.load:
                raise ValueError(f"the special token {quoted(token)} spells a byte. Lengthen it")
            seen.add(token)
        if not self.load and self.training.vocab_size < 256 + len(tokens):
            raise ValueError(
                f"vocab_size {self.training.vocab_size} is too small for 256 bytes and "
                f"{len(tokens)} special tokens. Use at least {256 + len(tokens)}"
            )
        return self

    @property
    def training(self) -> Training:
        return self.train or Training()

    @property
    def spellings(self) -> dict[Role, str]:
        if self.special_tokens is None:
            return {} if self.load else dict(DEFAULT_SPELLINGS)
        return {token.role: token.spelling for token in self.special_tokens}

    @property
    def hub_model(self) -> re.Match[str] | None:
        """Matches the model's name and revision, if `load` is a Hub id."""
        return HUB_MODEL.fullmatch(self.load or "")

    def shaping(self) -> "TokenizerSettings":
        """Returns only the settings that decide what training gives."""
        names = {"train", "special_tokens", "extra_special_tokens", "added_tokens"}
        return TokenizerSettings.model_validate(self.model_dump(include=names))

    def settings(self) -> dict[str, Any]:
        """Returns every setting that shapes the tokenizer, except a path to load it from."""
        if self.load:
            origin: dict[str, Any] = {
                "load": self.load.removesuffix("@main") if self.hub_model else "tokenizer.json"
            }
        else:
            origin = {"train": self.training.model_dump(mode="json")}
        roles = [{"role": role, "spelling": token} for role, token in self.spellings.items()]
        if self.extend:
            origin["extend"] = self.extend
        if self.added_tokens:
            origin["added_tokens"] = self.added_tokens
        return origin | {"special_tokens": roles, "extra_special_tokens": self.extra_special_tokens}
