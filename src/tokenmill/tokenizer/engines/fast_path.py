"""Decides which tokenizers gigatoken may encode for, and how they are presented to it.

gigatoken accepts more tokenizers than it gets right, so only the kinds that the tests compare with
`tokenizers` are let through.
"""

import functools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tokenmill.corpus.texts import Texts, buffers
from tokenmill.tokenizer.spec import (
    BYTES_OF_UTF8,
    DEEPSEEK,
    GPT4,
    GPT4_POSSESSIVE,
    LETTERS,
    NANOCHAT,
    NANOCHAT_POSSESSIVE,
    O200K,
    QWEN,
    TokenizerSpec,
    components,
)

_IN_BYTE_LETTERS = re.compile(f"[{re.escape(''.join(LETTERS.values()))}]+")
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_BUILT_IN = ((GPT4,), (QWEN,), (O200K,), DEEPSEEK)
_PREPEND_MARK = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class NoFastPath(Exception):
    """Its message completes a sentence that ends in "because"."""


class DigitCuts(NamedTuple):
    """Where text is cut before gigatoken sees it, for a rule on digits that gigatoken lacks."""

    longest_run: int
    around_runs: bool  # A run is also cut off from the text before it and after it.


class FastPath(NamedTuple):
    file: str  # The tokenizer.json that gigatoken gets.
    may_yield_special: bool
    digit_cuts: DigitCuts | None = None


@functools.lru_cache(maxsize=4)
def fast_path_for(spec: TokenizerSpec) -> FastPath:
    """Returns how gigatoken can give a tokenizer's ids, or raises NoFastPath."""
    model = spec.model
    if model["type"] != "BPE":
        raise NoFastPath(f"it is a {model['type']} model")
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise NoFastPath("its tokens mark their place in a word")
    _require_simple_added_tokens(spec)
    # Of a merge that is listed twice, `tokenizers` takes the later rank and gigatoken the earlier.
    merges = list(dict.fromkeys(map(tuple, reversed(model["merges"]))))[::-1]
    merged = set(map("".join, merges))
    if model["byte_fallback"]:
        _require_sentencepiece(spec, merged)
        changes, digit_cuts = {"model": model | {"merges": merges}}, None
    else:
        changes, digit_cuts = _as_byte_level(spec, merges)
    # Without the special tokens, their spellings are ordinary text.
    file = spec.json | changes | {"added_tokens": spec.plain_added, "post_processor": None}
    reachable = model["vocab"] if model["ignore_merges"] else merged
    may_yield_special = any(len(token) == 1 or token in reachable for token in spec.special)
    may_yield_unk = spec.unk is not None and len(spec.lacking_bytes) > 0
    return FastPath(
        msgspec.json.encode(file).decode(), may_yield_special or may_yield_unk, digit_cuts
    )


def _as_byte_level(
    spec: TokenizerSpec, merges: list[Any]
) -> tuple[dict[str, Any], DigitCuts | None]:
    """Returns the changes to a byte-level file, and the cuts that make up for them."""
    if spec.normalizers not in ([], ["NFC"], ["NFKC"]):
        raise NoFastPath("of its normalizer")
    regexes, digit_cuts = word_rules(spec.splitters)
    added = [token["content"] for token in spec.plain_added]
    if any(spec.normalize(text) != text for text in added):
        raise NoFastPath("its normalizer changes one of its added tokens")
    if digit_cuts and any(character.isnumeric() for text in added for character in text):
        raise NoFastPath("it splits digits, and has added tokens with digits")
    # gigatoken would take an entry that is not spelled in bytes for the token with its UTF-8.
    entries = spec.model["vocab"].items()
    vocabulary = {token: number for token, number in entries if _IN_BYTE_LETTERS.fullmatch(token)}
    # It also wants every byte. These ids never come out, since such text goes to the reference.
    lacking = [LETTERS[byte] for byte in spec.lacking_bytes.tolist()]
    vocabulary |= {letter: spec.vocab_size + number for number, letter in enumerate(lacking)}
    splitter: dict[str, Any] = {"type": "ByteLevel"}
    if regexes:
        splits = [{"type": "Split", "pattern": {"Regex": regex}} for regex in regexes]
        splitter = {"type": "Sequence", "pretokenizers": splits}
    model = spec.model | {"vocab": vocabulary, "merges": merges}
    # The engine normalizes with `tokenizers`, since gigatoken's NFC differs from it.
    return {"model": model, "pre_tokenizer": splitter, "normalizer": None}, digit_cuts


def word_rules(splitters: list[dict[str, Any]]) -> tuple[tuple[str, ...], DigitCuts | None]:
    """Returns the patterns to name to gigatoken, which are none for GPT-2's, and any cuts."""
    match splitters:
        case [{"type": "Digits", "individual_digits": True}, *rest]:
            regexes, _ = word_rules(rest)
            if regexes != DEEPSEEK:
                return regexes, DigitCuts(1, around_runs=True)
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return (), None
        case [*splits, {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False}]:
            regexes = tuple(_regex_of(split, alone=len(splits) == 1) for split in splits)
            if regexes in _BUILT_IN:
                return regexes, None
            if regexes == (GPT4_POSSESSIVE,):
                return (GPT4,), None
            if regexes in ((NANOCHAT,), (NANOCHAT_POSSESSIVE,)):
                return (GPT4,), DigitCuts(2, around_runs=False)
    raise NoFastPath("of its pre-tokenizer")


def _regex_of(split: dict[str, Any], alone: bool) -> str:
    """Returns the pattern of a split that makes a word of each match, or else an empty string."""
    how = split["type"], split.get("behavior"), split.get("invert")
    # A pattern that stands alone matches all text, so removing what it does not match is the same.
    if how == ("Split", "Isolated", False) or (alone and how == ("Split", "Removed", True)):
        return str(split["pattern"].get("Regex", ""))
    return ""


def _require_sentencepiece(spec: TokenizerSpec, merged: Collection[str]) -> None:
    """Lets through the forms in which Llama 2, Mistral and Gemma mark their spaces."""
    normalizers = components(spec.json["normalizer"])
    match spec.splitters:
        case []:
            is_known = normalizers in ([_MARK_SPACES], [_PREPEND_MARK, _MARK_SPACES])
        case [{"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}]:
            is_known = normalizers == [_MARK_SPACES] and not spec.splitters[0]["invert"]
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}]:
            is_known = not (normalizers or spec.plain_added)
        case _:
            is_known = False
    if not is_known:
        raise NoFastPath("of its normalizer or pre-tokenizer")
    vocabulary = spec.model["vocab"]
    for byte in BYTES_OF_UTF8:
        if _BYTE_TOKENS[byte] not in vocabulary and (byte > 0x7F or chr(byte) not in vocabulary):
            raise NoFastPath("its vocabulary lacks some bytes")
    if spec.model["ignore_merges"] or any(token in merged for token in _BYTE_TOKENS):
        raise NoFastPath("of its merges")


def _require_simple_added_tokens(spec: TokenizerSpec) -> None:
    """Refuses added tokens that gigatoken could match at other places than `tokenizers` does.

    `tokenizers` lets a special token's spelling hide a token that starts inside it. It also looks
    for the tokens that are not normalized first, wherever the others start.
    """
    added = spec.plain_added
    if any(token["single_word"] or token["lstrip"] or token["rstrip"] for token in added):
        raise NoFastPath("of its added tokens")
    raw = [token["content"] for token in added if not token["normalized"]]
    normalized = [token["content"] for token in added if token["normalized"]]
    if _may_start_inside(raw + normalized, spec.special) or _may_start_inside(raw, normalized):
        raise NoFastPath("of its added tokens")


def _may_start_inside(tokens: Collection[str], others: Iterable[str]) -> bool:
    if not tokens:
        return False
    tails = {other[at:] for other in others for at in range(len(other))}
    whole, starts = set(tokens), {token[:at] for token in tokens for at in range(len(token))}
    return any(
        tail in starts or any(tail[: at + 1] in whole for at in range(len(tail))) for tail in tails
    )


# Finds the characters that gigatoken and `tokenizers` split differently, and cuts around them. The
# two know different versions of Unicode, so what is a letter or a digit to one is a symbol to the
# other. tests/tokenizer/test_engines.py derives the ranges by comparing them on every code point.

# Each range has its first and its last code point.
DISPUTED_RANGES = (
    (0x0295, 0x0295), (0x088F, 0x088F), (0x0C5C, 0x0C5C), (0x0CDC, 0x0CDC),
    (0x1ACF, 0x1ADD), (0x1AE0, 0x1AEB), (0x20C1, 0x20C1), (0x2B96, 0x2B96),
    (0xA7CE, 0xA7CF), (0xA7D2, 0xA7D2), (0xA7D4, 0xA7D4), (0xA7F1, 0xA7F1),
    (0xFBC3, 0xFBD2), (0xFD90, 0xFD91), (0xFDC8, 0xFDCE), (0x10940, 0x10959),
    (0x10EC5, 0x10EC7), (0x10ED0, 0x10ED8), (0x10EFA, 0x10EFB), (0x11B60, 0x11B67),
    (0x11DB0, 0x11DDB), (0x11DE0, 0x11DE9), (0x16EA0, 0x16EB8), (0x16EBB, 0x16ED3),
    (0x16FF2, 0x16FF6), (0x187F8, 0x187FF), (0x18D09, 0x18D1E), (0x18D80, 0x18DF2),
    (0x1CCFA, 0x1CCFC), (0x1CEBA, 0x1CED0), (0x1CEE0, 0x1CEF0), (0x1E6C0, 0x1E6DE),
    (0x1E6E0, 0x1E6F5), (0x1E6FE, 0x1E6FF), (0x1F6D8, 0x1F6D8), (0x1F777, 0x1F77A),
    (0x1F8D0, 0x1F8D8), (0x1FA54, 0x1FA57), (0x1FA8A, 0x1FA8A), (0x1FA8E, 0x1FA8E),
    (0x1FAC8, 0x1FAC8), (0x1FACD, 0x1FACD), (0x1FAEA, 0x1FAEA), (0x1FAEF, 0x1FAEF),
    (0x1FBFA, 0x1FBFA), (0x2B73A, 0x2B73F), (0x2CEA2, 0x2CEAD), (0x323B0, 0x33479),
)  # fmt: skip
DISPUTED = frozenset(
    chr(point) for first, last in DISPUTED_RANGES for point in range(first, last + 1)
)

PIECE_BYTES = 16 << 10
# Every pattern on the fast path ends a word where one of these follows a letter or a digit.
_WORD_END = re.compile(rb"(?<=[0-9A-Za-z\x80-\xbf])(?:[ \n.,]|\xe3\x80\x82|\xef\xbc\x8c)")

# A character's code is its UTF-8 as a number, with zeros at the end to fill four bytes.
_CODES = np.array(sorted(int.from_bytes(c.encode().ljust(4, b"\0")) for c in DISPUTED), np.uint32)
_IS_START = np.zeros((256, 256), bool)  # This is indexed by a character's first two bytes.
_IS_START[_CODES >> 24, _CODES >> 16 & 0xFF] = True
_SECOND_BYTES = {a: np.flatnonzero(row).tolist() for a, row in enumerate(_IS_START) if row.any()}
_FIRST_OF_INDIC = 0xE0
_SCAN_BYTES = 128 << 10  # This much stays in the processor's cache over all passes.


def disputed_rows(texts: Texts) -> NDArray[np.intp]:
    """Returns the rows of the documents that hold a disputed character."""
    data, offsets = buffers(texts)
    found = [np.empty(0, np.intp)]
    for at in range(0, len(data), _SCAN_BYTES):
        for first, starts in _candidates(data[at : at + _SCAN_BYTES + 1]):
            codes = np.zeros(len(starts), np.uint32)
            for byte in range(2 + (first >= 0xE0) + (first >= 0xF0)):
                codes |= data[at + starts + byte].astype(np.uint32) << (24 - 8 * byte)
            found.append(at + starts[_CODES.take(_CODES.searchsorted(codes), mode="clip") == codes])
    return np.unique(offsets.searchsorted(np.concatenate(found), "right") - 1)


def _candidates(data: NDArray[np.uint8]) -> Iterator[tuple[int, NDArray[np.intp]]]:
    """Yields each first byte with the places where it and the next begin a disputed character."""
    highest = data.max()
    for first, seconds in _SECOND_BYTES.items():
        if first <= highest and (matches := data[:-1] == first).any():
            if first == _FIRST_OF_INDIC:  # Such text has too many matches to look up one by one.
                matches &= functools.reduce(np.logical_or, (data[1:] == byte for byte in seconds))
            starts = np.flatnonzero(matches)
            if len(starts := starts[_IS_START[first].take(data[starts + 1])]):
                yield first, starts


def cut_between_words(document: bytes, added_tokens: Sequence[bytes]) -> Iterator[bytes]:
    """Cuts a document into pieces whose ids, joined together, are those of the whole."""
    start = 0
    while start < len(document):
        candidates = (end.start() for end in _WORD_END.finditer(document, start + PIECE_BYTES))
        cuts = (at for at in candidates if _can_cut(document, at, added_tokens))
        stop = next(cuts, len(document))
        yield document[start:stop]
        start = stop


def _can_cut(document: bytes, at: int, added_tokens: Sequence[bytes]) -> bool:
    before = document[max(0, at - 4) : at].decode(errors="ignore")[-1]
    if not before.isalnum() or before in DISPUTED:
        return False
    return not any(
        token in document[max(0, at - len(token) + 1) : at + len(token) - 1]
        for token in added_tokens
    )
