"""Defines the roles of special tokens, their usual spellings, and the framings that use them."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError

Role = Literal["pad", "unk", "bos", "eos", "mask"]
Framing = Literal["eos", "bos", "bos+eos", "none"]
ROLES: tuple[Role, ...] = get_args(Role)

# "[MASK]" and "<eos>" occur in real text, so the default spellings have a random prefix.
DEFAULT_SPELLINGS: dict[Role, str] = {role: f"<|tm7c41e9b05d:{role}|>" for role in ROLES}

# The likeliest spelling comes first. GPT-2 and its heirs have one token for eos, bos and unk.
_USUAL_SPELLINGS: dict[Role, tuple[str, ...]] = {
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "unk": ("[UNK]", "<unk>", "<|unk|>", "<|endoftext|>"),
    "bos": ("[BOS]", "<bos>", "<|bos|>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos": ("[EOS]", "<eos>", "<|eos|>", "</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
}
_USUAL_SPELLINGS["bos"] += ("<|endoftext|>",)


def spelling_rank(role: Role, spelling: str) -> int | None:
    """Ranks a spelling as a sign of a role. Zero is the surest, and None means no sign at all."""
    if re.fullmatch(rf"<\|.*:{role}\|>", spelling, re.IGNORECASE):
        return 0
    usual = [known.lower() for known in _USUAL_SPELLINGS[role]]
    return usual.index(spelling.lower()) + 1 if spelling.lower() in usual else None


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken] = []


@dataclass(frozen=True)
class SpecialTokens:
    """Looks up a tokenizer's special tokens.

    `id`, `spelling` and `in` take a role ("eos" or "eos_token"), a token's own spelling, or a usual
    spelling of its role ("</s>"). The roles are pad, unk, bos, eos and mask.

    Attributes:
        ids: The id of each role that the tokenizer has.
        spellings: The text of each role's token.
    """

    ids: Mapping[str, int]
    spellings: Mapping[str, str]
    # The ids of the added tokens that have no role, by their spelling.
    _others: Mapping[str, int] = field(default_factory=dict, repr=False)

    def id(self, role: str) -> int:
        """Returns the id for a role or a spelling, or raises UsageError if there is none."""
        if self._has_no_role(role):
            return self._others[role]
        return self.ids[self._require_role(role)]

    def spelling(self, role: str) -> str:
        """Returns this tokenizer's text for a role or a spelling, or raises UsageError."""
        if self._has_no_role(role):
            return role
        return self.spellings[self._require_role(role)]

    def __contains__(self, role: str) -> bool:
        return self._has_no_role(role) or self._find_role(role) in self.ids

    def _has_no_role(self, name: str) -> bool:
        return name in self._others and name not in ROLES

    def _find_role(self, name: str) -> str | None:
        bare = name.lower().removesuffix("_token")
        if bare in ROLES:
            return bare
        for role, spelling in self.spellings.items():
            if spelling == name:
                return role
        for role in reversed(ROLES):  # In this order, "<|endoftext|>" stands for eos.
            if spelling_rank(role, name) is not None:
                return role
        return None

    def _require_role(self, name: str) -> str:
        role = self._find_role(name)
        if role is None or role not in self.ids:
            raise UsageError(
                f"The tokenizer has no token for {quoted(name)} (its roles: {listed(self.ids)}). "
                "Name one under tokenizer.special_tokens in the recipe."
            )
        return role

    def frame(self, framing: Framing) -> tuple[list[int], list[int]]:
        """Returns the ids that a framing, such as "bos+eos", puts before and after a document."""
        before = [self.id("bos")] if "bos" in framing else []
        after = [self.id("eos")] if "eos" in framing else []
        return before, after


def with_added_tokens(roles: SpecialTokens, file: bytes) -> SpecialTokens:
    """Returns `roles` together with the added tokens of a tokenizer.json that have no role.

    Without them, a tokenizer's own [SEP] would be taken for a usual spelling of eos.
    """
    others = {
        token: number
        for token, number in added_token_ids(file).items()
        if token not in roles.spellings.values()
    }
    return SpecialTokens(roles.ids, roles.spellings, others)


@functools.lru_cache(maxsize=4)  # Every job of a shard opens the tokenizer.
def added_token_ids(file: bytes) -> dict[str, int]:
    """Returns the id that a tokenizer.json states for each of its added tokens."""
    added = msgspec.json.decode(file, type=_TokenizerFile).added_tokens
    return {token.content: token.id for token in added}


_FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE_MARK = "▁"


def token_ids(content: dict[str, Any]) -> dict[str, int]:
    """Returns the id of every token in a parsed tokenizer.json."""
    ids = content["model"]["vocab"]
    if isinstance(ids, list):  # Unigram lists its tokens with their scores.
        ids = {token: number for number, (token, _) in enumerate(ids)}
    return {**ids, **{token["content"]: token["id"] for token in content.get("added_tokens", ())}}


def token_byte_counts(file: bytes, vocab_size: int) -> NDArray[np.int64]:
    """Returns the count for each id, which is 0 for a special token.

    A mark for a word's start or end counts as a space. So does the lack of WordPiece's `##`.
    """
    content = msgspec.json.decode(file)
    model, counts = content["model"], np.zeros(vocab_size, np.int64)
    ids = token_ids(content)
    is_byte_level = _has_byte_level(content.get("pre_tokenizer"))
    inside, ending = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")

    def count(token: str) -> int:
        if ending and token.endswith(ending):
            token = token.removesuffix(ending) + " "
        if inside:
            token = token.removeprefix(inside) if token.startswith(inside) else " " + token
        if is_byte_level:
            return len(token)
        if model.get("byte_fallback") and _FALLBACK_BYTE.fullmatch(token):
            return 1
        return len(token.replace(_SPACE_MARK, " ").encode())

    counts[list(ids.values())] = list(map(count, ids))
    for token in content.get("added_tokens", ()):
        text = token["content"] if is_byte_level else token["content"].replace(_SPACE_MARK, " ")
        counts[token["id"]] = 0 if token["special"] else len(text.encode())
    return counts


def _has_byte_level(splitter: dict[str, Any] | None) -> bool:
    if splitter is None:
        return False
    parts = splitter.get("pretokenizers", ())
    return splitter["type"] == "ByteLevel" or any(map(_has_byte_level, parts))


SpecialTokens.__module__ = "tokenmill"  # Pickles then have its public name, wherever it lives.
