"""Decides which tokenizers gigatoken may encode for, and how they are presented to it.

gigatoken accepts more tokenizers than it gets right, so only the kinds that the tests compare with
`tokenizers` are let through.
"""

import functools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import msgspec

from tokenmill.tokenizer import patterns
from tokenmill.tokenizer.bytelevel import BYTES_OF_UTF8, LETTERS
from tokenmill.tokenizer.spec import TokenizerSpec, components

_IN_BYTE_LETTERS = re.compile(f"[{re.escape(''.join(LETTERS.values()))}]+")
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
_BUILT_IN = ((patterns.GPT4,), (patterns.QWEN,), (patterns.O200K,), patterns.DEEPSEEK)
_PREPEND_MARK = {"type": "Prepend", "prepend": "▁"}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


class NoFastPath(Exception):
    """Its message completes a sentence that ends in "because"."""


class DigitCuts(NamedTuple):
    """Where text is cut before gigatoken sees it, for a rule on digits that gigatoken lacks."""

    longest_run: int
    around_runs: bool  # A run is also cut off from the text before it and after it.


class FastPath(NamedTuple):
    file: str  # This is the tokenizer.json that gigatoken gets.
    may_yield_special: bool
    digit_cuts: DigitCuts | None = None


@functools.lru_cache(maxsize=4)
def fast_path(spec: TokenizerSpec) -> FastPath:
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
    regexes, digit_cuts = _word_rules(spec.splitters)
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


def _word_rules(splitters: list[dict[str, Any]]) -> tuple[tuple[str, ...], DigitCuts | None]:
    """Returns the patterns to name to gigatoken, which are none for GPT-2's, and any cuts."""
    match splitters:
        case [{"type": "Digits", "individual_digits": True}, *rest]:
            regexes, _ = _word_rules(rest)
            if regexes != patterns.DEEPSEEK:
                return regexes, DigitCuts(1, around_runs=True)
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return (), None
        case [*splits, {"type": "ByteLevel", "use_regex": False, "add_prefix_space": False}]:
            regexes = tuple(_regex_of(split, alone=len(splits) == 1) for split in splits)
            if regexes in _BUILT_IN:
                return regexes, None
            if regexes == (patterns.GPT4_POSSESSIVE,):
                return (patterns.GPT4,), None
            if regexes in ((patterns.NANOCHAT,), (patterns.NANOCHAT_POSSESSIVE,)):
                return (patterns.GPT4,), DigitCuts(2, around_runs=False)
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
