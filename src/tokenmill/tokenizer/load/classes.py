"""Knows how the tokenizer classes of `transformers` 5 treat text, and checks a file against that.

Such a class takes only the vocabulary from tokenizer.json, and builds the rest anew from the
config. Other libraries follow the file, so where the two differ nothing says which ids are right.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenmill.display import quoted
from tokenmill.errors import InputError
from tokenmill.tokenizer.load.files import CONFIG, FILE, SideFiles
from tokenmill.tokenizer.spec import QWEN, TokenizerSpec, components

Component = dict[str, Any]

_REMEDY = (
    f"To follow {FILE}, set tokenizer.ignore_class to true. To follow the class, save the "
    "tokenizer with AutoTokenizer's save_pretrained, and load that folder with the same setting."
)
_CLASSLESS_NAMES = ("", "PreTrained", "TokenizersBackend", "PythonBackend", "Bloom")
_QWEN3_5_PATTERN = QWEN.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
_NFC = {"type": "NFC"}
_DIGITS = {"type": "Digits", "individual_digits": True}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_BPE = {"type": "BPE", "unk_token": None, "byte_fallback": False, "ignore_merges": False}
_BPE |= dict.fromkeys(["continuing_subword_prefix", "end_of_word_suffix"])


class TokenizerClass(NamedTuple):
    """What a class builds, given a config.

    Attributes:
        model: The settings of its model, as a tokenizer.json has them.
        named: The tokens that it has unless the config names others, by keys such as "eos_token".
        settings: The keys of the config that change its ids.
        extra: The special tokens that it has unless the config lists others.
        marks_extra: Whether the extra tokens become special even if they are listed as plain.
    """

    name: str
    model: Component
    normalizers: list[Component]
    splitters: list[Component]
    named: dict[str, str]
    settings: str = "add_prefix_space"
    extra: tuple[str, ...] = ()
    marks_extra: bool = False


def class_of(side: SideFiles, spec: TokenizerSpec | None, where: str) -> TokenizerClass | None:
    """Returns the class that `AutoTokenizer` picks, or None if it takes the file as it is."""
    custom_code = side.config.get("auto_map") or {}
    if not isinstance(custom_code, dict) or "AutoTokenizer" in custom_code:
        raise InputError(
            f"The {CONFIG} of {where} names code of its own under auto_map, which may give other "
            f"ids than {FILE}. {_REMEDY}"
        )
    for key in ("fast_tokenizer_files", "fix_mistral_regex", "init_inputs"):
        if side.config.get(key):
            raise InputError(
                f"The {CONFIG} of {where} sets {key}, with which AutoTokenizer may give other ids "
                f"than {FILE}. {_REMEDY}"
            )
    model_type = str(side.model_config.get("model_type") or "")
    declared = side.config.get("tokenizer_class") or side.model_config.get("tokenizer_class")
    name = str(declared or "").removesuffix("Fast").removesuffix("Tokenizer")
    if model_type in CLASSLESS_TYPES:
        return None
    if model_type in FORCED_CLASSES:
        name = FORCED_CLASSES[model_type]
    elif model_type and not declared:
        name = DEFAULT_CLASSES.get(model_type, model_type)
    if name in _CLASSLESS_NAMES or (name == "Llama" and spec and spec.byte_level):
        return None
    if found := _known_class(name, side, spec):
        return found
    chosen_by = "tokenizer_class" if declared and model_type not in FORCED_CLASSES else "model_type"
    value = str(declared) if chosen_by == "tokenizer_class" else model_type
    raise InputError(
        f"The {chosen_by} of {where} is {quoted(value)}, for which tokenmill cannot tell whether "
        f"AutoTokenizer gives the ids of {FILE}. {_REMEDY}"
    )


def _known_class(name: str, side: SideFiles, spec: TokenizerSpec | None) -> TokenizerClass | None:
    config, full_name, end = side.config, f"{name}Tokenizer", "<|endoftext|>"
    prefix_space = config.get("add_prefix_space")
    byte_level = {"type": "ByteLevel", "add_prefix_space": bool(prefix_space), "use_regex": True}
    roberta = _named(bos="<s>", eos="</s>", unk="<unk>", pad="<pad>", mask="<mask>")
    roberta |= _named(sep="</s>", cls="<s>")
    charsmap = components(spec.json["normalizer"]) if spec else []
    charsmap = [part for part in charsmap if part["type"] == "Precompiled"][:1]
    match name:
        case "GPT2" | "CodeGen":
            named = _named(bos=end, eos=end, unk=end)
            return TokenizerClass(full_name, _BPE, [], [byte_level], named)
        case "Roberta" | "Bart" | "Longformer":
            return TokenizerClass(full_name, _BPE, [], [byte_level], roberta)
        case "GPTNeoX":
            named = _named(bos=end, eos=end, unk=end, pad="<|padding|>")
            return TokenizerClass(full_name, _BPE, [_NFC], [byte_level], named)
        case "Qwen2" | "Qwen3_5":
            pattern = {"Regex": QWEN if name == "Qwen2" else _QWEN3_5_PATTERN}
            split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
            splitters = [split, byte_level | {"use_regex": False}]
            named = _named(eos=end, unk=end, pad=end)
            return TokenizerClass(
                full_name, _BPE, [_NFC], splitters, named, marks_extra=name == "Qwen2"
            )
        case "Llama":
            scheme = "always" if config.get("legacy") else "first"
            splitters = [_metaspace("never" if prefix_space is False else scheme, split=False)]
            named = _named(bos="<s>", eos="</s>", unk="<unk>")
            model = _BPE | {"byte_fallback": True}
            return TokenizerClass(
                full_name, model, [], splitters, named, "legacy, add_prefix_space"
            )
        case "Gemma":
            named = _named(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
            model = _BPE | {"byte_fallback": True}
            return TokenizerClass(full_name, model, [_MARK_SPACES], [], named, "")
        case "T5":
            count = config.get("extra_ids", 100)
            extra = tuple(f"<extra_id_{n}>" for n in range(count if type(count) is int else 0))
            splitters = [{"type": "WhitespaceSplit"}, _metaspace("always", split=True)]
            named = _named(eos="</s>", unk="<unk>", pad="<pad>")
            return TokenizerClass(full_name, _unigram(2), charsmap, splitters, named, "", extra)
        case "XLMRoberta":
            scheme = "always" if config.get("add_prefix_space", True) else "never"
            splitters = [{"type": "WhitespaceSplit"}, _metaspace(scheme, split=True)]
            return TokenizerClass(full_name, _unigram(3), charsmap, splitters, roberta)
        case "Bert" | "DistilBert" | "Electra" | "MobileBert":
            return _bert(full_name, side)
    return None


def _bert(name: str, side: SideFiles) -> TokenizerClass:
    model = {
        "type": "WordPiece",
        "unk_token": side.named.get("unk_token", "[UNK]"),
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
    }
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": side.config.get("tokenize_chinese_chars", True),
        "strip_accents": side.config.get("strip_accents"),
        "lowercase": side.config.get("do_lower_case", True),
    }
    named = _named(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
    settings = "do_lower_case, strip_accents, tokenize_chinese_chars"
    return TokenizerClass(
        name, model, [normalizer], [{"type": "BertPreTokenizer"}], named, settings
    )


def _named(**spellings: str) -> dict[str, str]:
    return {f"{role}_token": spelling for role, spelling in spellings.items()}


def _metaspace(scheme: str, split: bool) -> Component:
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


def _unigram(unk_id: int) -> Component:
    return {"type": "Unigram", "unk_id": unk_id, "byte_fallback": False}


def loses_digit_split(chosen: TokenizerClass, spec: TokenizerSpec) -> bool:
    """Says whether the class leaves out the split at each digit that SmolLM2's file begins with.

    That leaves no doubt: such models were trained with the split, and name GPT-2's class only
    because it followed the file until `transformers` 5.
    """
    return chosen.name == "GPT2Tokenizer" and spec.splitters[:1] == [_DIGITS]


def require_same_pipeline(
    chosen: TokenizerClass, spec: TokenizerSpec, side: SideFiles, where: str
) -> None:
    """Raises unless the class and the file give the same ids to any text."""
    model = {key: spec.model.get(key) for key in chosen.model}
    model = {key: None if value == "" else value for key, value in model.items()}
    if model["type"] == "BPE" and (spec.has_every_byte or spec.model["byte_fallback"]):
        model["unk_token"] = None  # No text is unknown.
    normalizers = components(spec.json["normalizer"])
    splitters = spec.splitters[1:] if loses_digit_split(chosen, spec) else spec.splitters
    if normalizers == [_MARK_SPACES]:  # No space is left to split at.
        splitters = [part for part in splitters if part.get("pattern") != {"String": " "}]
    for what, in_file, in_class in (
        ("model", [model], [chosen.model]),
        ("normalizer", normalizers, chosen.normalizers),
        ("pre-tokenizer", splitters, chosen.splitters),
    ):
        in_file, in_class = list(map(_effect, in_file)), list(map(_effect, in_class))
        if in_file != in_class:
            settings = f" and its settings ({chosen.settings})" if chosen.settings else ""
            raise InputError(
                f"The files of {where} disagree: {FILE} has the {what} "
                f"{_describe(in_file, in_class)}, but with the tokenizer_class {chosen.name}"
                f"{settings} AutoTokenizer builds {_describe(in_class, in_file)}. {_REMEDY}"
            )
    if side.numbered_in == CONFIG:
        _require_all_listed(chosen, spec, side, where)


def _require_all_listed(
    chosen: TokenizerClass, spec: TokenizerSpec, side: SideFiles, where: str
) -> None:
    """Refuses an added token that only the file has, since a class takes them from the config."""
    listed = {token.content for token in side.numbered.values()}
    for token in spec.json["added_tokens"]:
        text = token["content"]
        keeps_ids = token["special"] and spec.reference.model.token_to_id(text) is not None
        if text not in listed and not keeps_ids:
            raise InputError(
                f"The files of {where} disagree: {FILE} adds the token {quoted(text)}, which "
                f"{chosen.name} leaves out because added_tokens_decoder lacks it. {_REMEDY}"
            )


def _effect(component: Mapping[str, Any]) -> Component:
    """Returns a component without the settings that cannot change an id."""
    effect = {key: value for key, value in component.items() if key != "trim_offsets"}
    if effect["type"] == "BertNormalizer" and effect["strip_accents"] is None:
        effect["strip_accents"] = effect["lowercase"]
    return effect


def _describe(parts: list[Component], others: list[Component]) -> str:
    """Names components, with the settings in which they differ from others of their type."""
    descriptions = []
    for part in parts:
        other = next((found for found in others if found["type"] == part["type"]), part)
        differing = [f"{k}: {json.dumps(v)}" for k, v in part.items() if other.get(k) != v]
        descriptions.append(part["type"] + (f" ({', '.join(differing)})" if differing else ""))
    return " + ".join(descriptions) or "none"


# Says which tokenizer class `AutoTokenizer` picks for the `model_type` in a config.json.
# tests/interop/test_tokenizer_folders.py compares these tables with those of `transformers`.

# These types get no class, so tokenizer.json is taken as it is, whatever class the folder names.
_CLASSLESS = """
    EvollaModel arctic aria beam bigbird_pegasus canary chatlm cohere_asr ernie4_5
    ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe glm_image
    glmasr got_ocr2 gpt_bigcode gradium_phonon_tts granite granitemoe granitemoehybrid
    granitemoeshared h2ovl_chat hyperclovax hyperclovax_vlm internlm2 internlm3 iquestcoder
    jamba kimi_k25 kimi_linear kosmos-2 llava llava_next mimo_v2_flash minicpm3 minicpm_ocr
    minicpmv minicpmv4_6 minicpmv4_7 minimax_m2 ministral ministral3 mistral mistral3
    mistral_large4 mixtral modernbert modernbert-decoder molmo molmo2 nemo_speechlm nemotron
    nvfp4 nystromformer olmo2 olmo3 olmo_hybrid omniasr opencua openvla paddleocr_vl
    pegasus_x persimmon phi3 phi3_v phimoe pix2struct pixtral pocket_tts smolvlm stablelm
    step3_vl umt5 vipllava voxtral voxtral_realtime xlm-roberta-xl
"""
CLASSLESS_TYPES = frozenset(_CLASSLESS.split())

# These types get this class, whatever class the folder names.
FORCED_CLASSES = {
    "hyperclovax_vision_v2": "GPT2",
    "qwen2": "Qwen2",
    "qwen3_5": "Qwen3_5",
    "qwen3_5_moe": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5",
    "qwen4_exp": "Qwen3_5",
    "siglip2": "Siglip2",
}

# These types get this class if the folder names none.
DEFAULT_CLASSES = {
    **dict.fromkeys(["gpt2", "gpt_neo", "gptj", "opt", "phi", "codegen", "starcoder2"], "GPT2"),
    **dict.fromkeys(["gpt_neox", "mamba", "mamba2", "mpt", "olmo", "olmoe", "rwkv"], "GPTNeoX"),
    **dict.fromkeys(["roberta", "bart", "longformer"], "Roberta"),
    **dict.fromkeys(["bert", "distilbert", "electra"], "Bert"),
    **dict.fromkeys(["qwen2_moe", "qwen3", "qwen3_moe"], "Qwen2"),
    **dict.fromkeys(["gemma", "gemma2", "gemma3", "gemma3_text"], "Gemma"),
    **dict.fromkeys(["t5", "mt5"], "T5"),
    "xlm-roberta": "XLMRoberta",
    "llama": "",
}
