"""Reads from a tokenizer.json which ids it has, what text it loses, and how to encode with it."""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec
import numpy as np
import tokenizers

from tokenmill.dataset.roles import Role, SpecialTokens
from tokenmill.errors import InputError

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]

# A vocabulary spells each byte as a visible letter. These are in the order of their ids.
LETTERS = {byte: chr(byte) for byte in _VISIBLE}
LETTERS |= {byte: chr(0x100 + number) for number, byte in enumerate(_HIDDEN)}
_BYTES = {letter: byte for byte, letter in LETTERS.items()}

# No other byte occurs in UTF-8, so a vocabulary that lacks those, as Pythia's does, loses nothing.
BYTES_OF_UTF8 = (*range(0xC0), *range(0xC2, 0xF5))


def token_bytes(token: str) -> bytes | None:
    """Returns the bytes that a token stands for, or None if it is not spelled in this alphabet."""
    if not set(token) <= _BYTES.keys():
        return None
    return bytes(_BYTES[letter] for letter in token)


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT4 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
QWEN = GPT4.replace(r"\p{N}{1,3}", r"\p{N}")
NANOCHAT = GPT4.replace("{1,3}", "{1,2}")

# tiktoken and nanochat write the same two rules in this way.
GPT4_POSSESSIVE = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
NANOCHAT_POSSESSIVE = GPT4_POSSESSIVE.replace("{1,3}", "{1,2}")

_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)

# DeepSeek V3 splits three times. Its file has real line breaks in place of \r and \n.
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)


def components(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Returns the parts of a normalizer, pre-tokenizer or decoder, with sequences flattened."""
    if part is None:
        return []
    if part["type"] != "Sequence":
        return [part]
    inner = next(value for value in part.values() if isinstance(value, list))
    return [component for item in inner for component in components(item)]


class TokenizerSpec:
    """A parsed tokenizer.json. Get one from `spec_of`, since parsing is slow.

    Attributes:
        reference: The tokenizer as `tokenizers` loads it, whose ids are right by definition.
        json: The file's content, with every default filled in.
        unassigned_ids: A mask of the ids below `vocab_size` that stand for no token.
        special: The id of each special token, by its spelling.
        plain_added: The file's entries for the added tokens that are not special.
        unk: The id that the model gives to text that it cannot spell, if it has one.
        lacking_bytes: The bytes for which a byte-level vocabulary has no token.
    """

    def __init__(self, file: bytes) -> None:
        self.reference = tokenizers.Tokenizer.from_buffer(file)
        self.reference.encode_special_tokens = True  # This makes their spellings ordinary text.
        # The file is written out again, since older ones omit fields such as the model's type.
        self.json: dict[str, Any] = msgspec.json.decode(self.reference.to_str())
        self.model: dict[str, Any] = self.json["model"]
        self.vocabulary: dict[str, int] = self.reference.get_vocab()
        self.vocab_size = max(self.vocabulary.values(), default=0) + 1
        self.unassigned_ids = np.ones(self.vocab_size, bool)
        self.unassigned_ids[list(self.vocabulary.values())] = False

        added = self.json["added_tokens"]
        self.special: dict[str, int] = {
            token["content"]: token["id"] for token in added if token["special"]
        }
        self.plain_added: list[dict[str, Any]] = [token for token in added if not token["special"]]
        self.unk: int | None = self.model.get("unk_id")
        if self.unk is None:
            self.unk = self.vocabulary.get(self.model.get("unk_token") or "")

        self.normalizers = [component["type"] for component in components(self.json["normalizer"])]
        self.splitters = components(self.json["pre_tokenizer"])
        self.byte_level = any(component["type"] == "ByteLevel" for component in self.splitters)
        lacking = [byte for byte in BYTES_OF_UTF8 if LETTERS[byte] not in self.vocabulary]
        self.lacking_bytes = np.array(lacking if self.byte_level else [], np.int64)

    @property
    def drops_text(self) -> bool:
        """Whether the model leaves out what it has no token for, with no unk in its place."""
        covered = self.model.get("byte_fallback") or self.has_every_byte
        return self.model["type"] == "BPE" and self.unk is None and not covered

    @property
    def has_every_byte(self) -> bool:
        return self.byte_level and not len(self.lacking_bytes)

    @property
    def lossless(self) -> bool:
        """Whether decoding must give back the normalized text."""
        return (
            self.model["type"] == "BPE"
            and self.has_every_byte
            and not (self.model["continuing_subword_prefix"] or self.model["end_of_word_suffix"])
            and self.normalizers in ([], ["NFC"], ["NFKC"])
            and [component["type"] for component in components(self.json["decoder"])]
            == ["ByteLevel"]
            and all(map(_keeps_text, self.splitters))
            and all(
                token["content"].isascii()
                and not (token["lstrip"] or token["rstrip"])
                and (token["normalized"] or not self.normalizers)
                for token in self.plain_added
            )
        )

    def roles(self, spellings: Mapping[Role, str]) -> SpecialTokens:
        """Looks up the id of each role's spelling."""
        ids: dict[str, int] = {role: self.vocabulary[token] for role, token in spellings.items()}
        return SpecialTokens(ids, dict(zip(ids, spellings.values(), strict=True)))

    def is_ordinary(self, token: str) -> bool:
        """Says whether a token is a piece of plain text, such as "!", that the model itself gives.

        A token in brackets is not, though a Unigram or WordPiece model gives "<pad>" like any word.
        """
        if token in self.vocabulary and not re.fullmatch(r"<.+>|\[.+\]", token):
            with contextlib.suppress(Exception):  # A model that lacks its unk raises a plain one.
                ids = [found.id for found in self.reference.model.tokenize(token)]
                return ids == [self.vocabulary[token]]
        return False

    def encode(self, texts: list[str]) -> list[tokenizers.Encoding]:
        with self._needing_unk():
            return list(self.reference.encode_batch_fast(texts, add_special_tokens=False))

    def encode_one(self, text: str) -> list[int]:
        """Uses no pool of threads, which a forked child would wait on for ever."""
        with self._needing_unk():
            return list(self.reference.encode(text, add_special_tokens=False).ids)

    @contextmanager
    def _needing_unk(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if type(error) is not Exception:  # `tokenizers` raises plain Exceptions.
                raise
            raise InputError(
                f"The tokenizer cannot encode this text: {error}. It needs an unk token that is "
                "in its vocabulary. Add one to its file, or use another tokenizer."
            ) from None

    def normalize(self, text: str) -> str:
        normalizer = self.reference.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text


def _keeps_text(component: dict[str, Any]) -> bool:
    """Says whether a pre-tokenizer only splits text, without adding or removing any."""
    if component["type"] == "ByteLevel":
        return not component["add_prefix_space"]
    return (
        component["type"] in ("Split", "Digits", "Punctuation")
        and component.get("behavior") != "Removed"
    )


@functools.lru_cache(maxsize=4)
def spec_of(file: bytes) -> TokenizerSpec:
    return TokenizerSpec(file)
