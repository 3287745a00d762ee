"""Loading tokenizers, finding their roles, and encoding as `tokenizers` does."""

import hashlib
import itertools
import json
import pickle
import shutil

import numpy as np
import pytest
import tokenizers

import tokenmill
from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import InputError, StorageError, UsageError
from tokenmill.corpus.texts import texts_of
from tokenmill.tokenizer import engines
from tokenmill.tokenizer import spec as patterns

AWKWARD = [
    "  two  spaces\n\n\tand a tab ",
    "It's WE'LL 1234567 e\u0301 ﬁ ① 東京 🙂",
    "a" + " " * 30 + "b",
    "x\u1aeb\u0301 a\u1df6\u0301 a\U0001e4ec\u0301",
]


def spec_of(**settings):
    return json.loads(tokenmill.train_tokenizer(texts(100), **{"vocab_size": 400} | settings).file)


def saved(folder, spec, **files):
    return write(
        folder,
        {"tokenizer.json": json.dumps(spec)}
        | {f"{name}.json": json.dumps(value) for name, value in files.items()},
    )


def test_training_takes_strings_or_batches_and_the_result_saves_and_pickles(tmp_path):
    documents = texts(100)
    tokenizer = tokenmill.train_tokenizer(
        iter(documents),
        vocab_size=400,
        special_tokens={"eos": "</s>", "pad": "<pad>"},
        extra_special_tokens=["<x>"],
    )
    batched = tokenmill.train_tokenizer(
        [documents[:40], documents[40:]],
        vocab_size=400,
        special_tokens={"eos": "</s>", "pad": "<pad>"},
        extra_special_tokens=["<x>"],
    )
    assert batched == tokenizer
    assert (
        tokenizer.vocab_size,
        tokenizer.id("eos"),
        tokenizer.id("pad"),
        tokenizer.decode([2]),
    ) == (400, 0, 1, "<x>")
    tokenizer.save(tmp_path)
    for copy in (tokenmill.load_tokenizer(tmp_path), pickle.loads(pickle.dumps(tokenizer))):
        ids = copy.encode("unseen ☃ </s>", framing="eos")
        assert (ids.count(0), copy.decode(ids)) == (1, "unseen ☃ </s></s>")
        assert copy.special_tokens == tokenizer.special_tokens


def test_a_vocabulary_that_comes_out_short_is_reported(store, data):
    with pytest.warns(UserWarning, match="has 262 tokens, not the 1,000 asked for"):
        tokenmill.train_tokenizer(["ab", "ab"], vocab_size=1000)
    assert (
        "has 261 tokens, not the 400"
        in build(store, write(data, {"a.txt": "ab"})).result.warnings[0]
    )


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("text", "in a list"),
        ([], "no text"),
        ([b"a"], "text 0 is bytes"),
        ([{"text": "a"}], "text 0 is dict"),
    ],
)
def test_training_refuses_what_is_not_text(given, message):
    with pytest.raises(UsageError, match=message):
        tokenmill.train_tokenizer(given)


def test_roles_are_found_by_name_and_by_older_spellings(shared):
    roles = pickle.loads(pickle.dumps(shared.open().special_tokens))
    assert [
        roles.id(name)
        for name in ("pad", "[UNK]", "<s>", "<|endoftext|>", "<|old:mask|>", "eos_token")
    ] == [0, 1, 2, 3, 4, 3]
    assert roles.spelling("[PAD]") == "<|tm7c41e9b05d:pad|>"
    with pytest.raises(UsageError, match='no token for "<cls>"'):
        roles.id("<cls>")


def test_the_recipe_wins_over_config_files_which_win_over_spellings(tmp_path):
    spec = spec_of(
        special_tokens={}, extra_special_tokens=["[PAD]", "</s>", "<|x:mask|>", "<end>", "<stop>"]
    )
    assert tokenmill.load_tokenizer(saved(tmp_path, spec)).special_tokens.ids == {
        "pad": 0,
        "eos": 1,
        "mask": 2,
    }
    saved(tmp_path, spec, tokenizer_config={"eos_token": {"content": "<end>"}, "pad_token": None})
    assert tokenmill.load_tokenizer(tmp_path / "tokenizer.json").special_tokens.ids == {
        "eos": 3,
        "mask": 2,
    }
    named = tokenmill.load_tokenizer(
        tmp_path, special_tokens={"eos": "<stop>", "bos": "<new>"}, extra_special_tokens=["<more>"]
    )
    assert named.special_tokens.ids == {"bos": 400, "eos": 4, "mask": 2}
    assert named.decode([401]) == "<more>"
    assert (
        named.original_sha256
        == hashlib.sha256((tmp_path / "tokenizer.json").read_bytes()).hexdigest()
    )


def test_an_added_role_never_takes_the_id_of_another_token(tmp_path):
    spec = spec_of(special_tokens={})
    spec["model"]["vocab"]["~"] = 400
    tokenizer = tokenmill.load_tokenizer(saved(tmp_path, spec), special_tokens={"eos": "<eos>"})
    assert tokenizer.encode("~", "eos") == [400, 401]


def test_only_the_roles_of_the_framing_are_required(store, data, tmp_path):
    load = {"load": saved(tmp_path / "t", spec_of(special_tokens={"eos": "</s>"}))}
    assert build(store, write(data, {"a.txt": "a"}), tokenizer=load).manifest[
        "special_token_ids"
    ] == {"eos": 0}
    with pytest.raises(InputError, match=r'"bos.eos" needs the role bos.*tokenizer.special_tokens'):
        build(store, data, tokenizer=load, framing="bos+eos")


@pytest.mark.parametrize(
    ("expect", "message"),
    [
        (
            {"special_token_ids": {"eos": 2}},
            "expects eos at id 2, but the tokenizer has it at id 3",
        ),
        ({"sha256": "a" * 64}, "SHA-256 a{64}, but"),
    ],
)
def test_a_recipe_can_pin_what_it_expects(store, data, small_tokenizer, expect, message):
    right = {
        "sha256": tokenmill.load_tokenizer(small_tokenizer["load"]).sha256,
        "special_token_ids": {"eos": 3},
    }
    build(store, write(data, {"a.txt": "a"}), tokenizer=small_tokenizer | {"expect": right})
    with pytest.raises(InputError, match=message):
        build(store, data, tokenizer=small_tokenizer | {"expect": expect})


def test_settings_that_would_apply_in_silence_are_switched_off(store, data, tmp_path):
    plain = tokenizers.Tokenizer.from_str(json.dumps(spec_of()))
    wanted = [[*encoding.ids, 3] for encoding in plain.encode_batch(texts(20))]
    plain.enable_truncation(5)
    plain.enable_padding(length=500)
    plain.post_processor = tokenizers.processors.TemplateProcessing(
        "$A E", special_tokens=[("E", 3)]
    )
    spec = json.loads(plain.to_str()) | {"decoder": None}
    spec["model"]["dropout"] = 0.5
    built = build(
        store,
        write(data, {"a.jsonl": jsonl(texts(20))}),
        tokenizer={"load": saved(tmp_path / "t", spec)},
    )
    assert (built.documents(), built.texts()) == (wanted, texts(20))
    assert (
        built.manifest["tokenizer_original_sha256"]
        == hashlib.sha256(json.dumps(spec).encode()).hexdigest()
    )


def test_a_tokenizer_loads_from_anywhere_and_is_published_byte_for_byte(
    store, data, shared, site, s3
):
    file = shared.read(shared.manifest["tokenizer_path"])
    site.files["/model/tokenizer.json"] = file
    write(data, {"a.txt": "a"})
    for where in (
        shared.folder,
        shared.result.manifest,
        f"{site.url}/model/tokenizer.json",
        f"{site.url}/model",
        write(s3, {"tokenizer.json": file}),
    ):
        built = build(store, data, tokenizer={"load": where})
        assert built.read(built.manifest["tokenizer_path"]) == file
        assert built.manifest["special_tokens"] == shared.manifest["special_tokens"]


def test_a_hub_model_that_moves_keeps_its_ids_but_a_changed_file_does_not(
    store, data, hub, tmp_path
):
    old, new = (json.dumps(spec_of(vocab_size=size)).encode() for size in (300, 310))
    write(data, {"a.txt": "a"})
    sizes = []
    for file in (old, new):
        hub.commit("org/model", {"tokenizer.json": file}, kind="models")
        sizes.append(build(store, data, tokenizer={"load": "org/model"}).manifest["vocab_size"])
    sizes.append(
        build(store, data, tokenizer={"load": "org/model"}, retrain=True).manifest["vocab_size"]
    )
    for file in (old, new):
        load = {"load": write(tmp_path / "t", {"tokenizer.json": file})}
        sizes.append(build(store, data, tokenizer=load).manifest["vocab_size"])
    assert sizes == [300, 300, 310, 300, 310]


def test_what_is_not_a_tokenizer_is_named(tmp_path, hub):
    write(tmp_path, {"a.json": '{"model": 1}'})
    with pytest.raises(InputError, match=r"a.json is not a tokenizer that `tokenizers` can read"):
        tokenmill.load_tokenizer(tmp_path / "a.json")
    with pytest.raises(StorageError, match="There is no tokenizer at"):
        tokenmill.load_tokenizer(tmp_path / "none")
    with pytest.raises(InputError, match='"org/none" is not a file or a folder, nor a model'):
        tokenmill.load_tokenizer("org/none")


@pytest.mark.parametrize("pattern", ["gpt2", r"\w+|\W"])
def test_text_that_would_yield_a_reserved_id_is_a_bad_record(store, data, pattern):
    settings = {
        "train": {"vocab_size": 300, "split_pattern": pattern},
        "special_tokens": {"eos": "EOS"},
    }
    write(data, {"a.jsonl": jsonl(["first", "EOS\n" * 99, "last"])})
    with pytest.raises(
        InputError, match=r'a.jsonl, record 2: its text encodes to the special token "EOS"'
    ):
        build(store, data, tokenizer=settings)
    built = build(store, data, tokenizer=settings, max_bad_records=1)
    assert (built.texts(), built.source["dropped"]) == (["first", "last"], {"bad": 1})
    assert built.open()["train"].origin(1).record == 3


def test_the_fallback_has_a_lower_limit(store, data, monkeypatch):
    monkeypatch.setattr(engines.ReferenceEngine, "batch_bytes", 100)
    monkeypatch.setattr(engines.ReferenceEngine, "document_limit", 1000)
    write(data, {"a.jsonl": jsonl(["first", "x " * 1000, "last"])})
    with pytest.raises(InputError, match="record 2: the document is larger than 1 kB"):
        build(store, data, tokenizer={"train": {"vocab_size": 300, "split_pattern": r"\S+"}})


@pytest.mark.parametrize("normalizer", ["none", "nfc", "nfkc"])
@pytest.mark.parametrize(
    "pattern", ["gpt2", "gpt4", patterns.GPT4.replace("{1,3}", "")], ids=["gpt2", "gpt4", "qwen"]
)
def test_the_fast_engine_gives_the_ids_of_tokenizers(pattern, normalizer):
    tokenizer = tokenmill.train_tokenizer(
        texts(100) + AWKWARD * 9, vocab_size=600, split_pattern=pattern, normalizer=normalizer
    )
    points = [chr(point) for point in range(0, 0x32400, 29) if not 0xD800 <= point < 0xE000]
    documents = [*AWKWARD, *texts(20, 1), "".join(f"a{c}\u0301 {c}1'" for c in points)]
    engine = engines.engine(tokenizer.file)
    ids, offsets = engine.encode(texts_of([text.encode() for text in documents]), parallel=True)
    assert isinstance(engine, engines.GigatokenEngine)
    assert [ids[a:b].tolist() for a, b in itertools.pairwise(offsets)] == list(
        map(tokenizer.encode, documents)
    )


def test_the_fast_engine_is_renewed_only_when_memory_has_grown(small_tokenizer, monkeypatch):
    file = tokenmill.load_tokenizer(small_tokenizer["load"]).file
    monkeypatch.setattr(engines, "_MIN_SECONDS_OF_USE", -1)
    first = engines.engine(file)
    assert engines.engine(file) is first
    grown = np.ones(400 << 20, np.uint8)
    assert engines.engine(file) is not first
    del grown


@pytest.mark.parametrize(
    ("model", "common", "ids", "slow", "counted"),
    [
        ("openai-community/gpt2", True, {"unk": 50256, "bos": 50256, "eos": 50256}, None, set()),
        ("EleutherAI/pythia-70m", False, {"pad": 1, "unk": 0, "bos": 0, "eos": 0}, None, set()),
        (
            "HuggingFaceTB/SmolLM2-135M",
            False,
            {"unk": 0, "bos": 0, "eos": 0},
            None,
            {"lost_bytes"},
        ),
        (
            "google-t5/t5-small",
            True,
            {"pad": 0, "unk": 2, "eos": 1},
            "a Unigram model",
            {"unknown_tokens"},
        ),
        (
            "google-bert/bert-base-uncased",
            True,
            {"pad": 0, "unk": 100, "bos": 101, "eos": 102, "mask": 103},
            "a WordPiece model",
            {"unknown_tokens"},
        ),
    ],
)
def test_real_tokenizers(store, data, pretrained, model, common, ids, slow, counted):
    reference = tokenizers.Tokenizer.from_file(f"{pretrained(model, common)}/tokenizer.json")
    reference.encode_special_tokens = True
    documents = [*AWKWARD, *texts(30), "a\x04b [SEP] <|endoftext|>"]
    built = build(store, write(data, {"a.jsonl": jsonl(documents)}), tokenizer={"load": model})
    encodings = reference.encode_batch(documents, add_special_tokens=False)
    assert built.documents() == [[*encoding.ids, ids["eos"]] for encoding in encodings]
    assert built.manifest["special_token_ids"] == ids
    assert built.source["counted"].keys() == counted
    assert [slow in w for w in built.result.warnings if "slower" in w] == [True] * bool(slow)


def test_unigram_text_that_spells_eos_and_text_with_no_tokens(store, data, pretrained):
    t5, bert = (
        shutil.copytree(pretrained(m), data.parent / m)
        for m in ("google-t5/t5-small", "google-bert/bert-base-uncased")
    )
    write(data, {"a.jsonl": jsonl(["fine", "a </s> b", "\x01"])})
    assert (
        build(store, data, tokenizer={"load": str(t5)}, max_bad_records=1).source["dropped"]["bad"]
        == 1
    )
    assert build(store, data, tokenizer={"load": str(bert)}, framing="none").source["dropped"] == {
        "no_tokens": 1
    }
    blank = {"path": write(data.parent / "blank", {"a.jsonl": jsonl(["\x01"])}), "split": "test"}
    with pytest.raises(InputError, match="none of its documents usable tokens"):
        build(store, [data, blank], tokenizer={"load": str(bert)}, framing="none")


@pytest.mark.parametrize(
    "model",
    [
        tokenizers.models.BPE({"a": 0}, [], unk_token="[UNK]"),
        tokenizers.models.WordPiece({"a": 0}),
        tokenizers.models.Unigram([("a", 0.0)]),
    ],
    ids=["bpe", "wordpiece", "unigram"],
)
def test_a_tokenizer_that_lacks_its_unk_is_a_clear_error(store, data, tmp_path, model):
    lacking = tokenizers.Tokenizer(model)
    lacking.add_special_tokens(["</s>"])
    lacking.save(file := str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match=r"cannot encode this text: .*It needs an unk token"):
        build(store, write(data, {"a.txt": "ab"}), tokenizer={"load": file})


def test_an_extra_token_is_found_by_its_own_spelling(store, data):
    extra = ["<|endoftext|>", "[CLS]", "<|im_start|>"]
    settings = {"train": {"vocab_size": 400}, "extra_special_tokens": extra}
    built = build(store, write(data, {"a.jsonl": jsonl(texts(30))}), tokenizer=settings)
    for lookup in (tokenmill.load_tokenizer(built.folder), built.open().special_tokens):
        assert [lookup.id(name) for name in (*extra, "</s>")] == [5, 6, 7, 3]
        assert lookup.spelling("[CLS]") == "[CLS]"
    assert build(store, data, tokenizer=settings).ran == {}


def test_saving_over_another_tokenizer_keeps_the_roles_and_the_length(tmp_path):
    write(tmp_path, {"special_tokens_map.json": '{"eos_token": "<old>"}'})
    settings = {"vocab_size": 300, "extra_special_tokens": ["<old>"], "model_max_length": 128}
    tokenizer = tokenmill.train_tokenizer(texts(30), **settings)
    tokenizer.save(tmp_path)
    assert tokenmill.load_tokenizer(tmp_path) == tokenizer


@pytest.mark.parametrize("given", [["a", "b"], b"a", None, "\ud800"], ids=ascii)
def test_encode_takes_one_whole_string(small_tokenizer, given):
    with pytest.raises(UsageError, match=r"takes one string|lone surrogate"):
        tokenmill.load_tokenizer(small_tokenizer["load"]).encode(given)
