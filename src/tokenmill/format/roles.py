"""The roles of special tokens, their usual spellings, and the framings that use them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import msgspec

from tokenmill.display import listed, quoted
from tokenmill.errors import UsageError

Role = Literal["pad", "unk", "bos", "eos", "mask"]
Framing = Literal["eos", "bos", "bos+eos", "none"]
ROLES: tuple[Role, ...] = get_args(Role)

# "[MASK]" and "<eos>" occur in real text. This namespace does not.
DEFAULT_SPELLINGS: dict[Role, str] = {role: f"<|tm7c41e9b05d:{role}|>" for role in ROLES}

# Best first. GPT-2 and its heirs have one token for eos, bos and unk.
_USUAL: dict[Role, tuple[str, ...]] = {
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "unk": ("[UNK]", "<unk>", "<|unk|>", "<|endoftext|>"),
    "bos": ("[BOS]", "<bos>", "<|bos|>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "[CLS]"),
    "eos": ("[EOS]", "<eos>", "<|eos|>", "</s>", "<|end_of_text|>", "<|endoftext|>", "[SEP]"),
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
}
_USUAL["bos"] += ("<|endoftext|>",)


def fit(role: Role, spelling: str) -> int | None:
    """How usual a spelling is for a role: 0 is best, and None is not at all."""
    if re.fullmatch(rf"<\|.*:{role}\|>", spelling, re.IGNORECASE):
        return 0
    usual = [known.lower() for known in _USUAL[role]]
    return usual.index(spelling.lower()) + 1 if spelling.lower() in usual else None


class _Added(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_Added] = []


@dataclass(frozen=True)
class SpecialTokens:
    """Finds a special token by its role, by its spelling, or by any usual spelling of its role."""

    ids: Mapping[str, int]
    spellings: Mapping[str, str]
    _others: Mapping[str, int] = field(default_factory=dict, repr=False)  # those with no role

    def id(self, role: str) -> int:
        return self._others[role] if self._is_other(role) else self.ids[self._require(role)]

    def spelling(self, role: str) -> str:
        return role if self._is_other(role) else self.spellings[self._require(role)]

    def __contains__(self, role: str) -> bool:
        return self._is_other(role) or self._role(role) in self.ids

    def _is_other(self, name: str) -> bool:
        return name in self._others and name not in ROLES

    def _role(self, name: str) -> str | None:
        own = (role for role, spelling in self.spellings.items() if spelling == name)
        usual = (role for role in reversed(ROLES) if fit(role, name) is not None)
        bare = name.lower().removesuffix("_token")
        return bare if bare in ROLES else next(own, None) or next(usual, None)

    def _require(self, name: str) -> str:
        role = self._role(name)
        if role is None or role not in self.ids:
            raise UsageError(
                f"The tokenizer has no token for {quoted(name)} (its roles: {listed(self.ids)}). "
                "Name one under tokenizer.special_tokens in the recipe."
            )
        return role

    def frame(self, framing: Framing) -> tuple[list[int], list[int]]:
        """The ids before and after each document."""
        before = [self.id("bos")] if "bos" in framing else []
        return before, [self.id("eos")] if "eos" in framing else []


def with_added_tokens(roles: SpecialTokens, file: bytes) -> SpecialTokens:
    """Where a tokenizer.json has a [SEP] of its own, that spelling must not stand for eos."""
    added = msgspec.json.decode(file, type=_TokenizerFile).added_tokens
    others = {t.content: t.id for t in added if t.content not in roles.spellings.values()}
    return SpecialTokens(roles.ids, roles.spellings, others)
