"""Tokenizers that normalize and split text as current models do, on vocabularies trained here."""

import itertools
import json

import tokenizers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers, trainers

from tokenmill.tokenizer import spec as patterns
from tokenmill.tokenizer import training
from tokenmill.tokenizer.settings import TokenizerSettings
from tokenmill.tokenizer.spec import LETTERS, token_bytes
from tokenmill.tokenizer.training import train


def _splits(*regexes, behavior="isolated", invert=False):
    splits = [pre_tokenizers.Split(Regex(regex), behavior, invert) for regex in regexes]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


def _raw(*spellings):
    return [AddedToken(spelling, normalized=False) for spelling in spellings]


_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_MARK = normalizers.Replace(" ", "▁")
SPECIAL = "<|endoftext|>"

# Each has its pre-tokenizer, and may have a normalizer, added tokens and what else sets it apart.
BYTE_LEVEL = {
    "gpt-2": {"split": _GPT2},
    "llama-3": {"split": _splits(patterns.GPT4), "from_ranks": True},
    "qwen-3": {
        "split": _splits(patterns.QWEN),
        "normalizer": normalizers.NFC(),
        "added": _raw("</think>", "<K>"),
    },
    "olmo-2": {
        "split": _splits(patterns.GPT4, behavior="removed", invert=True),
        "added": _raw("<|extra_id_10|>"),
    },
    "gpt-oss": {"split": _splits(patterns.O200K), "from_ranks": True},
    "deepseek-v3": {
        "split": _splits(*patterns.DEEPSEEK),
        "normalizer": normalizers.Sequence([]),
        "added": [AddedToken("<｜tool▁sep｜>", normalized=True)],
    },
    "smollm-2": {
        "split": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), _GPT2]),
        "lacks": b"\x04\x06\x13\x14\x16\x1d\xf1\xf2",
    },
    "nanochat": {"split": _splits(patterns.NANOCHAT_POSSESSIVE), "from_ranks": True},
    "nanochat, spelled plainly": {"split": _splits(patterns.NANOCHAT)},
    "tiktoken's gpt-4": {"split": _splits(patterns.GPT4_POSSESSIVE)},
}
SENTENCEPIECE = {
    "llama-2": {"normalizer": normalizers.Sequence([normalizers.Prepend("▁"), _MARK])},
    "gemma-3": {
        "split": pre_tokenizers.Split(" ", "merged_with_previous"),
        "normalizer": _MARK,
        "added": _raw("<unused6241>", "\n\n", "▁▁"),
    },
    "mistral": {"split": pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
}
SHAPES = BYTE_LEVEL | SENTENCEPIECE


def merges_across_words(texts, count, byte_level):
    """These merges cross the ends of words, so that a tokenizer's ids show where those are."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    else:
        tokenizer.normalizer = _MARK
    trainer = trainers.BpeTrainer(vocab_size=count, limit_alphabet=count // 4, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return list(map(tuple, json.loads(tokenizer.to_str())["model"]["merges"]))


def merges_learned_from(texts, count):
    """Trains on an Arrow array, and gives the merges by whether they are for a byte-level shape.

    As in SentencePiece, no token of the other shapes reaches into the next word. One such token
    makes gigatoken three times as slow.
    """
    settings = TokenizerSettings(train={"vocab_size": count, "split_pattern": "gpt4"})
    of_bytes = list(map(tuple, json.loads(train([texts], settings).file)["model"]["merges"]))
    of_letters, tokens = [], set()
    for pair in of_bytes:
        parts = [token_bytes(part).decode(errors="replace").replace(" ", "▁") for part in pair]
        if "▁" in "".join(parts).lstrip("▁"):
            continue
        if all(part in tokens or (len(part) == 1 and part != "\ufffd") for part in parts):
            of_letters.append(tuple(parts))
            tokens.add("".join(parts))
    return {True: of_bytes, False: of_letters}


def shaped(name, merges):
    """Returns the tokenizer.json of one of SHAPES, with these merges."""
    shape = SHAPES[name]
    if name in BYTE_LEVEL:
        lacking = {LETTERS[byte] for byte in shape.get("lacks", b"")}
        merges = [pair for pair in merges if lacking.isdisjoint("".join(pair))]
        alphabet = [letter for letter in LETTERS.values() if letter not in lacking]
        options = {"ignore_merges": shape.get("from_ranks", False)}
    else:
        letters = sorted({letter for pair in merges for letter in "".join(pair)} | {"▁"})
        alphabet = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
        options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    ids = dict(zip(dict.fromkeys([*alphabet, *map("".join, merges)]), itertools.count()))
    if shape.get("from_ranks"):  # A file made from tiktoken's ranks has every way to form a token.
        halves = ((token[:at], token[at:]) for token in ids for at in range(1, len(token)))
        merges = [pair for pair in halves if pair[0] in ids and pair[1] in ids]
        merges.sort(key=lambda pair: (ids["".join(pair)], ids[pair[0]], ids[pair[1]]))
    tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = shape.get("normalizer"), shape.get("split")
    if name in BYTE_LEVEL:
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([SPECIAL, *["<unk>"] * (name in SENTENCEPIECE)])
    tokenizer.add_tokens(shape.get("added", []))
    return tokenizer.to_str().encode()


def trained_by_tokenizers(documents, settings):
    wanted = settings.training
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=wanted.vocab_size,
        min_frequency=wanted.min_frequency,
        special_tokens=[*settings.spellings.values(), *settings.extra_special_tokens],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=wanted.max_token_length and wanted.max_token_length + 1,  # Exclusive.
        show_progress=False,
    )
    tokenizer = training._assemble(wanted, tokenizers.models.BPE())
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer.to_str(pretty=True)
