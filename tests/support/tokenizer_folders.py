"""Small tokenizer folders, with the ids and roles that `AutoTokenizer` gives each of them."""

import json
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.corpora import write

END = "<|endoftext|>"
# The bytes come first, so "!" is 0 and "A" is 32. Then "!!" is 256, "AB" is 257 and END is 258.
TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "!!", "AB", END]
VOCABULARY = {token: number for number, token in enumerate(TOKENS)}
GPT2_ROLES = {"unk": 258, "bos": 258, "eos": 258}
GPT2 = {"tokenizer_class": "GPT2Tokenizer"}


def token(content, special=True, **flags):
    off = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"content": content, "special": special, **off, **flags}


def file(added=None, **changes):
    """The content of a tokenizer.json like GPT-2's, with more added tokens by their ids."""
    tokenizer = Tokenizer(models.BPE(VOCABULARY, [("!", "!"), ("A", "B")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    entries = [{"id": n, **entry} for n, entry in ({258: token(END)} | (added or {})).items()]
    return json.loads(tokenizer.to_str()) | {"added_tokens": entries} | changes


def files(spec=None, others=None, **config):
    config = {"tokenizer_class": "PreTrainedTokenizerFast"} | config
    return {"tokenizer.json": spec or file(), "tokenizer_config.json": config} | (others or {})


def listing(*tokens):
    return dict(enumerate([token(END), *tokens], 258))


def saved(folder, contents):
    texts = {n: c if isinstance(c, str) else json.dumps(c) for n, c in contents.items()}
    return write(folder, texts)


class Folder(NamedTuple):
    files: dict
    text: str
    ids: list[int]
    roles: dict[str, int]
    added: dict[str, int]


PAIR = {"vocab.json": VOCABULARY, "merges.txt": "#version: 0.2\n! !\nA B\n"}
THINK, STOP = token("<think>", special=False), token("<stop>")
OLD_MAP = {"special_tokens_map.json": {"eos_token": END}}

ACCEPTED = {
    "tokens only in the config": Folder(
        files(eos_token="<stop>", added_tokens_decoder=listing(THINK, token("<go>"), STOP)),
        *("<think>A", [259, 32], {"eos": 261}, {"<go>": 260}),
    ),
    "tokens only in the config of a class": Folder(
        files(**GPT2, added_tokens_decoder=listing(THINK, STOP)),
        *("<think>A", [259, 32], GPT2_ROLES, {"<stop>": 260}),
    ),
    "tokens only in added_tokens.json": Folder(
        files(None, {"added_tokens.json": {"<stop>": 260, "<think>": 259}}, eos_token="<stop>"),
        *("<think>A", [259, 32], {"eos": 260}, {}),
    ),
    "the config overrules added_tokens.json": Folder(
        files(None, {"added_tokens.json": {"BA": 259}}, added_tokens_decoder=listing()),
        *("BA", [33, 32], {}, {}),
    ),
    "named tokens that the file lacks": Folder(
        files(
            additional_special_tokens=["<x>"], image_token="<i>", pad_token="<p>", eos_token="<e>"
        ),
        *("A", [32], {"eos": 259, "pad": 260}, {"<i>": 261, "<x>": 262}),
    ),
    "extra tokens by name": Folder(
        files(extra_special_tokens={"image_token": "<i>"}, sep_token="<s>", eos_token=END),
        *("A", [32], {"eos": 258}, {"<s>": 259, "<i>": 260}),
    ),
    "extra tokens in the old map": Folder(
        files(None, {"special_tokens_map.json": {"additional_special_tokens": ["<x>", "<y>"]}}),
        *("A", [32], {}, {"<x>": 259, "<y>": 260}),
    ),
    "a new config overrules the old map": Folder(
        files(file({259: STOP}), OLD_MAP, eos_token="<stop>", added_tokens_decoder=listing(STOP)),
        *("A", [32], {"eos": 259}, {}),
    ),
    "the old map overrules an old config": Folder(
        files(file({259: STOP}), OLD_MAP, eos_token="<stop>"), "A", [32], {"eos": 258}, {}
    ),
    "the config makes a token strip spaces": Folder(
        files(file({259: THINK}), added_tokens_decoder=listing(THINK | {"lstrip": True})),
        *("A <think>", [32, 259], {}, {}),
    ),
    "the config makes a token special": Folder(
        files(file({259: token("BA", False)}), added_tokens_decoder=listing(token("BA"))),
        *("BA", [33, 32], {}, {"BA": 259}),
    ),
    "the config makes a token plain": Folder(
        files(file({259: token("BA")}), **GPT2, added_tokens_decoder=listing(token("BA", False))),
        *("BA", [259], GPT2_ROLES, {}),
    ),
    "an ordinary pad": Folder(files(pad_token="!"), "A!B!!", [32, 0, 33, 256], {"pad": 0}, {}),
    "an ordinary pad that was saved as special": Folder(
        files(file({0: token("!")}), pad_token="!", added_tokens_decoder={0: token("!")}),
        *("A!B!!", [32, 0, 33, 256], {"pad": 0}, {}),
    ),
    "an ordinary separator": Folder(
        files(sep_token="!", eos_token=END), "!", [0], {"eos": 258}, {}
    ),
    "a class brings its own tokens": Folder(
        files(tokenizer_class="RobertaTokenizerFast"),
        *("AB", [257], {"bos": 259, "eos": 260, "unk": 261, "pad": 262, "mask": 263}, {}),
    ),
    "without a class the settings do nothing": Folder(
        files(add_prefix_space=True, do_lower_case=True), "AB", [257], {}, {}
    ),
    "a model type that takes the file as it is": Folder(
        files(None, {"config.json": {"model_type": "olmo2"}}, **GPT2, add_prefix_space=True),
        *("AB", [257], {}, {}),
    ),
    "a byte-level file under Llama's class": Folder(
        files(tokenizer_class="LlamaTokenizerFast"), "AB", [257], {}, {}
    ),
    "vocabulary and merges": Folder(
        PAIR | {"tokenizer_config.json": GPT2}, "AB!!", [257, 256], GPT2_ROLES, {}
    ),
    "vocabulary and merges with a model type": Folder(
        PAIR | {"config.json": {"model_type": "gpt2"}, "added_tokens.json": {"<think>": 259}},
        *("AB<think>", [257, 259], GPT2_ROLES, {}),
    ),
    "vocabulary and merges with a prefix space": Folder(
        PAIR | {"tokenizer_config.json": GPT2 | {"add_prefix_space": True}},
        *("AB", [220, 257], GPT2_ROLES, {}),
    ),
    "vocabulary and merges of Qwen": Folder(
        PAIR | {"tokenizer_config.json": {"tokenizer_class": "Qwen2Tokenizer"}},
        *("e\u0301", [127, 102], {"eos": 258, "unk": 258, "pad": 258}, {}),
    ),
}
