"""A program that trains and loads tokenizers with release 0.1.0. It must keep working as it is."""

import hashlib
import json
import pickle

import pytest

import tokenmill

TEXTS = ["the mill grinds the wheat"] * 9
SETTINGS = {
    "vocab_size": 265,
    "special_tokens": {"pad": "<pad>", "eos": "<eos>"},
    "extra_special_tokens": ["<|im_start|>"],
}
SHA256 = "de1d9104cb8c0bb89ba67ddc3bcc43b8a772600eee7b2b74129b58d0a9af2c43"
THE_MILL = [260, 223, 79, 264, 78]
# The release pickled the special tokens of a tokenizer with SETTINGS. Checkpoints hold such bytes.
PICKLED_LOOKUP = (
    b"\x80\x04\x95\x90\x00\x00\x00\x00\x00\x00\x00\x8c\x16tokenmill.format.roles\x94"
    b"\x8c\rSpecialTokens\x94\x93\x94)\x81\x94}\x94(\x8c\x03ids\x94}\x94(\x8c\x03pad\x94K\x00"
    b"\x8c\x03eos\x94K\x01u\x8c\tspellings\x94}\x94(h\x07\x8c\x05<pad>\x94h\x08\x8c\x05<eos>\x94u"
    b"\x8c\x07_others\x94}\x94\x8c\x0c<|im_start|>\x94K\x02sub."
)


@pytest.fixture(scope="module")
def tokenizer():
    return tokenmill.train_tokenizer(TEXTS, **SETTINGS)


def assert_is_the_lookup(lookup):
    assert isinstance(lookup, tokenmill.SpecialTokens)
    assert lookup.ids == {"pad": 0, "eos": 1}
    assert lookup.spellings == {"pad": "<pad>", "eos": "<eos>"}
    assert [lookup.id(name) for name in ("eos", "<eos>", "[PAD]", "<|im_start|>")] == [1, 1, 0, 2]
    assert lookup.spelling("</s>") == "<eos>"


def test_training_gives_the_released_file_from_strings_or_batches(tokenizer):
    assert isinstance(tokenizer, tokenmill.Tokenizer)
    assert (tokenizer.sha256, tokenizer.vocab_size) == (SHA256, 265)
    assert tokenmill.train_tokenizer(iter([TEXTS[:4], TEXTS[4:]]), **SETTINGS).sha256 == SHA256


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("settings", "text", "pieces"),
    [
        ({}, "mill 1234", ["mill", " 1234"]),
        ({"min_frequency": 10}, "mill", ["m", "i", "l", "l"]),
        ({"max_token_length": 2}, "mill", ["m", "il", "l"]),
        ({"max_token_length": None, "seed": 1}, "mill", ["mill"]),
        ({"normalizer": "nfkc"}, "ｍill", ["mill"]),
        ({"normalizer": "nfc"}, "e\u0301", ["é"]),
        ({"split_pattern": "gpt4"}, "1234", ["123", "4"]),
        ({"split_pattern": r"\d\d|\D+"}, "1234", ["12", "34"]),
        ({"sample_bytes": 4}, "mill", ["m", "i", "l", "l"]),
    ],
)
def test_each_training_setting_shapes_the_tokens(settings, text, pieces):
    trained = tokenmill.train_tokenizer([text] * 9, vocab_size=300, **settings)
    assert [trained.decode([number]) for number in trained.encode(text)] == pieces


def test_a_tokenizer_encodes_with_framing_and_decodes(tokenizer):
    assert tokenizer.encode("the mill") == THE_MILL
    ids = tokenizer.encode("the mill", framing="eos")
    assert ids == [*THE_MILL, 1]
    assert tokenizer.decode(ids) == "the mill<eos>"
    assert tokenizer.decode(ids, skip_special_tokens=True) == "the mill"
    assert 1 not in tokenizer.encode("<eos>")


def test_special_tokens_are_found_by_role_or_spelling(tokenizer):
    assert (tokenizer.id("eos"), tokenizer.id("[PAD]"), tokenizer.spelling("pad")) == (
        1,
        0,
        "<pad>",
    )
    assert_is_the_lookup(tokenizer.special_tokens)
    with pytest.raises(tokenmill.UsageError):
        tokenizer.id("mask")


def test_a_lookup_that_the_release_pickled_still_loads():
    assert_is_the_lookup(pickle.loads(PICKLED_LOOKUP))


def test_a_lookup_can_be_pickled(tokenizer, stories):
    assert_is_the_lookup(pickle.loads(pickle.dumps(tokenizer.special_tokens)))
    lookup = pickle.loads(pickle.dumps(tokenmill.open_dataset(stories).special_tokens))
    assert lookup.spelling("mask") == "<|tm7c41e9b05d:mask|>"


def test_a_saved_tokenizer_loads_from_its_folder_file_url_or_model_id(
    tokenizer, tmp_path, site, hub
):
    tokenizer.save(tmp_path)
    file = (tmp_path / "tokenizer.json").read_bytes()
    assert hashlib.sha256(file).hexdigest() == SHA256
    site.files["/tokenizer.json"] = file
    hub.commit("org/model", {"tokenizer.json": file}, revision="v1", kind="models")
    expect = {"sha256": SHA256, "special_token_ids": {"eos": 1}}
    places = [tmp_path, tmp_path / "tokenizer.json", f"{site.url}/tokenizer.json", "org/model@v1"]
    for where in places:
        assert tokenmill.load_tokenizer(where, expect=expect).encode("the mill") == THE_MILL


@pytest.mark.parametrize("expect", [{"sha256": "0" * 64}, {"special_token_ids": {"eos": 9}}])
def test_an_unexpected_tokenizer_is_refused(stories, expect):
    with pytest.raises(tokenmill.InputError):
        tokenmill.load_tokenizer(stories, expect=expect)


def test_loading_adds_missing_tokens_and_saving_writes_the_config(inputs, tmp_path):
    loaded = tokenmill.load_tokenizer(
        inputs / "tokenizer.json",
        special_tokens=[{"role": "mask", "spelling": "<hidden>"}],
        extra_special_tokens=["<tool>"],
        model_max_length=512,
    )
    assert (loaded.id("mask"), loaded.id("<tool>"), loaded.vocab_size) == (275, 276, 277)
    framed = [loaded.encode("", framing) for framing in ("none", "bos", "eos", "bos+eos")]
    assert framed == [[], [0], [1], [0, 1]]
    loaded.save(tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_bytes())
    assert (config["model_max_length"], config["mask_token"]) == (512, "<hidden>")
