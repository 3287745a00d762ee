"""What a tokenizer.json says of itself: its ids, what it loses, and how to encode with it."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
import tokenizers

from tokenmill.errors import InputError
from tokenmill.format.roles import Role, SpecialTokens
from tokenmill.tokenizer.bytelevel import LETTERS

_BYTES_OF_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))  # Pythia lacks the others, and loses nothing


def steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The steps of a normalizer, pre-tokenizer or decoder, with sequences laid flat."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = next(value for value in part.values() if isinstance(value, list))
    return [step for item in inner for step in steps(item)]


class TokenizerSpec:
    def __init__(self, file: bytes) -> None:
        self.reference = tokenizers.Tokenizer.from_buffer(file)
        self.reference.encode_special_tokens = True  # so their spellings are ordinary text
        # Written out again, since older files leave out fields such as the model's type.
        self.spec: dict[str, Any] = msgspec.json.decode(self.reference.to_str())
        self.model: dict[str, Any] = self.spec["model"]
        self.vocabulary: dict[str, int] = self.reference.get_vocab()
        self.vocab_size = max(self.vocabulary.values(), default=0) + 1
        self.gaps = np.ones(self.vocab_size, bool)  # the ids that stand for no token
        self.gaps[list(self.vocabulary.values())] = False

        added = self.spec["added_tokens"]
        self.special: dict[str, int] = {t["content"]: t["id"] for t in added if t["special"]}
        self.plain_added: list[dict[str, Any]] = [t for t in added if not t["special"]]
        self.unk: int | None = self.model.get("unk_id")
        if self.unk is None:
            self.unk = self.vocabulary.get(self.model.get("unk_token") or "")

        self.normalizers = [step["type"] for step in steps(self.spec["normalizer"])]
        self.splitters = steps(self.spec["pre_tokenizer"])
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.splitters)
        lacking = [byte for byte in _BYTES_OF_UTF8 if LETTERS[byte] not in self.vocabulary]
        self.lacking_bytes = np.array(lacking if self.byte_level else [], np.int64)

    @property
    def drops_text(self) -> bool:
        """Whether the model leaves out what it has no token for, with no unk in its place."""
        covered = self.model.get("byte_fallback") or self.whole_alphabet
        return self.model["type"] == "BPE" and self.unk is None and not covered

    @property
    def whole_alphabet(self) -> bool:
        return self.byte_level and not len(self.lacking_bytes)

    @property
    def lossless(self) -> bool:
        """Whether decoding must give back the normalized text."""
        return (
            self.model["type"] == "BPE"
            and self.whole_alphabet
            and not (self.model["continuing_subword_prefix"] or self.model["end_of_word_suffix"])
            and self.normalizers in ([], ["NFC"], ["NFKC"])
            and [step["type"] for step in steps(self.spec["decoder"])] == ["ByteLevel"]
            and all(map(_keeps_text, self.splitters))
            and all(
                token["content"].isascii()
                and not (token["lstrip"] or token["rstrip"])
                and (token["normalized"] or not self.normalizers)
                for token in self.plain_added
            )
        )

    def roles(self, spellings: Mapping[Role, str]) -> SpecialTokens:
        ids: dict[str, int] = {role: self.special[token] for role, token in spellings.items()}
        return SpecialTokens(ids, dict(zip(ids, spellings.values(), strict=True)))

    def encode(self, texts: list[str]) -> list[tokenizers.Encoding]:
        try:
            return list(self.reference.encode_batch_fast(texts, add_special_tokens=False))
        except Exception as error:
            if type(error) is not Exception:  # its own errors have no class
                raise
            raise InputError(
                f"The tokenizer cannot encode this text: {error}. It needs an unk token that is "
                "in its vocabulary. Add one to its file, or use another tokenizer."
            ) from None

    def normalize(self, text: str) -> str:
        normalizer = self.reference.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


def _keeps_text(step: dict[str, Any]) -> bool:
    if step["type"] == "ByteLevel":
        return not step["add_prefix_space"]
    return step["type"] in ("Split", "Digits", "Punctuation") and step.get("behavior") != "Removed"


@functools.lru_cache(maxsize=4)
def spec_of(file: bytes) -> TokenizerSpec:
    return TokenizerSpec(file)
