"""A tokenizer as tokenmill uses it: a tokenizer.json, and the roles of its special tokens."""

import json
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import get_args

from tokenmill import storage
from tokenmill.display import listed, quoted
from tokenmill.errors import InputError, UsageError
from tokenmill.format.hashing import sha256
from tokenmill.format.roles import ROLES, Framing, SpecialTokens, with_added_tokens
from tokenmill.storage import urls
from tokenmill.tokenizer.spec import spec_of


@dataclass(frozen=True)
class Tokenizer:
    """Encodes as a build does: the spelling of a special token is ordinary text."""

    file: bytes = field(repr=False)
    special_tokens: SpecialTokens
    model_max_length: int | None = None
    original_sha256: str | None = None  # of the loaded file, if it had to be changed

    def __post_init__(self) -> None:
        lookup = with_added_tokens(self.special_tokens, self.file)
        object.__setattr__(self, "special_tokens", lookup)

    @property
    def sha256(self) -> str:
        return sha256(self.file)

    @property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return spec_of(self.file).vocab_size

    def id(self, role: str) -> int:
        return self.special_tokens.id(role)

    def spelling(self, role: str) -> str:
        return self.special_tokens.spelling(role)

    def encode(self, text: str, framing: Framing = "none") -> list[int]:
        if not isinstance(text, str):
            raise UsageError(f"encode takes one string, not {type(text).__name__}.")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise UsageError(f"Cannot encode {quoted(text)}: it has a lone surrogate. Remove that.")
        if framing not in get_args(Framing):
            raise UsageError(f"The framing must be one of {listed(get_args(Framing))}.")
        before, after = self.special_tokens.frame(framing)
        ids = spec_of(self.file).encode([text])[0].ids
        if found := reserved(self).keys() & ids:
            raise InputError(f"Cannot encode {quoted(text)}: {yields_reserved(self, min(found))}")
        return [*before, *ids, *after]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        numbers = list(map(operator.index, ids))
        if numbers and not 0 <= min(numbers) <= max(numbers) < self.vocab_size:
            raise UsageError(f"Cannot decode ids outside 0 to {self.vocab_size - 1:,}.")
        return str(spec_of(self.file).reference.decode(numbers, skip_special_tokens))

    def save(self, folder: urls.Location) -> None:
        """Writes a folder that `load_tokenizer` and `AutoTokenizer` load."""
        folder = urls.absolute(folder)
        if storage.stat(older := urls.join(folder, "special_tokens_map.json")):  # it would overrule
            roles = {f"{role}_token": text for role, text in self.special_tokens.spellings.items()}
            storage.write(older, json.dumps(roles, indent=2).encode() + b"\n")
        storage.write(urls.join(folder, "tokenizer_config.json"), config_file(self))
        storage.write(urls.join(folder, "tokenizer.json"), self.file)


def config_file(tokenizer: Tokenizer) -> bytes:
    """tokenizer_config.json. A role that the tokenizer lacks is null, so nobody guesses it."""
    config: dict[str, object] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        **{f"{role}_token": tokenizer.special_tokens.spellings.get(role) for role in ROLES},
    }
    if tokenizer.model_max_length:
        config["model_max_length"] = tokenizer.model_max_length
    return json.dumps(config, indent=2).encode() + b"\n"


def own_unk(tokenizer: Tokenizer) -> int | None:
    """The id that the model gives to unknown text, unless another role shares it."""
    unk = spec_of(tokenizer.file).unk
    roles = [role for role, number in tokenizer.special_tokens.ids.items() if number == unk]
    return unk if roles in ([], ["unk"]) else None


def reserved(tokenizer: Tokenizer) -> dict[int, str]:
    """The ids that no document may hold, with their spellings."""
    unk = own_unk(tokenizer)
    return {
        number: text for text, number in spec_of(tokenizer.file).special.items() if number != unk
    }


def yields_reserved(tokenizer: Tokenizer, number: int) -> str:
    return (
        f"its text encodes to the special token {quoted(reserved(tokenizer)[number])} "
        f"(id {number}). Remove that text, or use a tokenizer that cannot spell the token."
    )
