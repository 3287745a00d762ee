"""`AutoTokenizer` itself gives the ids and roles that tokenmill takes from a tokenizer's folder."""

import json
import shutil

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import tokenmill
from support.corpora import texts
from support.tokenizer_folders import ACCEPTED, END, file, files, saved, token
from tokenmill import InputError
from tokenmill.dataset.roles import ROLES
from tokenmill.tokenizer.load import classes as model_types

pytestmark = pytest.mark.interop

TEXTS = [*texts(5), " It's  WE'LL 1234567\r\n\n\tÉe\u0301 ﬁ ① 東京 🙂 ", "AB!! <a> <b>x<c> <d>"]
BYTE_LEVEL = ["GPT2", "CodeGen", "Roberta", "Bart", "Longformer", "GPTNeoX", "Qwen2", "Qwen3_5"]


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, split_special_tokens=True)


def assert_agree(folder, documents=TEXTS):
    ours, theirs = tokenmill.load_tokenizer(folder), auto(folder)
    wanted = theirs(documents, add_special_tokens=False).input_ids
    assert list(map(ours.encode, documents)) == wanted
    roles = {role: getattr(theirs, f"{role}_token_id") for role in ROLES}
    roles = {role: number for role, number in roles.items() if number is not None}
    assert {role: ours.id(role) for role in roles} == roles
    assert ours.vocab_size == len(theirs)
    for spelling, number in theirs.get_added_vocab().items():
        assert ours.decode([number]) == theirs.backend_tokenizer.decode([number], False), spelling


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_literal_values_are_those_of_transformers(tmp_path, name):
    case = ACCEPTED[name]
    theirs = auto(saved(tmp_path, case.files))
    assert theirs.encode(case.text, add_special_tokens=False) == case.ids
    assert {role: getattr(theirs, f"{role}_token_id") for role in case.roles} == case.roles
    assert {text: theirs.convert_tokens_to_ids(text) for text in case.added} == case.added
    assert_agree(tmp_path)


@pytest.mark.parametrize(
    "model",
    [
        "openai-community/gpt2",
        "google-t5/t5-small",
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
    ],
)
def test_real_models(pretrained, model):
    assert_agree(pretrained(model))


def test_smollm2_differs_only_as_its_warning_says(pretrained):
    folder = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    with pytest.warns(UserWarning, match="white space before a digit"):
        assert_agree(folder, texts(20))
    ours = tokenmill.load_tokenizer(folder, ignore_class=True)
    assert ours.encode("a  1") != auto(folder).encode("a  1", add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *((name, {"add_prefix_space": True}) for name in BYTE_LEVEL),
        *((name, {"do_lower_case": False}) for name in ("Bert", "DistilBert", "Electra")),
        ("MobileBert", {"strip_accents": False}),
        ("Bert", {"tokenize_chinese_chars": False}),
        ("Llama", {"legacy": True}),
        ("Llama", {"add_prefix_space": False}),
        ("XLMRoberta", {"add_prefix_space": False}),
        ("T5", {}),
        ("Gemma", {}),
    ],
)
def test_each_class_is_known_with_its_settings(tmp_path, pretrained, name, setting):
    import transformers

    kind = getattr(transformers, f"{name}Tokenizer")
    if name in BYTE_LEVEL:
        arguments = {"vocab": file()["model"]["vocab"], "merges": [("A", "B")]}
    elif name in ("Llama", "Gemma"):
        tokens = ["<unk>", "▁", "A", "▁A", *(f"<0x{byte:02X}>" for byte in range(256))]
        arguments = {"vocab": {t: n for n, t in enumerate(tokens)}, "merges": [("▁", "A")]}
    else:
        arguments = {}
    kind(**arguments).save_pretrained(tmp_path / "plain")
    kind(**arguments, **setting).save_pretrained(tmp_path / "set")
    config = {"tokenizer_class": f"{name}Tokenizer"}
    assert_agree(saved(tmp_path / "plain", {"tokenizer_config.json": config}), TEXTS[:-1])
    assert_agree(saved(tmp_path / "set", {"tokenizer_config.json": config | setting}), TEXTS[:-1])
    if setting:
        shutil.copy(tmp_path / "set" / "tokenizer_config.json", tmp_path / "plain")
        with pytest.raises(InputError, match=next(iter(setting))):
            tokenmill.load_tokenizer(tmp_path / "plain")


def test_the_tables_of_model_types_are_those_of_transformers():
    from transformers.models.auto import tokenization_auto as source

    classless = ("TokenizersBackend", "MistralCommonBackend")
    names = {
        kind: "" if name in classless else str(name).removesuffix("Fast").removesuffix("Tokenizer")
        for kind, name in source.TOKENIZER_MAPPING_NAMES.items()
    }
    forced = source.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
    assert {kind for kind, name in names.items() if not name} == model_types.CLASSLESS_TYPES
    assert {kind: names[kind] for kind in forced if names[kind]} == model_types.FORCED_CLASSES
    defaults = {kind: names.get(kind, "") for kind in model_types.DEFAULT_CLASSES}
    assert defaults == model_types.DEFAULT_CLASSES


SPELLINGS = st.sampled_from(["<a>", "<b>", "<c>", "<d>"])
NAMES = st.fixed_dictionaries(
    {},
    optional={
        **dict.fromkeys(["eos_token", "pad_token", "sep_token", "image_token"], SPELLINGS),
        "additional_special_tokens": st.lists(SPELLINGS, max_size=2, unique=True),
        "extra_special_tokens": st.lists(SPELLINGS, max_size=2, unique=True),
    },
)


@settings(max_examples=500, phases=[Phase.generate])
@given(data=st.data())
def test_any_mix_of_files_agrees_or_is_refused(tmp_path_factory, data):
    def some_tokens():
        spellings = ["<a>", "<b>", "<c>"][: data.draw(st.integers(0, 3))]
        flags = [data.draw(st.tuples(st.booleans(), st.booleans())) for _ in spellings]
        made = [token(s, a, lstrip=b) for s, (a, b) in zip(spellings, flags, strict=True)]
        return dict(enumerate(made, 259))

    config = data.draw(NAMES)
    config["tokenizer_class"] = data.draw(st.sampled_from(["GPT2Tokenizer", "TokenizersBackend"]))
    if data.draw(st.booleans()):
        config["added_tokens_decoder"] = {258: token(END)} | some_tokens()
    others = {
        "special_tokens_map.json": data.draw(NAMES),
        "added_tokens.json": {entry["content"]: n for n, entry in some_tokens().items()},
    }
    contents = files(file(some_tokens()), others, **config)
    folder = saved(tmp_path_factory.mktemp("mix"), contents)
    try:
        # A role's token is always special to tokenmill, so its spelling is ordinary text.
        roles = tokenmill.load_tokenizer(folder).special_tokens.spellings.values()
        others = [text for text in ("<a>", "<b>", "<c>", "<d>", "") if text not in roles]
        assert_agree(folder, [f"A {text}B" for text in others])
    except InputError as error:
        assert "disagree" in str(error), json.dumps(contents)
